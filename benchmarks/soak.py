"""Mixed load against a real `trajeval serve`. Exits 1 unless it stays flat and loses nothing. Linux only.

A leak raises the level to which a resource returns between heavy runs. So the level of a period is the lower quartile
of its samples, and a resource is flat if its level in the last third is within an allowance of that in the middle one.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from benchmarks.processes import megabytes_of, threads_of
from benchmarks.receiver import batches, send
from benchmarks.workload import agent_trace, long_trace, trace_with_log
from otel_trajeval.model import Span
from otel_trajeval.model import span as names
from otel_trajeval.otlp import spans_from_proto
from tests.support.backend import Answer, Backend, Export
from tests.support.model_server import ModelServer, Reply, judgement
from tests.support.receiver import Receiver

JUDGE_SECONDS = 3
SETTINGS = {"workers": 2, "judge_concurrency": 16, "root_grace_seconds": 2, "idle_seconds": 30}
DRAIN_SECONDS = 300
SPARE_SHARE, SPARE_THREADS = 0.05, 2
KEPT_MB_A_RUN = 0.0012
"""A run's latest verdict and its cached reply stay on disk by design, until there are 100,000 of each."""


@dataclass(frozen=True)
class Stream:
    name: str
    make: Callable[[int], list[Span]]
    """From a seed."""
    every_seconds: float
    first_at: float = 0


STREAMS = (
    Stream("ordinary runs", lambda seed: agent_trace(seed=seed), 0.5),
    Stream("traces that never end", lambda seed: agent_trace(seed=seed)[:-1], 4),
    Stream("runs of 10,000 steps", lambda seed: long_trace(10_000, seed=seed), 100, first_at=5),
    Stream("runs with a 10 MB tool output", lambda seed: trace_with_log(10_000_000, seed=seed), 50, first_at=25),
)


@dataclass(frozen=True)
class Sample:
    memory: float
    disk: float
    threads: int
    spans: int
    """Acknowledged so far."""


@dataclass(frozen=True)
class Check:
    text: str
    holds: bool


class Tally(Backend):
    """A backend that keeps only ids."""

    def __init__(self) -> None:
        super().__init__(max_bytes=64 << 20)
        self.span_counts: Counter[tuple[str, str]] = Counter()
        self.verdict_counts: Counter[str] = Counter()
        self.judge_statuses: Counter[str] = Counter()

    def receive(self, export: Export) -> tuple[Answer, bytes]:
        with self._lock:
            for span in spans_from_proto(export.request):
                if names.OUTCOME in span.attributes:
                    self.verdict_counts[span.trace_id] += 1
                    self.judge_statuses[span.attributes[names.JUDGE_STATUS]] += 1
                elif names.MARKER not in span.attributes:
                    self.span_counts[span.trace_id, span.span_id] += 1
        return Answer(), b""


class Load:
    """A request that the receiver refuses ends the soak with its error."""

    def __init__(self, address: str, seconds: float) -> None:
        self._address, self._seconds = address, seconds
        self._began = time.monotonic()
        self._seeds = count()
        self.stopping = threading.Event()
        self.spans: list[tuple[str, str]] = []
        self.traces: list[str] = []

    def play(self, stream: Stream) -> int:
        """Returns how many traces it sent."""
        for sent in count():
            due = stream.first_at + sent * stream.every_seconds
            if due >= self._seconds or self.stopping.wait(self._began + due - time.monotonic()):
                break
            spans = stream.make(next(self._seeds))
            send(self._address, batches(spans))
            self.spans.extend([(span.trace_id, span.span_id) for span in spans])
            self.traces.append(spans[0].trace_id)
        return sent


def soak(seconds: float) -> list[Check]:
    slow_judge = ModelServer(Reply(judgement(), delay=JUDGE_SECONDS))
    with tempfile.TemporaryDirectory() as folder, slow_judge, Tally() as backend:
        flags = ("--forward", backend.grpc_url, "--judge", "openai:soak")
        with Receiver(folder, *flags, judge_url=slow_judge.openai_url, **SETTINGS) as receiver:
            load = Load(receiver.grpc, seconds)
            samples = _play(load, receiver, seconds)
            _drain(receiver)
            sizes = (f"{path.name} {path.stat().st_size / 1e6:.1f}" for path in sorted(receiver.data_dir.iterdir()))
            print(f"Once drained, in MB: {', '.join(sizes)}")
            left, code = receiver.metric("spool_bytes"), receiver.stop()
            print(f"The receiver's log:\n{receiver.log}")
    ending = Check(f"at the end: {left:,.0f} bytes in the spool, and exit code {code}", left == 0 and code == 0)
    return [*flatness(samples), *delivery(load.spans, load.traces, backend), ending]


