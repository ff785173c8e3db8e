"""Gemini CLI: the sessions under `~/.gemini/tmp`, and what `--output-format stream-json` prints.

A session is one object with `messages`, or JSON Lines: a header, and then each message, written again under its id
whenever it grows. Messages that the user rewound or removed are kept, since their calls did run.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from otel_trajeval.ingest.parts import ToolResult, result_text
from otel_trajeval.ingest.unread import Unread, described, unknown_keys, with_unread
from otel_trajeval.ingest.values import first_of, label_of, list_of, mapping_of, text_of
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.sources.formats.base import FileContext, FileFormat, Item, has_keys
from otel_trajeval.sources.formats.coding_agents.folders import files_beside
from otel_trajeval.sources.formats.coding_agents.session import (
    Fields,
    LoggedMessage,
    Session,
    call,
    kind_of,
    listed,
    usage_of,
)
from otel_trajeval.sources.formats.coding_agents.shell import exit_code, was_refused
from otel_trajeval.sources.framing import Document

_AGENT = "gemini-cli"
_SHELL = "run_shell_command"
_STARTS_AGENT = (
    "invoke_agent",
    "delegate_to_agent",
    "generalist",
    "codebase_investigator",
    "browser_agent",
    "cli_help",
)
# Some versions make each sub-agent a tool of its own name, which only its result tells from other tools.
_AGENT_RESULT = re.compile(r"\s*Subagent \S+ (?:finished|failed)", re.IGNORECASE)
_NOTICES = ("info", "warning", "error")
_ADDED_TEXT = ("<session_context>", "<hook_context>", "<state_snapshot>", "This is the Gemini CLI. We are setting up")
_REPLY_KEYS = ("id", "type", "timestamp", "content", "displayContent", "toolCalls", "thoughts", "tokens", "model")


def _matches(value: Any) -> bool:
    return any(map(_is_record, listed(value)[:10]))


def _is_record(value: Any) -> bool:
    if has_keys(value, "sessionId") and ("projectHash" in value or has_keys(value, "startTime", "messages")):
        return True
    return _starts_stream(value) or (kind_of(value) == "gemini" and "id" in value)


def _starts_stream(value: Any) -> bool:
    return kind_of(value) == "init" and has_keys(value, "session_id", "model")


def _read(documents: Iterable[Document], file: FileContext) -> Iterator[Item]:
    session = Session(_AGENT)
    records = session.records(documents)
    if any(map(_starts_stream, records)):
        _take_stream(records, session)
    else:
        started = _take_session(records, session)
        for path in files_beside(file.path, "{}/*.json*", session.conversation_id):
            subagent = Session("sub-agent")
            started |= _take_session(subagent.records(file.read_sibling(path)), subagent)
            session.subagents.append((started.pop(path.stem, None), subagent))
        for agent in started.keys() - {subagent.conversation_id for _, subagent in session.subagents}:
            session.not_read(f"the session of the sub-agent {agent}")
    run = session.to_run(file.name)
    # The stream and older sessions give no sub-agent's id.
    if isinstance(run, Trajectory) and sum(map(_started_agent, run.tool_steps)) > len(session.subagents):
        run = with_unread(run, [Unread("the work of a sub-agent")])
    yield run


def _started_agent(step: Step) -> bool:
    return not step.paused and (step.name in _STARTS_AGENT or bool(_AGENT_RESULT.match(step.output)))


def _take_session(records: list[Fields], session: Session) -> dict[str, LoggedMessage]:
    """Add a session's messages. Returns the ids of the sub-agents that it started, each with the reply that did so."""
    started: dict[str, LoggedMessage] = {}
    answered: set[str | None] = set()
    for message in _latest_messages(records, session):
        kind, parts = kind_of(message), listed(message.get("content") or [])
        session.note_time(message.get("timestamp"))
        if kind in ("gemini", "model"):
            calls = session.objects(message.get("toolCalls"), "tool calls")
            # A message's parts may repeat its calls, and the next one's may repeat their results.
            answered.update(filter(None, (label_of(each.get("id")) for each in calls if each.get("result"))))
            parts = [part for part in parts if not (calls and has_keys(part, "functionCall"))]
            turn = session.reply(parts, [call(each.get("name"), each.get("args"), each.get("id")) for each in calls])
            turn.model = label_of(message.get("model"))
            turn.usage = usage_of(message.get("tokens"), ("input", "tool"), ("output", "thoughts"))
            started |= {agent: turn for each in calls if (agent := label_of(each.get("agentId")))}
            for each in calls:
                _take_result(each, session)
            session.unread += unknown_keys(message, _REPLY_KEYS, [kind_of(each, "name") for each in calls])
        elif kind == "user":
            _take_user([part for part in parts if label_of(_response(part).get("id")) not in answered], session)
        elif kind not in _NOTICES or "toolCalls" in message:
            session.not_read(described(message, "a message"))
    return started


