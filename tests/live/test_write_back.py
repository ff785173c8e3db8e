"""Live verdicts reach a backend's own scores, whenever their traces arrive. The backend here is a scripted Phoenix."""

import time
from contextlib import contextmanager

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_trajeval import ConfigError, TrajectoryProcessor
from otel_trajeval.backends import as_write_back
from otel_trajeval.live import write_back as module
from otel_trajeval.live.write_back import WriteBackQueue
from otel_trajeval.model import Evaluation, Trajectory, Verdict
from otel_trajeval.settings import Settings
from otel_trajeval.util.log import RateLimitedLog
from tests.support.backend import Backend, eventually
from tests.support.receiver import Receiver
from tests.support.scripted_phoenix import ScriptedPhoenix
from tests.support.spans import agent, execute
from tests.support.tracing import short_run


class LatePhoenix(ScriptedPhoenix):
    """Its first posts get `faults`, and it has a trace once `has` says so."""

    def __init__(self):
        super().__init__()
        self.posts, self.faults, self.has = [], [], lambda _: True

    def _annotate(self, annotations):
        self.posts.append(time.monotonic())
        if self.faults:
            return self.faults.pop(0)
        if not all(self.has(each["trace_id"]) for each in annotations if "trace_id" in each):
            return 404, "Traces do not exist."
        self.annotations += annotations
        return 200, {"data": []}


@pytest.fixture
def phoenix():
    with LatePhoenix() as phoenix:
        yield phoenix


def outcomes(phoenix):
    return [
        (it["trace_id"][0], it["result"]["label"]) for it in phoenix.annotations if it["name"] == "trajeval.outcome"
    ]


def scores(letter, outcome="pass"):
    run = Trajectory(letter * 32, trace_id=letter * 32, root_span_id="1" * 16)
    return as_write_back(Evaluation(run, Verdict(run.id, outcome)))


@contextmanager
def writing(phoenix, *verdicts, seconds=60):
    queue = WriteBackQueue(Settings(write_back=phoenix.address), RateLimitedLog("write_back"))
    for verdict in verdicts:
        queue.add(verdict)
    queue.start()
    yield queue
    queue.close(time.monotonic() + seconds)


def test_verdicts_share_a_request(phoenix):
    with writing(phoenix, *map(scores, "abc")) as queue:
        pass
    assert (len(phoenix.posts), len(outcomes(phoenix)), queue.sent) == (1, 3, 3)


def test_a_missing_trace_holds_up_no_other_and_gets_only_its_last_revision(phoenix):
    phoenix.has = lambda trace_id: trace_id[0] == "b"
    with writing(phoenix, scores("a"), scores("b")) as queue:
        eventually(lambda: outcomes(phoenix))
        queue.add(scores("a", "fail"))
        phoenix.has = lambda _: True
    assert (outcomes(phoenix), queue.lost) == ([("b", "pass"), ("a", "fail")], 0)


def test_a_rate_limit_is_honoured_even_at_shutdown(phoenix):
    phoenix.faults = [(429, "", {"Retry-After": 1})]
    with writing(phoenix, scores("a")):
        pass
    assert outcomes(phoenix) == [("a", "pass")]
    assert phoenix.posts[1] - phoenix.posts[0] >= 1


def test_a_refused_verdict_is_given_up_alone(phoenix, caplog):
    phoenix.faults = [(422, "no")] * 2
    with writing(phoenix, scores("a"), scores("b")) as queue:
        pass
    assert (outcomes(phoenix), queue.lost) == ([("b", "pass")], 1)
    assert "not written back (1 so far)" in caplog.text


def test_a_trace_that_never_comes_is_given_up(phoenix, monkeypatch, caplog):
    monkeypatch.setattr(module, "RETRY_SECONDS", 1)
    phoenix.has = lambda _: False
    with writing(phoenix, scores("a")) as queue:
        eventually(lambda: queue.lost)
    assert "its trace was not found" in caplog.text


def test_what_waits_is_bounded_and_every_loss_is_counted(phoenix, monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 1000)
    phoenix.has = lambda _: False
    with writing(phoenix, *map(scores, "abcde"), seconds=0) as queue:
        assert (queue.waiting, queue.lost) == (2, 3)
    assert (queue.waiting, queue.lost) == (0, 5)


@pytest.mark.parametrize("address", ["jaeger+http://127.0.0.1:1/shop", "true", "pheonix+http://127.0.0.1:1/shop"])
def test_an_address_that_cannot_work_stops_start_up(address):
    with pytest.raises(ConfigError, match=r"^write_back: "):
        TrajectoryProcessor(write_back=address)


def test_a_processor_that_is_shut_down_first_has_the_application_send_its_trace(phoenix, caplog):
    theirs, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    phoenix.has = lambda _: bool(theirs.get_finished_spans())
    provider.add_span_processor(TrajectoryProcessor(write_back=phoenix.address, evaluate_in="thread"))
    provider.add_span_processor(BatchSpanProcessor(theirs, schedule_delay_millis=600_000))
    short_run(provider.get_tracer("shop"))
    provider.shutdown()
    assert [outcome for _, outcome in outcomes(phoenix)] == ["no_findings"]
    assert caplog.text == ""


def test_the_receiver_forwards_spans_while_it_waits_and_finishes_at_shutdown(tmp_path, phoenix):
    (policy := tmp_path / "policy.yaml").write_text("tools: {wipe: {forbidden: true}}")
    phoenix.has = lambda _: False
    flags = "--policy", policy, "--write-back", phoenix.address
    with Backend() as backend, Receiver(tmp_path, *flags, forward=backend.grpc_url) as receiver:
        receiver.send([root := agent("root"), wipe := execute("wipe", 1, root, "{}", "done")])
        eventually(lambda: len(backend.originals) == 2 and phoenix.posts)
        phoenix.has = lambda _: True
        assert receiver.stop() == 0
    assert outcomes(phoenix) == [("a", "fail")]
    assert [each["span_id"] for each in phoenix.annotations if "span_id" in each] == [wipe.span_id]
