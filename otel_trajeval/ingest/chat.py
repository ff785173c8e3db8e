"""Read logs of messages: a bare list, a request with its response, or a benchmark's record of a run.

Only the keys named here become steps, so a data set's answers never reach a trajectory.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from otel_trajeval.ingest.coverage import PAUSED_NOTE, unanswered_warnings
from otel_trajeval.ingest.drafts import OpenCalls, drafts_from, numbered
from otel_trajeval.ingest.messages import Message, langchain_type, parse_messages, role_of
from otel_trajeval.ingest.stray_calls import KnownCalls, may_hold_events
from otel_trajeval.ingest.teams import is_team_log, is_terminal, read_team_log
from otel_trajeval.ingest.text_actions import with_text_actions
from otel_trajeval.ingest.tool_blocks import grounding_blocks
from otel_trajeval.ingest.tool_calls import pause_unanswered
from otel_trajeval.ingest.tool_definitions import parse_tools
from otel_trajeval.ingest.unread import (
    Unread,
    called_names,
    described,
    looks_like_work,
    names_work,
    unknown_record,
    unread_in_steps,
    with_unread,
)
from otel_trajeval.ingest.values import PRIVATE_TYPES, first_of, label_of, list_of, mapping_of, text_of
from otel_trajeval.model import ToolDefinition, Trajectory, Usage
from otel_trajeval.util.text import well_formed

_MESSAGE_LISTS = ("messages", "traj", "history", "chat_history", "conversation", "trajectory", "input", "contents")
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_CONTENT_KEYS = frozenset({"content", "parts", "tool_calls", "function_call", "toolCalls", "toolInvocations"})
_ITEM_ENDINGS = ("_call", "_call_output", "_call_result", "_approval_request", "_approval_response")
# Where logs keep calls apart from their messages. Under these, anything with a name and arguments is a call.
_KEYS_OF_CALLS = ("tool_calls", "toolCalls", "function_calls", "tools_called", "intermediate_steps", "toolInvocations")
_KEYS_OF_STEPS = ("steps", "events", "actions", "output", "outputs", "completion", *_MESSAGE_LISTS)
# Of several choices, the application acts on the first.
_KEYS_OF_AN_EXCHANGE = ("request", "response", "choices", "candidates")
# Google's SDK runs Python functions itself, and returns the request's contents with those calls added.
_GEMINI_HISTORY = ("automatic_function_calling_history", "automaticFunctionCallingHistory")


def read_chat_log(document: Any, *, id: str) -> list[Trajectory] | None:
    """Read the runs in a list of messages, an object that holds one, or a list of either.

    Returns None if the document is none of these.
    """
    if (run := _read_run(document, id)) is not None:
        return [run]
    if not isinstance(document, list):
        return None
    runs = [_read_run(item, id if len(document) == 1 else f"{id}:{number}") for number, item in enumerate(document, 1)]
    return [run for run in runs if run is not None] or None


def _read_run(document: Any, id: str) -> Trajectory | None:
    log = document if isinstance(document, dict) else {"messages": document}
    request = _body(log.get("request")) or log
    response = _body(log.get("response")) or log
    asked = _message_list(response, _GEMINI_HISTORY) or _message_list(request)
    replies = _replies(response) or _plain_reply(log, asked)
    if not asked and replies and isinstance(prompt := first_of(request, ("input", "contents")), str):
        asked = [{"role": "user", "content": prompt}]
    if not asked:
        return None
    items = [*asked, *replies]
    if is_team_log(log, items):
        run = read_team_log(log, items, id=id)
    else:
        # A system prompt that stands beside the list is not one of its messages, and has no position.
        messages, paused = parse_messages(items, numbered=True), bool(log.get("__interrupt__"))
        run = trajectory_from_messages(messages, id=id, system=_system(request), tools=_tools(request), paused=paused)
        run = _named(replace(run, usage=_usage(response)), log)
    if not run.steps:
        return None
    stated = mapping_of(log.get("trajeval"))
    run = replace(run, expected=text_of(stated.get("expected")) or "", feedback=text_of(stated.get("feedback")) or "")
    lost = [
        Unread(f"the text of message {step.source_index}", may_be_call=False)
        for step in run.steps
        if step.type != "tool" and step.output_lost
    ]
    return with_unread(run, (*lost, *_unknown_roles(items), *_unread_beside(log, asked, replies, run)))


def _system(request: Mapping[str, Any]) -> str:
    prompt = first_of(request, _SYSTEM_KEYS) or first_of(mapping_of(request.get("config")), _SYSTEM_KEYS) or ""
    content = prompt.get("parts", prompt) if isinstance(prompt, dict) else prompt
    return "".join(message.text for message in parse_messages([{"role": "system", "content": content}]))


def _tools(request: Mapping[str, Any]) -> list[Any]:
    settings = mapping_of(first_of(request, ("toolConfig", "config")))
    return list_of(first_of(request, ("tools", "functions")) or settings.get("tools"))


def _unknown_roles(items: Sequence[Any]) -> Iterator[Unread]:
    """Report an unknown role that answers the assistant, since that is where a tool's result would stand."""
    roles = [label_of(item.get("role")) for item in items if isinstance(item, dict)]
    for before, role in pairwise(roles):
        if before == "assistant" and role and not (role_of(role) or role in PRIVATE_TYPES or is_terminal(role)):
            yield Unread(f"a message with the role {role!r}")


