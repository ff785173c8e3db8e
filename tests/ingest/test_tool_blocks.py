"""Tool use in each provider's own form. Where the SDK is installed, its own types make or check the fixtures."""

import json
from typing import get_args

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, SystemMessage, ToolMessage
from openai.types.responses import ResponseOutputItem

from otel_trajeval.ingest import read_chat_log

ASK = {"role": "user", "content": "Close account 7."}
DONE = {"role": "assistant", "content": "Closed."}
ID = {"id": 7}


def read(*items):
    [run] = read_chat_log([ASK, *items, DONE], id="log")
    return run


def reply(*parts):
    return {"role": "assistant", "content": list(parts)}


def calls(run):
    assert (run.coverage, run.final_output) == ("full", "Closed."), run.warnings
    return [(step.name, json.loads(step.input or "null"), state_of(step), step.output) for step in run.tool_steps]


def state_of(step):
    return "never ran" if step.paused else "no result" if step.output_lost else step.status


def shell(outcome):
    return [
        {"type": "shell_call", "id": "i", "call_id": "c", "action": {"commands": ["rm a"]}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "", "stderr": "", "outcome": outcome}]},
    ]


MCP = {"type": "mcp_call", "id": "m", "name": "close", "server_label": "bank", "arguments": '{"id": 7}'}
APPROVAL = MCP | {"type": "mcp_approval_request", "id": "a"}
DECISION = {"type": "mcp_approval_response", "approval_request_id": "a"}
DELETE = {"type": "delete_file", "path": "a"}


