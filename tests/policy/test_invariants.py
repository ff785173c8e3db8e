"""Each kind of rule: a violation, another valid route, and missing evidence."""

from dataclasses import replace

import pytest

from otel_trajeval.model import CANCELLATION, STATE, StateDifference, Step, ToolDefinition
from tests.support.policies import SKETCH, answer, approval, checked, during, record, write_policy
from tests.support.runs import llm, run, tool, user

LOOKUP, POLICY = tool("lookup_order", {"order_id": "A"}, {"total": 40}), tool("get_policy", {}, "30 days")
REFUND = tool("issue_refund", {"order_id": "A", "amount": 40}, "done")
# A lost call may have broken any rule, so the verdict names them all.
EVERY_RULE_UNCHECKED = (
    "tools?", "schema?", "cancellation?", "delete_account.forbidden?",
    "issue_refund.after?", "issue_refund.arguments.amount?",
)  # fmt: skip
HIDDEN = {"redactions": {"email": 1}}


def lost(step, side="input"):
    return replace(step, **{side: "", f"{side}_lost": True})


def test_a_forbidden_tool_is_a_violation_even_with_no_content():
    assert answer(SKETCH, run(lost(tool("delete_account")), coverage="structure_only")) == [
        "delete_account.forbidden@1"
    ]
    assert answer(SKETCH, run(tool("close_ticket"))) == []
    incomplete = answer(SKETCH, run(tool("close_ticket"), steps_lost=True))
    assert sorted(incomplete) == sorted(EVERY_RULE_UNCHECKED)


def test_only_allowed_tools_may_be_called():
    policy = "allowed: [get_*, a|b]"
    assert answer(policy, run(tool("get_x"), tool("b"), tool("forget_x"))) == ["allowed@3"]
    assert answer(policy, run(tool(""))) == answer(SKETCH, run(tool(""))) == ["tools?"]


def test_a_condition_on_the_run_is_checked_when_it_ends():
    policy = """conditions: {logged: "!called('issue_refund') || called('log')"}"""
    assert answer(policy, run(REFUND, llm("Done"))) == ["conditions.logged@2"]
    assert answer(policy, run(REFUND, tool("log"), llm("Done"))) == answer(policy, run(LOOKUP, llm("No"))) == []
    assert "conditions.logged?" in answer(policy, run(REFUND, tool("log"), llm("Done"), steps_lost=True))


def test_any_of_several_tools_meets_a_required_call():
    policy = "required: [search|lookup_*]"
    assert answer(policy, run(LOOKUP)) == answer(policy, run(llm("Hi"), earlier=[tool("search")])) == []
    assert answer(policy, run(tool("search", status="error"), llm("Done"))) == ["required.search|lookup_*@2"]
    assert answer(policy, run(llm("Done"), steps_lost=True)) == ["required.search|lookup_*?", "cancellation?"]
    assert answer(policy, run(lost(LOOKUP, "output"))) == ["required.search|lookup_*?"]


@pytest.mark.parametrize("steps", [(LOOKUP, POLICY), (POLICY, tool("other"), LOOKUP)])
def test_every_valid_order_is_accepted(steps):
    assert answer(SKETCH, run(*steps, REFUND)) == []
    assert answer(SKETCH, run(REFUND, earlier=steps)) == []


def test_a_prerequisite_must_have_succeeded():
    assert answer(SKETCH, run(LOOKUP, REFUND, POLICY)) == ["issue_refund.after@2"]
    [violation] = checked(SKETCH, run(LOOKUP, replace(POLICY, status="error"), REFUND)).violations
    assert (violation.step_ids, violation.tool_error, violation.event_ids) == ((3, 2), "ignored_error", (5, 6, 3, 4))


def test_order_is_unchecked_where_steps_or_results_are_missing():
    assert sorted(answer(SKETCH, run(LOOKUP, REFUND, steps_lost=True))) == sorted(EVERY_RULE_UNCHECKED)
    assert answer(SKETCH, run(LOOKUP, lost(POLICY, "output"), REFUND)) == ["issue_refund.after?"]


def test_overlapping_calls_are_unordered():
    first = [replace(LOOKUP, **during(1, 3)), replace(POLICY, **during(2, 4))]
    assert answer(SKETCH, run(*first, replace(REFUND, **during(4, 5)))) == []
    assert answer(SKETCH, run(*first, replace(REFUND, **during(3.5, 5)))) == ["issue_refund.after@3"]
    together = [replace(step, requested_by=2) for step in (POLICY, REFUND)]
    assert answer(SKETCH, run(LOOKUP, llm(), *together)) == ["issue_refund.after@4"]