def _play(load: Load, receiver: Receiver, seconds: float) -> list[Sample]:
    samples, began = [], time.monotonic()
    with ThreadPoolExecutor(len(STREAMS)) as pool:
        players = [pool.submit(load.play, stream) for stream in STREAMS]
        try:
            while len(samples) < seconds and not any(player.done() and player.exception() for player in players):
                time.sleep(max(began + len(samples) + 1 - time.monotonic(), 0))
                samples.append(_sample(receiver, len(load.spans)))
                if len(samples) % 60 == 0:
                    _show_progress(len(samples) // 60, samples[-60:], receiver.metric("waiting_runs"))
        finally:
            load.stopping.set()
    sent = (f"{player.result():,} {stream.name}" for player, stream in zip(players, STREAMS, strict=True))
    print(f"Sent {', '.join(sent)}. The judge took {JUDGE_SECONDS} s over each.")
    return samples


def _sample(receiver: Receiver, spans: int) -> Sample:
    pid = receiver.process.pid
    return Sample(megabytes_of(pid), _megabytes_in(receiver.data_dir), threads_of(pid), spans)


def _megabytes_in(folder: Path) -> float:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size / 1e6


def _show_progress(minute: int, samples: Sequence[Sample], waiting: float) -> None:
    memory, disk, threads = (_level(samples, resource) for resource in ("memory", "disk", "threads"))
    levels = f"memory {memory:.0f} MB, disk {disk:.1f} MB, {threads:.0f} threads"
    print(f"minute {minute}: {levels}, {samples[-1].spans:,} spans, {waiting:,.0f} runs waiting", flush=True)


def _drain(receiver: Receiver) -> None:
    deadline = time.monotonic() + DRAIN_SECONDS
    while receiver.metric("spool_bytes") and time.monotonic() < deadline:
        time.sleep(1)


def _level(samples: Sequence[Sample], resource: str) -> float:
    return statistics.quantiles((getattr(sample, resource) for sample in samples), n=4)[0]


def flatness(samples: Sequence[Sample]) -> Iterator[Check]:
    third = len(samples) // 3
    middle, last = samples[third : 2 * third], samples[2 * third :]
    runs_a_third = sum(third / stream.every_seconds for stream in STREAMS)
    allowances = {
        "memory": (SPARE_SHARE * _level(middle, "memory"), " MB"),
        "disk": (SPARE_SHARE * _level(middle, "disk") + KEPT_MB_A_RUN * runs_a_third, " MB"),
        "threads": (SPARE_THREADS, ""),
    }
    for resource, (allowed, unit) in allowances.items():
        before, after = _level(middle, resource), _level(last, resource)
        peak = max(getattr(sample, resource) for sample in samples)
        text = f"{resource}: {before:.1f} then {after:.1f}{unit}, and may rise by {allowed:.1f}; peak {peak:.0f}{unit}"
        yield Check(text, after - before <= allowed)


def delivery(spans: Sequence[tuple[str, str]], traces: Sequence[str], backend: Tally) -> Iterator[Check]:
    for what, sent, arrived in (("spans", spans, backend.span_counts), ("verdicts", traces, backend.verdict_counts)):
        missing, extra = (Counter(sent) - arrived).total(), (arrived - Counter(sent)).total()
        yield Check(f"{what}: {len(sent):,} due, {missing:,} missing, {extra:,} extra", not (missing or extra))
    statuses = ", ".join(f"{number:,} {status}" for status, number in backend.judge_statuses.most_common())
    yield Check(f"the judge's status: {statuses}", set(backend.judge_statuses) == {"ok"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="A short soak may not look flat while it warms up.")
    minutes = parser.parse_args().minutes
    if not minutes >= 1:
        parser.error("--minutes must be at least 1")
    checks = soak(minutes * 60)
    for check in checks:
        print(f"{'ok' if check.holds else 'FAILED':6} {check.text}")
    return 0 if all(check.holds for check in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
