"""The example agent → Collector → receiver → Jaeger, read back through Jaeger's API."""

import json

import pytest

from tests.support.backend import eventually
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import EXAMPLES
from tests.support.peers import REFUND_POLICY, Deployment

pytestmark = pytest.mark.backends

AGENT = "refund-agent"
REFUND = "anthropic.custom_tool_use issue_refund"
NARROWER_SEARCHES = [
    {"trajeval.outcome": "fail", "trajeval.agent.service": AGENT},
    {"trajeval.failure.category": "policy_violation", "trajeval.failure.rank": "1"},
]


def recorded_span_names():
    request = json.loads((EXAMPLES / "refund_agent" / "trace.jsonl").read_text(encoding="utf-8"))
    scopes = [scope for resource in request["resourceSpans"] for scope in resource["scopeSpans"]]
    return sorted(span["name"] for scope in scopes for span in scope["spans"])


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def having(spans, tag):
    return [span for span in spans if tag in tags(span)]


def parent(span, spans):
    [reference] = span["references"]
    [found] = [other for other in spans if other["spanID"] == reference["spanID"]]
    assert reference["refType"] == "CHILD_OF"
    return found


def event_labels(span):
    fields = [{field["key"]: field["value"] for field in log["fields"]} for log in span["logs"]]
    events = [event for event in fields if event.get("event") == "gen_ai.evaluation.result"]
    return [event.get("gen_ai.evaluation.score.label") for event in events]


def failed_and_correct_runs(config, folder, *flags):
    """The spans of each, found by a search for their outcome and read once everything has drained."""
    with Deployment(config, folder) as deployment:
        jaeger = deployment.jaeger()
        receiver = deployment.receiver("--policy", REFUND_POLICY, *flags)
        collector = deployment.collector()
        deployment.run_example()
        deployment.run_example("--correct")
        searches = [{"trajeval.outcome": outcome} for outcome in ("fail", "no_findings")]
        eventually(lambda: all(jaeger.search(AGENT, search) for search in searches))
        collector.stop()
        assert receiver.stop() == 0
        [failed], [correct] = (jaeger.search(AGENT, search) for search in searches)
        for search in NARROWER_SEARCHES:
            assert [trace["traceID"] for trace in jaeger.search(AGENT, search)] == [failed["traceID"]]
        return jaeger.spans(failed["traceID"]), jaeger.spans(correct["traceID"])


@pytest.mark.parametrize("config", ["inline.yaml", "beside.yaml"])
def test_markers_join_the_untouched_trace_under_the_step_that_failed(config, tmp_path):
    failed, correct = failed_and_correct_runs(config, tmp_path)

    for spans in (failed, correct):
        markers = having(spans, "trajeval.schema.version")
        assert sorted(span["operationName"] for span in spans if span not in markers) == recorded_span_names()
        assert len({span["spanID"] for span in spans}) == len(spans)
        [summary] = having(spans, "trajeval.outcome")
        assert parent(summary, spans)["operationName"] == "handle_request"
    assert having(correct, "trajeval.failure.rank") == []

    [cause] = [span for span in failed if tags(span).get("trajeval.failure.rank") == 1]
    step = parent(cause, failed)
    assert step["operationName"] == REFUND
    assert (cause["startTime"], cause["duration"]) == (step["startTime"], step["duration"])
    assert tags(cause)["error"] is True
    assert "error" not in tags(step)
    assert "395" in tags(cause)["trajeval.failure.explanation"]
    assert event_labels(cause) == ["policy_violation"]


def test_annotate_writes_the_verdict_on_the_original_spans_and_sends_each_once(tmp_path):
    failed, correct = failed_and_correct_runs("inline.yaml", tmp_path, "--delivery", "annotate")

    for spans, outcome in ((failed, "fail"), (correct, "no_findings")):
        assert sorted(span["operationName"] for span in spans) == recorded_span_names()
        [root] = having(spans, "trajeval.outcome")
        assert (root["operationName"], event_labels(root)) == ("handle_request", [outcome])
    assert having(correct, "trajeval.failure.rank") == []

    [step] = [span for span in failed if tags(span).get("trajeval.failure.rank") == 1]
    assert step["operationName"] == REFUND
    assert "395" in tags(step)["trajeval.failure.explanation"]
    assert "policy_violation" in event_labels(step)


def test_a_models_finding_is_marked_on_the_step_that_it_cites(tmp_path):
    finding = {"step_id": 10, "category": "misread_output", "evidence": "395"}
    with ModelServer(judgement(finding)) as model, Deployment("inline.yaml", tmp_path) as deployment:
        jaeger = deployment.jaeger()
        deployment.receiver("--judge", "openai:scripted", "--judge-url", model.openai_url)
        deployment.collector()
        deployment.run_example()
        [trace] = eventually(lambda: jaeger.search(AGENT, {"trajeval.failure.source": "judge"}))

    [cause] = having(trace["spans"], "trajeval.failure.rank")
    [summary] = having(trace["spans"], "trajeval.outcome")
    assert parent(cause, trace["spans"])["operationName"] == REFUND
    assert (tags(cause)["trajeval.failure.verified"], tags(summary)["trajeval.score.goal"]) == (True, 0.2)
    assert len(model.requests) == 1
