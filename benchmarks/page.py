"""The live page on 100,000 verdicts: a filter and opening a run, against decoding the store once.

Each request is new to the server, so none is answered from its cache of the latest filters.
"""

import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import count as counter
from itertools import cycle
from pathlib import Path

from benchmarks.measure import Row, cpu_seconds, show
from benchmarks.report import START_SECONDS, VERDICTS, fill
from otel_trajeval.settings import Settings
from otel_trajeval.store import StoreView
from tests.support.page_api import serving


def measure(count: int = VERDICTS) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch)
        fill(store, count)
        with serving(store) as page:
            page.get("overview")
            keys = cycle(row["key"] for row in page.get("runs")["runs"])
            versions = cycle(page.get("overview")["choices"]["version"])
            page.get("runs", q="teapot")

            moments = (datetime.fromtimestamp(START_SECONDS + 60 * step, UTC).isoformat() for step in counter(1))

            def choose(name: str, values: Iterator[str], screen: str = "runs") -> None:
                wanted = {name: next(values)}
                page.get("overview", **wanted)
                page.get(screen, **wanted)

            works = {
                "a filter on the list of runs": partial(page.get, "runs", outcome="fail", review="unlabelled"),
                "a filter to one version in five": partial(choose, "version", versions),
                "a filter that admits nearly all": partial(choose, "since", moments),
                "the same on the screen of statistics": partial(choose, "since", moments, "statistics"),
                "a search, after the first": partial(page.get, "runs", q="quota denied"),
                "opening a run": lambda: page.get("run", key=next(keys)),
            }
            baseline, *times = cpu_seconds(lambda: StoreView(store, Settings()).read(), *works.values(), rounds=3)
    for name, seconds in zip(works, times, strict=True):
        yield Row(f"The live page on {count:,} verdicts, {name}", seconds, baseline, "s", "decoding", at_most=0.1)


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
