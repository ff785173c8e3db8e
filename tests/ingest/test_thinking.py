"""A provider's private thinking stays out of the trajectory, wherever it was recorded and wherever that was cut."""

import json

import pytest

from tests.support.spans import agent, chat, execute, read, read_all, root, said, span

TASK = said("user", "Refund order 7.")
THOUGHT = "PRIVATE musing"
BLOCKS = [
    {"type": "reasoning", "content": THOUGHT},
    {"content": THOUGHT, "type": "reasoning"},
    {"text": THOUGHT, "type": "reasoning"},
    {"signature": "c2ln", "thinking": THOUGHT, "type": "thinking"},
    {"text": THOUGHT, "thought": True},
]


@pytest.mark.parametrize("key", ["parts", "content"])
@pytest.mark.parametrize("block", BLOCKS, ids="-".join)
def test_a_reply_cut_anywhere_shows_no_thinking(block, key):
    reply = json.dumps([{"role": "assistant", key: [block, {"type": "text", "text": "Done."}]}])

    for length in range(len(reply) + 1):
        top = root()
        run = read(top, chat(1, top, [TASK], more={"gen_ai.output.messages": reply[:length]}))
        assert THOUGHT[:3] not in repr(run)
    assert run.final_output == "Done."


def test_a_cut_gemini_request_keeps_the_head_of_the_task():
    request = '{"contents": [{"parts": [{"text": "Refund order 7, which'

    assert read(span("call_llm", 1, {"gcp.vertex.agent.llm_request": request})).task == "Refund order 7, which"


@pytest.mark.parametrize("block", BLOCKS, ids="-".join)
def test_a_conversation_given_to_a_guardrail_shows_no_thinking(block):
    top = agent("a")
    conversation = json.dumps([{"role": "assistant", "parts": [block, {"type": "text", "content": "Done."}]}])
    guardrail = span("check", 2, {"openinference.span.kind": "GUARDRAIL", "input.value": conversation}, top)

    [step] = read(top, guardrail).steps

    assert (THOUGHT in step.input, "Done." in step.input) == (False, True)


@pytest.mark.parametrize(
    "result",
    [
        f"{{'messages': [AIMessage(content=[{{'thinking': '{THOUGHT}', 'type': 'thinking'}}, 'Done.'])]}}",
        f'{{"answer": "Done.", "messages": [{{"parts": [{{"type": "reasoning", "content": "{THOUGHT}',
        f'{{"messages": [{{"content": "Done.", "reasoning_content": "{THOUGHT}',
    ],
)
def test_a_result_that_cannot_be_parsed_shows_no_thinking(result):
    top = agent("a")

    [step] = read(top, execute("delegate", 1, top, result=result)).steps

    assert (THOUGHT in step.output, "Done." in step.output) == (False, True)


@pytest.mark.parametrize("text", [f"<think>{THOUGHT}</think>Done.", f"{THOUGHT}\n</think>\n\nDone."])
def test_thinking_in_tags_is_dropped_from_a_model_and_from_an_agent(text):
    model = chat(1, None, [TASK], said("assistant", text))
    whole_agent = span("helper", 1, {"openinference.span.kind": "AGENT", "output.value": text}, trace="b")

    assert [run.final_output for run in read_all([model, whole_agent])] == ["Done.", "Done."]
