"""Find the actions that a model wrote as text: code blocks, ReAct's `Action:`, and calls in XML or JSON.

A model also writes such text to explain something to a person. So it is a tool call only when its output follows. Where
the next message may be output and may be a person's, the run is reported as not understood, and nothing is guessed.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from otel_trajeval.ingest.messages import Message
from otel_trajeval.ingest.parts import ToolCall, ToolResult
from otel_trajeval.ingest.unread import ARGUMENT_KEYS, Unread, called_name
from otel_trajeval.ingest.values import first_of, mapping_of, readable, repr_as_json, structure_of, text_of

# Each closing mark is optional in these patterns, so that text that never closes is scanned once.
_FENCE = re.compile(r"^[ \t]*+(`{3,}+|~{3,}+)[ \t]*+([\w+-]*+)[^\n]*+\n(.*?)(?:\1|\Z)", re.MULTILINE | re.DOTALL)
_TAG = re.compile(r"<([A-Za-z_][\w:.-]*+)(?:=([\w.-]++)| name=[\"']([^\"'<>]++)[\"'])?>(.*?)(?:</\1>|\Z)", re.DOTALL)
_CALL_TAG = re.compile(
    r"<(tool_call|tool_use|function_call|use_mcp_tool|execute_bash|execute_command|execute_ipython|bash"
    r"|function(?==)|(?:\w++:)?invoke(?= name=))(?:=([\w.-]++)| name=[\"']([^\"'<>]++)[\"'])?>(.*?)(?:</\1>|\Z)",
    re.DOTALL,
)
_REACT = re.compile(
    r"^\**+Action(?: \d++)?\**+:\**+[ \t]*+`?([\w.-]++(?: [\w.-]++){0,5}+)`?[ \t]*+"
    r"(?:\s*+\**+Action Input(?: \d++)?\**+:\**+(.*?)(?=^\**+(?:Action|Thought|Observation)\b|\Z)|[\[(]([^\n]*)[\])])",
    re.MULTILINE | re.DOTALL,
)
_INLINE_OUTPUT = re.compile(
    r"^Observation(?: \d++)?:.*?(?=^(?:Thought|Action|Final Answer)\b|\Z)"
    r"|<(tool_response|tool_result|function_results|observation)>.*?(?:</\1>|\Z)",
    re.MULTILINE | re.DOTALL,
)
_ONE_OUTPUT = re.compile(r"<(tool_response|tool_result|result)>(.*?)(?:</\1>|\Z)", re.DOTALL)

# How a harness opens a message that holds a tool's output. A person does not write these.
_OUTPUT = re.compile(
    r"\s*+(?:<(?:returncode|exit_code|tool_response|tool_result|tool_output|function_results?|observation)\b"
    r"|(?:\*\*)?(?:Observation|OBSERVATION)(?: \d++)?:|exitcode: -?\d|EXECUTION RESULT|\[\w++[^\]\n]*+\] Result:)"
)
# These mean output only after an action, since a person could write them.
_LABELLED = re.compile(
    r"\W{0,4}+(?:(?:(?:command|code|execution|tool|shell|terminal|function|console)[ _](?:(?:call|execution)[ _])?)?"
    r"(?:outputs?|results?|response|stdout|stderr|observation)"
    r"""(?: (?:of|from|for) [^\n:]{1,80})?["*]*+[:>\]\n]|(?:exit|return)[ _]?(?:code|status)\W{0,4}\d)"""
    r"|\W{0,4}+(?:tool|function)(?: [`'\"]?[\w.-]++[`'\"]?)? returned:"
    r"|\W{0,4}+(?:exit |rc=)-?\d{1,3}\b"
    r"|(?:(?:the|your) )?(?:command|process|script|code) (?:ran|executed|exited|finished|completed) "
    r"(?:successfully|with (?:exit |return )?(?:code|status))[^?\n]{0,60}+(?:\n|\Z)",
    re.IGNORECASE,
)
# Bare output: nothing, JSON, a listing, a program's complaint, a shell's prompt, or a line of only paths and numbers.
_BARE_OUTPUT = re.compile(
    r"\s*+(?:\Z|[{\[<]|\$ |total \d|[d-][rwx-]{9}|Traceback \(|removed '|\(no output|[a-z][\w./-]*+: "
    r"|(?:(?:[\w-]*+(?:[./][\w-]++)++/?|\d++)[ \t]*+)++(?:\n|\Z))|.*(?:bash-\$|exit code:? \d++\W?)\s*+\Z",
    re.DOTALL,
)
# More that a person may have pasted: a code block, a prompt, columns, a terse report, or a line that announces output.
_PASTED_OUTPUT = re.compile(
    r"\s*+(?:```|[\w.-]++@[\w.-]++:|\S++(?: \S++){0,2}+(?:  |\t)[ \t]*+\S++(?: \S++){0,2}+(?:  |\t)|On branch "
    r"|(?i:deleted|removed|created|killed|dropped) [\d'\"/]|[^\n?]{0,80}\" (?:deleted|created)"
    r"|(?i:[^\n?]{0,40}\b(?:output|stdout|stderr)(?: of [^\n:]{1,40})?:\s))"
)
_EXIT_CODE = re.compile(
    r"(?:returncode|(?:exit|return)[ _]?(?:code|status)|exited with code|^\W?exit|^rc)[\"'>:= ]{1,4}(-?\d{1,4})",
    re.IGNORECASE,
)
# Llama's calls: a reply that is only a list of Python calls with keyword arguments.
_PYTHON_CALLS = re.compile(r"\s*+(?:<\|python_tag\|>.++|\[[\w.]++\((?:\w++=.*)?\)\]\s*+)\Z", re.DOTALL)
# Instructions that tell the model that what it writes will be run.
_PROMISES_TO_RUN = re.compile(
    r"(?:will be|is|are|gets?) (?:then |automatically )?(?:executed|run)\b|(?:I|we|system) will (?:run|execute)"
    r"|(?:outputs?|results?) (?:comes? back|(?:will be|is|are) (?:returned|sent|shown|given))"
    r"|you(?: will|'ll)(?: then)? (?:see|get|receive) (?:the|its) (?:output|result)"
    r"|to (?:run|execute) an? [\w ]{0,12}command",
    re.IGNORECASE,
)
_SPEAKS_TO_MODEL = re.compile(r"\b[Yy]our (?:response|reply|answer|command|action|code)|\bYou are\b")
_NAMES_A_FORM = re.compile(r"```|backticks|fenced|(?:code|bash|shell) block|JSON|XML|<\w+>|Action:", re.IGNORECASE)

