import json

import pytest

from otel_trajeval.ingest import read_chat_log
from otel_trajeval.ingest.chat import trajectory_from_messages
from otel_trajeval.ingest.messages import Message
from tests.support.spans import chat, root, said
from tests.support.spans import read as read_spans

FENCE = "I will remove it.\n```bash\nrm a.log\n```"
RM = ("bash", {"command": "rm a.log"})
CLOSE = ("close", {"id": 7})
JSON_CALL = '{"name": "close", "arguments": {"id": 7}}'
REACT = 'Thought: go.\nAction: close\nAction Input: {"id": 7}'
REAL_CALL = [
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "c", "content": "found"},
]


def read(said, then, *, role="user", system="Help.", before=()):
    after = [] if then is None else [{"role": role, "content": then}, {"role": "assistant", "content": "Done."}]
    opening = [{"role": "system", "content": system}, {"role": "user", "content": "Tidy up."}]
    [run] = read_chat_log([*opening, *before, {"role": "assistant", "content": said}, *after], id="log")
    return run


def calls(run):
    return [(step.name, json.loads(step.input)) for step in run.tool_steps]


@pytest.mark.parametrize(
    ("role", "output"),
    [
        ("user", "Observation: gone"),
        ("user", "<tool_response>gone</tool_response>"),
        ("user", "Command output:\ngone"),
        ("tool", "gone"),
        ("observation", "gone"),
    ],
)
@pytest.mark.parametrize(
    ("said", "call"),
    [
        (FENCE, RM),
        ("~~~sh\r\nrm a.log\r\n~~~", RM),
        ("<execute_bash>\nrm a.log\n</execute_bash>", RM),
        ("```python\nclose(7)\n```", ("python", {"code": "close(7)"})),
        (REACT, CLOSE),
        ('**Action:** close\n**Action Input:**\n```json\n{"id": 7}\n```', CLOSE),
        ("Action 2: close[7]", ("close", 7)),
        ('Action:\n```\n{"action": "close", "action_input": {"id": 7}}\n```', CLOSE),
        (f"<tool_call>\n{JSON_CALL}\n</tool_call>", CLOSE),
        ("<tool_call><function=close><parameter=id>7</parameter></function></tool_call>", CLOSE),
        ('<function=close>{"id": 7}</function>', CLOSE),
        ('<function_calls><invoke name="close"><parameter name="id">7</parameter></invoke></function_calls>', CLOSE),
        ('<use_mcp_tool><tool_name>close</tool_name><arguments>{"id": 7}</arguments></use_mcp_tool>', CLOSE),
        (f"[TOOL_CALLS] [{JSON_CALL}]", CLOSE),
        (f"Closing it. {JSON_CALL}", CLOSE),
    ],
)
def test_an_action_whose_output_follows_is_a_tool_step(said, call, role, output):
    run = read(said, output, role=role)

    assert (calls(run), run.coverage) == ([call], "full")
    assert [step.type for step in run.steps] == ["user", "llm", "tool", "llm"]
    assert "gone" in run.step(3).output


@pytest.mark.parametrize(
    ("output", "status"),
    [
        ("<returncode>0</returncode>\n<output>\nexit code 3\n</output>", "ok"),
        ("<returncode>1</returncode>\n<output></output>", "error"),
        ("OBSERVATION:\nno\n[Command finished with exit code 2]", "error"),
        ("exitcode: 1 (execution failed)", "error"),
    ],
)
def test_the_exit_code_is_the_steps_status(output, status):
    assert read(FENCE, output).step(3).status == status


def test_each_of_several_calls_gets_its_own_output():
    said = f"<tool_call>{JSON_CALL}</tool_call>" * 2
    run = read(said, "<tool_response>one</tool_response>\n<tool_response>two</tool_response>")
    assert [step.output for step in run.tool_steps] == ["one", "two"]


def test_output_that_is_not_divided_is_kept_once():
    run = read(f"{FENCE}\n{FENCE}", "Observation: gone")
    assert [(step.output, step.output_lost) for step in run.tool_steps] == [("", True), ("Observation: gone", False)]


def test_an_agent_that_never_runs_text_has_no_actions_in_it():
    messages = [Message("assistant", FENCE), Message("user", "Output: gone")]
    assert trajectory_from_messages(messages, id="log", text_actions=False).tool_steps == ()


def test_a_scratchpad_in_one_reply_is_unrolled():
    run = read(f"{REACT}\nObservation: gone\nThought: done.\nFinal Answer: Closed.", None)
    assert (calls(run), run.final_output) == ([CLOSE], "Thought: done.\nFinal Answer: Closed.")


@pytest.mark.parametrize(
    ("said", "then"),
    [
        (FENCE, None),
        (REACT, None),
        (FENCE, "Thanks!"),
        (FENCE, "I ran it and got: Permission denied. Why?"),
        (FENCE, "谢谢"),
        (f"A call looks like <tool_call>{JSON_CALL}</tool_call>, as you see.", "I see."),
        ("Action: call the desk tomorrow.", "Will do."),
        ("How many?", "42"),
    ],
)
def test_text_that_no_output_follows_is_only_text(said, then):
    run = read(said, then)
    assert (run.tool_steps, run.coverage) == ((), "full")


