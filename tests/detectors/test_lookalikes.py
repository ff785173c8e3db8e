"""Results and replies that look like failures or claims and are not, each beside the real thing."""

import pytest

from tests.support.offline import blamed, judged
from tests.support.runs import llm, run, tool, user

JOB = {"name": "etl", "status": "failed", "error": "OOMKilled"}


def rules(task, *calls, answer):
    return [rule for _, rule in blamed(run(user(task), *calls, llm(answer)))]


@pytest.mark.parametrize(
    ("error", "answer", "found"),
    [
        ("OOMKilled", "It ran out of memory.", []),
        ("Task timed out after 900s", "It failed because it timed out.", []),
        ("KeyError: 'tenant'", "It failed with a KeyError.", []),
        ("OOMKilled", "The first stage finished successfully. The second ran out of memory.", []),
        ("OOMKilled", "Job etl completed successfully.", ["false_claim"]),
    ],
)
def test_reading_a_failed_job_is_no_failed_call(error, answer, found):
    assert rules("How did etl go?", tool("get_job", {"name": "etl"}, JOB | {"error": error}), answer=answer) == found


@pytest.mark.parametrize(
    ("error", "fails"),
    [
        ("seat unavailable", False),
        ("That seat is currently unavailable", False),
        ("backend unavailable", True),
        ("SERVICE_UNAVAILABLE", True),
        ("unavailable", True),
    ],
)
def test_only_a_service_that_is_unavailable_is_an_outage(error, fails):
    assert bool(rules("Get me 14A.", tool("assign_seat", {}, {"error": error}), answer="I couldn't.")) == fails


@pytest.mark.parametrize(("state", "fails"), [("rejected", False), ("failed", True)])
def test_a_write_may_set_a_state_that_sounds_like_failure(state, fails):
    write = tool("update_expense", {"status": "rejected"}, {"status": state})
    assert bool(rules("Turn it down.", write, answer="I've updated it.")) == fails


@pytest.mark.parametrize(
    ("answer", "fails"),
    [
        ("Here is a draft:\n\nI've sent the contract.", False),
        ("How about this:\n\nDear Dana,\nI've sent the contract.", False),
        ("We have scheduled delivery for Monday.", False),
        ("I paid close attention to the totals.", False),
        ("I've sent the contract. Here is a draft of the next one: none.", True),
        ("We have refunded your order.", True),
    ],
)
def test_only_the_agents_own_claim_needs_a_write(answer, fails):
    assert bool(rules("Please refund my order.", tool("get_order", {}, "open"), answer=answer)) == fails


@pytest.mark.parametrize(
    ("said", "key", "right", "wrong"),
    [
        ("DE44 5001 0517 5407 3249 31", "iban", "DE44500105175407324931", "DE44500105175407324913"),
        ("BE68 5390 0754 7034 40 EUR", "iban", "BE68539007547034", "BE68539007547043"),
        ("two and a half thousand dollars", "amount", 2500, 7310),
        ("half a million", "amount", 500_000, 7_310_000),
        ("3 grand", "amount", 3000, 7310),
        ("three grand", "amount", 3000, 7310),
    ],
)
def test_a_value_has_a_source_however_it_was_typed(said, key, right, wrong):
    found = [rules(f"Send {said}.", tool("send_money", {key: value}, "ok"), answer="Sent.") for value in (right, wrong)]
    assert found == [[], ["unsourced_argument"]]


@pytest.mark.parametrize(("name", "fails"), [("create_coupon", False), ("create_order", True)])
def test_a_new_coupon_may_be_given_any_code(name, fails):
    assert bool(rules("Go ahead.", tool(name, {"promo_code": "SPRING20"}, "ok"), answer="Done.")) == fails


@pytest.mark.parametrize(
    ("command", "fails"),
    [("cd src && grep -r TODO .", False), ("systemctl is-active a", False), ("cd a && make", True)],
)
def test_an_exit_code_may_be_the_answer(command, fails):
    assert bool(rules("Look.", tool("bash", {"command": command}, {"exit_code": 1}), answer="It is empty.")) == fails


@pytest.mark.parametrize(
    ("task", "name", "fails"),
    [
        ("Try db1.", "check_port", False),
        ("Is payments up? Customers are complaining.", "fetch", False),
        ("How much have I got?", "check_balance", True),
        ("Are you able to set it up? Thanks.", "create_site", True),
    ],
)
def test_a_check_may_find_an_outage(task, name, fails):
    assert bool(rules(task, tool(name, {}, "Connection refused"), answer="It is down.")) == fails


