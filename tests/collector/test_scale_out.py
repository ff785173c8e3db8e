"""Three receivers behind the Collector's load-balancing exporter."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import chain

import pytest

from benchmarks.workload import agent_traces
from otel_trajeval.model import LogRecord
from otel_trajeval.model.span import COVERAGE, OUTCOME
from tests.support.backend import eventually
from tests.support.model_server import ModelServer
from tests.support.peers import Deployment, span_ids

pytestmark = pytest.mark.backends

BATCH = 100
PATIENCE = 900
ANSWER = "gen_ai.output.messages"


class Traffic:
    """Runs whose answer names the trace, and is in a log record: the judge sees it only if that was routed alike."""

    def __init__(self, number):
        self.traces = list(agent_traces(number, steps=3))
        self.ids = [root.trace_id for *_, root in self.traces]
        self.logs = []
        for spans in self.traces:
            call = spans[-2]
            spans[-2] = replace(call, attributes={k: v for k, v in call.attributes.items() if k != ANSWER})
            parts = [{"type": "text", "content": f"This is the end of run {call.trace_id}."}]
            attributes = {ANSWER: json.dumps([{"role": "assistant", "parts": parts, "finish_reason": "stop"}])}
            event = "gen_ai.client.inference.operation.details"
            self.logs.append(LogRecord(call.trace_id, call.span_id, event, call.end_ns, attributes))
        # Every run's first span, then every run's second, so that all are open at once.
        *steps, self.roots = zip(*self.traces, strict=True)
        self.steps = list(chain.from_iterable(steps))
        self.spans = [*self.steps, *self.roots]


def send(deployment, spans, logs=()):
    for start in range(0, len(spans), BATCH):
        deployment.send(spans[start : start + BATCH], logs[start : start + BATCH])


def judged_runs(model):
    """How often the model was shown each run's answer."""
    found = (set(re.findall(r"end of run (\w{32})", json.dumps(request))) for request in model.requests)
    return Counter(chain.from_iterable(found))


@pytest.fixture
def deployment(tmp_path):
    with Deployment("scale-out.yaml", tmp_path) as deployment:
        yield deployment


@pytest.fixture
def backend(deployment):
    return deployment.backend()


@pytest.fixture
def model():
    with ModelServer() as model:
        yield model


@pytest.fixture
def receivers(deployment, backend, model):
    """They wait for the default time after a root. Their cache is off, since it would hide a second call."""
    flags = ("--judge", "openai:scripted", "--judge-url", model.openai_url)
    return [deployment.receiver(*flags, number=n, root_grace_seconds=10, judge_cache=False) for n in (1, 2, 3)]


def drain(backend, traffic, receivers):
    eventually(lambda: len({span.trace_id for span in backend.verdicts}) == len(traffic.ids), PATIENCE)
    assert [receiver.stop() for receiver in receivers] == [0] * len(receivers)


def total(receivers, metric, **labels):
    return sum(receiver.metric(metric, **labels) for receiver in receivers)


def verdicts(backend):
    return Counter((span.attributes[OUTCOME], span.attributes[COVERAGE]) for span in backend.verdicts)


def hand_over_the_steps(deployment, backend, traffic):
    send(deployment, traffic.steps, traffic.logs)
    eventually(lambda: (len(backend.spans), len(backend.logs)) == (len(traffic.steps), len(traffic.logs)), PATIENCE)


def test_three_receivers_judge_each_of_a_thousand_interleaved_traces_exactly_once(
    deployment, backend, model, receivers
):
    traffic = Traffic(1000)
    deployment.collector()
    send(deployment, traffic.spans, traffic.logs)
    eventually(lambda: total(receivers, "verdicts_total") >= 1000, PATIENCE)
    shares = [receiver.metric("verdicts_total") for receiver in receivers]
    assert total(receivers, "open_traces") == 0
    drain(backend, traffic, receivers)

    assert sum(shares) == 1000
    assert min(shares) > 150
    assert (len(model.requests), judged_runs(model)) == (1000, Counter(traffic.ids))
    assert sorted(span.trace_id for span in backend.verdicts) == sorted(traffic.ids)
    assert verdicts(backend) == {("pass", "full"): 1000}
    assert span_ids(backend.originals) == span_ids(traffic.spans)


def test_a_receiver_that_stops_and_comes_back_costs_no_span_and_no_second_verdict(
    deployment, backend, model, receivers
):
    traffic = Traffic(60)
    collector = deployment.collector()
    hand_over_the_steps(deployment, backend, traffic)
    assert receivers[2].stop() == 0
    send(deployment, traffic.roots)
    eventually(lambda: "Will retry" in collector.log and backend.verdicts, PATIENCE)
    receivers[2].start()
    drain(backend, traffic, receivers)

    assert (len(model.requests), judged_runs(model)) == (60, Counter(traffic.ids))
    assert sorted(span.trace_id for span in backend.verdicts) == sorted(traffic.ids)
    assert span_ids(backend.originals) == span_ids(traffic.spans)


def test_a_receiver_taken_off_the_list_costs_no_span_but_its_open_runs_are_split(deployment, backend, receivers):
    traffic = Traffic(60)
    *staying, leaving = receivers
    collector = deployment.collector()
    hand_over_the_steps(deployment, backend, traffic)
    split = eventually(lambda: leaving.metric("open_traces"))
    assert leaving.stop() == 0
    send(deployment, traffic.roots)
    eventually(lambda: "Will retry" in collector.log)
    collector.stop()
    deployment.collector(RECEIVER_ENDPOINTS=json.dumps([receiver.grpc for receiver in staying]))
    drain(backend, traffic, staying)

    assert span_ids(backend.originals) == span_ids(traffic.spans)
    assert verdicts(backend) == {("pass", "full"): 60 - split, ("not_evaluated", "structure_only"): split}

    leaving.settings["idle_seconds"] = 1
    leaving.start()
    eventually(lambda: len(backend.verdicts) == 60 + split)
    assert verdicts(backend)["not_evaluated", "partial"] == split
