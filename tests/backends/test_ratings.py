"""People's judgements in a backend become feedback and labels."""

from dataclasses import replace

import pytest

from otel_trajeval import evaluate_many
from otel_trajeval.backends import Rating
from otel_trajeval.backends.ratings import label_of, with_feedback
from otel_trajeval.settings import Settings
from otel_trajeval.store import read_labels, save_labels
from tests.support.command import json_lines, trajeval
from tests.support.scripted_phoenix import ScriptedPhoenix, refund_trace
from tests.support.spans import agent, chat, read, said, span


def test_only_what_people_said_becomes_feedback():
    trace = refund_trace(395.0)
    with ScriptedPhoenix(trace) as phoenix:
        phoenix.rate("user_feedback", "negative", "That is too much!", trace_id=trace[0].trace_id)
        phoenix.rate("helpful", score=0.0, span_id=trace[1].span_id)
        phoenix.rate("correctness", "fail", kind="LLM", span_id=trace[-1].span_id)
        trajeval("diagnose", phoenix.address, "--write-back")
        [run] = json_lines(trajeval("inspect", phoenix.address, "--format", "json").stdout)

    assert run["feedback"] == "helpful on step 3: 0\nuser_feedback: negative. That is too much!"


def test_a_yes_is_a_thumbs_up_only_under_a_name_that_says_so():
    ratings = [Rating("a", "toxic", True), Rating("a", "user_feedback", True)]
    assert with_feedback(read(*refund_trace()), ratings).feedback == "toxic: yes\nuser_feedback: yes (thumbs up)"


def test_a_rating_of_a_trace_with_several_runs_labels_none_and_one_of_a_run_labels_that(tmp_path):
    agents = [agent("clerk", at) for at in (10, 400)]
    chats = [chat(top.start_ns / 1e9, top, [said("user", top.span_id)], said("assistant", "Hi.")) for top in agents]
    with ScriptedPhoenix([*chats, *agents]) as phoenix:
        phoenix.rate("review", "fail", trace_id=agents[0].trace_id)
        _, second = evaluate_many(phoenix.address, store=tmp_path, root_selector="invoke_agent clerk")
        assert read_labels(tmp_path, Settings()) == []
        phoenix.rate("review", "fail", span_id=agents[1].span_id)
        list(evaluate_many(phoenix.address, store=tmp_path, root_selector="invoke_agent clerk"))
    assert [label.trajectory_id for label in read_labels(tmp_path, Settings())] == [second.trajectory_id]


def test_a_persons_fail_is_a_redacted_label_and_our_own_outcome_never_is(tmp_path):
    rated, other = refund_trace(), refund_trace(395.0)
    with ScriptedPhoenix(rated, other) as phoenix:
        phoenix.rate("review", "Fail", "Wrong card 4111 1111 1111 1111", span_id=rated[1].span_id)
        for _ in range(2):
            list(evaluate_many(phoenix.address, store=tmp_path, write_back=True))

    [label] = read_labels(tmp_path, Settings())
    assert (label.trajectory_id, label.failed, label.step_ids) == (rated[0].trace_id, True, (3,))
    assert "Wrong card" in label.note and "4111" not in label.note


def test_a_label_that_was_corrected_in_the_store_is_kept(tmp_path):
    trace = refund_trace()
    with ScriptedPhoenix(trace) as phoenix:
        phoenix.rate("review", "fail", trace_id=trace[0].trace_id)
        list(evaluate_many(phoenix.address, store=tmp_path))
        corrected = [replace(label, failed=False) for label in read_labels(tmp_path, Settings())]
        save_labels(tmp_path, corrected, Settings())
        list(evaluate_many(phoenix.address, store=tmp_path))

    assert [label.failed for label in read_labels(tmp_path, Settings())] == [False]


@pytest.mark.parametrize(
    ("said", "failed"),
    [
        ([("review", "pass", None)], False),
        ([("correctness", False, None)], True),
        ([("trajeval.outcome", "fail", None)], True),
        ([("review", "fail", None), ("review", "pass", None)], False),
        ([("correctness", "fail", None), ("tone", "pass", None)], True),
        ([("review", "fail", None), ("trajeval.outcome", "pass", None)], False),
        ([("trajeval.outcome", "correct", None)], None),
        ([("trajeval.failure", "incorrect", 1)], None),
        ([("review", "pass", -2)], None),
        ([("thumbs", False, None)], None),
        ([("toxic", True, None)], None),
        ([("review", "pass", 1)], None),
        ([("review", "pass", -1)], False),
    ],
)
def test_a_label_is_what_the_plain_passes_and_fails_come_to(said, failed):
    *steps, root = refund_trace()
    trace = [*steps, span("parse", root.start_ns / 1e9 + 5, {}, root), root]
    ratings = [
        Rating(trace[0].trace_id, name, value, span_id=on and trace[on].span_id, time_ns=time_ns)
        for time_ns, (name, value, on) in enumerate(said)
    ]
    label = label_of(read(*trace), ratings, trace)
    assert (label and label.failed) == failed