def _latest_messages(records: list[Fields], session: Session) -> Iterable[Fields]:
    """Return each message as it was last written, in the order in which they first appeared."""
    messages: dict[object, Fields] = {}
    for record in records:
        session.conversation_id = session.conversation_id or label_of(record.get("sessionId"))
        if "$patch" in record:
            # A patch changes what the model is shown from then on, and not what happened.
            continue
        if "sessionId" in record or "$set" in record:
            written = session.objects((mapping_of(record.get("$set")) or record).get("messages"), "messages")
        else:
            written = [] if "$rewindTo" in record else [record]
        for message in written:
            key = label_of(message.get("id")) or len(messages)
            messages[key] = _grown(messages[key], message) if key in messages else message
    return messages.values()


def _grown(old: Fields, new: Fields) -> Fields:
    """Merge two versions of a message, without losing a call that only the older one has."""
    calls = {}
    for version in (old, new):
        if not isinstance(version.get("toolCalls") or [], list):
            return version
        for position, each in enumerate(list_of(version.get("toolCalls"))):
            fields = mapping_of(each)
            calls[label_of(fields.get("id")) or position, text_of(fields.get("args"))] = each
    return {**old, **new, "toolCalls": list(calls.values()) or None}


def _response(part: Any) -> Fields:
    return mapping_of(part.get("functionResponse")) if isinstance(part, dict) else {}


def _take_user(parts: list[Any], session: Session) -> None:
    first = parts[0] if parts else None
    text = first.get("text") if isinstance(first, dict) else first
    if isinstance(text, str) and text.lstrip().startswith(_ADDED_TEXT):
        session.context(parts.pop(0))
    if parts:
        session.user(parts)


def _take_result(fields: Fields, session: Session) -> None:
    """Add the result that a recorded call holds. A command that exits with an error still has the status `success`."""
    status, parts = kind_of(fields, "status"), listed(fields.get("result") or [])
    response = next((mapping_of(_response(part).get("response")) for part in parts if _response(part)), {})
    value = first_of(response, ("error", "output")) if response else parts or fields.get("resultDisplay")
    text = result_text(response or None if value is None else value)
    never_ran = status == "awaiting_approval" or (status != "success" and was_refused(_AGENT, text))
    failed = status == "error" or (status != "cancelled" and bool(response.get("error")))
    failed = failed or (fields.get("name") == _SHELL and bool(exit_code(text)))
    id, name = label_of(fields.get("id")), label_of(fields.get("name"))
    if text is not None or failed or never_ran or not id:
        session.result(ToolResult(text, id, name, failed, never_ran=never_ran))


def _take_stream(events: list[Fields], session: Session) -> None:
    for (kind, role), group in groupby(events, lambda event: (kind_of(event), kind_of(event, "role"))):
        if (kind, role) == ("message", "assistant"):
            session.reply("".join(text_of(event.get("content")) or "" for event in group))
            continue
        for event in group:
            _take_event(event, session)


def _take_event(event: Fields, session: Session) -> None:
    kind, id = kind_of(event), label_of(event.get("tool_id"))
    failed, error = event.get("status") == "error", text_of(mapping_of(event.get("error")).get("message"))
    session.note_time(event.get("timestamp"))
    if kind == "init":
        session.conversation_id, session.model = label_of(event.get("session_id")), label_of(event.get("model"))
    elif (kind, event.get("role")) == ("message", "user"):
        session.user(event.get("content"))
    elif kind == "tool_use":
        session.reply(calls=[call(event.get("tool_name"), event.get("parameters"), id)], to=session.open_reply)
    elif kind == "tool_result":
        text = error or text_of(event.get("output"))
        session.result(ToolResult(text, id, is_error=failed, never_ran=failed and was_refused(_AGENT, text)))
    elif kind == "result":
        session.usage = usage_of(event.get("stats"), ("input_tokens",), ("output_tokens",))
        session.error = (error or "The run failed.") if failed else None
    elif kind not in _NOTICES:
        session.unknown(event, "an event")


GEMINI_CLI = FileFormat("a Gemini CLI session", _matches, _read, scope="file")