def _unread_beside(log: Mapping[str, Any], asked: list[Any], replies: list[Any], run: Trajectory) -> Iterator[Unread]:
    """Report a response that was not understood, and calls that the log keeps apart from its messages."""
    response = log.get("response")
    body = _body(response)
    if response and not replies:
        is_empty = body.get("error") or [] in (body.get("choices"), body.get("output"))
        if (_is_raw_response(log) and not is_empty) or unknown_record(response):
            yield Unread(described(body or response, "a response"))
    read, known = {step.name for step in run.tool_steps}, KnownCalls(run.steps)
    for key, value in {**_body(log.get("request")), **body, **log}.items():
        is_read = value is asked or value is replies or key in _KEYS_OF_AN_EXCHANGE
        if is_read or not (value and may_hold_events(key)):
            continue
        if key in _GEMINI_HISTORY or (isinstance(value, list | dict) and _holds_calls(key, value, read, known)):
            yield Unread(f"the key {key!r}")


def _holds_calls(key: str, value: Any, read: set[str], known: KnownCalls) -> bool:
    """Whether a key beside the messages holds a call that is no step. `read` names the tools of the steps."""
    is_for_work = key in _KEYS_OF_CALLS or key in _KEYS_OF_STEPS or names_work(str(key))
    has_work = is_for_work and (called_names(value) - read if read else looks_like_work(value))
    return bool(has_work) or (key in _KEYS_OF_CALLS and not read) or known.misses({key: value})


def _is_raw_response(log: Mapping[str, Any]) -> bool:
    """Whether a log's `response` is what a provider sent, as opposed to a value of the application's own."""
    response = log.get("response")
    return "request" in log or (isinstance(response, str) and response.startswith(("data:", "event:")))


def _plain_reply(log: Mapping[str, Any], asked: list[Any]) -> list[Any]:
    """Return the reply that a log keeps as text under `response`, unless its messages end with an answer."""
    text = log.get("response")
    if not (asked and isinstance(text, str) and text.strip()) or _is_raw_response(log) or unknown_record(text):
        return []
    last = [message for message in parse_messages(asked[-1:])[-1:] if message.role == "assistant"]
    return (
        [] if last and (not last[0].calls or text.strip() in last[0].text) else [{"role": "assistant", "content": text}]
    )


def _body(value: Any) -> Mapping[str, Any]:
    """Return a request or a response without the `body` wrapper that batch files and HTTP logs add."""
    wrapper = mapping_of(value)
    return mapping_of(wrapper.get("body")) or wrapper


def _message_list(request: Mapping[str, Any], keys: Sequence[str] = _MESSAGE_LISTS) -> list[Any]:
    """Find the request's list of messages. At least half of its items must be messages."""
    for key in keys:
        items = request.get(key)
        if isinstance(items, list) and sum(map(is_message, items)) * 2 >= len(items) > 0:
            return items
    return []


def _replies(response: Mapping[str, Any]) -> list[Any]:
    """Return the messages of a response from OpenAI, Anthropic, Gemini, Bedrock or Ollama."""
    if choices := list_of(response.get("choices")):
        choice = mapping_of(choices[0])
        reply = mapping_of(choice.get("message"))
        return [{"role": "assistant", "finish_reason": choice.get("finish_reason"), **reply}] if reply else []
    if candidates := list_of(response.get("candidates")):
        candidate = mapping_of(candidates[0])
        parts = list_of(mapping_of(candidate.get("content")).get("parts"))
        searches = [] if looks_like_work(parts) else grounding_blocks(candidate)
        return [{"role": "model", "parts": searches + parts}] if parts else []
    output = response.get("output")
    for message in (response, response.get("message"), output, mapping_of(output).get("message")):
        if is_message(message):
            return [message]
    return output if isinstance(output, list) and any(map(is_message, output)) else []


