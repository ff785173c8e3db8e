"""A call in a pulled trace is not blamed for an approval that an earlier turn holds."""

import time
from dataclasses import replace

import pytest

from otel_trajeval.backends.http import iso_time
from otel_trajeval.model import APPROVAL, SpanEvent, attributes_for
from otel_trajeval.model.events import arguments_digest
from tests.backends.test_follow import following
from tests.support.langfuse_server import KEYS, LangfuseServer
from tests.support.pulling import diagnosed
from tests.support.receiver import encoded
from tests.support.scripted_phoenix import ScriptedPhoenix
from tests.support.spans import agent, asks, chat, execute, said, told


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text("tools: {issue_refund: {approval: {by: [kim]}}}")
    return "--policy", tmp_path / "policy.yaml"


def turns(*, is_approved, replays=True):
    at, talk, call = time.time() - 900, {"gen_ai.conversation.id": "talk"}, ("1", "issue_refund", {"amount": 5})
    first, second = (replace(agent("clerk", at + 100 * n, more=talk), trace_id=f"{n:032x}") for n in (1, 2))
    given = {"tool": call[1], "arguments_digest": arguments_digest(call[2]), "approver": "kim", "id": "a"}
    given["expires_at"] = int(at + 900)
    events = (SpanEvent(APPROVAL, first.end_ns, attributes_for(APPROVAL, given)),) * is_approved
    history = [said("user", "Refund 5."), said("assistant", "I will ask Kim."), said("user", "Go on.")]
    opening = [chat(at + 101, first, history[:1], history[1]), replace(first, events=events)]
    history = history if replays else history[:1]
    return opening, [
        chat(at + 201, second, history, asks(call)),
        execute(call[1], at + 202, second, call[2], "done", call[0]),
        chat(at + 203, second, [*history, asks(call), told(call[0], "done")], said("assistant", "Done.")),
        second,
    ]


@pytest.mark.parametrize(("is_approved", "outcome"), [(True, "no_findings"), (False, "fail")])
def test_a_turn_that_is_read_alone_is_unchecked_and_leaves_no_doubt_behind(is_approved, outcome, policy, tmp_path):
    first, second = turns(is_approved=is_approved)
    with ScriptedPhoenix(first, second) as phoenix:
        [alone] = diagnosed(phoenix.address, *policy, "--data-dir", tmp_path, "--trace", second[0].trace_id)
        _, in_turn = diagnosed(phoenix.address, *policy, "--data-dir", tmp_path, "--since", "1d")
    assert (alone["outcome"], in_turn["outcome"]) == ("not_evaluated", outcome)


@pytest.mark.parametrize("replays", [True, False])
def test_no_way_of_leaving_out_the_turn_with_the_approval_blames_the_call(replays, policy, tmp_path):
    first, second = turns(is_approved=True, replays=replays)
    (tmp_path / "turns.pb").write_bytes(encoded([*first, *second]))
    since_ns = second[-1].start_ns - 10**9
    with ScriptedPhoenix(first, second) as phoenix:
        found = [
            verdict["outcome"]
            for source in (phoenix.address, tmp_path / "turns.pb")
            for flags in (("--since", iso_time(since_ns)), ("--trace", second[0].trace_id))
            for verdict in diagnosed(source, *policy, *flags)
        ]
        with following(phoenix, since_ns, policy=policy[1]) as step:
            found += [verdict.outcome for verdict in step()]
    assert found == ["not_evaluated"] * 5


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
    first, second = turns(is_approved=False)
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
