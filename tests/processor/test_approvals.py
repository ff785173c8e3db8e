"""An approval counts once in its conversation, wherever it was recorded and whenever its trace closes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider

from otel_trajeval import Guard, PolicyDenied, record_approval
from tests.support.backend import eventually
from tests.support.tracing import App, agent_span, chat, workers

REFUND = {"order_id": "A-1", "amount": 5}
CONVERSATION = {"gen_ai.conversation.id": "c-1"}
AGENT = {"gen_ai.operation.name": "invoke_agent"}


@pytest.fixture
def policy(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("tools:\n  issue_refund: {approval: {by: [kim]}}")
    return path


def approve(span):
    with trace.use_span(span):
        record_approval("issue_refund", REFUND, approver="kim")
    return span


def refund(app, context=None, conversation=CONVERSATION, tool=lambda **arguments: None):
    """Run an agent that issues the refund, and return the id of its trace."""
    call = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "issue_refund",
        "gen_ai.tool.call.arguments": json.dumps(REFUND),
        "gen_ai.tool.call.result": "Refunded.",
    }
    with agent_span(app.tracer, context) as root:
        root.set_attributes(conversation)
        with app.tracer.start_as_current_span("execute_tool", attributes=call):
            tool(**REFUND)
        chat(app.tracer, "Refund $5 on A-1.", "It is refunded.")
    return trace.format_trace_id(root.context.trace_id)


def broken(app, trace_id):
    """The rules that each verdict on a trace finds broken, once all that has ended is evaluated."""
    app.flush()
    return [[each.rule for each in verdict.violations] for verdict in app.verdicts if verdict.trace_id == trace_id]


def fill_buffer(app, *spans):
    """End more than a buffer of 1 MiB can take, and then the given spans, before the processor can make room."""
    uploads = [app.tracer.start_span("upload", attributes={"body": "x" * (4 << 20)}) for _ in range(3)]
    for span in (*uploads, *spans):
        span.end()


UNAPPROVED = ["issue_refund.approval"]


@pytest.mark.parametrize("evaluate_in", ["process", "thread"])
def test_an_approval_in_a_trace_with_no_agent_counts_once_and_only_in_its_conversation(policy, evaluate_in):
    with App(policy=policy, evaluate_in=evaluate_in) as app:
        approve(app.tracer.start_span("POST /approve", attributes=CONVERSATION)).end()
        runs = [refund(app, conversation={"gen_ai.conversation.id": "c-2"}), refund(app), refund(app)]
        assert [broken(app, run) for run in runs] == [[UNAPPROVED], [[]], [UNAPPROVED]]
    assert len(app.verdicts) == 3


@pytest.mark.parametrize("conversation", [{}, CONVERSATION], ids=["named only to the Guard", "named on the spans"])
def test_an_approval_that_the_guard_carries_to_another_trace_counts_there_and_only_once(policy, conversation):
    guard = Guard(policy)
    tool = guard.tool(lambda **arguments: "Refunded.", name="issue_refund")
    with App(policy=policy) as app, guard.run("c-1"):
        approve(app.tracer.start_span("POST /approve", attributes=conversation)).end()
        assert broken(app, refund(app, conversation=conversation, tool=tool)) == [[]]
        assert broken(app, refund(app, conversation=conversation)) == [UNAPPROVED]
        with pytest.raises(PolicyDenied, match="used already"):
            refund(app, conversation=conversation, tool=tool)


@pytest.mark.parametrize("where", ["the open root", "an open child", "an ended child"])
def test_an_approval_counts_while_its_trace_is_still_open(policy, where):
    with App(policy=policy) as app:
        root = app.tracer.start_span("invoke_agent", attributes=AGENT | CONVERSATION)
        child = app.tracer.start_span("ask", trace.set_span_in_context(root))
        approve(root if where == "the open root" else child)
        if where == "an ended child":
            child.end()
            del child
            app.flush()
        assert broken(app, refund(app)) == [[]]
        root.end()
        assert broken(app, refund(app)) == [UNAPPROVED]


def test_a_run_is_cleared_when_an_earlier_approval_turns_out_to_be_of_its_conversation(policy):
    with App(policy=policy) as app:
        approval = approve(app.tracer.start_span("POST /approve"))
        run = refund(app)
        assert broken(app, run) == [UNAPPROVED]
        approval.set_attributes(CONVERSATION)
        approval.end()
        assert broken(app, run) == [UNAPPROVED, []]
    assert [verdict.revision for verdict in app.verdicts] == [1, 2]


def test_an_approval_given_after_the_call_does_not_clear_it(policy):
    with App(policy=policy) as app:
        run = refund(app)
        app.flush()
        approve(app.tracer.start_span("POST /approve", attributes=CONVERSATION)).end()
        assert broken(app, run) == [UNAPPROVED]


@pytest.mark.parametrize("conversation", [CONVERSATION, {}], ids=["in a conversation", "alone"])
def test_an_approval_on_a_plain_span_counts_for_an_agent_that_starts_after_it_has_closed(policy, conversation):
    with App(policy=policy, root_grace_seconds=0.1) as app:
        request = approve(app.tracer.start_span("POST /refund"))
        request.end()
        app.flush()
        run = refund(app, trace.set_span_in_context(request, Context()), conversation)
        eventually(lambda: app.verdicts)
        assert broken(app, run) == [[]]
        assert not app.verdicts[-1].unchecked


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")
def test_approvals_and_their_uses_outlive_the_worker(policy):
    def kill_worker():
        [worker] = workers()
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not workers())

    with App(policy=policy, evaluate_in="process") as app:
        with agent_span(app.tracer) as root:
            approve(root).set_attributes(CONVERSATION)
            chat(app.tracer)
        eventually(lambda: app.verdicts)
        kill_worker()
        first = refund(app)
        eventually(lambda: len(app.verdicts) == 2)
        kill_worker()
        assert [broken(app, run) for run in (first, refund(app))] == [[[]], [UNAPPROVED]]


@pytest.mark.parametrize("where", ["the root", "a child"])
def test_an_approval_counts_although_a_full_buffer_dropped_its_span(policy, where, caplog):
    with App(policy=policy, max_buffer_bytes=1 << 20) as app:
        root = app.tracer.start_span("POST /approve", attributes=CONVERSATION)
        child = app.tracer.start_span("ask", trace.set_span_in_context(root))
        [event] = approve(TracerProvider().get_tracer("other").start_span("approve")).events
        (root if where == "the root" else child).add_event(event.name, event.attributes)
        app.flush()
        fill_buffer(app, child, root)
        del root, child
        app.flush()
        assert "left out of evaluation" in caplog.text
        assert broken(app, refund(app)) == [[]]


APPROVER = """
import sys
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from otel_trajeval import TrajectoryProcessor, record_approval