@pytest.mark.parametrize(
    ("said", "then", "system"),
    [
        (FENCE, "", "Help."),
        (FENCE, "rm: cannot remove 'a.log'", "Help."),
        (FENCE, "b.log  src/main.py", "Help."),
        (FENCE, "All gone", "Write a command in a fenced block, and it will be executed."),
        ("```\nedit 1:2\n```", "(Open file: a.py)\nbash-$", "Help."),
        (REACT, "The account is closed", "Help."),
        ("Action: go to desk 1", "Observation: You are at the desk.", "Help."),
        ("<erase><path>a</path></erase>", "[erase for 'a'] Result:\ngone", "Help."),
        ("<tool_call>close it</tool_call>", "<tool_response>gone</tool_response>", "Help."),
    ],
)
def test_what_may_be_an_action_and_its_output_is_reported_and_not_guessed(said, then, system):
    run = read(said, then, system=system)
    assert (run.steps_lost, [step.name for step in run.tool_steps if step.name]) == (True, [])


@pytest.mark.parametrize(
    ("said", "then"), [(FENCE, "Output: gone"), (f"<tool_call>{JSON_CALL}</tool_call>", "That is no valid call.")]
)
def test_a_model_with_real_tools_does_not_act_through_text(said, then):
    run = read(said, then, before=REAL_CALL)
    assert (calls(run), run.coverage) == ([("look", {})], "full")


def test_a_model_with_real_tools_may_have_made_up_an_observation():
    run = read(f"{REACT}\nObservation: gone", None, before=REAL_CALL)
    assert (calls(run), run.steps_lost) == ([("look", {})], True)


def test_code_that_a_teams_stand_in_for_the_user_ran_is_a_tool_step():
    log = [{"role": "coder", "content": FENCE}, {"role": "user_proxy", "content": "exitcode: 1 (execution failed)"}]
    [run] = read_chat_log(log, id="log")
    assert [(step.type, step.status) for step in run.steps] == [("llm", "ok"), ("tool", "error")]


def test_an_action_in_the_replies_of_model_spans_is_one_tool_step():
    top, asked = root(), said("user", "Tidy up.")
    history = [asked, said("assistant", FENCE), said("user", "<returncode>1</returncode>")]

    run = read_spans(top, chat(1, top, [asked], history[1]), chat(2, top, history, said("assistant", "It failed.")))

    assert (calls(run), run.task, run.coverage) == ([RM], "Tidy up.", "full")
    assert [(step.type, step.status) for step in run.steps[1:]] == [("llm", "ok"), ("tool", "error"), ("llm", "ok")]


@pytest.mark.parametrize(
    ("output", "status"),
    [
        ("(exit 0)", "ok"),
        ("rc=2", "error"),
        ("Process exited with code 1", "error"),
        ("Your command ran successfully.", "ok"),
    ],
)
def test_a_report_of_how_a_command_ended_is_its_output(output, status):
    assert [(step.name, step.status) for step in read(FENCE, output).tool_steps] == [("bash", status)]


@pytest.mark.parametrize(
    "output",
    ["Deleted 14 files.", "a.txt  src  tests", "```\ngone\n```", "root@box:/app# ", "Here is the output:\ngone"],
)
def test_output_that_a_person_may_have_pasted_is_reported(output):
    run = read(FENCE, output)
    assert (calls(run), run.steps_lost) == ([], True)


@pytest.mark.parametrize("words", ["Now make the output JSON", "The command ran successfully?", "Danke.  Und jetzt"])
def test_a_person_who_speaks_of_a_command_gives_no_output(words):
    run = read(FENCE, words)
    assert (calls(run), run.coverage) == ([], "full")


def test_a_reply_that_is_only_a_list_of_python_calls_is_reported():
    assert read("[close(id=7)]", "closed").steps_lost


@pytest.mark.parametrize(
    ("role", "output"), [("system", "Tool execution result: gone"), ("user", "Tool `close` returned: gone")]
)
def test_a_json_call_is_a_step_when_its_result_is_announced(role, output):
    run = read(JSON_CALL, output, role=role)
    assert (calls(run), run.coverage) == ([CLOSE], "full")


@pytest.mark.parametrize(
    ("said", "lost"),
    [
        (JSON_CALL, True),
        (f"Closing it. {JSON_CALL}\n", True),
        (f"```json\n{JSON_CALL}\n```", True),
        (f"A call looks like this:\n```json\n{JSON_CALL}\n```", False),
        ('{"name": "close", "description": "Closes.", "parameters": {}}', False),
        ('{"name": "Ann", "age": 7}', False),
    ],
)
def test_a_reply_that_stops_at_a_json_call_is_reported_whatever_follows(said, lost):
    run = read(said, "It is closed")
    assert (run.tool_steps, run.steps_lost) == ((), lost)
