"""A call in a pulled trace is not blamed for an approval that an earlier turn holds."""

import time
from dataclasses import replace

import pytest

from otel_trajeval.model import APPROVAL, SpanEvent, attributes_for
from otel_trajeval.model.events import arguments_digest
from tests.support.langfuse_server import KEYS, LangfuseServer
from tests.support.pulling import diagnosed
from tests.support.scripted_phoenix import ScriptedPhoenix
from tests.support.spans import agent, asks, chat, execute, said, told


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "policy.yaml").write_text("tools: {issue_refund: {approval: {by: [kim]}}}")
    return "--policy", tmp_path / "policy.yaml"


def turns(*, is_approved):
    at, talk, call = time.time() - 900, {"gen_ai.conversation.id": "talk"}, ("1", "issue_refund", {"amount": 5})
    first, second = (replace(agent("clerk", at + 100 * n, more=talk), trace_id=f"{n:032x}") for n in (1, 2))
    given = {"tool": call[1], "arguments_digest": arguments_digest(call[2]), "approver": "kim", "id": "a"}
    given["expires_at"] = int(at + 900)
    events = (SpanEvent(APPROVAL, first.end_ns, attributes_for(APPROVAL, given)),) * is_approved
    history = [said("user", "Refund 5."), said("assistant", "I will ask Kim."), said("user", "Go on.")]
    return [chat(at + 101, first, history[:1], history[1]), replace(first, events=events)], [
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


def test_turns_are_checked_oldest_first_though_the_backend_lists_the_newest_first(policy, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    first, second = turns(is_approved=False)
    with LangfuseServer() as langfuse:
        langfuse.page_size = 2
        langfuse.ingest([*first, *second])
        found = diagnosed(langfuse.address, *policy)
    assert [verdict["trace_id"] for verdict in found] == [first[0].trace_id, second[0].trace_id]
