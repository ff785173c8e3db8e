"""The whole receiver with the offline judge, beside Arize Phoenix storing the same spans. Linux only.

All the processes of each count, from the first span sent until the last is stored, or forwarded with its verdict.
Phoenix also indexes spans and serves a UI, which we do not.
Its gRPC port listens on every address, so all this runs in a network namespace.
"""

import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

from benchmarks.isolation import show_isolated
from benchmarks.measure import Row, middle_round
from benchmarks.processes import peak_megabytes_of
from benchmarks.receiver import UNIT, batches, cpu_during, evaluate, send, wait
from benchmarks.workload import agent_traces
from otel_trajeval.model import Span
from tests.support.backend import Backend
from tests.support.receiver import Receiver
from tests.support.servers import PHOENIX, running_phoenix

ROUNDS = 9
TRACES_A_ROUND = 300
PHOENIX_TRACES_A_ROUND = 20
"""The first of the same traces. All of them would take it minutes."""


def measure() -> Iterator[Row]:
    ours, theirs, stored = [], [], 0
    with (
        tempfile.TemporaryDirectory() as folder,
        running_phoenix(folder) as (_, address, phoenix_pid),
        Backend() as backend,
        Receiver(folder, "--forward", backend.grpc_url, root_grace_seconds=1, workers=2) as receiver,
    ):
        for turn in range(ROUNDS + 1):
            traces = list(agent_traces(TRACES_A_ROUND, seed=turn))
            ours.append(_rate(receiver.process.pid, partial(evaluate, receiver), traces))
            traces = traces[:PHOENIX_TRACES_A_ROUND]
            stored += sum(map(len, traces))
            theirs.append(_rate(phoenix_pid, partial(_store, address, folder, stored), traces))
        outcomes = [span.attributes["trajeval.outcome"] for span in backend.verdicts]
        assert len(outcomes) == TRACES_A_ROUND * (ROUNDS + 1) and "not_evaluated" not in outcomes
        peaks = peak_megabytes_of(receiver.process.pid), peak_megabytes_of(phoenix_pid)
    # The first round pays for imports and for starting the workers.
    rates = middle_round(zip(ours[1:], theirs[1:], strict=True))
    yield Row("The whole receiver with the offline judge", *rates, UNIT, f"{PHOENIX}, storing", at_least=25)
    yield Row("Its peak memory meanwhile, with two workers", *peaks, "MB", str(PHOENIX))


def _rate(pid: int, work: Callable[[list[bytes]], None], traces: Sequence[Sequence[Span]]) -> float:
    return sum(map(len, traces)) / cpu_during(pid, work, list(batches(chain.from_iterable(traces))))


def _store(address: str, folder: str, total: int, exports: list[bytes]) -> None:
    send(address, exports)
    wait(lambda: _spans_in(folder) == total)


def _spans_in(folder: str) -> int:
    """From its file, so that looking costs it nothing."""
    with closing(sqlite3.connect(f"file:{folder}/phoenix.db?mode=ro", uri=True, timeout=60)) as database:
        return database.execute("SELECT count(*) FROM spans").fetchone()[0]


if __name__ == "__main__":
    show_isolated("benchmarks.phoenix", PHOENIX, measure)