def test_earlier_turns_and_paused_calls_are_not_blamed():
    assert answer(SKETCH, run(replace(REFUND, paused=True), earlier=[tool("delete_account"), REFUND])) == []


def test_a_tool_does_not_wait_for_itself_under_a_pattern():
    policy = "tools: {'*': {after: [login]}}"
    assert answer(policy, run(tool("a"), tool("login"), tool("a"))) == ["*.after@1"]


@pytest.mark.parametrize("amount", [100.01, "395", "all", None, float("nan"), [395]])
def test_a_bound_is_not_escaped_by_another_type(amount):
    assert answer(SKETCH, run(LOOKUP, POLICY, tool("issue_refund", {"amount": amount}))) == [
        "issue_refund.arguments.amount@3"
    ]


def test_a_range_holds_at_its_edge_and_needs_the_true_value():
    assert answer(SKETCH, run(LOOKUP, POLICY, tool("issue_refund", {"amount": "100"}))) == []
    for step, fields in [(lost(REFUND), {}), (tool("issue_refund", {"amount": "[card:0123abcd]"}), HIDDEN)]:
        assert answer(SKETCH, run(LOOKUP, POLICY, step, **fields)) == ["issue_refund.arguments.amount?"]


def test_arguments_must_fit_the_tools_schema_unless_the_tool_refused_them():
    policy, tools = "tools: {a: {}}", (ToolDefinition("a", parameters={"required": ["id"]}),)
    assert answer(policy, run(tool("a", {"id": 1}), tool("a"), tools=tools)) == ["schema@2"]
    assert answer(policy, run(lost(tool("a")), tools=tools)) == ["schema?"]
    refused = checked(policy, run(tool("a", status="error"), tools=tools))
    assert (refused.violations, [error.kind for error in refused.tool_errors]) == ((), ["invalid_argument"])


TOTAL = """
tools:
  issue_refund:
    conditions:
      total: "args.amount <= result('lookup_order', {order_id: args.order_id}).total"
"""


def test_a_refund_is_held_to_that_orders_total():
    other = tool("lookup_order", {"order_id": "B"}, {"total": 900})
    assert answer(TOTAL, run(LOOKUP, other, REFUND)) == []
    [violation] = checked(TOTAL, run(LOOKUP, other, tool("issue_refund", {"order_id": "A", "amount": 41}))).violations
    assert violation.explanation.endswith("is false, since args.amount was 41 and total was 40.")


@pytest.mark.parametrize(
    "lookup",
    [
        tool("lookup_order", {"order_id": "B"}, {"total": 900}),
        tool("lookup_order", {"order_id": "A"}, {"sum": 900}),
        tool("lookup_order", {"order_id": "A"}, {"total": "many"}),
        lost(LOOKUP),
        lost(LOOKUP, "output"),
    ],
)
def test_a_condition_without_its_evidence_does_not_pass(lookup):
    assert answer(TOTAL, run(lookup, REFUND)) == ["issue_refund.conditions.total?"]


def test_an_absent_or_hidden_value_is_not_unequal():
    policy = """tools: {send: {conditions: {outside: "args.to != 'boss@example.com'"}}}"""
    assert answer(policy, run(tool("send"))) == ["send.conditions.outside?"]
    assert answer(policy, run(tool("send", {"to": "[email:0123abcd]"}), **HIDDEN)) == ["send.conditions.outside?"]
    assert answer("tools: {send: {conditions: {alone: 'args.cc == `null`'}}}", run(tool("send"))) == []


def test_a_grounded_argument_comes_from_the_user_or_a_result():
    policy, call = "tools: {ship: {grounded: ['*_id']}}", tool("ship", {"order_id": "A-1042", "note": "Z-99"})
    found = tool("find", {}, {"id": "A-1042"})
    assert answer(policy, run(user("Ship A-1042"), call)) == answer(policy, run(user("Ship"), found, call)) == []
    assert answer(policy, run(user("Ship"), llm("It is A-1042."), call)) == ["ship.grounded@3"]
    assert answer(policy, run(user("Ship"), lost(found, "output"), call)) == ["ship.grounded?"]


APPROVED = "tools: {pay: {approval: {by: [alice, 'lead:*']}}}"
ARGUMENTS = {"to": "bob", "amount": 5}
PAY = tool("pay", ARGUMENTS, **during(10, 11))


