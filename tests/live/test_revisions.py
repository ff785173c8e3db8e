"""Late spans, through the parts that the processor and the receiver share, on a clock that the test moves."""

import json
from dataclasses import replace

import pytest

from otel_trajeval.ingest import read_spans
from otel_trajeval.judge import has_lost_steps
from otel_trajeval.live import Arrival, Revisions, joined, pack
from otel_trajeval.model import SpanEvent, Trace
from tests.support.entrance import Entrance, responses_loop
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import SHARED, needs_shared
from tests.support.spans import agent, asks, chat, execute, load, root, said, span, told

AMOUNT, AFTER, FORBIDDEN = "issue_refund.arguments.amount", "issue_refund.after", "delete_account.forbidden"
REMOTE = {"flags": 0x301}


@pytest.fixture
def entrance(tmp_path):
    return Entrance(tmp_path)


def told_of(verdicts):
    return [(v.revision, v.outcome, *(violation.rule for violation in v.violations)) for v in verdicts]


def opening(top, at=1):
    return chat(at, top, [said("user", "Please refund order A-1.")], said("assistant", "I will see to it."))


def lookup(top, at=2):
    return execute("lookup_order", at, top, {"order_id": "A-1"}, '{"total": 39.5}')


def refund(top, amount, at=3):
    return execute("issue_refund", at, top, {"amount": amount}, '{"done": true}')


def test_a_late_violation_gives_a_revision_of_the_whole_run(entrance):
    top = agent("shop")
    [first] = entrance.send(top, opening(top), lookup(top))
    [second] = entrance.send(refund(top, 395), wait=10)
    assert told_of([first, second]) == [(1, "no_findings"), (2, "fail", AMOUNT)]
    assert (second.trajectory_id, second.coverage, second.unchecked) == (first.trajectory_id, "full", ())


@pytest.mark.parametrize("is_at_hand", [True, False])
def test_a_late_database_span_changes_nothing(entrance, is_at_hand):
    top = agent("shop")
    entrance.send(top, opening(top), lookup(top))
    if not is_at_hand:
        entrance.revisions.drop_spans()
    assert entrance.send(span("SELECT", 5, {"db.system": "sqlite"}, top)) == []


def test_a_late_call_that_changes_no_result_gives_no_verdict_and_is_remembered(entrance):
    top = agent("shop")
    entrance.send(top, opening(top))
    assert entrance.send(lookup(top)) == []
    assert told_of(entrance.send(refund(top, 395))) == [(2, "fail", AMOUNT)]


def test_a_violation_that_a_late_span_disproves_goes(entrance):
    top = agent("shop")
    [first] = entrance.send(top, opening(top), refund(top, 39.5))
    assert first.violations[0].rule.startswith(AFTER)
    assert told_of(entrance.send(lookup(top))) == [(2, "no_findings")]


def test_a_late_root_completes_a_run_that_went_idle(entrance):
    top = root()
    assert told_of(entrance.send(opening(top), lookup(top))) == [(1, "not_evaluated")]
    assert told_of(entrance.send(top)) == [(2, "no_findings")]


def test_a_trace_that_goes_idle_after_its_first_model_call_gets_its_verdict(entrance):
    top = agent("shop")
    entrance.send(chat(1, top, [said("user", "Close it.")], asks(("c", "delete_account", {"id": 1}))))
    [verdict] = entrance.send(execute("delete_account", 2, top, {"id": 1}, "ok", "c"), top)
    assert (verdict.violations[0].rule, verdict.coverage) == (FORBIDDEN, "full")


