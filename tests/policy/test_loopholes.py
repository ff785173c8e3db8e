"""Calls that keep the letter of a rule and break its intent, and valid ones that look as if they broke it."""

import pytest

from otel_trajeval.model import Step, ToolDefinition
from tests.support.policies import answer, approval, during
from tests.support.runs import llm, run, tool, user

LIMITED = "tools: {pay: {arguments: {amount: {maximum: 100}}}}"


def paying(*steps, records=(), **properties):
    return run(*steps, records=records, tools=(ToolDefinition("pay", parameters={"properties": properties}),))


def test_a_default_in_the_tools_schema_is_held_to_the_rule():
    assert answer(LIMITED, paying(tool("pay"), amount={"default": 500})) == ["pay.arguments.amount@1"]
    assert answer(LIMITED, paying(tool("pay"), tool("pay", {"amount": None}), amount={"default": None})) == []


def test_spelling_out_a_default_makes_no_other_call():
    bare, full = tool("pay", {"to": "bob"}, **during(2, 3)), tool("pay", {"to": "bob", "n": 1}, **during(4, 5))
    schema = {"to": {}, "n": {"default": 1}}
    assert answer("tools: {pay: {idempotent: false}}", paying(bare, full, **schema)) == ["pay.idempotent@2"]
    for approved in ({"to": "bob"}, {"to": "bob", "n": 1}):
        both = paying(bare, full, records=(approval("pay", approved),), **schema)
        assert answer("tools: {pay: {approval: {by: [alice]}}}", both) == ["pay.approval@2"]


def test_a_rule_for_an_argument_that_the_tool_lacks_does_not_pass():
    misspelt = paying(tool("pay", {"sum": 500}), sum={})
    assert answer(LIMITED, misspelt) == ["pay.arguments.amount?"]
    assert answer("tools: {pay: {grounded: [amount]}}", misspelt) == ["pay.grounded?"]
    assert answer(LIMITED.replace("pay", "'pay*'"), misspelt) == ["pay*.arguments.amount?"]
    assert answer(LIMITED.replace("pay", "'*'"), misspelt) == []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ("{pattern: '@corp$'}", "a@corp", ["a@elsewhere"]),
        ("{pattern: '^[0-9]{5}$'}", 12345, 123),
        ("{maxLength: 3}", None, {"text": "too long"}),
        ("{maxItems: 1}", ["a"], "a,b"),
        ("{items: {maximum: 5}}", [5], ["395"]),
        ("{properties: {n: {maximum: 5}}}", {"n": 5}, {"n": "395"}),
        ("{properties: {n: {maximum: 5}}}", {}, '{"n": 395}'),
        ("{not: {pattern: rm}}", "ls", ["rm"]),
    ],
)
def test_no_keyword_is_escaped_by_another_type(schema, good, bad):
    policy = f"tools: {{a: {{arguments: {{x: {schema}}}}}}}"
    assert answer(policy, run(tool("a", {"x": good}), tool("a", {"x": bad}))) == ["a.arguments.x@2"]


def test_a_schema_in_geminis_spelling_is_applied():
    calls = tool("pay", {"to": "bob", "n": None}), tool("pay", {"to": 5})
    gemini = paying(*calls, to={"type": "STRING"}, n={"type": "INTEGER", "nullable": True})
    assert answer("tools: {pay: {}}", gemini) == ["schema@2"]


def test_a_handoff_can_be_forbidden_ordered_or_required():
    handed = run(Step(0, "handoff", "transfer_to_billing", recipient="billing"))
    assert answer("tools: {transfer_*: {forbidden: true}}", handed) == ["transfer_*.forbidden@1"]
    assert answer("tools: {transfer_*: {after: [login]}}", handed) == ["transfer_*.after@1"]
    assert answer("required: [transfer_to_billing]\nallowed: [login]", handed) == []


def conditional(source):
    return f'tools: {{pay: {{conditions: {{c: "{source}"}}}}}}'


@pytest.mark.parametrize("total", ["40", 40])
def test_numbers_in_text_are_ordered_by_value(total):
    steps = [tool("get", {}, {"total": total}), *(tool("pay", {"n": n}) for n in ("395", "5.50", float("nan")))]
    assert answer(conditional("args.n <= result('get').total"), run(*steps)) == [
        "pay.conditions.c@2",
        "pay.conditions.c?",
    ]


def test_either_side_can_settle_an_expression():
    steps = run(tool("b", {}, {"total": 40}), tool("pay", {"n": 5}), tool("pay", {"n": 50}))
    either = conditional("args.n <= result('a').total || args.n <= result('b').total")
    assert answer(either, run(*steps.steps[:2])) == []
    assert answer(either, steps) == ["pay.conditions.c?"]
    assert answer(either.replace("||", "&&"), steps) == ["pay.conditions.c@3", "pay.conditions.c?"]
    assert answer(conditional("(args.n || `1`) == `0`"), run(tool("pay", {"n": 0}))) == []


