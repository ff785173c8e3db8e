"""The live page on 100,000 verdicts: a filter and opening a run, against decoding the store once.

Each request is new to the server, so none is answered from its cache of the latest filters.
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks.measure import Row, cpu_seconds, show
from benchmarks.report import VERDICTS, fill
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

            def choose_a_version() -> None:
                version = next(versions)
                page.get("overview", version=version)
                page.get("runs", version=version)

            works = {
                "a filter on the list of runs": partial(page.get, "runs", outcome="fail", review="unlabelled"),
                "a filter to one version in five, with all its figures": choose_a_version,
                "a search, after the first": partial(page.get, "runs", q="quota denied"),
                "opening a run": lambda: page.get("run", key=next(keys)),
            }
            baseline, *times = cpu_seconds(lambda: StoreView(store, Settings()).read(), *works.values(), rounds=3)
    for name, seconds in zip(works, times, strict=True):
        yield Row(f"The live page on {count:,} verdicts, {name}", seconds, baseline, "s", "decoding", at_most=0.1)


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