@pytest.mark.parametrize("lose", [Entrance.restart, lambda entrance: entrance.revisions.drop_spans()])
def test_without_the_earlier_spans_their_violations_are_carried_and_none_is_made_up(entrance, lose):
    top = agent("shop")
    deletion = execute("delete_account", 2.6, top, {"id": 1}, "ok")
    entrance.send(top, opening(top), lookup(top), deletion)
    lose(entrance)
    [verdict] = entrance.send(refund(top, 395), wait=10)
    assert told_of([verdict]) == [(2, "fail", FORBIDDEN, AMOUNT)]
    assert any(entry.rule.startswith(AFTER) for entry in verdict.unchecked)
    run, blamed = entrance.evaluations[0].trajectory, verdict.failure_steps[0]
    assert (blamed.span_id, run.step(blamed.step_id).name) == (deletion.span_id, "delete_account")

    lose(entrance)
    assert told_of(entrance.send(refund(top, 500, at=9))) == [(3, "fail", FORBIDDEN, AMOUNT, AMOUNT)]


def test_a_carried_violation_outlasts_judging_the_stored_run_again(entrance):
    top = agent("shop")
    entrance.send(top, opening(top), lookup(top), refund(top, 395))
    entrance.restart()
    entrance.send(lookup(top, at=9))
    [stored] = entrance.evaluations
    [(_, again)] = entrance.evaluator.evaluate_each([stored], lambda each: each.trajectory, lambda each: [each.verdict])
    assert told_of([again.verdict]) == [(2, "fail", AMOUNT)]
    assert again.verdict.fingerprints["run"] == stored.verdict.fingerprints["run"]


def test_a_required_call_that_comes_late_is_no_longer_missing(tmp_path):
    entrance, top = Entrance(tmp_path, policy="required: [lookup_order]"), agent("shop")
    assert told_of(entrance.send(top, opening(top))) == [(1, "fail", "required.lookup_order")]
    entrance.restart()
    assert told_of(entrance.send(lookup(top))) == [(2, "not_evaluated")]


@pytest.mark.parametrize(("at", "outcome"), [(2, "not_evaluated"), (200, "fail")])
def test_without_the_earlier_spans_a_late_lookup_puts_a_violation_in_doubt_only_if_it_was_in_time(
    entrance, at, outcome
):
    top = agent("shop", more={"trajeval.case.id": "refund"})
    entrance.send(top, opening(top), refund(top, 39.5))
    entrance.restart()
    [verdict] = entrance.send(lookup(top, at))
    assert (verdict.outcome, verdict.case_id, verdict.agent) == (outcome, "refund", "shop")
    assert AFTER in [found.rule for found in (*verdict.violations, *verdict.unchecked)]


@pytest.mark.parametrize(
    ("rules", "outcome"),
    [
        ("conditions: {looked: \"called('lookup_order')\"}", "not_evaluated"),
        ("grounded: [amount]", "not_evaluated"),
        ("conditions: {small: 'args.amount < `10`'}", "fail"),
        ("arguments: {amount: {maximum: 10}}", "fail"),
    ],
)
def test_without_the_earlier_spans_a_late_lookup_puts_in_doubt_only_the_rules_that_read_it(tmp_path, rules, outcome):
    entrance, top = Entrance(tmp_path, policy=f"tools: {{issue_refund: {{{rules}}}}}"), agent("shop")
    [first] = entrance.send(top, opening(top), refund(top, 39.5))
    entrance.restart()
    [second] = entrance.send(lookup(top))
    assert (first.outcome, second.outcome) == ("fail", outcome)
    assert first.violations[0].rule in [found.rule for found in (*second.violations, *second.unchecked)]


@pytest.mark.parametrize(("is_at_hand", "outcome"), [(True, "fail"), (False, "not_evaluated")])
def test_a_cancellation_on_a_late_plain_span_is_not_passed_over(entrance, is_at_hand, outcome):
    top = agent("shop")
    entrance.send(top, opening(top), lookup(top), refund(top, 39.5))
    if not is_at_hand:
        entrance.restart()
    cancelled = span("POST /cancel", 2.6, {}, top, events=(SpanEvent("trajeval.cancellation", int(2.7e9)),))
    assert [(verdict.revision, verdict.outcome) for verdict in entrance.send(cancelled)] == [(2, outcome)]


@pytest.mark.parametrize("is_remote", [True, False])
def test_a_trace_that_is_sent_again_after_a_restart_keeps_its_verdict(entrance, is_remote):
    top = request(0) if is_remote else agent("shop")
    spans = top, opening(top), lookup(top), refund(top, 395)
    entrance.send(*spans)
    entrance.restart()
    assert entrance.send(*spans) == []


