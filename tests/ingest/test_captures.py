"""Telemetry that real libraries emitted."""

import json

import pytest

from tests.support import refund_model
from tests.support.paths import SHARED, needs_shared
from tests.support.spans import CAPTURES, RECORDINGS, load, outline, read_all

# These hold a framework's own prompt text, and so are not among the fixtures.
OUTSIDE = ["autogen", "google_adk", "google_adk_v1", "openinference_openai_agents_handoff", "openinference_smolagents"]
SESSION = CAPTURES / "variant_session_langgraph"
FOLDERS = [
    *(pytest.param(folder, id=folder.name) for folder in sorted(CAPTURES.iterdir()) if folder != SESSION),
    *(pytest.param(SHARED / "captures" / name, id=name, marks=needs_shared) for name in OUTSIDE),
]
REFUND = "user llm lookup_order llm lookup_order llm get_policy get_customer llm issue_refund llm".split()  # noqa: SIM905


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))


def only_run(folder, **settings):
    [run] = read_all(*load(folder), **settings)
    return run


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_capture_is_one_run_with_its_task_calls_and_answer(folder):
    run, expected = only_run(folder), expected_in(folder)
    calls = [call for call in expected["tool_calls"] if not call["name"].startswith(("final_answer", "transfer_to_"))]

    assert (expected["task"] or "") in run.task
    assert (expected["system"] or "") in run.system
    assert run.final_output.strip() == (expected["final_answer"] or "")
    assert [step.name for step in run.tool_steps] == [call["name"] for call in calls]
    for step, call in zip(run.tool_steps, calls, strict=True):
        assert call["arguments"] is None or json.loads(step.input) == call["arguments"]
        assert (call["result_contains"] or "") in step.output
        if expected["failure_evidence"] == "span_status":
            assert (step.status == "error") == call["failed"]
    assert sum(step.type == "llm" for step in run.steps) == (expected["model_calls"] or 0)
    assert run.conversation_id == expected["session_id"]
    if expected["usage"] and folder.name != "variant_no_root":
        assert (run.usage.input_tokens, run.usage.output_tokens) == tuple(expected["usage"].values())
    assert expected.get("reasoning", "no reasoning") not in repr(run)


@pytest.mark.parametrize(
    "name",
    [
        "anthropic_official",
        "anthropic_openinference",
        "anthropic_openllmetry_0_47",
        "pydantic_ai_format_2",
        "vercel_stream_text",
    ],
)
def test_a_recording_gives_the_same_steps_and_no_thinking(name):
    run = only_run(RECORDINGS / name)

    assert outline(run) == REFUND
    assert (run.task, run.system, run.final_output) == (refund_model.TASK, refund_model.SYSTEM, refund_model.ANSWER)
    assert refund_model.TIMEOUT in run.step(3).output
    assert [step.retry_of for step in run.tool_steps] == [None, 3, None, None, None]
    assert [step.requested_by for step in run.tool_steps] == [2, 4, 6, 6, 9]
    assert "Zoë 王" in run.step(8).output
    assert (run.coverage, run.warnings, run.usage.output_tokens) == ("full", (), 100)
    assert refund_model.THINKING not in repr(run)


def test_each_turn_of_a_session_has_the_earlier_ones_as_context():
    runs, turns = read_all(*load(SESSION)), expected_in(SESSION)["turns"]

    assert [(run.id, run.task, run.final_output, [s.name for s in run.tool_steps]) for run in runs] == [
        (turn["trace_id"], turn["task"], turn["final_answer"], turn["tool_calls"]) for turn in turns
    ]
    assert runs[0].context == ""
    assert "Shall I refund that amount?" in runs[1].context
    assert runs[2].earlier_steps[-1].step_id == -1


def test_a_grouped_session_is_one_run_whose_steps_keep_their_traces():
    run, turns = only_run(SESSION, group_by="conversation"), expected_in(SESSION)["turns"]

    assert [(s.output, s.trace_id) for s in run.steps if s.type == "user"] == [
        (t["task"], t["trace_id"]) for t in turns
    ]
    assert [step.name for step in run.tool_steps] == [name for turn in turns for name in turn["tool_calls"]]
    assert (run.conversation_id, run.trace_id, run.context) == ("conv-42", turns[-1]["trace_id"], "")


def test_an_interrupt_pauses_one_run_and_the_next_holds_the_call():
    paused, resumed = read_all(*load(RECORDINGS / "langgraph_with_approval"))

    assert (paused.steps[-1].name, paused.steps[-1].status, paused.steps[-1].paused) == ("issue_refund", "ok", True)
    assert (paused.error, paused.coverage) == (None, "full")
    assert outline(resumed) == ["issue_refund", "llm"]
    assert "get_policy" in resumed.context
    assert "issue_refund" not in resumed.context


def test_a_paused_call_and_its_resumption_are_one_step_of_the_conversation():
    run = only_run(RECORDINGS / "langgraph_with_approval", group_by="conversation")

    assert outline(run) == REFUND
    assert ("R-77" in run.step(10).output, run.step(10).paused, run.warnings) == (True, False, ())


def test_a_sub_agent_runs_inside_the_tool_that_called_it():
    run = only_run(RECORDINGS / "pydantic_ai_delegating")

    assert [(step.type, step.agent, step.depth) for step in run.steps[1:]] == [
        ("llm", "support_agent", 0),
        ("tool", "support_agent", 0),
        ("agent", "clerk", 1),
        ("llm", "clerk", 1),
        ("tool", "clerk", 1),
        ("llm", "clerk", 1),
        ("llm", "support_agent", 0),
    ]
    assert run.final_output == refund_model.ANSWER


@pytest.mark.parametrize(
    ("folder", "setting"),
    [
        (CAPTURES / "variant_no_content_openinference", "OPENINFERENCE_HIDE_INPUTS"),
        (CAPTURES / "variant_no_content_otel_openai", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"),
        (RECORDINGS / "pydantic_ai_no_content", "include_content"),
    ],
)
def test_with_content_off_the_warning_names_the_setting(folder, setting):
    run = only_run(folder)

    assert (run.coverage, len(run.tool_steps)) == ("structure_only", 5)
    assert setting in run.warnings[0]
    assert "REDACTED" not in repr(run)


def test_a_loss_that_other_spans_make_good_is_stated_and_leaves_coverage_full():
    cut, dropped = (
        only_run(CAPTURES / f"variant_{name}") for name in ("truncated_pydantic_ai", "long_dropped_attributes")
    )

    assert (cut.coverage, dropped.coverage) == ("full", "full")
    assert "200 characters" in cut.warnings[0]
    assert "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT" in dropped.warnings[0]


def test_results_lost_to_a_length_limit_are_marked_as_lost():
    run = only_run(CAPTURES / "variant_truncated_genai")

    assert (run.coverage, run.steps_lost) == ("partial", False)
    assert all(step.output_lost for step in run.tool_steps)


@pytest.mark.parametrize("name", ["variant_model_error", "variant_tool_crash"])
def test_a_crash_is_on_one_step_and_on_the_run(name):
    run = only_run(CAPTURES / name)

    assert run.error == run.steps[-1].error
    assert (run.steps[-1].status, run.final_output) == ("error", "")


def test_an_image_becomes_a_placeholder():
    run = only_run(CAPTURES / "variant_image_openinference")

    assert run.task.endswith("[image]")
    assert "base64" not in repr(run)