_SHELLS = (
    *("bash", "sh", "shell", "zsh", "console", "terminal"),
    *("mswea_bash_command", "execute_bash", "execute_command"),
)
_INTERPRETERS = {
    **dict.fromkeys(("python", "python3", "py", "ipython", "execute_ipython"), "python"),
    **{language: language for language in ("powershell", "sql", "javascript")},
}
_ANSWERS = ("final answer", "final_answer", "finish", "none")


def with_text_actions(messages: Sequence[Message], system: str = "") -> Sequence[Message]:
    """Turn the actions that replies hold as text into calls, and the messages that hold their output into results.

    `system` is the system prompt, if it is not among the messages.
    """
    call_ids = {call.id for message in messages for call in message.calls}
    read = [piece for message in messages for piece in _unrolled(message, has_tools=bool(call_ids))]
    is_harness = _promises_to_run([Message("system", system), *read[:2]])
    for position in range(len(read) - 1):
        reply, after = read[position : position + 2]
        if reply.role != "assistant" or reply.calls or not reply.text:
            continue
        if not after.results:
            read[position : position + 2] = _with_told_output(reply, after, is_harness, has_tools=bool(call_ids))
        elif after.role != "assistant" and after.results[0].id not in call_ids and (calls := _actions(reply.text)):
            # The result may know the tool by another name than the text does.
            unnamed = tuple(result._replace(name=None) for result in after.results)
            read[position : position + 2] = reply._replace(calls=calls), after._replace(results=unnamed)
    return read


