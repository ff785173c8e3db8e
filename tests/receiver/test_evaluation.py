import gzip
import json
import re
import threading
from dataclasses import replace

import pytest

from benchmarks.workload import agent_trace
from otel_trajeval.model import LogRecord, Origin, Span
from otel_trajeval.model import span as names
from otel_trajeval.otlp import LOGS, logs_to_proto, spans_to_proto
from otel_trajeval.settings import Settings
from otel_trajeval.sources import read_files
from tests.support.backend import eventually
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import EXAMPLES, FIXTURES
from tests.support.receiver import Receiver, ids
from tests.support.verdicts import stored_trajectories

TROUBLE = """
import os, time

def check(run):
    if run.service == "crashes":
        os._exit(1)
    if run.service == "hangs":
        time.sleep(600)
"""
SLOW_CHECK = """
import os, time

def check(run):
    if run.service == "crashes":
        os._exit(1)
    time.sleep(0.5)
    with open({log!r}, "a") as log:
        print(run.id, file=log)
"""
TROUBLE_IN_READING = """
import os, time
from otel_trajeval import Content, Dialect, register_dialect

def read(source, kind):
    service = source.span.origin.resource["service.name"]
    if service == "crashes":
        os._exit(1)
    if service == "hangs":
        time.sleep(600)
    return Content()

register_dialect(Dialect("trouble", lambda attributes: "model" if "gen_ai.request.model" in attributes else None, read))

def check(run):
    pass
"""


def example_spans():
    [run] = read_files([EXAMPLES / "refund_agent" / "trace.jsonl"], Settings(), on_error=print, on_warning=print)
    return list(run.spans)


def from_service(name, spans):
    origin = Origin(resource={"service.name": name})
    return [replace(span, origin=origin) for span in spans]


def outcomes(backend):
    return {span.attributes[names.AGENT_SERVICE]: span.attributes[names.OUTCOME] for span in backend.verdicts}


def test_annotate_sends_each_span_once_with_the_verdict_on_it_and_does_not_hold_the_rest(tmp_path, backend):
    spans = example_spans()
    [root] = [span for span in spans if span.parent_id is None]
    rootless, line = Span("1" * 32, "1" * 16, "2" * 16, "SELECT"), LogRecord(root.trace_id, "", "gen_ai.note", body="")
    request = spans_to_proto(span for span in spans if span is not root)
    for span in request.resource_spans[0].scope_spans[0].spans:
        span.MergeFromString(b"\xfa\x7f\x06future")
    with Receiver(tmp_path, "--forward", backend.grpc_url, "--delivery", "annotate") as receiver:
        receiver.call(request.SerializeToString())
        receiver.call(logs_to_proto([line]).SerializeToString(), LOGS)
        receiver.send([rootless])
        eventually(lambda: backend.spans and backend.logs)
        assert backend.spans == [rootless]
        receiver.send([root])
        eventually(lambda: len(backend.spans) > len(spans))
    assert (ids(backend.spans), ids(backend.verdicts)) == (ids([*spans, rootless]), ids([root]))
    [blamed] = [span for span in backend.spans if span.attributes.get(names.FAILURE_RANK) == 1]
    [before] = [span for span in spans if span.name.endswith("issue_refund")]
    assert blamed.attributes.items() > before.attributes.items()
    assert replace(blamed, attributes=before.attributes, events=blamed.events[:-1]) == before
    sent = b"".join(export.request.SerializeToString() for export in backend.accepted)
    assert sent.count(b"\x06future") == request.SerializeToString().count(b"\x06future")


def test_a_slow_judge_holds_up_neither_spans_nor_other_services_and_its_verdicts_follow_as_markers(tmp_path, backend):
    answer = threading.Event()
    slow = [span for seed in range(80) for span in from_service("slow", agent_trace(1, seed=seed))]
    with ModelServer(lambda _: answer.wait(170) and judgement()) as model:
        services = json.dumps({"slow": {"judge": "openai:scripted", "judge_url": model.openai_url}})
        flags = ("--forward", backend.grpc_url, "--delivery", "annotate")
        with Receiver(tmp_path, *flags, services=services, max_hold_seconds=0.5) as receiver:
            receiver.send(slow)
            eventually(lambda: ids(backend.spans) == ids(slow))
            receiver.send(from_service("quick", agent_trace(1, seed=99)))
            eventually(lambda: outcomes(backend) == {"quick": "no_findings"})
            answer.set()
            eventually(lambda: receiver.metric("spool_bytes") == 0)
            assert receiver.metric("judge_tokens_total", direction="input") == 80_000
            assert receiver.metric("score_count", service="slow", dimension="goal") == 80
    assert (len(model.requests), len(backend.verdicts), outcomes(backend)["slow"]) == (80, 81, "pass")
    assert len(backend.originals) == len(slow) + 2


@pytest.mark.parametrize("trouble", [TROUBLE, TROUBLE_IN_READING], ids=["checking", "reading"])
def test_a_run_that_crashes_or_hangs_a_worker_is_not_evaluated_and_the_others_are(trouble, tmp_path, backend):
    (tmp_path / "trouble.py").write_text(trouble)
    (tmp_path / "policy.yaml").write_text("python: [trouble.py:check]")
    services = ("crashes", "hangs", "sound")
    spans = [span for seed, name in enumerate(services) for span in from_service(name, agent_trace(1, seed=seed))]
    flags = ("--forward", backend.grpc_url, "--policy", tmp_path / "policy.yaml", "--store", tmp_path / "store")
    with Receiver(tmp_path, *flags, workers=2, worker_timeout_seconds=5) as receiver:
        receiver.send(spans)
        eventually(lambda: receiver.metric("spool_bytes") == 0)
        assert [receiver.metric("worker_failures_total", cause=cause) for cause in ("crash", "timeout")] == [1, 1]
    assert outcomes(backend) == {"crashes": "not_evaluated", "hangs": "not_evaluated", "sound": "no_findings"}
    assert ids(backend.originals) == ids(spans)
    assert len(list(stored_trajectories(tmp_path / "store", Settings()))) == 3