@pytest.mark.parametrize(
    ("items", "call"),
    [
        ([MCP | {"output": "ok", "error": None}], ("close", ID, "ok")),
        ([MCP | {"error": {"type": "http_error", "code": 500, "message": "down"}}], ("close", ID, "error")),
        ([APPROVAL], ("close", ID, "never ran")),
        ([APPROVAL, DECISION | {"approve": False}], ("close", ID, "never ran")),
        ([APPROVAL, DECISION | {"approve": True}], ("close", ID, "no result")),
        (
            [APPROVAL, DECISION | {"approve": True}, MCP | {"approval_request_id": "a", "output": "ok"}],
            ("close", ID, "ok"),
        ),
        (
            [{"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "q"}}],
            ("web_search", {"query": "q"}, "no result"),
        ),
        (
            [{"type": "file_search_call", "id": "f", "status": "completed", "queries": ["q"], "results": []}],
            ("file_search", {"queries": ["q"]}, "ok"),
        ),
        (
            [{"type": "code_interpreter_call", "id": "i", "status": "failed", "code": "1/0", "container_id": "k"}],
            ("code_interpreter", {"code": "1/0"}, "error"),
        ),
        (shell({"type": "exit", "exit_code": 0}), ("shell", {"commands": ["rm a"]}, "ok")),
        (shell({"type": "exit", "exit_code": 1}), ("shell", {"commands": ["rm a"]}, "error")),
        (shell({"type": "timeout"}), ("shell", {"commands": ["rm a"]}, "error")),
        (
            [
                {"type": "apply_patch_call", "call_id": "c", "status": "completed", "operation": DELETE},
                {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": "no file"},
            ],
            ("apply_patch", DELETE, "error"),
        ),
        (
            [
                {"type": "code_execution_call", "id": "c", "arguments": {"code": "1/0"}},
                {"type": "code_execution_result", "call_id": "c", "result": "no", "is_error": True},
            ],
            ("code_execution", {"code": "1/0"}, "error"),
        ),
    ],
)
def test_a_hosted_tool_is_one_step_with_its_arguments_and_its_ending(items, call):
    assert [found[:3] for found in calls(read(*items))] == [call]


@pytest.mark.parametrize("model", get_args(get_args(ResponseOutputItem)[0]), ids=lambda model: model.__name__)
def test_no_call_among_the_sdks_output_items_is_dropped_in_silence(model):
    [kind] = get_args(model.model_fields["type"].annotation)

    run = read({"type": kind, "id": "i", "call_id": "c", "name": "close", "arguments": "{}"})

    assert len(run.tool_steps) == 1 or run.steps_lost or not kind.endswith(("call", "output", "request"))


def test_a_generated_image_is_not_kept():
    image = {"type": "image_generation_call", "id": "g", "status": "completed", "result": "aGk=", "size": "1x1"}
    assert calls(read(image)) == [("image_generation", {"size": "1x1"}, "ok", "[image]")]


@pytest.mark.parametrize(
    ("content", "state"),
    [
        ([{"type": "web_search_result", "url": "u", "encrypted_content": "NOISE"}], "ok"),
        ({"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}, "error"),
        ({"type": "bash_code_execution_result", "stdout": "", "stderr": "", "return_code": 0}, "ok"),
        ({"type": "bash_code_execution_result", "stdout": "", "stderr": "", "return_code": 2}, "error"),
    ],
)
def test_anthropics_server_tools_fail_by_their_own_marks(content, state):
    use = {"type": "server_tool_use", "id": "s", "name": "tool", "input": ID}
    [call] = calls(read(reply(use, {"type": "some_tool_result", "tool_use_id": "s", "content": content})))
    assert call[:3] == ("tool", ID, state)
    assert "NOISE" not in call[3]


def test_geminis_code_and_searches_are_steps():
    parts = [
        {"executableCode": {"language": "PYTHON", "code": "1/0"}, "thought": True, "text": None},
        {"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "no"}},
        {"toolCall": {"id": "t", "toolType": "URL_CONTEXT", "args": ID}},
        {"toolResponse": {"id": "t", "response": {"page": 1}}},
    ]
    assert calls(read({"role": "model", "parts": parts})) == [
        ("code_execution", {"language": "PYTHON", "code": "1/0"}, "error", "no"),
        ("url_context", ID, "ok", '{"page":1}'),
    ]


def test_a_gemini_response_gives_its_reply_and_the_search_behind_it():
    candidate = {"content": {"parts": [{"text": "Closed."}]}, "groundingMetadata": {"webSearchQueries": ["q"]}}
    request = {"contents": [{"parts": [{"text": "Close."}]}], "systemInstruction": {"parts": [{"text": "Help."}]}}

    [run] = read_chat_log({"request": request, "response": {"candidates": [candidate]}}, id="log")

    assert (run.system, run.task) == ("Help.", "Close.")
    assert calls(run) == [("google_search", {"queries": ["q"]}, "no result", "")]


@pytest.mark.parametrize("naming", [{"type": "tool-result"}, {"type": "dynamic-tool", "toolName": "result"}])
@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"state": "input-available"}, "no result"),
        ({"state": "approval-requested", "approval": {"id": "a"}}, "never ran"),
        ({"state": "approval-responded", "approval": {"id": "a", "approved": True}}, "no result"),
        ({"state": "approval-responded", "approval": {"id": "a", "approved": False}}, "never ran"),
        ({"state": "output-denied", "approval": {"id": "a", "approved": False}}, "never ran"),
        ({"state": "output-available", "output": "ok"}, "ok"),
        ({"state": "output-available", "output": {"type": "execution-denied"}}, "ok"),
        ({"state": "output-available", "output": {"content": [], "isError": True}}, "error"),
        ({"state": "output-error", "errorText": "down"}, "error"),
    ],
)
def test_a_vercel_ui_part_is_a_step_in_every_state_whatever_the_tool_is_called(naming, fields, state):
    parts = [{"type": "step-start"}, {**naming, "toolCallId": "c", "input": ID, **fields}]
    assert [call[:3] for call in calls(read({"role": "assistant", "parts": parts}))] == [("result", ID, state)]


def test_arguments_that_were_still_streaming_are_not_taken_as_whole():
    part = {"type": "tool-close", "toolCallId": "c", "state": "input-streaming", "input": {"id": 1}}
    assert [step.input_lost for step in read({"role": "assistant", "parts": [part]}).tool_steps] == [True]


@pytest.mark.parametrize("with_parts", [True, False])
def test_a_call_of_vercels_version_4_counts_once_and_comes_before_the_answer(with_parts):
    invocation = {"state": "result", "toolCallId": "c", "toolName": "close", "args": ID, "result": "ok"}
    parts = [{"type": "tool-invocation", "toolInvocation": invocation}, {"type": "text", "text": "Closed."}]
    message = DONE | {"toolInvocations": [invocation]} | ({"parts": parts} if with_parts else {})

    [run] = read_chat_log([ASK, message], id="log")

    assert calls(run) == [("close", ID, "ok", "ok")]
    assert [step.type for step in run.steps] == ["user", "llm", "tool", "llm"]


@pytest.mark.parametrize(
    ("output", "state", "text"),
    [
        (
            {"type": "execution-denied", "reason": "No."},
            "never ran",
            "The call was denied, and did not run. Reason: No.",
        ),
        ({"type": "text", "value": "ok", "providerOptions": {}}, "ok", "ok"),
        ({"type": "error-text", "value": "down"}, "error", "down"),
    ],
)
def test_a_vercel_call_that_waited_for_approval_ends_as_its_result_says(output, state, text):
    call = {"type": "tool-call", "toolCallId": "c", "toolName": "close", "input": ID}
    run = read(
        reply(call, {"type": "tool-approval-request", "approvalId": "a", "toolCallId": "c"}),
        {"role": "tool", "content": [{"type": "tool-approval-response", "approvalId": "a", "approved": True}]},
        {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "c", "output": output}]},
    )
    assert calls(run) == [("close", ID, state, text)]


FAILED = {"content": [{"type": "text", "text": "no"}], "isError": True}


