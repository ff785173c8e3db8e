"""The receiver's cost per span and its memory, beside a gRPC server that discards what it is sent. Linux only.

Each server is a process of its own, and only its CPU time counts: not the sender's, nor the backend's.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice

import grpc

from benchmarks.measure import Row, middle_round, show
from benchmarks.processes import cpu_of, peak_megabytes_of
from benchmarks.workload import agent_traces
from otel_trajeval.model import Span
from otel_trajeval.model import span as names
from otel_trajeval.otlp import TRACES
from tests.support.backend import eventually
from tests.support.receiver import Receiver, encoded

BATCH_SPANS = 100
TRACES_A_ROUND, ROUNDS = 500, 9
OPEN_TRACES = 10_000
UNIT = "spans per CPU-second"
DISCARDING = "a gRPC server that discards"


def measure() -> Iterator[Row]:
    yield from _speed()
    yield _memory()


def batches(spans: Iterable[Span]) -> Iterator[bytes]:
    remaining = iter(spans)
    while batch := list(islice(remaining, BATCH_SPANS)):
        yield encoded(batch)


def send(address: str, requests: Iterable[bytes]) -> None:
    with grpc.insecure_channel(address) as channel:
        export = channel.unary_unary(TRACES.method)
        for request in requests:
            export(request, timeout=120)


def _speed() -> Iterator[Row]:
    """The second row's traces carry a verdict, so they are assembled and forwarded and not evaluated."""
    rounds: dict[str, list[tuple[float, float]]] = {"ingest": [], "forward": [], "whole": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        _server("discard") as (discard, discard_pid),
        _server("ingest", f"{folder}/ingest") as (ingest, ingest_pid),
        Receiver(folder, "--forward", discard, root_grace_seconds=1, workers=2) as whole,
    ):
        for turn in range(ROUNDS + 1):
            requests = list(batches(chain.from_iterable(agent_traces(TRACES_A_ROUND, seed=turn))))
            others = agent_traces(TRACES_A_ROUND, seed=ROUNDS + 1 + turn)
            judged = list(batches(chain.from_iterable(map(_with_verdict, others))))
            for name, work in (
                ("ingest", (ingest_pid, send, ingest, requests)),
                ("forward", (whole.process.pid, evaluate, whole, judged)),
                ("whole", (whole.process.pid, evaluate, whole, requests)),
            ):
                baseline = cpu_during(discard_pid, send, discard, requests)
                spans = len(requests) * BATCH_SPANS
                rounds[name].append((spans / cpu_during(*work), spans / baseline))
        assert whole.metric("verdicts_total", outcome="notevaluated") == 0
        assert whole.metric("verdicts_total") == TRACES_A_ROUND * (ROUNDS + 1)
    # The first round pays for imports and for starting the workers.
    rates = {name: middle_round(each[1:]) for name, each in rounds.items()}
    yield Row("Durable ingest", *rates["ingest"], UNIT, DISCARDING, at_least=0.2)
    yield Row("Ingest, assemble and forward", *rates["forward"], UNIT, DISCARDING)
    yield Row("All of that with the offline judge", *rates["whole"], UNIT, DISCARDING)


def cpu_during(pid: int, work: Callable[..., None], *given: object) -> float:
    before = cpu_of(pid)
    work(*given)
    return cpu_of(pid) - before


def _with_verdict(trace: list[Span]) -> list[Span]:
    *steps, root = trace
    return [*steps, replace(root, attributes={**root.attributes, names.OUTCOME: "pass"})]


def evaluate(receiver: Receiver, requests: Sequence[bytes]) -> None:
    send(receiver.grpc, requests)
    wait(lambda: receiver.metric("spool_bytes") == 0)


def wait(condition: Callable[[], bool]) -> None:
    """Seldom, since each look at the metrics costs the receiver CPU time."""
    eventually(lambda: time.sleep(0.5) or condition(), timeout=900)


def _memory() -> Row:
    """Every trace lacks its root. Nothing has closed, so no worker has started."""
    spans = chain.from_iterable(trace[:-1] for trace in agent_traces(OPEN_TRACES))
    with (
        tempfile.TemporaryDirectory() as folder,
        _server("discard") as (backend, _),
        Receiver(folder, "--forward", backend, idle_seconds=3000) as receiver,
    ):
        send(receiver.grpc, batches(spans))
        wait(lambda: receiver.metric("open_traces") == OPEN_TRACES)
        peak = peak_megabytes_of(receiver.process.pid)
    return Row(f"Receiver memory, {OPEN_TRACES:,} open traces", peak, 220, "MB", "the limit", at_most=1)


@contextmanager
def _server(*arguments: str) -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "benchmarks.receiver", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process.pid
        finally:
            process.kill()


def _serve_discarding() -> tuple[object, str]:
    """It parses each request, as a generated servicer does, and no more."""
    export = grpc.unary_unary_rpc_method_handler(lambda *_: b"", TRACES.request.FromString)
    handler = grpc.method_handlers_generic_handler(TRACES.method.split("/")[1], {"Export": export})
    server = grpc.server(ThreadPoolExecutor(8), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, f"127.0.0.1:{port}"


def _serve_ingest(folder: str) -> tuple[object, str]:
    """The receiver as far as its acknowledgement."""
    from otel_trajeval.receiver.grpc import GrpcServer
    from otel_trajeval.receiver.intake import Intake
    from otel_trajeval.receiver.jobs import tune_memory
    from otel_trajeval.receiver.metrics import Metrics
    from otel_trajeval.receiver.service import resolve_config
    from otel_trajeval.receiver.spool import Spool
    from otel_trajeval.settings import Settings

    # No forwarder runs, so nothing is sent there.
    config = resolve_config(Settings(grpc="127.0.0.1:0", http="none", forward="backend.invalid:4317", data_dir=folder))
    intake = Intake(config.settings, Spool(config.data_dir, config.settings), config.access, Metrics(), config.instance)
    server = GrpcServer(config.grpc, intake, config.settings)
    tune_memory()
    server.start()
    return server, str(server.address)


if __name__ == "__main__":
    if sys.argv[1:]:
        _running, _address = _serve_ingest(sys.argv[2]) if sys.argv[1] == "ingest" else _serve_discarding()
        print(_address, flush=True)
        sys.stdin.read()
    else:
        show(measure())
