"""A blocked call is known without the Guard's own record, but never from the words of a tool that ran."""

import json
from dataclasses import replace

import pytest

from otel_trajeval import PolicyDenied
from otel_trajeval.ingest import read_chat_log
from otel_trajeval.model import DECISION, SpanEvent
from tests.support.policies import checked, record
from tests.support.spans import agent, asks, chat, execute, read, said, told

POLICY = "tools: {pay: {forbidden: true}}"
DENIAL = PolicyDenied("pay", "pay.forbidden", "pay is forbidden.")
OF_ANOTHER = PolicyDenied("log", "allowed", "pay is forbidden.")
BLOCKED, STANDS = ([], ["pay was blocked by pay.forbidden: pay is forbidden."]), (["pay.forbidden"], [])


def found(trajectory):
    compliance = checked(POLICY, trajectory)
    blocked = [error.explanation for error in compliance.tool_errors if error.kind == "blocked_call"]
    return [violation.rule for violation in compliance.violations], blocked


def logged(content, **flags):
    call = {"id": "1", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": content, **flags}
    messages = [{"role": "user", "content": "Pay."}, {"role": "assistant", "tool_calls": [call]}, result]
    return read_chat_log(messages, id="run")[0]


def traced(kind, message):
    root = agent("shop", until=9)
    raised = SpanEvent(name="exception", time_ns=0, attributes={"exception.type": kind, "exception.message": message})
    return read(root, execute("pay", 1, root, {}, error=message, events=(raised,)))


@pytest.mark.parametrize("flag", [{"status": "error"}, {"is_error": True}])
@pytest.mark.parametrize("text", [str(DENIAL), f"Error: {DENIAL!r}\n Please fix your mistakes."])
def test_a_message_counts_only_with_the_applications_error_flag(text, flag):
    assert found(logged(text, **flag)) == BLOCKED
    assert found(logged(text)) == STANDS
    assert found(logged(json.dumps({"isError": True, "content": text}))) == STANDS
    assert found(logged(f"Paid. {text}", **flag)) == STANDS


def test_a_span_counts_by_the_type_of_its_exception():
    assert found(traced("otel_trajeval.guard.guard.PolicyDenied", str(DENIAL))) == BLOCKED
    assert found(traced("Exception", f"{DENIAL!r}Traceback (most recent call last)")) == BLOCKED
    assert found(traced("ValueError", str(DENIAL))) == STANDS


def test_the_denial_of_an_inner_tool_does_not_excuse_the_outer_one():
    assert found(traced("PolicyDenied", str(OF_ANOTHER))) == STANDS
    assert found(logged(str(OF_ANOTHER), status="error")) == STANDS


def test_a_rule_that_does_not_name_the_tool_is_recognised_too():
    denial = PolicyDenied("pay", "p*.forbidden", "No.")
    assert found(logged(str(denial), status="error")) == ([], ["pay was blocked by p*.forbidden: No."])


def test_a_call_that_the_guard_allowed_ran_whatever_it_raised():
    trajectory = traced("PolicyDenied", str(DENIAL))
    allowed = record(DECISION, None, trajectory.tool_steps[0].span_id, tool="pay", result="allow")
    assert found(replace(trajectory, records=(allowed,))) == STANDS


@pytest.mark.parametrize("ending", [{"result": "Paid."}, {"error": "ValueError: no"}])
def test_a_span_that_shows_the_tool_ran_outranks_a_flagged_message(ending):
    root, request, reply = agent("shop", until=9), said("user", "Pay."), asks(("1", "pay", {}))
    result = told("1", str(DENIAL))
    result["parts"][0]["is_error"] = True
    turns = chat(1, root, [request], reply), chat(5, root, [request, reply, result], said("assistant", "No."))
    assert found(read(root, *turns)) == BLOCKED
    assert found(read(root, *turns, execute("pay", 3, root, {}, id="1", **ending))) == STANDS