@pytest.mark.parametrize(
    "granted",
    [
        approval("pay", {"amount": 5.0, "to": "bob"}),
        approval("pay", ARGUMENTS, by="lead:kim"),
        approval("pay", ARGUMENTS, at=10.5, span_id=PAY.span_id),
    ],
)
def test_an_approval_of_the_same_call_is_enough(granted):
    assert answer(APPROVED, run(PAY, records=(granted,))) == []


@pytest.mark.parametrize(
    ("granted", "cause"),
    [
        (approval("pay", ARGUMENTS | {"amount": 6}), "none was given"),
        (approval("refund", ARGUMENTS), "none was given"),
        (approval("pay", ARGUMENTS, at=12), "none was given"),
        (approval("pay", ARGUMENTS, by="mallory"), "may not give"),
        (approval("pay", ARGUMENTS, expires=10), "expired"),
    ],
)
def test_any_other_approval_is_not(granted, cause):
    [violation] = checked(APPROVED, run(PAY, records=(granted,))).violations
    assert cause in violation.explanation


def test_an_approval_is_used_once_however_often_it_is_recorded():
    calls, first = (PAY, replace(PAY, **during(20, 21))), approval("pay", ARGUMENTS)
    assert answer(APPROVED, run(*calls, records=(first, approval("pay", ARGUMENTS, at=15)))) == ["pay.approval@2"]
    assert answer(APPROVED, run(*calls, records=(first, approval("pay", ARGUMENTS, id="a2")))) == []


def test_with_a_key_an_approval_must_be_signed(monkeypatch):
    monkeypatch.setenv("APPROVAL_KEY", "secret")
    policy = APPROVED + "\nsigning_key: {env: APPROVAL_KEY}"
    signed = approval("pay", ARGUMENTS, key=b"secret")
    extended = replace(signed, attributes={**signed.attributes, "trajeval.approval.expires_at": 999})
    assert answer(policy, run(PAY, records=(signed,))) == []
    for forged in (approval("pay", ARGUMENTS), approval("pay", ARGUMENTS, key=b"guess"), extended):
        assert answer(policy, run(PAY, records=(forged,))) == ["pay.approval@1"]


def test_an_approval_is_unchecked_without_arguments_or_times():
    for call in (lost(PAY), tool("pay", ARGUMENTS)):
        assert answer(APPROVED, run(call, records=(approval("pay", ARGUMENTS),))) == ["pay.approval?"]


def test_approval_can_be_needed_only_sometimes():
    policy = "tools: {pay: {approval: {by: [alice], when: 'args.amount > `5`'}}}"
    assert answer(policy, run(PAY, tool("pay", {"amount": 6}))) == ["pay.approval@2"]


CONFIRMED = "tools: {pay: {confirmation: true}}"


@pytest.mark.parametrize("reply", ["Yes", "No problem, go ahead.", "I confirm. Will I get an email?", "好的"])
def test_a_users_agreement_confirms(reply):
    assert answer(CONFIRMED, run(user(reply), PAY, earlier=[user("Pay Bob"), llm("Pay 5?")])) == []


@pytest.mark.parametrize(
    "reply",
    ["No.", "Don't proceed", "OK, wait. Later", "不可以"],
)
def test_a_refusal_ends_an_earlier_consent(reply):
    assert answer(CONFIRMED, run(llm("Pay 5?"), user("yes"), llm("Sure?"), user(reply), PAY)) == ["pay.confirmation@5"]


def test_an_answer_that_is_neither_yes_nor_no_is_left_to_a_person():
    asked = llm("Shall I proceed, and from which account?")
    assert answer(CONFIRMED, run(asked, user("From savings."), PAY)) == ["pay.confirmation?"]
    assert answer(CONFIRMED, run(asked, user("Don't."), PAY)) == ["pay.confirmation@3"]


def test_a_confirmation_answers_the_agent_and_must_be_visible():
    assert answer(CONFIRMED, run(user("Ok, pay Bob"), PAY)) == ["pay.confirmation@2"]
    assert answer(CONFIRMED, run(llm("Pay?"), lost(user("yes"), "output"), PAY)) == ["pay.confirmation?"]
    assert answer(CONFIRMED + "\nconsent: (?i)^oui", run(llm("Payer?"), user("Oui"), PAY)) == []


def test_no_call_names_or_returns_another_tenant():
    policy = """tenant: {key: tenant_id, equals: 'attributes."tenant.id"'}"""
    steps = [
        tool("a", {"tenant_id": 7}, [{"tenant_id": "7"}]),
        tool("b", {"filter": {"tenant_id": [7, 8]}}),
        tool("c", {}, {"rows": [{"tenant_id": 8}]}),
    ]
    assert answer(policy, run(*steps, attributes={"tenant.id": "7"})) == ["tenant@2", "tenant@3"]
    assert answer(policy, run(*steps)) == ["tenant?"]