def _promises_to_run(opening: Sequence[Message]) -> bool:
    """Whether the model's instructions say that text of some form will be run. Some harnesses give them as the user."""
    texts = (each.text for each in opening if each.role == "system" or _SPEAKS_TO_MODEL.search(each.text))
    return any(_PROMISES_TO_RUN.search(text) and _NAMES_A_FORM.search(text) for text in texts)


def _with_told_output(reply: Message, after: Message, is_harness: bool, *, has_tools: bool) -> tuple[Message, Message]:
    """Read a reply together with the next message, which may be a person's words or the output of its action.

    A model that `has_tools` of the usual kind writes code for people, unless a harness plainly answers it.
    """
    is_told = after.role != "assistant" or after.name != reply.name
    is_output = is_told and bool(_OUTPUT.match(after.text))
    is_labelled = is_told and bool(_LABELLED.match(after.text))
    if (is_output or (is_labelled and not has_tools)) and (calls := _actions(reply.text)):
        return reply._replace(calls=calls), after._replace(role="tool", text="", results=_results(calls, after))
    may_be_output = is_labelled or (
        is_told and bool(_BARE_OUTPUT.match(after.text) or _PASTED_OUTPUT.match(after.text))
    )
    if has_tools:
        in_doubt = may_be_output and _ends_with_call(reply.text)
    else:
        in_doubt = _ends_with_call(reply.text) or ((may_be_output or is_harness) and _may_be_action(reply.text))
    return (_doubted(reply) if is_output or in_doubt else reply), after


def _doubted(reply: Message) -> Message:
    return reply._replace(unread=(*reply.unread, Unread("an action written as text")))


def _unrolled(message: Message, *, has_tools: bool) -> list[Message]:
    """Split a reply that holds its own observations, as a ReAct scratchpad does, into replies and outputs.

    A model that `has_tools` of the usual kind may have made such observations up, so they are only reported.
    """
    if message.role != "assistant" or message.calls:
        return [message]
    pieces, start, scanned = [], 0, 0
    for output in _INLINE_OUTPUT.finditer(message.text):
        if any(_named_calls(message.text[scanned : output.start()])):
            pieces.append(message._replace(text=message.text[start : output.start()].strip(), results=(), lost=False))
            pieces.append(Message("user", output[0].strip(), position=message.position))
            start = output.end()
        scanned = output.end()
    if not pieces or has_tools:
        return [_doubted(message) if pieces else message]
    rest = message.text[start:].strip()
    return [*pieces, message._replace(text=rest)] if rest else pieces


def _results(calls: Sequence[ToolCall], output: Message) -> tuple[ToolResult, ...]:
    """Give each call its own part of the output. Output that is not divided goes to the last call."""
    texts = [match[2].strip() for match in _ONE_OUTPUT.finditer(output.text)]
    texts = texts if len(texts) == len(calls) else [output.text]
    results = [ToolResult(None, None, call.name) for call in calls[: -len(texts)]]
    for call, text in zip(calls[-len(texts) :], texts, strict=True):
        code = _EXIT_CODE.search(text.partition("\n")[0]) or _EXIT_CODE.search(text.rstrip().rpartition("\n")[2])
        results.append(ToolResult(text, None, call.name, is_error=bool(code and int(code[1])), cut=output.lost))
    return tuple(results)


def _actions(text: str) -> tuple[ToolCall, ...]:
    """Parse the actions in a reply. Beside a call that names its tool, a code block is only an illustration."""
    calls = tuple(_named_calls(text)) or tuple(_json_calls(text))
    blocks = (_code_call(match[2].lower(), match[3]) for match in _FENCE.finditer(text))
    return calls or tuple(filter(None, blocks))


