"""A call in a pulled trace is not blamed for an approval that an earlier turn holds."""

import time
from dataclasses import replace

import pytest

from otel_trajeval import Evaluator, evaluate_many, read_verdicts
from otel_trajeval.backends.http import iso_time
from otel_trajeval.model import APPROVAL, SpanEvent, attributes_for
from otel_trajeval.model.events import arguments_digest
from tests.backends.test_follow import following
from tests.support.langfuse_server import KEYS, LangfuseServer
from tests.support.pulling import diagnosed, judged
from tests.support.receiver import encoded
from tests.support.scripted_phoenix import ScriptedPhoenix
from tests.support.spans import agent, asks, chat, execute, said, told


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text("tools: {issue_refund: {approval: {by: [kim]}}}")
    return "--policy", tmp_path / "policy.yaml"


def turns(*, is_approved, replays=True, pause=0):
    at, talk, call = time.time() - 900 - pause, {"gen_ai.conversation.id": "talk"}, ("1", "issue_refund", {"amount": 5})
    first, second = (
        replace(agent("clerk", at + 100 * n + pause * (n - 1), more=talk), trace_id=f"{n:032x}") for n in (1, 2)
    )
    given = {"tool": call[1], "arguments_digest": arguments_digest(call[2]), "approver": "kim", "id": "a"}
    given["expires_at"] = int(at + 900 + pause)
    events = (SpanEvent(APPROVAL, first.end_ns, attributes_for(APPROVAL, given)),) * is_approved
    history = [said("user", "Refund 5."), said("assistant", "I will ask Kim."), said("user", "Go on.")]
    opening = [chat(at + 101, first, history[:1], history[1]), replace(first, events=events)]
    history, at = history if replays else history[:1], at + pause
    return opening, [
        chat(at + 201, second, history, asks(call)),
        execute(call[1], at + 202, second, call[2], "done", call[0]),
        chat(at + 203, second, [*history, asks(call), told(call[0], "done")], said("assistant", "Done.")),
        second,
    ]


@pytest.mark.parametrize(("is_approved", "outcome"), [(True, "no_findings"), (False, "fail")])
def test_a_turn_that_is_read_alone_is_unchecked_and_leaves_no_doubt_behind(is_approved, outcome, policy, tmp_path):
    first, second = turns(is_approved=is_approved, pause=20_000)
    with ScriptedPhoenix(first, second) as phoenix:
        [alone] = diagnosed(phoenix.address, *policy, "--data-dir", tmp_path, "--trace", second[0].trace_id)
        _, in_turn = diagnosed(phoenix.address, *policy, "--data-dir", tmp_path, "--since", "1d")
    assert (alone["outcome"], in_turn["outcome"]) == ("not_evaluated", outcome)


def reused():
    """Two turns that each record the same approval, and each make the call."""
    [_, approver], turn = turns(is_approved=True, replays=False)
    first = [*turn[:-1], replace(turn[-1], events=approver.events)]
    later = {"trace_id": f"{3:032x}"}
    return first, [replace(s, start_ns=s.start_ns + 10**11, end_ns=s.end_ns + 10**11, **later) for s in first]


@pytest.mark.parametrize(
    ("traces", "outcome"),
    [
        (lambda: turns(is_approved=True), "no_findings"),
        (lambda: turns(is_approved=False, replays=False), "fail"),
        (reused, "fail"),
    ],
)
def test_a_turn_has_the_same_verdict_however_the_one_before_is_left_out(traces, outcome, policy, tmp_path):
    first, second = traces()
    (tmp_path / "turns.pb").write_bytes(encoded([*first, *second]))
    since_ns = second[-1].start_ns - 10**9
    with ScriptedPhoenix(first, second) as phoenix:
        found = [
            verdict.outcome
            for source in (phoenix.address, tmp_path / "turns.pb")
            for wanted in ({"since": iso_time(since_ns)}, {"trace": second[0].trace_id})
            for kept in ({}, {"data_dir": tmp_path / "data"})
            for verdict in evaluate_many(source, policy=policy[1], **wanted, **kept)
        ]
        with following(phoenix, since_ns, policy=policy[1]) as step:
            found += [verdict.outcome for verdict in step()]
    assert found == [outcome] * 9


def test_an_evaluator_that_read_one_turn_does_not_blame_it_when_it_reads_both(policy):
    first, second = turns(is_approved=True)
    with Evaluator(policy=policy[1]) as evaluator:
        found = [*evaluator.evaluate_many([first, second], trace=second[0].trace_id)]
        found += evaluator.evaluate_many([first, second])
    assert [verdict.outcome for verdict in found] == ["no_findings"] * 3