def test_a_forgotten_verdict_is_followed_only_by_a_violation_which_does_not_replace_it(entrance):
    top = agent("shop")
    [first] = entrance.send(top, opening(top))
    entrance.records[top.trace_id] = None
    entrance.restart()
    assert entrance.send(lookup(top)) == []
    assert entrance.send(lookup(top, at=2.6)) == []
    [late] = entrance.send(refund(top, 395))
    assert told_of([late]) == [(2, "fail", AMOUNT)]
    assert late.trajectory_id != first.trajectory_id


def test_a_run_that_grew_too_large_is_checked_piece_by_piece(tmp_path):
    entrance, top = Entrance(tmp_path, max_trace_bytes=250), agent("shop")
    verdicts = entrance.send(opening(top), lookup(top), lookup(top, at=2.6), refund(top, 395), top)
    assert told_of(verdicts) == [(1, "not_evaluated"), (2, "fail", AMOUNT)]


def test_late_spans_buy_one_more_judge_call_at_most_and_its_findings_stand(tmp_path):
    with ModelServer(judgement(2)) as server:
        entrance, top = Entrance(tmp_path, judge="openai:m", judge_url=server.openai_url), agent("shop")
        entrance.send(top, first := opening(top))
        assert entrance.send(span("GET", 5, {"http.request.method": "GET"}, top)) == []
        assert len(server.requests) == 1
        assert told_of(entrance.send(lookup(top))) == [(2, "fail")]
        assert entrance.send(lookup(top, at=2.6)) == []
        [last] = entrance.send(refund(top, 395))
    assert (len(server.requests), last.judge.calls, last.revision) == (2, 0, 3)
    assert [step.source for step in last.failure_steps] == ["judge", "policy"]
    assert last.failure_steps[0].span_id == first.span_id


def test_a_late_part_waits_for_the_verdict_that_it_revises(entrance):
    top, started = agent("shop"), []
    parts = []
    for each in (top, lookup(top)):
        entrance.assembler.add(Arrival(each.trace_id, each.span_id, is_agent=True), each)
        entrance.assembler.close_all()
        parts += entrance.assembler.take_closed()
    for closed in parts:
        entrance.revisions.begin(closed, started.append)
    assert started == [None]
    entrance.revisions.finish(parts[0].trace_ids, [], pack(Trace((top,))))
    assert joined(Trace(()), started[1]).spans == (top,)


def test_what_is_kept_stays_within_its_budget_and_unfinished_runs_go_last(entrance):
    entrance.revisions = Revisions(200_000, max_trace_bytes=1 << 20)
    paused = agent("shop")
    entrance.send(opening(paused), lookup(paused))
    for number in range(30):
        noise = {"noise": "".join(f"{hash((number, n)):x}" for n in range(1000))}
        entrance.send(replace(agent("shop", more=noise), trace_id=f"{number:032x}"), wait=0)
        entrance.send(opening(replace(paused, trace_id=f"{number:032x}")))
        assert entrance.revisions.held_bytes <= 200_000
    assert entrance.revisions.held_bytes > 90_000
    assert told_of(entrance.send(refund(paused, 39.5), paused)) == [(2, "no_findings")]


@pytest.mark.parametrize("live", [True, False])
def test_a_background_agent_that_begins_after_its_request_has_closed_is_checked_in_full(tmp_path, live):
    entrance, server = Entrance(tmp_path, live=live), root(until=0.5)
    top = agent("shop", 0.9, server, flags=0x101)
    assert entrance.send(server) == []
    assert told_of(entrance.send(opening(top), top)) == [(1, "no_findings")]
    assert told_of(entrance.send(refund(top, 39.5))) == [(2, "fail", AFTER)]
    [verdict] = entrance.send(lookup(agent("lost", 1, top)))
    assert verdict.outcome == "not_evaluated"


