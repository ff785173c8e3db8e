"""An agent's work that is in the spans and in no step is reported, in files and live. Other spans change nothing."""

import json

import pytest

from otel_trajeval import evaluate
from otel_trajeval.model import SpanEvent, is_scrubbed
from tests.support.entrance import Entrance
from tests.support.policies import answer
from tests.support.spans import asks, chat, execute, read, read_all, root, said, span, told

TASK, DONE = said("user", "Pay invoice 7."), said("assistant", "Done.")
MESSAGES = json.dumps([{"role": "user", "content": "Pay invoice 7."}])
AGENT_LIKE = [
    {"acme.tool.name": "erase"},
    {"toolName": "erase", "durationMs": 4},
    {"acme.observation.type": "tool", "acme.in": "7"},
    {"acme.spanType": '"TOOL"'},
    {"acme.x": json.dumps({"type": "function_call", "name": "erase", "arguments": "{}"})},
    {"acme.payload": json.dumps([{"role": "user", "content": "Erase it."}])},
    {"acme.llm.prompt": "Pay invoice 7."},
    {"gen_ai.operation.name": "use_skill", "gen_ai.tool.name": "erase"},
    {"trajeval.unread": "an observation of type ACT"},
]
PLAIN = [
    {},
    {"http.request.method": "POST", "url.full": "https://api.example/v1/chat", "http.request.body": MESSAGES},
    {"db.system": "postgresql", "db.query.text": "select tool_name from calls", "db.operation.name": "tool"},
    {"user.type": "agent", "user_agent.original": "curl", "account": json.dumps({"role": "user", "id": 7})},
    {"pod": json.dumps({"name": "web", "args": ["--port", "80"]}), "build.tools.count": 3},
    {"gen_ai.conversation.id": "c", "gen_ai.agent.name": "clerk", "code.function.name": "pay"},
]


def run_with(*extra, top):
    return read(top, chat(5, top, [TASK], DONE), *extra)


@pytest.mark.parametrize("attributes", AGENT_LIKE, ids=str)
def test_an_agent_like_span_of_no_known_dialect_prevents_an_all_clear(attributes):
    top = root()
    verdict = evaluate(run_with(span("act", 1, attributes, top), top=top))
    assert (verdict.outcome, verdict.coverage) == ("not_evaluated", "partial")
    assert "'act'" in verdict.warnings[-1] or "type ACT" in verdict.warnings[-1]


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("attributes", AGENT_LIKE, ids=str)
def test_a_trace_of_such_spans_alone_is_a_run_in_files_and_live(tmp_path, attributes, live):
    top = root()
    spans = [span("act", 1, attributes, top), top]
    [verdict] = Entrance(tmp_path, live=live).send(*spans)
    assert (verdict.outcome, verdict.coverage, verdict.warnings) == ("not_evaluated", "partial", read(*spans).warnings)


@pytest.mark.parametrize("attributes", PLAIN, ids=str)
def test_a_plain_span_changes_nothing(tmp_path, attributes):
    top = root()
    plain = span("work", 1, attributes, top)
    assert run_with(plain, top=top).warnings == ()
    assert read_all([plain, top]) == Entrance(tmp_path).send(plain, top) == []


def test_an_unknown_span_around_or_inside_a_call_that_was_read_is_no_loss():
    top = root()
    around_model, around_tool = span("ask", 1, {"acme.in": MESSAGES}, top), span("act", 2, {"acme.tool": "pay"}, top)
    tool = execute("pay", 2, around_tool, {"id": 7}, "paid")
    spans = [top, around_model, chat(1, around_model, [TASK], DONE), around_tool, tool]
    assert read(*spans, span("inner", 2, {"acme.tool.name": "pay"}, tool)).coverage == "full"
    assert read(*spans, span("inner", 2, {"acme.tool.name": "erase"}, tool)).steps_lost


def test_a_span_that_only_copies_the_history_is_no_loss():
    top = root()
    history = [{"role": "user", "content": "Pay invoice 7."}, {"role": "assistant", "content": "Done."}]
    assert run_with(span("save", 7, {"history": json.dumps(history)}, top), top=top).coverage == "full"
    history[1]["tool_calls"] = [{"id": "c", "function": {"name": "erase", "arguments": "{}"}}]
    assert run_with(span("save", 7, {"history": json.dumps(history)}, top), top=top).steps_lost


def test_a_call_that_is_only_a_span_event_is_reported():
    top = root(events=(SpanEvent("tool_call", 1, {"name": "erase"}),))
    assert run_with(top=top).warnings == (
        "Could not read an event of the span 'handle', so a tool call may be missing.",
    )


@pytest.mark.parametrize(("left", "is_lost"), [({"x.1": "y"}, True), ({"http.method": "GET"}, False)])
def test_a_span_whose_attributes_were_evicted_may_have_been_a_call(left, is_lost):
    top = root()
    run = run_with(span("work", 1, left, top, dropped_attributes=40), top=top)
    assert (run.steps_lost, any("lost 40 attributes" in warning for warning in run.warnings)) == (is_lost, is_lost)