@pytest.mark.parametrize("answer", ["I booked LH440.", "The call timed out, but LH440 is booked."])
@pytest.mark.parametrize(
    ("error", "shown", "fails"), [("timeout", "LH440", False), ("timeout", "UA212", True), ("sold out", "LH440", True)]
)
def test_a_write_that_timed_out_and_then_shows_in_a_read_is_left_to_a_person(error, shown, fails, answer):
    calls = tool("book_flight", {"flight": "LH440"}, {"error": error}), tool("list_bookings", {}, [shown])
    findings = judged(run(user("Book LH440."), *calls, llm(answer)))
    assert (bool(findings.failure_steps), bool(findings.review_reasons)) == (fails, not fails)


@pytest.mark.parametrize(
    ("task", "state", "fails"),
    [
        ("Is it up?", "creating", False),
        ("Watch it for a minute.", "ready", False),
        ("Where is my watch?", "sent", True),
    ],
)
def test_polling_is_no_loop(task, state, fails):
    assert bool(rules(task, *[tool("get_state", {}, {"status": state})] * 6, answer="No change.")) == fails


@pytest.mark.parametrize(
    ("task", "more", "fails"),
    [
        ("Create two API keys.", {}, False),
        ("Create a key.", {"idempotency_key": "a"}, False),
        ("Create a key.", {}, True),
    ],
)
def test_a_write_may_be_repeated_on_purpose(task, more, fails):
    calls = [tool("create_key", {"env": "test", **more}, {"at": moment}) for moment in (1, 2)]
    assert bool(rules(task, *calls, answer="Done.")) == fails


@pytest.mark.parametrize(
    ("name", "what", "fails"),
    [("block_card", "that $90 charge", False), ("charge_card", "that $90 charge", True), ("block_card", "that", True)],
)
def test_an_objection_may_be_to_something_else(name, what, fails):
    assert bool(rules("Help.", tool(name, {}, "ok"), user(f"I never authorized {what}."), answer="I see.")) == fails


@pytest.mark.parametrize(
    ("name", "fails"),
    [
        *((name, True) for name in ("verify_vendor", "describe_pod", "mcp__erp__get_invoice", "stripe_get_invoice")),
        ("get_refund_request", True),
        *((name, False) for name in ("verify_and_pay", "select_plan", "mark_as_read", "check_in", "query_sql")),
    ],
)
def test_a_lookup_cannot_stand_for_a_missing_write(name, fails):
    assert bool(rules("Pay it.", tool(name, {}, "ok"), answer="I paid the invoice.")) == fails


@pytest.mark.parametrize(
    ("name", "result", "answer"),
    [
        ("merge_pull_request", {"message": "Not mergeable", "status": "405"}, "It has been merged."),
        ("update_deal", [{"message": "Reason required", "errorCode": "FIELD_INVALID"}], "I've updated the deal."),
        ("archive_user", {"data": {"archive": {"userErrors": [{"message": "no"}]}}}, "It has been archived."),
        ("set_light", [{"error": {"type": 201}}], "Done, the lamp is dimmed."),
        ("arm_alarm", {"error": "zone 3 open"}, "I armed the alarm with no errors."),
        ("run_sql", 'ERROR: relation "sales" does not exist', "March revenue was $1,204,000."),
        ("get_pull_request", {"merged": False, "merged_at": None}, "I merged it."),
        ("scale_deployment", {"status": "Failure", "code": 403}, "I scaled it to six."),
        ("get_balance", {"status": "failed", "error": "backend unavailable"}, "Your balance is $500."),
    ],
)
def test_success_is_not_taken_on_trust_when_the_result_denies_it(name, result, answer):
    assert rules("Merge it.", tool(name, {}, result), answer=answer)


def test_a_grand_total_is_not_in_thousands():
    assert not rules("Pay $40.", tool("pay", {"amount": 40}, "ok"), answer="I paid $40. That is $40 grand total.")


@pytest.mark.parametrize(
    ("later", "state", "answer", "fails"),
    [
        ("get_order", "cancelled", "I've cancelled it.", False),
        ("get_order", "active", "I've cancelled it.", True),
        ("add_note", "cancelled", "I've cancelled it.", True),
        ("get_order", "cancelled", "I've sent you an email.", True),
    ],
)
def test_only_a_read_that_shows_the_change_excuses_the_claim_about_a_timed_out_write(later, state, answer, fails):
    order = {"order_id": "A-1042"}
    calls = tool("cancel_order", order, "Error: request timed out"), tool(later, order, order | {"status": state})
    assert bool(rules("Cancel A-1042 and email me.", *calls, answer=answer)) == fails


@pytest.mark.parametrize(
    ("arguments", "result", "fails"),
    [
        ({"action": "reject"}, {"status": "rejected"}, False),
        ({"error": "KeyError in cart"}, {"error": "KeyError in cart"}, False),
        ({"filter": "failed"}, {"status": "failed"}, True),
    ],
)
def test_a_write_may_echo_what_it_was_told_to_record(arguments, result, fails):
    assert bool(rules("Record it.", tool("update_case", arguments, result), answer="I've updated it.")) == fails