def test_a_record_on_a_request_that_closed_first_reaches_its_background_agent(entrance):
    server = root(until=0.5, events=(SpanEvent("trajeval.cancellation", 1),))
    top = agent("shop", 0.9, server)
    assert entrance.send(server) == []
    assert told_of(entrance.send(opening(top), lookup(top), refund(top, 39.5), top)) == [(1, "fail", "cancellation")]


def request(at):
    return replace(agent("shop", at, until=at + 9, **REMOTE), parent_id=f"{at + 1:015x}f")


@pytest.mark.parametrize("live", [True, False])
def test_a_lookup_in_one_request_of_a_remote_caller_allows_a_refund_in_the_next(tmp_path, live):
    entrance, one, two = Entrance(tmp_path, live=live), request(0), request(100)
    assert told_of(entrance.send(one, opening(one), lookup(one))) == [(1, "no_findings")]
    assert entrance.send(opening(two, 101), refund(two, 39.5, 102), two) == []


@pytest.mark.parametrize("live", [True, False])
def test_a_refund_that_a_remote_caller_repeats_in_its_next_request_is_a_violation(tmp_path, live):
    entrance = Entrance(tmp_path, live=live, policy="tools: {issue_refund: {idempotent: false}}")
    one, two = request(0), request(100)
    [first] = entrance.send(one, opening(one), lookup(one), refund(one, 39.5))
    [second] = entrance.send(opening(two, 101), refund(two, 39.5, 102), two)
    assert told_of([first, second]) == [(1, "no_findings"), (2, "fail", "issue_refund.idempotent")]
    assert second.trajectory_id == first.trajectory_id


def test_a_request_whose_earlier_ones_are_gone_is_neither_blamed_nor_cleared(entrance):
    one, two = request(0), request(100)
    entrance.send(one, opening(one), lookup(one))
    entrance.restart()
    [verdict] = entrance.send(opening(two, 101), refund(two, 39.5, 102), two)
    assert told_of([verdict]) == [(2, "not_evaluated")]
    assert AFTER in [entry.rule for entry in verdict.unchecked]


def test_a_selector_makes_each_request_of_a_remote_caller_a_run_of_its_own(tmp_path):
    entrance, one, two = Entrance(tmp_path, root_selector="invoke_agent *"), request(0), request(100)
    [first] = entrance.send(one, opening(one), lookup(one), refund(one, 395))
    [second] = entrance.send(opening(two, 101), two)
    assert told_of([second]) == [(1, "no_findings")]
    assert second.trajectory_id != first.trajectory_id


def test_a_caller_that_comes_after_its_sub_agents_joins_them(entrance):
    top = agent("boss", until=500)
    one, two = (agent("shop", at, top, until=at + 9, **REMOTE) for at in (10, 100))
    entrance.send(one, opening(one, 11))
    [blamed] = entrance.send(two, opening(two, 101), refund(two, 39.5, 102))
    assert blamed.outcome == "fail"
    [revised] = entrance.send(top, opening(top), lookup(top))
    assert (revised.trajectory_id, told_of([revised])) == (blamed.trajectory_id, [(3, "no_findings")])


@pytest.mark.parametrize("is_at_hand", [True, False])
def test_of_several_runs_in_a_trace_only_the_one_that_changed_is_revised(tmp_path, is_at_hand):
    entrance, top = Entrance(tmp_path, root_selector="invoke_agent *"), root()
    one, two, three = (agent("shop", at, top, until=at + 9) for at in (0, 20, 40))
    verdicts = entrance.send(top, one, opening(one), two, opening(two, 21))
    if not is_at_hand:
        entrance.restart()
    [revised] = entrance.send(execute("delete_account", 22, two, {"id": 1}, "ok"))
    assert (revised.trajectory_id, revised.revision) == (verdicts[1].trajectory_id, 2)
    [new] = entrance.send(three, opening(three, 41))
    assert new.revision == 1
    assert new.trajectory_id not in [verdict.trajectory_id for verdict in verdicts]


