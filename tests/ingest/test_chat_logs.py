import json

import pytest

from otel_trajeval.ingest import read_chat_log
from otel_trajeval.model import Usage
from otel_trajeval.util.json import dumps
from tests.support.paths import SHARED, needs_shared

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "Where is A-1?"}
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"id":"A-1"}'}}
ANSWER = {"role": "assistant", "content": "In Oslo."}
OPENAI = [
    SYSTEM,
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Oslo"},
    ANSWER,
]
ANTHROPIC = [
    ASK,
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "PRIVATE"},
            {"type": "tool_use", "id": "c1", "name": "track", "input": {"id": "A-1"}},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Oslo"}]},
    ANSWER,
]
RESPONSES = [
    ASK,
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "PRIVATE"}]},
    {"type": "function_call", "call_id": "c1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c1", "output": "Oslo"},
]


def read(document):
    [run] = read_chat_log(document, id="log")
    return run


@pytest.mark.parametrize(
    ("document", "positions"),
    [
        (OPENAI, [2, 3, 3, 5]),
        ({"messages": OPENAI, "tools": []}, [2, 3, 3, 5]),
        (
            {"request": {"body": {"messages": OPENAI[:-1]}}, "response": {"choices": [{"message": ANSWER}]}},
            [2, 3, 3, 5],
        ),
        ({"system": [{"type": "text", "text": "Be brief."}], "messages": ANTHROPIC}, [1, 2, 2, 4]),
        ({"request": {"system": "Be brief.", "messages": ANTHROPIC[:-1]}, "response": ANSWER}, [1, 2, 2, 4]),
        ({"instructions": "Be brief.", "input": RESPONSES, "output": [ANSWER]}, [1, 3, 3, 5]),
    ],
)
def test_every_layout_gives_the_same_run(document, positions):
    run = read(document)
    assert (run.id, run.system, run.task, run.final_output) == ("log", "Be brief.", "Where is A-1?", "In Oslo.")
    assert [step.type for step in run.steps] == ["user", "llm", "tool", "llm"]
    assert (run.steps[2].name, run.steps[2].input, run.steps[2].output) == ("track", '{"id":"A-1"}', "Oslo")
    assert [step.source_index for step in run.steps] == positions
    assert "PRIVATE" not in dumps(run)


def test_a_response_gives_its_usage():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "output_tokens": 7}
    assert read({"request": {"messages": [ASK]}, "response": ANSWER | {"usage": usage}}).usage == Usage(105, 7)


def test_a_benchmark_run_is_named_by_task_and_trial_and_its_answers_are_not_read():
    plain = {"task_id": 0, "trial": 0, "traj": OPENAI}
    run = read([plain | {"reward": 1.0, "info": {"task": {"instruction": "secret"}}}])
    assert (run.id, run.case_id) == ("task-0-trial-0", "0")
    assert run == read(plain)


def test_each_message_of_a_team_is_a_step_with_its_agent():
    roles = ["human", "Orchestrator (thought)", "Orchestrator (-> WebSurfer)", "WebSurfer"]
    run = read([{"role": role, "content": f"said {role}\nFINAL ANSWER: 5"} for role in roles])
    assert [(step.source_index, step.type, step.agent, step.recipient) for step in run.steps] == [
        (1, "user", None, None),
        (2, "llm", "Orchestrator", None),
        (3, "llm", "Orchestrator", "WebSurfer"),
        (4, "agent", "WebSurfer", None),
    ]
    assert run.final_output == "FINAL ANSWER: 5"


def test_a_group_chat_has_agents_in_the_user_role_and_a_terminal():
    history = [
        {"role": "user", "name": "Coder", "content": "print(x)"},
        {"role": "user", "name": "Computer_terminal", "content": "exitcode: 1 (execution failed)"},
        {"role": "assistant", "name": "Checker", "content": "TERMINATE"},
    ]
    run = read({"question": "What is x?", "history": history, "system_prompt": {"Coder": "You code."}})
    assert [(step.type, step.status) for step in run.steps] == [("llm", "ok"), ("tool", "error"), ("llm", "ok")]
    assert (run.task, run.system, run.final_output) == ("What is x?", "Coder:\nYou code.", "print(x)")