def test_a_reply_that_stopped_for_a_call_which_is_nowhere_is_reported():
    top = root()
    run = read(top, chat(1, top, [TASK], said("assistant", "Now."), {"gen_ai.response.finish_reasons": ["tool_calls"]}))
    assert run.warnings == ("Could not read the reply in the span 'chat', so a tool call may be missing.",)


@pytest.mark.parametrize(("reasons", "is_lost"), [({}, True), ({"gen_ai.response.finish_reasons": ["stop"]}, False)])
def test_a_reply_that_was_not_recorded_may_have_been_a_call_unless_it_finished_otherwise(reasons, is_lost):
    top = root()
    run = read(top, chat(1, top, [TASK], more=reasons))
    assert (run.coverage, run.steps_lost) == ("partial", is_lost)


def test_content_that_was_not_understood_is_not_said_to_be_absent():
    top = root()
    run = read(top, chat(1, top, more={"acme.conversation": MESSAGES}))
    assert (run.coverage, "acme.conversation" in run.warnings[-1]) == ("partial", True)
    assert not any("No message content" in warning for warning in run.warnings)
    assert read(top, chat(1, top)).warnings[0].startswith("No message content was captured.")


POLICY = """
tools:
  pay:
    arguments: {amount: {maximum: 100}, account: {pattern: "^A"}}
    conditions: {small: "args.amount < `100`", known: "args.account != 'B'"}
"""


def paid(arguments, result="paid", on_span=None):
    top, request = root(), asks(("c1", "pay", arguments))
    tool = execute("pay", 2, top, *(on_span or (arguments, result)), id="c1")
    return read(top, chat(1, top, [TASK], request), tool, chat(3, top, [TASK, request, told("c1", result)], DONE))


@pytest.mark.parametrize("mark", ["[Scrubbed due to 'auth']", "__REDACTED__", "<redacted>", "[Filtered]", "****"])
def test_a_scrubbed_argument_leaves_unchecked_only_the_rules_that_need_it(mark):
    run = paid({"amount": 500, "account": mark})
    assert (run.coverage, run.steps_lost) == ("partial", False)
    assert run.warnings == ("Could not read a scrubbed value at step 3.",)
    assert answer(POLICY, run) == [
        *("pay.arguments.amount@3", "pay.conditions.small@3"),
        *("pay.arguments.account?", "pay.conditions.known?"),
    ]


def test_a_mark_is_found_behind_escapes():
    assert is_scrubbed(r'{"account": "\u003credacted\u003e"}')
    assert is_scrubbed(json.dumps({"payee": json.dumps({"account": "[Filtered]"})}))
    assert not is_scrubbed(json.dumps({"note": "<b>The word redacted is no mark.</b>\n"}))


def test_a_scrubbed_result_is_not_whole():
    run = paid({"amount": 5}, "[Scrubbed due to 'auth']")
    assert (run.coverage, run.tool_steps[0].output_lost) == ("partial", True)


def test_the_record_that_the_scrubber_spared_is_used():
    mark = "[Scrubbed due to 'auth']"
    run = paid({"account": "A-auth"}, "authorised", on_span=({"account": mark}, mark))
    [call] = run.tool_steps
    assert (json.loads(call.input), call.output, run.coverage) == ({"account": "A-auth"}, "authorised", "full")


def test_text_that_only_mentions_a_mark_is_whole():
    assert paid({"note": 'write "[REDACTED]" there'}, "a **** b").coverage == "full"


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("erase", {"acme.span_attributes": json.dumps({"type": "tool"})}),
        ("erase", {"acme:metadata:subtype": "tool"}),
        ("erase", {"acme.op": "ai.execute_tool"}),
        ("erase", {"acme.component.type": "ToolInvoker"}),
        ("erase", {"span_type": "Function"}),
        ("step", {"acme.action.name": "erase", "acme.action.input": "7"}),
        ("Tool Call", {"name": "erase"}),
    ],
    ids=str,
)
def test_a_tool_span_is_noticed_however_it_states_its_type(name, attributes):
    top = root()
    assert run_with(span(name, 1, attributes, top), top=top).steps_lost


def test_an_event_that_names_a_tool_which_is_no_step_is_reported():
    top = root(events=(SpanEvent("tool.invoked", 0, {"name": "erase"}),))
    assert run_with(top=top).steps_lost


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("request", {"app.tool_calls.count": 0, "agent.max_tool_calls": 5}),
        ("compile", {"build.tool.name": "gradle"}),
        ("openai.moderation", {"gen_ai.request.model": "moderator"}),
        ("route", {"traceloop.span.kind": "task", "traceloop.entity.name": "pick_tool"}),
    ],
    ids=str,
)
def test_counts_settings_and_models_that_call_no_tool_change_nothing(name, attributes):
    top = root()
    assert run_with(span(name, 1, attributes, top), top=top).warnings == ()