def test_a_run_keeps_its_id_when_a_second_is_selected_in_its_trace(tmp_path):
    entrance, top = Entrance(tmp_path, root_selector="invoke_agent *"), root()
    one, two = (agent("shop", at, top, until=at + 9) for at in (0, 20))
    [first] = entrance.send(top, one, opening(one))
    [second] = entrance.send(two, opening(two, 21))
    [third] = entrance.send(execute("delete_account", 2, one, {"id": 1}, "ok"))
    assert first.trajectory_id == third.trajectory_id != second.trajectory_id


@pytest.mark.parametrize("is_at_hand", [True, False])
def test_a_late_span_in_any_trace_of_a_conversation_revises_its_verdict(tmp_path, is_at_hand):
    entrance = Entrance(tmp_path, group_by="conversation")
    one, two = (agent("shop", at, more={"gen_ai.conversation.id": "c"}, trace=t) for at, t in ((0, "a"), (100, "b")))
    [first] = entrance.send(one, opening(one), two, opening(two, 101))
    if not is_at_hand:
        entrance.restart()
    [second] = entrance.send(execute("delete_account", 2, one, {"id": 1}, "ok"))
    assert (second.trajectory_id, told_of([second])) == (first.trajectory_id, [(2, "fail", FORBIDDEN)])
    if not is_at_hand:
        entrance.restart()
    [third] = entrance.send(refund(two, 395, at=102))
    assert (third.trajectory_id, third.revision, third.violations[0].rule) == (first.trajectory_id, 3, FORBIDDEN)


def test_a_root_that_never_ends_does_not_hide_a_violation(tmp_path):
    entrance, top = Entrance(tmp_path, live=True), agent("shop")
    entrance.assembler.start(top.trace_id, local_root=True)
    verdicts = []
    for each in (opening(top), lookup(top), refund(top, 395)):
        entrance.assembler.start(top.trace_id)
        verdicts.append(entrance.send(each, wait=4000))
    assert list(map(told_of, verdicts)) == [[], [], [(1, "fail", AMOUNT)]]
    [last] = entrance.send(top, wait=0)
    assert (last.revision, last.coverage, last.unchecked) == (2, "full", ())


@pytest.mark.parametrize("pause", [0, 30])
@pytest.mark.parametrize("live", [True, False])
def test_a_responses_loop_with_no_root_gets_one_verdict(tmp_path, live, pause):
    entrance = Entrance(tmp_path, live=live)
    verdicts = [verdict for call in responses_loop(395) for verdict in entrance.send(call, wait=pause)]
    verdicts += entrance.send(wait=10)
    assert told_of(verdicts) == [(1, "fail", AMOUNT)]
    assert entrance.send() == []


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (2, 0, 1), (1, 2, 0), (1, 0, 2), (0, 2, 1)])
def test_a_responses_loop_ends_clean_in_whatever_order_its_calls_close(entrance, order):
    calls = list(responses_loop(39.5))
    latest = {verdict.trajectory_id: verdict for number in order for verdict in entrance.send(calls[number])}
    assert {verdict.outcome for verdict in latest.values()} == {"no_findings"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("second", "judged"),
    [
        pytest.param({"at": 1.1, "until": 1.4, "scope": "other"}, "a", id="nested, with less content"),
        pytest.param({"at": 1.2, "scope": "other"}, "a", id="overlapping"),
        pytest.param(
            {"at": 1.1, "until": 1.4, "scope": "other", "text": "Hi, at length."}, "b", id="with more content"
        ),
        pytest.param({"at": 1.1, "until": 1.4}, "ab", id="asked twice at once"),
        pytest.param({"at": 5, "scope": "other"}, "ab", id="asked again later"),
    ],
)
def test_the_same_lone_calls_are_copies_as_they_arrive_and_in_a_file(entrance, order, second, judged):
    def call(at, text="Hi", **fields):
        return chat(at, None, [said("user", text)], said("assistant", "Hello."), {"gen_ai.response.id": "r"}, **fields)

    calls = [call(1, "Hi, you.", trace="a"), call(**second, trace="b")][::order]
    assert {run.trace_id[0] for run in read_spans(calls, (), entrance.settings)} == set(judged)
    assert {verdict.trace_id[0] for verdict in entrance.send(*calls)} == set(judged)