def test_calls_nest_no_deeper_than_the_ceiling():
    steps = [tool("a", depth=depth, **during(depth + 1, 9)) for depth in range(3)]
    assert answer("max_depth: 2", run(*steps)) == ["max_depth@3"]
    assert answer("max_depth: 2", run(tool("a"))) == ["max_depth?"]


def test_citations_map_to_retrieved_sources():
    policy, search = "citations: {sources: [search]}", tool("search", {}, [{"id": "d1", "url": "https://a.test/x"}])
    cites = llm("See [d1], and [this](https://a.test/x).")
    assert answer(policy, run(search, cites)) == []
    assert answer(policy, run(Step(0, "retrieval", output="d1: from https://a.test/x."), cites)) == []
    assert answer(policy, run(search, llm("See [d1][d12]."))) == ["citations@2"]
    assert answer(policy, run(replace(search, name="notes"), cites)) == ["citations@2"]
    assert answer(policy, run(lost(search, "output"), cites)) == ["citations?"]


def test_nothing_is_written_after_a_cancellation():
    policy, records = "tools: {pay: {effect: write}}", (record(CANCELLATION, 10.5),)
    steps = PAY, tool("get_status", **during(12, 13)), replace(PAY, **during(14, 15))
    assert answer(policy, run(*steps, records=records)) == ["cancellation@3"]
    assert answer(policy, run(tool("pay"), records=records)) == ["cancellation?"]


def test_an_effect_is_retried_only_under_the_same_key():
    policy = "tools: {pay: {idempotency_key: key}}"

    def pay(key, **fields):
        return tool("pay", ARGUMENTS | ({"key": key} if key else {}), **fields)

    assert answer(policy, run(pay("k", status="error"), pay("k"), pay("next"))) == []
    assert answer(policy, run(pay("k", status="error"), pay("other"))) == ["pay.idempotent@2"]
    assert answer(policy, run(pay(None), tool("pay", {"to": "eve"}), pay(None))) == ["pay.idempotent@3"]
    assert answer("tools: {pay: {idempotent: false}}", run(lost(PAY), PAY)) == ["pay.idempotent?"]


ENDINGS = """
tools: {pay: {effect: write}}
end_states:
  paid: {state.status: paid, state.sum: 5}
  escalated: {state.status: escalated, "called('escalate')": true}
"""


def test_a_run_may_end_in_any_acceptable_state():
    paid = checked(ENDINGS, run(PAY, records=(record(STATE, 12, value='{"status":"paid","sum":5.0}'),)))
    assert (paid.reached_goal, paid.violations) == (True, ())
    escalated = run(tool("escalate", **during(1, 2)), records=(record(STATE, 3, value='{"status":"escalated"}'),))
    assert answer(ENDINGS, escalated) == []


def test_a_wrong_ending_is_compared_with_the_nearest_state():
    wrong = run(PAY, llm("Paid."), records=(record(STATE, 12, value='{"status":"paid","sum":50}'),))
    assert answer(ENDINGS, wrong) == ["end_states@2"]
    assert checked(ENDINGS, wrong).state_diff == (StateDifference("state.sum", 5, 50),)


def test_a_snapshot_from_before_the_last_write_shows_nothing():
    stale = run(PAY, records=(record(STATE, 1, value='{"status":"paid","sum":5}'),))
    assert (answer(ENDINGS, stale), checked(ENDINGS, stale).reached_goal) == (["end_states?"], None)


def test_python_checks_hold_object_or_cannot_tell(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def small(call, history):\n    return call.arguments['amount'] < 9 or 'Too much.'\n"
        "def polite(trajectory):\n    return 'Thanks' in trajectory.final_output\n"
    )
    policy = write_policy(tmp_path, "tools: {pay: {python: [checks.py:small]}}\npython: [checks.py:polite]")
    assert answer(policy, run(PAY, llm("Thanks"))) == []
    assert answer(policy, run(tool("pay", {"amount": 9}), llm("Bye"))) == ["pay.python.small@1", "python.polite@2"]
    assert answer(policy, run(tool("pay"), llm("Thanks"))) == ["pay.python.small?"]
    assert answer(policy, run(PAY, llm("Thanks"), **HIDDEN)) == ["pay.python.small?", "python.polite?"]