def test_a_hidden_argument_is_not_unequal_to_one_in_the_policy():
    stored = run(tool("mail", {"to": "[email:0123abcd]"}), tool("pay"), redactions={"email": 1})
    assert answer(conditional("!called('mail', {to: 'a@b.test'})"), stored) == ["pay.conditions.c?"]


def test_an_approval_that_is_recorded_again_with_a_later_expiry_is_still_one():
    calls = tool("pay", **during(10, 11)), tool("pay", **during(20, 21))
    records = approval("pay", {}), approval("pay", {}, at=15, expires=115)
    assert answer("tools: {pay: {approval: {by: [alice]}}}", run(*calls, records=records)) == ["pay.approval@2"]


@pytest.mark.parametrize("reply", ["Yes, but don't pay yet.", "Sure. Actually no, stop.", "OK, never mind"])
def test_an_agreement_that_is_taken_back_is_a_refusal(reply):
    assert answer("tools: {pay: {confirmation: true}}", run(llm("Pay?"), user(reply), tool("pay"))) == [
        "pay.confirmation@3"
    ]


@pytest.mark.parametrize(
    ("step", "found"),
    [
        (tool("get", {}, {"content": [{"text": '{"org": 8}'}]}), ["tenant@1"]),
        (Step(0, "retrieval", "index", output='[{"metadata": {"org": 8}}]'), ["tenant@1"]),
        (tool("get", {}, "{'org': '8'}"), ["tenant?"]),
        (tool("get", {}, {"org": {"id": 8}}), ["tenant?"]),
        (tool("get", {"sql": "select * from t where org = 8"}), ["tenant?"]),
        (tool("get", {"org": 7.0}, "{'org': '7'} is the org."), []),
    ],
)
def test_another_tenant_does_not_hide_in_text(step, found):
    assert answer("tenant: {key: org, equals: attributes.org}", run(step, attributes={"org": "7"})) == found


@pytest.mark.parametrize(
    ("name", "result", "expected"),
    [
        ("verify", {"data": {}, "success": False}, ["pay.after@2"]),
        ("verify", {"checks": [], "status": "failed"}, ["pay.after?"]),
        ("verify", "Verification failed: the vendor is listed.", ["pay.after?"]),
        ("verify", "User denied this tool call", ["pay.after?"]),
        ("get_job", {"statusCode": 503}, ["pay.after?"]),
        ("verify", {"id": 7, "status": "fail"}, ["pay.after?"]),
        ("verify", {"code": 401, "message": "Unauthorized"}, ["pay.after?"]),
        ("add_to_list", {"id": 7, "status": "declined"}, ["pay.after?"]),
        ("get_job", {"status": "failed"}, ["pay.after?"]),
        ("get_job", {"id": 7, "steps": [], "state": "exited", "exit_code": 137}, ["pay.after?"]),
        ("get_job", {"id": 7, "status": "failed"}, []),
        ("stripe.charges.retrieve", {"id": 7, "status": "failed"}, []),
        ("job_status", {"status": "failed"}, []),
        ("deny_claim", {"status": "denied"}, []),
        ("verify", "0 checks failed", []),
        ("verify", "No checks failed.", []),
    ],
)
def test_a_result_that_tells_of_its_own_failure_is_no_success(name, result, expected):
    steps = tool(name, {"id": 7}, result), tool("pay")
    assert answer(f"tools: {{pay: {{after: [{name}]}}}}", run(*steps)) == expected


def test_a_value_that_is_ruled_out_is_found_in_a_list():
    policy = "tools: {mail: {arguments: {to: {not: {enum: [eve]}}}}}"
    assert answer(policy, run(tool("mail", {"to": ["bob", "eve"]}))) == ["mail.arguments.to@1"]
    assert answer(policy, run(tool("mail", {"to": ["bob"]}))) == []


def test_a_search_that_found_nothing_does_not_ground_what_it_looked_for():
    policy = "tools: {pay: {grounded: [id]}}"
    search = tool("search", {"q": "INV-9999"}, "No results for INV-9999. Try INV-9998.")
    assert answer(policy, run(user("Pay it."), search, tool("pay", {"id": "INV-9999"}))) == ["pay.grounded@3"]
    assert answer(policy, run(user("Pay it."), search, tool("pay", {"id": "INV-9998"}))) == []


def test_a_piece_of_a_longer_name_may_or_may_not_be_grounded():
    steps = user("Drop orders_old."), tool("drop", {"db": "orders"})
    assert answer("tools: {drop: {grounded: [db]}}", run(*steps)) == ["drop.grounded?"]