def test_a_log_whose_roles_name_no_person_says_so():
    [warning] = read([{"role": "usr", "content": "Hi"}, ANSWER]).warnings
    assert "role user" in warning


@pytest.mark.parametrize("document", [None, 3, [], {}, [SYSTEM], {"messages": ["hi"]}, [{"role": "admin", "id": 1}]])
def test_other_json_is_no_chat_log(document):
    assert read_chat_log(document, id="log") is None


@needs_shared
def test_every_labelled_message_of_who_and_when_is_the_step_at_its_position():
    paths = list((SHARED / "data/who_and_when").rglob("*.json"))
    assert paths
    for path in paths:
        log = json.loads(path.read_bytes())
        steps = read(log).steps
        assert [(step.source_index, step.output) for step in steps] == [
            (number, message["content"]) for number, message in enumerate(log["history"], 1)
        ]


@pytest.mark.parametrize("messages", [OPENAI, [ASK, {"role": "Planner", "content": "In Oslo."}]])
def test_a_log_may_say_what_was_expected_and_what_its_user_said(messages):
    run = read({"messages": messages, "trajeval": {"expected": "Oslo", "feedback": {"stars": 1}}})
    assert (run.expected, run.feedback) == ("Oslo", '{"stars":1}')


@pytest.mark.parametrize("response", [{"output": {"message": ANSWER}}, {"message": ANSWER, "done": True}])
def test_the_responses_of_bedrock_and_ollama_are_read(response):
    run = read({"request": {"messages": [ASK]}, "response": response})
    assert (run.final_output, run.coverage) == ("In Oslo.", "full")


def test_a_message_whose_text_is_missing_makes_the_run_partial_but_hides_no_call():
    run = read([{"role": "user", "content": [{"type": "text", "text": None}]}, ANSWER])
    assert (run.coverage, run.steps_lost) == ("partial", False)


GEMINI = [
    {"role": "user", "parts": [{"text": "Where is A-1?"}]},
    {"role": "model", "parts": [{"functionCall": {"name": "track", "args": {"id": "A-1"}}}]},
    {"role": "user", "parts": [{"functionResponse": {"name": "track", "response": {"city": "Oslo"}}}]},
]


@pytest.mark.parametrize("key", ["automatic_function_calling_history", "automaticFunctionCallingHistory"])
@pytest.mark.parametrize("contents", ["Where is A-1?", GEMINI[:1], GEMINI])
def test_the_calls_that_geminis_sdk_made_itself_are_steps(key, contents):
    response = {"candidates": [{"content": {"parts": [{"text": "In Oslo."}]}}], key: GEMINI}
    assert read({"request": {"contents": contents}, "response": response}) == read(
        [*GEMINI, ANSWER | {"role": "model"}]
    )


def test_the_chunks_of_a_streamed_gemini_reply_are_one_step():
    run = read([*GEMINI, *({"role": "model", "parts": [{"text": text}]} for text in ("In", " Os", "lo."))])
    assert ([step.source_index for step in run.steps], run.final_output) == ([1, 2, 2, 4], "In Oslo.")


@pytest.mark.parametrize(
    "cited",
    [
        {"type": "text", "text": "Oslo", "citations": [{"cited_text": "x"}]},
        {"type": "text", "text": "Oslo", "annotations": [{"type": "citation"}]},
        {"citationsContent": {"content": [{"text": "Oslo"}]}},
    ],
)
def test_a_reply_that_citations_split_is_whole(cited):
    blocks = [{"type": "text", "text": "In "}, cited, {"type": "text", "text": "."}]
    assert read([ASK, ANSWER | {"content": blocks}]).final_output == "In Oslo."


@pytest.mark.parametrize("messages", [OPENAI[:-1], OPENAI])
def test_text_under_response_is_the_answer_once(messages):
    assert read({"messages": messages, "response": "In Oslo."}) == read(OPENAI)


