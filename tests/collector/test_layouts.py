"""Each configuration keeps the promise that it is shipped for."""

import threading
from dataclasses import replace

import pytest

from benchmarks.workload import agent_trace
from otel_trajeval.model import LogRecord, Span
from tests.support.backend import eventually
from tests.support.model_server import ModelServer, judgement
from tests.support.peers import REFUND_POLICY, Deployment, span_ids

pytestmark = pytest.mark.backends

NO_AGENT = Span("ab" * 16, "cd" * 8, None, "GET /health", 1, 2, {})


def test_in_line_the_collector_keeps_spans_through_an_absent_receiver_and_its_own_death(tmp_path):
    spans = agent_trace(5)
    with Deployment("inline.yaml", tmp_path) as deployment:
        backend, collector = deployment.backend(), deployment.collector()
        deployment.send(spans)
        collector.kill()
        collector.start()
        deployment.receiver()
        eventually(lambda: backend.verdicts and len(backend.originals) >= len(spans))

    assert span_ids(backend.originals) == span_ids(spans)


def test_in_line_a_request_far_past_grpcs_default_limit_arrives_whole(tmp_path):
    spans = [replace(NO_AGENT, span_id=f"{n:016x}", attributes={"page": "x" * 1_000_000}) for n in range(1, 21)]
    with Deployment("inline.yaml", tmp_path) as deployment:
        backend = deployment.backend()
        deployment.receiver()
        deployment.collector()
        deployment.send(spans)
        eventually(lambda: len(backend.spans) >= len(spans))

    assert span_ids(backend.spans) == span_ids(spans)


def test_in_line_logs_that_jaeger_does_not_take_hold_up_no_span(tmp_path):
    spans = agent_trace(5)
    trace_id = spans[0].trace_id
    with Deployment("inline.yaml", tmp_path) as deployment:
        jaeger, receiver = deployment.jaeger(), deployment.receiver()
        deployment.collector()
        deployment.send(spans, [LogRecord(trace_id, spans[0].span_id, body="hello")])
        eventually(lambda: len(jaeger.spans(trace_id)) > len(spans))
        eventually(lambda: receiver.metric("dropped_total", signal="logs") == 1)


@pytest.mark.parametrize("encoding", ["proto", "json"])
def test_the_collectors_http_exporter_is_understood_too(encoding, tmp_path):
    spans = agent_trace(5)
    with Deployment("inline.yaml", tmp_path) as deployment:
        backend, receiver = deployment.backend(), deployment.receiver()
        deployment.collector(
            f"--set=exporters.otlp_http.endpoint={receiver.url('')}",
            f"--set=exporters.otlp_http.encoding={encoding}",
            "--set=service.pipelines.traces.exporters=[otlp_http]",
        )
        deployment.send(spans)
        eventually(lambda: backend.verdicts and len(backend.originals) >= len(spans))

    assert {span.span_id: span.attributes for span in backend.originals} == {s.span_id: s.attributes for s in spans}


def test_the_collector_gives_the_receiver_its_token(tmp_path):
    with Deployment("inline.yaml", tmp_path) as deployment:
        backend = deployment.backend()
        deployment.receiver(tokens="open-sesame")
        deployment.collector(RECEIVER_TOKEN="open-sesame")
        deployment.send([NO_AGENT])
        assert span_ids(eventually(lambda: backend.spans)) == span_ids([NO_AGENT])


def test_beside_the_backend_spans_arrive_without_the_receiver_and_the_verdict_when_it_returns(tmp_path):
    spans = agent_trace(5)
    with Deployment("beside.yaml", tmp_path) as deployment:
        backend = deployment.backend()
        deployment.collector()
        deployment.send(spans)
        eventually(lambda: len(backend.spans) == len(spans))
        receiver = deployment.receiver()
        eventually(lambda: backend.verdicts)
        assert receiver.stop() == 0

    assert span_ids(backend.originals) == span_ids(spans)


def test_tempos_address_gets_each_span_once_and_the_verdict_all_under_its_tenant(tmp_path):
    spans = agent_trace(5)
    with Deployment("tempo.yaml", tmp_path) as deployment:
        tempo, receiver = deployment.backend(), deployment.receiver()
        collector = deployment.collector(TEMPO_TENANT="1042")
        deployment.send(spans)
        eventually(lambda: tempo.verdicts)
        assert receiver.stop() == 0
        collector.stop()

    assert span_ids(tempo.originals) == span_ids(spans)
    assert len(tempo.verdicts) == 1
    assert {export.headers["x-scope-orgid"] for export in tempo.accepted} == {"1042"}


def test_tail_sampling_keeps_the_whole_failed_run_and_nothing_else(tmp_path):
    with Deployment("failed-runs.yaml", tmp_path) as deployment:
        backend, receiver = deployment.backend(), deployment.receiver("--policy", REFUND_POLICY)
        deployment.collector()
        deployment.send([NO_AGENT])
        deployment.run_example("--correct")
        others = eventually(lambda: receiver.metric("verdicts_total") and receiver.metric("received_total"))
        # The sampler decides in order of arrival, so once the failed run is through, the others have been dropped.
        eventually(lambda: receiver.metric("forwarded_total") == others)
        deployment.run_example()
        [root] = eventually(lambda: backend.verdicts)
        failed_spans = receiver.metric("received_total") - others

    assert root.attributes["trajeval.outcome"] == "fail"
    assert [span.trace_id for span in backend.spans] == [root.trace_id] * int(failed_spans)


def test_tail_sampling_keeps_a_run_that_was_released_before_its_verdict(tmp_path):
    spans, answer = agent_trace(3), threading.Event()
    with (
        ModelServer(lambda _: answer.wait(120) and judgement()) as model,
        Deployment("failed-runs.yaml", tmp_path) as deployment,
    ):
        backend = deployment.backend()
        deployment.receiver("--judge", "openai:scripted", "--judge-url", model.openai_url, max_hold_seconds=0.5)
        deployment.collector()
        deployment.send(spans)
        eventually(lambda: len(backend.originals) == len(spans))
        answer.set()
        eventually(lambda: backend.verdicts)