provider = TracerProvider()
provider.add_span_processor(TrajectoryProcessor(InMemorySpanExporter(), policy=sys.argv[1]))
with provider.get_tracer("shop").start_as_current_span("POST /approve", attributes={"gen_ai.conversation.id": "c-1"}):
    record_approval("issue_refund", {"order_id": "A-1", "amount": 5}, approver="kim")
"""


@pytest.mark.parametrize("evaluate_in", ["process", "thread"])
def test_an_approval_from_another_process_counts_once_with_no_setting(policy, evaluate_in):
    subprocess.run([sys.executable, "-c", APPROVER, policy], check=True)
    with App(policy=policy, evaluate_in=evaluate_in) as app:
        runs = [refund(app), refund(app)]
        eventually(lambda: len(app.verdicts) == 2)
        assert [broken(app, run) for run in runs] == [[[]], [UNAPPROVED]]


def test_another_processors_approval_counts_while_its_span_is_open(policy):
    with App(policy=policy) as front, App(policy=policy) as back:
        request = approve(front.tracer.start_span("POST /approve", attributes=CONVERSATION))
        front.flush()
        assert broken(back, refund(back)) == [[]]
        request.end()


def test_a_run_is_cleared_by_an_approval_that_another_processor_logs_later_even_if_its_first_did_not_help(policy):
    with App(policy=policy) as front, App(policy=policy) as back:
        spans = [front.tracer.start_span("POST /approve") for _ in range(2)]
        with trace.use_span(spans[0]):
            record_approval("issue_refund", {"order_id": "B-2"}, approver="kim")
        approve(spans[1])
        run = refund(back)
        for span in spans:
            assert broken(back, run) == [UNAPPROVED]
            span.set_attributes(CONVERSATION)
            span.end()
            front.flush()
        eventually(lambda: len(back.verdicts) == 2)
        assert broken(back, run) == [UNAPPROVED, []]


def test_a_late_approval_leaves_the_rule_unchecked_if_the_blamed_runs_spans_are_gone(policy):
    with App(policy=policy, max_buffer_bytes=1 << 20) as app:
        approval = approve(app.tracer.start_span("POST /approve"))
        run = refund(app)
        app.flush()
        fill_buffer(app)
        app.flush()
        approval.set_attributes(CONVERSATION)
        approval.end()
        assert broken(app, run) == [UNAPPROVED, []]
    assert app.verdicts[-1].outcome == "not_evaluated"


def test_with_nowhere_to_share_approvals_a_call_in_a_conversation_is_unchecked_and_not_blamed(policy, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(policy))  # a file, so that no folder can be made in it
    with App(policy=policy, evaluate_in="process") as app:
        approve(app.tracer.start_span("POST /approve", attributes=CONVERSATION)).end()
        refund(app), refund(app), refund(app, conversation={})
    assert [verdict.outcome for verdict in app.verdicts] == ["no_findings", "not_evaluated", "fail"]


def test_a_policy_that_needs_no_approval_writes_no_file(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("tools: {issue_refund: {forbidden: true}}")
    with App(policy=policy) as app:
        approve(app.tracer.start_span("POST /approve", attributes=CONVERSATION)).end()
        refund(app)
    assert app.verdicts
    assert not list(Path(os.environ["XDG_STATE_HOME"]).iterdir())