def _may_be_action(text: str) -> bool:
    return bool(_actions(text) or _FENCE.search(text) or "Action:" in text or text.rstrip().endswith(">"))


def _ends_with_call(text: str) -> bool:
    """Whether a reply stops right after a call that names its tool, as one that waits for the result does."""
    end = len(text.rstrip())
    matches = (match for pattern in (_CALL_TAG, _REACT) for match in pattern.finditer(text))
    is_last = any(text[match.end() : end].strip() in ("", "</function_calls>") for match in matches)
    # JSON in a code block is an illustration, unless the reply holds nothing else.
    is_json = (text.endswith(("}", "]"), 0, end) or _FENCE.fullmatch(text.strip())) and any(_json_calls(text))
    return is_json or bool(_PYTHON_CALLS.match(text)) or (is_last and any(_named_calls(text)))


def _named_calls(text: str) -> Iterator[ToolCall]:
    """Parse the calls that are written in tags or in ReAct's form."""
    for match in _CALL_TAG.finditer(text):
        yield from _tagged_calls(match[1], match[2] or match[3], match[4].strip())
    for match in _REACT.finditer(text):
        if match[1].lower() not in _ANSWERS:
            given = (match[2] or match[3] or "").strip()
            fenced = _FENCE.match(given)
            yield _call(match[1], fenced[3].strip() if fenced else given)


def _tagged_calls(tag: str, name: str | None, body: str) -> Sequence[ToolCall]:
    # Qwen puts a tag that names the function inside its `tool_call`.
    if not name and (inner := _CALL_TAG.match(body)):
        name, body = inner[2] or inner[3], inner[4].strip()
    fields = {match[2] or match[3] or match[1]: _value(match[4].strip()) for match in _TAG.finditer(body)}
    if name:
        return [_call(name, body if body.startswith("{") else fields)]
    if tag == "execute_command" and fields:
        return [_call(tag, fields)]
    if code := _code_call(tag, body):
        return [code]
    # A call that cannot be parsed has no name, and is reported for that.
    return list(_json_calls(body)) or list(_calls_in(fields)) or [ToolCall("", body)]


def _value(text: str) -> Any:
    """Read the text of an XML parameter, which has no types, as JSON if it is that."""
    parsed = structure_of(f"[{text}]")
    return parsed[0] if parsed and len(parsed) == 1 else text


def _code_call(language: str, code: str) -> ToolCall | None:
    if language in _SHELLS:
        return _call("bash", {"command": code.strip()})
    return _call(_INTERPRETERS[language], {"code": code.strip()}) if language in _INTERPRETERS else None


def _json_calls(text: str) -> Iterator[ToolCall]:
    """Parse the calls that are written as JSON: in code blocks, on lines of their own, or once among other words."""
    blocks = [match[3] for match in _FENCE.finditer(text)]
    widest = [text[text.find(opener) : text.rfind(closer) + 1] for opener, closer in ("[]", "{}")]
    for candidates in [blocks] if blocks else (widest[:1], widest[1:], text.splitlines()):
        values = (structure_of(repr_as_json(each.strip())) for each in candidates)
        if calls := [call for value in values for call in _calls_in(value)]:
            yield from calls
            return


def _calls_in(value: Any) -> Iterator[ToolCall]:
    listed = (
        first_of(value, ("tool_calls", "tool_call", "function_call")) or value if isinstance(value, dict) else value
    )
    for item in map(mapping_of, listed if isinstance(listed, list) else [listed]):
        fields = mapping_of(item.get("function")) or item
        if (name := called_name(fields)) and name.lower() not in _ANSWERS:
            yield _call(name, first_of(fields, ARGUMENT_KEYS))


def _call(name: str, arguments: Any) -> ToolCall:
    return ToolCall(text_of(name) or "", readable(repr_as_json(text_of(arguments) or "{}")))