@pytest.mark.parametrize(
    ("result", "state"),
    [
        ({"role": "tool", "content": json.dumps(FAILED)}, "error"),
        ({"role": "tool", "content": repr(FAILED)}, "error"),
        ({"role": "tool", "content": json.dumps(FAILED | {"isError": False})}, "ok"),
        ({"role": "tool", "content": {"jsonrpc": "2.0", "id": 1, "result": FAILED}}, "error"),
        ({"role": "tool", "content": {"jsonrpc": "2.0", "id": 1, "error": {"code": -1}}}, "error"),
        ({"role": "tool", "content": "meta=None content=[TextContent(text='no')] isError=True"}, "error"),
        ({"role": "tool", "content": "no", "error": True}, "error"),
        ({"role": "tool", "content": '{"rows": [{"isError": true}]}'}, "ok"),
        ({"role": "user", "content": [{"toolResult": {"content": [{"text": "no"}], "status": "error"}}]}, "error"),
        ({"role": "user", "parts": [{"functionResponse": {"response": {"error": "no"}}}]}, "error"),
        ({"role": "user", "parts": [{"functionResponse": {"response": {"error": None, "output": 1}}}]}, "ok"),
        ({"role": "user", "parts": [{"functionResponse": {"response": {"result": FAILED}}}]}, "error"),
    ],
)
def test_an_error_is_found_in_its_providers_own_shape(result, state):
    run = read(reply({"type": "tool_use", "name": "close", "input": ID}), result)
    assert [call[2] for call in calls(run)] == [state]


def test_blocks_of_a_type_and_a_value_are_read():
    call = {"type": "tool_call", "value": json.dumps({"name": "close", "arguments": ID})}
    run = read(reply(call), {"role": "tool", "content": [{"type": "text", "value": "ok"}]})
    assert calls(run) == [("close", ID, "ok", "ok")]


CALL = {"id": "c", "name": "close", "args": ID}
OPENAI_CALL = {"id": "c", "type": "function", "function": {"name": "close", "arguments": json.dumps(ID)}}


@pytest.mark.parametrize("with_type", [True, False])
@pytest.mark.parametrize(
    "asks",
    [
        AIMessage("", tool_calls=[CALL]),
        AIMessage("", tool_calls=[CALL], additional_kwargs={"tool_calls": [OPENAI_CALL]}),
        AIMessage([{"type": "tool_use", "id": "c", "name": "close", "input": {}}], tool_calls=[CALL]),
        AIMessageChunk("", tool_call_chunks=[CALL | {"args": json.dumps(ID), "index": 0}]),
    ],
)
def test_langchains_dumpd_is_read_even_where_it_names_only_the_class(asks, with_type):
    failed = ToolMessage("no", tool_call_id="c", status="error")
    log = dumpd([SystemMessage("Help."), HumanMessage("Close."), asks, failed, AIMessage("Closed.")])
    for message in [] if with_type else log:
        del message["kwargs"]["type"]

    [run] = read_chat_log(log, id="log")

    assert (run.system, run.task, calls(run)) == ("Help.", "Close.", [("close", ID, "error", "no")])


def test_a_call_that_is_only_among_the_providers_own_fields_is_read():
    run = read({"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [OPENAI_CALL]}})
    assert calls(run) == [("close", ID, "no result", "")]


@pytest.mark.parametrize(("status", "paused"), [("error", True), ("success", False)])
def test_langchains_rejection_is_a_denial_only_with_its_error_mark(status, paused):
    words = "User rejected the tool call for `close` with id c1"
    asks = AIMessage("", tool_calls=[{"name": "close", "args": ID, "id": "c1"}])
    [step] = read(dumpd(asks), dumpd(ToolMessage(words, tool_call_id="c1", status=status))).tool_steps
    assert (step.paused, step.error) == (paused, None)


@pytest.mark.parametrize(("named", "paused"), [("c1", True), ("c2", False)])
def test_where_the_status_was_dropped_a_rejection_must_name_its_own_call(named, paused):
    words = f"User rejected the tool call for `close` with id {named}. The tool was not executed."
    asks = AIMessage("", tool_calls=[{"name": "close", "args": ID, "id": "c1"}])
    [step] = read(dumpd(asks), {"role": "tool", "tool_call_id": "c1", "content": words}).tool_steps
    assert step.paused == paused


@pytest.mark.parametrize(
    ("provider", "blocks"),
    [
        ("openai", [{"type": "mcp_call", "id": "m", "name": "close", "arguments": '{"id": 7}', "output": "ok"}]),
        (
            "anthropic",
            [
                {"type": "mcp_tool_use", "id": "m", "name": "close", "input": ID},
                {"type": "mcp_tool_result", "tool_use_id": "m", "content": "ok"},
            ],
        ),
    ],
)
def test_langchains_remote_mcp_is_read_as_the_tool_that_it_wraps(provider, blocks):
    standard = AIMessage(blocks, response_metadata={"model_provider": provider}).content_blocks
    assert standard[0]["name"] == "remote_mcp"
    [step] = read(dumpd(AIMessage(standard))).tool_steps
    assert (step.name, json.loads(step.input), step.output) == ("close", ID, "ok")


@pytest.mark.parametrize("name", ["remote_mcp", "mcp_server:shop"])
def test_a_wrapper_that_does_not_name_its_tool_is_reported(name):
    assert read(reply({"type": "server_tool_call", "id": "m", "name": name, "args": ID})).steps_lost