def _named(run: Trajectory, log: Mapping[str, Any]) -> Trajectory:
    """Take the run's id and case id from the log, where it has them."""
    task, trial = label_of(log.get("task_id")), label_of(log.get("trial"))
    if task is None:
        return replace(run, case_id=label_of(log.get("case_id")))
    return replace(run, id=f"task-{task}-trial-{trial}" if trial else f"task-{task}", case_id=task)


def _usage(response: Mapping[str, Any]) -> Usage:
    usage = mapping_of(first_of(response, ("usage", "usageMetadata")))

    def total(*keys: str) -> int:
        return sum(count for key in keys if isinstance(count := usage.get(key), int))

    # Anthropic counts cached tokens separately.
    cached = total("cache_read_input_tokens", "cache_creation_input_tokens")
    return Usage(
        total("prompt_tokens", "inputTokens", "promptTokenCount") or total("input_tokens") + cached,
        total("completion_tokens", "outputTokens", "candidatesTokenCount") or total("output_tokens"),
    )


def is_message(value: Any) -> bool:
    """Whether a value looks like a chat message, or like an item of the Responses API."""
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("role"), str):
        return not _CONTENT_KEYS.isdisjoint(value)
    kind = value.get("type")
    if not isinstance(kind, str):
        return isinstance(value.get("parts"), list) and value.keys() <= {"parts", "role"}
    if kind == "reasoning" or langchain_type(value):
        return not {"content", "data", "kwargs", "summary"}.isdisjoint(value)
    return kind.endswith(_ITEM_ENDINGS) or kind in ("mcp_list_tools", "item_reference")


def is_exchange(document: Any) -> bool:
    """Whether a document is one request to a model with its response, as a proxy logs them."""
    return isinstance(document, dict) and isinstance(document.get("response"), dict)


def continues(later: Trajectory, earlier: Trajectory) -> bool:
    """Whether the later exchange replays all of the earlier one, and adds to it."""
    return len(later.steps) > len(earlier.steps) and all(
        (old.type, old.input) == (new.type, new.input) and (old.output_lost or old.output == new.output)
        for old, new in zip(earlier.steps, later.steps, strict=False)
    )


def trajectory_from_messages(
    messages: Sequence[Message],
    *,
    id: str,
    system: str = "",
    tools: Iterable[Any] = (),
    text_actions: bool = True,
    paused: bool = False,
) -> Trajectory:
    """Read a list of messages as one run, however many turns it has.

    The first user message is the task, and the model's last words are the final output. `tools` holds `ToolDefinition`
    values, or definitions as a provider spells them. Turn `text_actions` off for an agent that is known never to run
    what its model writes as text. In a run that `paused` for a person, the last reply's unanswered calls never ran.
    """
    messages = with_text_actions(messages, system) if text_actions else messages
    drafts = drafts_from(messages, OpenCalls())
    if paused:
        pause_unanswered(drafts)
    steps = numbered(drafts)
    answers = (step.output for step in reversed(steps) if step.type == "llm" and step.output)
    prompts = [well_formed(system), *(message.text for message in messages if message.role == "system")]
    offered = list(tools)
    run = Trajectory(
        id=well_formed(id),
        steps=steps,
        task=next((step.output for step in steps if step.type == "user" and step.output), ""),
        system="\n\n".join(dict.fromkeys(filter(None, prompts))),
        final_output="" if paused else next(answers, ""),
        tools=(*(tool for tool in offered if isinstance(tool, ToolDefinition)), *parse_tools(offered)),
        warnings=(*unanswered_warnings(steps), *([PAUSED_NOTE] if paused else [])),
    )
    unread = [*(each for message in messages for each in message.unread), *unread_in_steps(steps)]
    if steps and not any(step.output or step.type == "tool" for step in steps):
        unread.append(Unread("the content of any message"))
    elif steps and all(step.type == "user" for step in steps):
        unread.append(Unread("a reply of the agent's, since every message is the user's"))
    return with_unread(run, unread)