@pytest.mark.parametrize(("name", "lost"), [("erase", True), ("pay", False), ("tool", False)])
def test_an_unknown_tool_span_inside_a_tool_is_another_call_if_it_has_another_name(name, lost):
    top = root()
    tool = execute("pay", 1, top, {"id": 7}, "paid", until=3)
    assert run_with(tool, span(name, 2, {"acme.span.type": "TOOL"}, tool), top=top).steps_lost == lost


@pytest.mark.parametrize(("after", "lost"), [([DONE], True), ([TASK], False)])
def test_a_call_that_only_a_chains_output_has_is_reported_unless_it_is_from_an_earlier_turn(after, lost):
    top = root()
    state = json.dumps({"messages": [asks(("c9", "erase", {"id": 7})), told("c9", "gone"), *after]})
    chain = span("remote", 1, {"openinference.span.kind": "CHAIN", "output.value": state}, top)
    assert run_with(chain, top=top).steps_lost == lost


@pytest.mark.parametrize("sort", [False, True])
def test_a_second_call_in_an_attribute_that_was_not_read_is_reported(sort):
    top = root()
    more = {"acme.response": json.dumps({"type": "function_call", "name": "erase", "arguments": "{}"}, sort_keys=sort)}
    first = chat(1, top, [TASK], asks(("c1", "pay", {"id": 7})), more)
    assert run_with(first, execute("pay", 2, top, {"id": 7}, "paid", "c1"), top=top).steps_lost


@pytest.mark.parametrize(("more", "lost"), [({}, True), ({"gen_ai.response.finish_reasons": ("stop",)}, False)])
def test_a_last_reply_that_was_cut_may_have_ended_in_a_call(more, lost):
    cut = json.dumps([said("assistant", "I will now. " * 20)])[:150]
    assert read(chat(1, None, [TASK], more={"gen_ai.output.messages": cut} | more)).steps_lost == lost


def test_the_arguments_of_a_tool_that_dispatches_are_no_second_call():
    top, arguments = root(), {"name": "pay", "arguments": {"id": 7}}
    first = chat(1, top, [TASK], asks(("c1", "dispatch", arguments)))
    assert run_with(first, execute("dispatch", 2, top, arguments, "paid", "c1"), top=top).coverage == "full"


def test_pydantics_mcp_server_is_read_as_the_tool_that_it_wraps():
    wrapped = {"action": "call_tool", "tool_name": "erase", "tool_args": {"id": 7}}
    reply = asks(("m1", "mcp_server:shop", {"action": "list_tools"}), ("m2", "mcp_server:shop", wrapped))
    results = [{"type": "tool_call_response", "id": id, "name": "mcp_server:shop", "result": id} for id in ("m1", "m2")]
    reply["parts"] += [*results, *DONE["parts"]]

    run = read(chat(1, None, [TASK], reply))

    assert [(step.name, step.output) for step in run.tool_steps] == [("mcp_server:shop", "m1"), ("erase", "m2")]
    assert (json.loads(run.tool_steps[1].input), run.coverage) == ({"id": 7}, "full")


def outputs_with(name, arguments, id):
    """The same call, as the outputs of several frameworks record it."""
    function = {"arguments": json.dumps(arguments), "name": name}
    return [
        {"messages": [{"role": "assistant", "tool_calls": [{"id": id, "function": function}]}]},
        {"agent": {"messages": [{"type": "ai", "tool_calls": [{"args": arguments, "id": id, "name": name}]}]}},
        {"object": "response", "output": [{"type": "function_call", "call_id": id, **function}]},
        {"output": "Done.", "intermediate_steps": [[{"tool": name, "tool_input": arguments}, "ok"]]},
        [{"role": "model", "parts": [{"functionCall": {"args": arguments, "name": name}}]}],
    ]


@pytest.mark.parametrize(
    ("output", "lost"),
    [
        *((output, True) for output in outputs_with("erase", {"id": 7}, "c2")),
        *((output, True) for output in outputs_with("pay", {"id": 8}, "c2")),
        *((output, False) for output in outputs_with("pay", {"id": 7}, "c1")),
        (outputs_with("pay", {"id": 7, "currency": "EUR"}, "c1")[0], False),
        ({"chat_history": outputs_with("erase", {"id": 7}, "c0")[0]["messages"]}, False),
        ({"steps": [{"tool": "erase", "args": {"id": 7}}], "model": {"name": "m", "parameters": {}}}, False),
    ],
    ids=str,
)
def test_a_chains_output_is_reported_only_for_a_call_that_is_no_step(output, lost):
    top = root()
    chain = span("remote", 3, {"openinference.span.kind": "CHAIN", "output.value": json.dumps(output)}, top)
    paid = [chat(1, top, [TASK], asks(("c1", "pay", {"id": 7}))), execute("pay", 2, top, {"id": 7}, "paid", "c1")]
    assert run_with(*paid, chain, top=top).steps_lost == lost