def test_runs_that_close_together_are_checked_once_though_checks_are_slow_and_one_crashes(tmp_path, backend):
    (tmp_path / "slow.py").write_text(SLOW_CHECK.format(log=str(tmp_path / "checked")))
    (tmp_path / "policy.yaml").write_text("python: [slow.py:check]")
    traces = [from_service(f"sound-{seed}", agent_trace(1, seed=seed)) for seed in range(12)]
    crashing = from_service("crashes", agent_trace(1, seed=99))
    flags = ("--forward", backend.grpc_url, "--policy", tmp_path / "policy.yaml")
    with Receiver(tmp_path, *flags, worker_timeout_seconds=5) as receiver:
        receiver.send([span for trace in (traces[0], crashing, *traces[1:]) for span in trace])
        eventually(lambda: receiver.metric("spool_bytes") == 0)
    assert sorted(span.attributes[names.OUTCOME] for span in backend.verdicts) == [
        *["no_findings"] * 12,
        "not_evaluated",
    ]
    assert sorted((tmp_path / "checked").read_text().split()) == sorted(trace[0].trace_id for trace in traces)


def test_a_worker_that_starts_after_the_policy_was_edited_uses_the_one_from_start_up(tmp_path, backend):
    (policy := tmp_path / "policy.yaml").write_text("required: [never_called]")
    with Receiver(tmp_path, "--forward", backend.grpc_url, "--policy", policy) as receiver:
        # The first worker starts with the first run.
        policy.write_text("budget: {tool_calls: 100}")
        receiver.send(agent_trace(9))
        [verdict] = eventually(lambda: backend.verdicts)
    assert verdict.attributes[names.OUTCOME] == "fail"


def test_with_no_backend_it_joins_log_records_stores_the_verdict_and_logs_a_line_with_no_content(tmp_path):
    capture = FIXTURES / "captures" / "otel_openai_logs"
    with Receiver(tmp_path, root_grace_seconds=1) as receiver:
        for kind in ("logs", "traces"):
            for body in gzip.decompress((capture / f"{kind}.jsonl.gz").read_bytes()).splitlines():
                assert receiver.post(body, f"/v1/{kind}", Content_Type="application/json").ok
        eventually(lambda: receiver.log.count("\n") == 2)
        assert receiver.stop() == 0
    [run] = stored_trajectories(receiver.data_dir / "store", Settings())
    [refund] = [step for step in run.steps if step.name == "issue_refund"]
    [line] = receiver.log.splitlines()[1:]
    assert re.fullmatch(f"trajeval: trace {run.id}: fail at step {refund.step_id}, [a-z_]+", line)


def test_the_log_shows_the_first_verdict_and_says_once_how_to_capture_content(tmp_path, backend):
    bare = {"gen_ai.operation.name": "chat"}
    spans = [replace(span, attributes=bare) for seed in range(3) for span in agent_trace(1, seed=seed)]
    with Receiver(tmp_path, "--forward", backend.grpc_url, root_grace_seconds=1) as receiver:
        receiver.send(spans)
        eventually(lambda: len(backend.verdicts) == 3)
        assert receiver.stop() == 0
    assert receiver.log.count("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") == 1
    assert receiver.log.count(": not_evaluated") == 1


def test_a_root_that_comes_before_its_calls_is_not_taken_for_capture_being_off(tmp_path, backend):
    [root] = [span for span in agent_trace(1, seed=1) if span.parent_id is None]
    with Receiver(tmp_path, "--forward", backend.grpc_url, root_grace_seconds=1) as receiver:
        receiver.send([replace(root, attributes={"gen_ai.operation.name": "invoke_agent"})])
        eventually(lambda: backend.verdicts)
        assert receiver.stop() == 0
    assert "No message content" not in receiver.log


def test_the_log_says_once_that_traces_which_come_with_a_verdict_are_not_evaluated(tmp_path, backend):
    with Receiver(tmp_path, "--forward", backend.grpc_url, root_grace_seconds=1) as receiver:
        for seed in range(2):
            first, *rest = agent_trace(1, seed=seed)
            receiver.send([replace(first, attributes={**first.attributes, names.OUTCOME: "no_findings"}), *rest])
        eventually(lambda: receiver.metric("skipped_traces_total", reason="has_verdict") == 2)
        assert receiver.stop() == 0
    assert receiver.log.count("receiver=") == 1


def test_a_conversation_is_one_run_and_beside_a_backend_only_its_markers_are_sent(tmp_path, backend):
    turns = [
        [
            replace(span, attributes={**span.attributes, "gen_ai.conversation.id": "c1"})
            for span in agent_trace(1, seed=n)
        ]
        for n in range(2)
    ]
    flags = ("--forward", backend.grpc_url, "--emit", "verdicts", "--group-by", "conversation")
    with Receiver(tmp_path, *flags, conversation_idle_seconds=1) as receiver:
        receiver.send(turns[0] + turns[1])
        eventually(lambda: receiver.metric("spool_bytes") == 0)
        assert receiver.metric("closed_traces_total") == 2
    assert (len(backend.verdicts), backend.originals) == (1, [])
