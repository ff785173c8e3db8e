import pytest

from otel_trajeval.model import Step, ToolDefinition
from otel_trajeval.signals import Profile, load_profile, mark, reports_failure, tool_effect
from tests.support.runs import llm, run, tool, user

TRACE = 'Traceback (most recent call last):\n  File "a.py", line 3, in f\n    x()\nKeyError: 4'


def marked(step, profile=None):
    return mark(run(step), load_profile(profile)).steps[0]


@pytest.mark.parametrize(
    "result",
    [
        "order service timed out after 30s",
        "Error: Function failed.",
        "An error occurred while running the tool. Please try again.",
        "TimeoutError('no answer')",
        {"error": "no such order"},
        {"id": 4, "success": False},
        {"content": [{"type": "text", "text": "no"}], "isError": True},
        "{'error': 'boom'}",
        {"data": {"rows": [[1], {"a": "}"}]}, "success": False, "meta": {}},
        {"data": {"order": None}, "errors": [{"message": "no"}]},
        {"note": 'see "[1]"', "status": "error"},
        "{'data': ['it\\'s ]'], 'ok': False}",
        {"output": ["x"], "exit_code": 2, "files": []},
        f"loading\n{TRACE}",
        "TypeError: x is undefined\n    at run (file:///app.js:3:1)",
        "building\nExit code: 2",
        "HTTP 502",
        "错误：订单不存在",
        "订单服务请求超时",
    ],
)
def test_a_failure_that_shows_only_in_the_result_is_an_error(result):
    step = marked(tool("lookup_order", {}, result))
    assert step.status == "error"
    assert step.matches[0].quote and step.matches[0].quote in step.output


@pytest.mark.parametrize(
    "step",
    [
        user("Error: my card was declined"),
        llm("The order service timed out, so I will try again."),
        llm(f"I saw this:\n```\n{TRACE}\n```"),
        tool("get_order", {}, {"error": None, "errors": [], "total": 3}),
        tool("get_order", {}, {"history": [{"error": "declined"}], "status": "paid"}),
        tool("get_order", {}, {"a": [], "last": {"b": {}, "success": False}, "note": ', "ok": false'}),
        tool("get_order", {}, {"items": [], "error": "none"}),
        tool("get_ticket", {}, {"subject": "Login timed out"}),
        tool("web_search", {}, f"How to fix KeyError - Forum\n{TRACE}"),
        tool("fetch", {}, "Error handling in Python\nA request that timed out raises TimeoutError."),
        tool("help", {}, "If the request timed out, try again."),
        tool("run_tests", {}, "12 passed, 0 failed"),
        Step(0, "retrieval", output="Error: E42 means that the filter is blocked."),
    ],
)
def test_talk_of_an_error_is_not_an_error(step):
    assert marked(step).status == "ok"


def test_a_field_far_into_a_result_is_the_one_quoted():
    step = marked(tool("pay", {}, {"rows": [{"n": n} for n in range(200)], "error": "card expired"}))
    assert "card expired" in step.matches[0].quote


def test_a_warning_rule_does_not_lower_the_spans_own_error():
    assert marked(tool("search", {}, "No results found", status="error")).status == "error"


def test_marking_again_replaces_the_rules_marks_and_keeps_the_spans():
    once = mark(run(tool("a", {}, "Error: x"), tool("b", {}, "Error: x", status="error")), load_profile(None))

    assert mark(once, load_profile(None)) == once
    assert [step.status for step in mark(once, Profile([])).steps] == ["ok", "error"]


@pytest.mark.parametrize(
    ("profile", "step", "status", "rule"),
    [
        ("retail", tool("pay", {}, "Insufficient gift card balance"), "error", "payment_refused"),
        ("retail", tool("find_user", {}, "Error: user not found"), "warning", "unknown_customer"),
        ("web-research", tool("open", {}, "Big news\nSubscribe to continue reading"), "warning", "paywall"),
        ("web-research", tool("open", {}, "Error: x"), "error", "error_result"),
    ],
)
def test_shipped_profiles_add_to_the_default(profile, step, status, rule):
    step = marked(step, profile)
    assert (step.status, step.matches[0].rule) == (status, rule)


@pytest.mark.parametrize("name", ["issue_refund", "cancelOrder", "github.create_issue", "set_status", "取消订单"])
def test_a_verb_that_changes_something_is_a_write(name):
    assert tool_effect(name, None) == "write"


@pytest.mark.parametrize("name", ["get_refund", "refund_policy", "transfer_to_billing", "think", "weather", "查询退款"])
def test_other_tools_read(name):
    assert tool_effect(name, None) == "read"


def test_a_policy_outranks_annotations_and_they_outrank_the_verb():
    tools = [ToolDefinition(name, annotations={"readOnlyHint": True}) for name in ("send_a", "send_b")]
    trajectory = run(tool("send_a"), tool("send_b"), tools=tuple(tools))
    steps = mark(trajectory, load_profile(None), {"send_b": "write"}.get).steps
    assert [step.effect for step in steps] == ["read", "write"]


@pytest.mark.parametrize(
    ("write", "read"),
    [
        ("turn_off", "turn_count"),
        ("scale_deployment", "scale_reading"),
        ("lock_door", "lock_state"),
        ("arm_alarm", "arm_pose"),
    ],
)
def test_a_verb_that_is_also_a_noun_writes_only_in_a_known_phrase(write, read):
    assert (tool_effect(write), tool_effect(read)) == ("write", "read")


@pytest.mark.parametrize(
    ("name", "fields", "status"),
    [
        ("get_job", {"name": "etl"}, "warning"),
        ("get_job", {"name": "etl", "success": False}, "error"),
        ("get_job", {}, "error"),
        ("get_balance", {"account": "etl"}, "error"),
        ("run_job", {"name": "etl"}, "error"),
        ("verify_job", {"name": "etl"}, "error"),
    ],
)
def test_a_failed_record_that_was_asked_for_is_neither_an_error_nor_a_sure_success(name, fields, status):
    step = marked(tool(name, {"name": "etl"}, {"error": "timed out", "status": "failed", **fields}))
    assert step.status == status
    assert status == "error" or reports_failure(step)


@pytest.mark.parametrize(
    ("name", "status"),
    [("get_ticket", "ok"), ("pd.incidents.list", "ok"), ("create_ticket", "error"), ("create_incident", "error")],
)
def test_an_error_field_is_a_tickets_own_only_when_the_ticket_is_read(name, status):
    assert marked(tool(name, {}, {"error": "queue unavailable"})).status == status