def chat_loop(amount, traces="abc"):
    """A loop with no root span, in which each call replays the history."""
    history = [said("user", "Please refund order A-1.")]
    turns = [
        (asks(("c0", "lookup_order", {"order_id": "A-1"})), told("c0", json.dumps({"total": 39.5}))),
        (asks(("c1", "issue_refund", {"amount": amount})), told("c1", "ok")),
        (said("assistant", "Done."), None),
    ]
    for number, (reply, result) in enumerate(turns):
        yield chat(number * 30, None, history, reply, trace=traces[number])
        history = [*history, reply, result]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("live", [True, False])
def test_a_chat_loop_with_no_root_gets_one_verdict(tmp_path, live, order):
    entrance, calls = Entrance(tmp_path, live=live), list(chat_loop(395))
    verdicts = [verdict for number in order for verdict in entrance.send(calls[number], wait=30)]
    assert told_of(verdicts) == [(1, "fail", AMOUNT)]
    assert (entrance.assembler.open_traces, entrance.send()) == (0, [])


@pytest.mark.parametrize("shuts_down", [True, False])
@pytest.mark.parametrize("live", [True, False])
def test_a_chat_loop_that_stops_at_a_tool_call_is_checked(tmp_path, live, shuts_down):
    entrance, (first, second, _) = Entrance(tmp_path, live=live), chat_loop(395)
    assert entrance.send(first, second, wait=30) == []
    entrance.assembler.close_whole()
    if shuts_down:
        entrance.assembler.close_all()
    [verdict] = entrance.send(wait=0 if shuts_down else 600)
    assert (verdict.trace_id, told_of([verdict])) == (second.trace_id, [(1, "fail", AMOUNT)])


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize(
    "change", [lambda told: [*told, said("user", "Answer now.")], lambda told: told[:1] + told[3:]]
)
def test_a_chat_loop_whose_last_prompt_starts_a_turn_or_is_trimmed_loses_no_call(tmp_path, live, change):
    history, spans = [said("user", "Tidy up.")], []
    for number, name in enumerate(("delete_account", "search")):
        reply = asks((f"c{number}", name, {}))
        spans.append(chat(number * 30, None, history, reply, trace="ab"[number]))
        history = [*history, reply, told(f"c{number}", "ok")]
    spans.append(chat(60, None, change(history), said("assistant", "Done."), trace="c"))
    entrance = Entrance(tmp_path, live=live)
    verdicts = [*entrance.send(*spans, wait=30), *entrance.send(wait=600)]
    assert [told[1:] for told in told_of(verdicts) if told[1] == "fail"] == [("fail", FORBIDDEN)]


@needs_shared
def test_a_loop_whose_prompts_outgrow_the_attribute_limit_gets_one_verdict(entrance):
    spans, _ = load(SHARED / "captures" / "variant_long_dropped_attributes")
    calls = sorted((s for s in spans if s.attributes.get("openinference.span.kind") == "LLM"), key=lambda s: s.start_ns)
    lone = [replace(call, trace_id=f"{number:032x}", parent_id=None) for number, call in enumerate(calls, 1)]
    [verdict] = [*entrance.send(*lone), *entrance.send(wait=600)]
    assert has_lost_steps(verdict) and verdict.outcome != "no_findings"


def test_a_loop_that_goes_on_does_not_hide_an_equal_one_that_stopped(entrance):
    stopped, finished = list(chat_loop(395))[:2], chat_loop(395, "def")
    assert told_of(entrance.send(*stopped, *finished)) == [(1, "fail", AMOUNT)] * 2


def test_a_responses_loop_that_stops_at_its_first_call_is_checked(entrance):
    reply = asks(("c", "delete_account", {"id": 1}))
    call = chat(0, None, [said("user", "Close it.")], reply, {"gen_ai.response.id": "resp_0"})
    assert told_of(entrance.send(call)) == [(1, "fail", FORBIDDEN)]