def test_a_stream_under_response_is_not_taken_for_the_answer():
    run = read({"messages": OPENAI[:-1], "response": 'data: {"choices": []}'})
    assert (run.final_output, run.steps_lost) == ("", True)


@pytest.mark.parametrize(("interrupts", "paused"), [([{"value": {"name": "track", "args": {}}}], True), ([], False)])
def test_a_call_at_which_a_graph_was_interrupted_never_ran(interrupts, paused):
    run = read({"messages": OPENAI[:3], "__interrupt__": interrupts})
    assert ([step.paused for step in run.tool_steps], run.coverage) == ([paused], "full")


def records_of(name, arguments):
    call = {"id": "c2", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    return [messages, {"messages": [ASK, *messages]}, [{"tool": name, "args": arguments, "result": "ok"}]]


@pytest.mark.parametrize("key", ["tool_results", "new_items", "trace", "result"])
@pytest.mark.parametrize(
    ("record", "lost"),
    [
        *((record, True) for record in records_of("erase", {"id": "A-1"}) + records_of("track", {"id": "B-2"})),
        *((record, False) for record in records_of("track", {"id": "A-1"})),
    ],
)
def test_a_call_beside_the_messages_is_reported_unless_it_is_a_step(key, record, lost):
    assert read({"messages": OPENAI, key: record}).steps_lost == lost


@pytest.mark.parametrize(
    "beside",
    [
        *({key: records_of("erase", {})[0]} for key in ("expected_tool_calls", "groundTruth", "reference_outputs")),
        {"metadata": {"gold": records_of("erase", {})[0]}},
        {"info": {"task": {"actions": [{"name": "erase", "arguments": {}}]}}},
        {"case": {"name": "one", "input": "Where?", "output": "Oslo"}, "model": {"name": "m", "parameters": {}}},
        {"tool_specs": [{"name": "erase", "parameters": {"type": "object"}}], "tools_used": ["track"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("messages", [OPENAI, [ASK, ANSWER]])
def test_labels_and_settings_beside_the_messages_change_nothing(messages, beside):
    assert read({"messages": messages, **beside}) == read(messages)


@pytest.mark.parametrize("said", ["I've sent it.", ""])
def test_text_under_response_does_not_replace_the_answer_that_ends_the_messages(said):
    messages = [*OPENAI[:-1], {"role": "assistant", "content": said}]
    assert read({"messages": messages, "response": "error"}) == read(messages)


@pytest.mark.parametrize(
    "beside",
    [
        {
            "config": {
                "enabled_tools": [{"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}]
            }
        },
        {"guardrails": [{"name": "pii", "parameters": {"mode": "block"}, "result": "pass"}]},
        {"evaluations": [{"name": "tone", "args": {"min": 3}, "result": "pass"}]},
        {"workflow": {"name": "support", "args": {"tier": 1}, "output": "resolved", "trace_id": "t1"}},
        {"job": {"function": "handle_chat", "args": {"id": 1}, "result": "ok"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("messages", [OPENAI, [ASK, ANSWER]])
def test_metadata_with_a_name_and_parameters_is_no_call(messages, beside):
    assert read({"messages": messages, **beside}) == read(messages)


@pytest.mark.parametrize(("key", "name"), [("trace", "erase"), ("steps", "erase"), ("result", "track")])
def test_a_name_with_a_result_is_a_call_among_steps_or_when_it_is_a_tools(key, name):
    assert read({"messages": OPENAI, "run": {key: [{"name": name, "args": {"id": "B-2"}, "result": "ok"}]}}).steps_lost


@pytest.mark.parametrize("history", [["x"], "x", {"a": 1}])
def test_a_malformed_gemini_history_makes_the_run_partial(history):
    run = read({"messages": OPENAI, "automatic_function_calling_history": history})
    assert (run.steps, run.coverage, run.steps_lost) == (read(OPENAI).steps, "partial", True)