def test_a_rerun_that_cuts_a_conversation_keeps_its_violation_in_the_store(policy, tmp_path):
    first, second = turns(is_approved=False)
    with ScriptedPhoenix(first, second) as phoenix:
        for since in ("1d", iso_time(second[-1].start_ns)):
            list(evaluate_many(phoenix.address, since=since, policy=policy[1], store=tmp_path / "store"))
    assert sorted(verdict.outcome for verdict in read_verdicts(tmp_path / "store")) == ["fail", "no_findings"]


def test_a_rule_that_is_newly_unchecked_does_not_replace_a_models_verdict(policy):
    first, second = turns(is_approved=True, pause=20_000)
    with ScriptedPhoenix(first, second) as phoenix:
        judged(phoenix.address, 2, flags=(*policy, "--write-back"))
        [alone] = diagnosed(phoenix.address, *policy, "--write-back", "--trace", second[0].trace_id)
    assert (alone["outcome"], phoenix.written()[second[0].trace_id, "trajeval.outcome"]) == ("not_evaluated", "fail")


def test_an_approval_in_one_followed_project_does_not_count_in_another(policy):
    found = []
    for turn in turns(is_approved=True):
        with ScriptedPhoenix(turn) as phoenix, following(phoenix, policy=policy[1]) as step:
            found += step()
    assert [verdict.outcome for verdict in found] == ["no_findings", "fail"]


def test_a_follower_takes_back_a_violation_when_its_approval_arrives_late(policy):
    first, second = turns(is_approved=True)
    with ScriptedPhoenix(second) as phoenix, following(phoenix, policy=policy[1]) as step:
        found = step()
        phoenix.spans += first
        found += step("review") + step("review")
    said = [(verdict.revision, verdict.outcome) for verdict in found if verdict.trace_id == second[0].trace_id]
    assert said == [(1, "fail"), (2, "no_findings")]
    assert phoenix.written()[second[0].trace_id, "trajeval.outcome"] == "no_findings"


def test_a_filtered_turn_whose_earlier_turns_are_not_in_the_file_is_not_blamed(policy, tmp_path):
    _, second = turns(is_approved=True)
    (tmp_path / "turn.pb").write_bytes(encoded(second))
    [verdict] = diagnosed(tmp_path / "turn.pb", *policy, "--trace", second[0].trace_id)
    assert verdict["outcome"] == "not_evaluated"


def test_an_approval_in_a_trace_with_no_agent_counts_once(policy, tmp_path):
    [_, approver], second = turns(is_approved=True)
    request = [replace(approver, attributes={"gen_ai.conversation.id": "talk"})]
    later = {"trace_id": f"{3:032x}"}
    third = [replace(s, start_ns=s.start_ns + 10**11, end_ns=s.end_ns + 10**11, **later) for s in second]
    (tmp_path / "turns.pb").write_bytes(encoded([*second, *third, *request]))
    with ScriptedPhoenix(request, second, third) as phoenix:
        for source in (phoenix.address, tmp_path / "turns.pb"):
            assert [verdict["outcome"] for verdict in diagnosed(source, *policy)] == ["no_findings", "fail"]


def test_a_conversation_that_begins_in_the_range_is_checked_though_no_turn_replays_another(policy):
    with ScriptedPhoenix(*turns(is_approved=False, replays=False)) as phoenix:
        assert [verdict["outcome"] for verdict in diagnosed(phoenix.address, *policy, "--since", "20m")][1] == "fail"


@pytest.mark.parametrize(("is_approved", "outcome"), [(True, "no_findings"), (False, "fail")])
def test_a_follower_that_restarts_between_two_turns_knows_the_first(is_approved, outcome, policy, tmp_path):
    found, since_ns = [], time.time_ns() - 1200 * 10**9
    with ScriptedPhoenix() as phoenix:
        for turn in turns(is_approved=is_approved):
            phoenix.spans = turn
            with following(phoenix, since_ns, policy=policy[1], store=tmp_path / "store") as step:
                found += step() + step("review")
    assert [verdict.outcome for verdict in found] == ["no_findings", outcome]


def test_a_turn_that_is_read_alone_takes_back_no_violation(policy):
    first, second = turns(is_approved=False, pause=20_000)
    with ScriptedPhoenix(first, second) as phoenix:
        diagnosed(phoenix.address, *policy, "--write-back")
        diagnosed(phoenix.address, *policy, "--write-back", "--trace", second[0].trace_id)
    assert phoenix.written()[second[0].trace_id, "trajeval.outcome"] == "fail"


def test_turns_are_checked_oldest_first_though_the_backend_lists_the_newest_first(policy, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    first, second = turns(is_approved=False)
    with LangfuseServer() as langfuse:
        langfuse.page_size = 2
        langfuse.ingest([*first, *second])
        found = diagnosed(langfuse.address, *policy)
    assert [verdict["trace_id"] for verdict in found] == [first[0].trace_id, second[0].trace_id]
