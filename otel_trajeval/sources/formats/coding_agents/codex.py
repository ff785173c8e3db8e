"""Codex CLI's rollouts, under `~/.codex/sessions`.

A rollout holds items of the Responses API. Newer ones wrap each in a `response_item` record, and add events that mostly
repeat them. Older ones have a header and then bare items, or are one object with `session` and `items`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from otel_trajeval.ingest.parts import ToolCall, ToolResult, result_text
from otel_trajeval.ingest.unread import described
from otel_trajeval.ingest.values import first_of, integer_of, is_private, label_of, mapping_of, text_of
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

_AGENT = "codex"
_WRAPPED = ("session_meta", "response_item", "event_msg", "turn_context")
# A compaction replaces what the model sees, and the items before it stay in the file.
_BOOKKEEPING = frozenset(
    {"compacted", "context_compaction", "ghost_snapshot", "world_state", "token_usage_record"}
    | {"inter_agent_communication", "inter_agent_communication_metadata"}
)
_HOSTED = ("web_search_call", "image_generation_call")
_ADDED_TEXT = re.compile(
    r"\s*(?:# AGENTS\.md instructions|<(?:\w+_(?:context|instructions)|turn_aborted|user_shell_command|user_action"
    r"|skill|subagent_notification|recommended_plugins)[ >])"
)
_COMMAND_EVENTS = ("exec_command_end", "CommandExecution")
_OTHER_CALL_EVENTS = ("patch_apply_end", "mcp_tool_call_end", "FileChange", "McpToolCall")


def _matches(value: Any) -> bool:
    return any(map(_is_record, listed(value)[:10]))


def _is_record(value: Any) -> bool:
    if has_keys(value, "session", "items"):
        return has_keys(value["session"], "id", "timestamp")
    if has_keys(value, "payload"):
        return kind_of(value) in _WRAPPED
    return _is_old_header(value) or kind_of(value, "record_type") == "state"


def _is_old_header(value: Any) -> bool:
    keys = {"id", "timestamp", "instructions", "git", "cwd"}
    return has_keys(value, "id", "timestamp") and len(value) > 2 and value.keys() <= keys


class _Rollout:
    """Reads one agent's rollout.

    Attributes:
        spawned: The id of each sub-agent that it started, with the reply that did so.
    """

    def __init__(self, documents: Iterable[Document], inherited: frozenset[str] = frozenset()) -> None:
        self.session = Session(_AGENT)
        self.spawned: list[tuple[LoggedMessage, str | None]] = []
        self._spawning: dict[str | None, LoggedMessage] = {}
        records = [each for record in self.session.records(documents) for each in self._unwrapped(record)]
        self.call_ids = inherited | {kind_of(item, "call_id") for kind, item in records if kind == "response_item"}
        for kind, item in records:
            if kind == "response_item":
                # A sub-agent's rollout may begin with a copy of its parent's.
                if label_of(item.get("call_id")) not in inherited:
                    self._take_item(item)
            elif kind == "event_msg":
                self._take_event(item)
            elif kind == "turn_context":
                self.session.model = label_of(item.get("model")) or self.session.model
            else:
                self._take_header(item)

    def _unwrapped(self, record: Fields) -> Iterator[tuple[str, Fields]]:
        """Yield what a record of any version holds, under the newest version's types."""
        session, kind = self.session, kind_of(record)
        session.note_time(record.get("timestamp"))
        if kind in _WRAPPED and isinstance(record.get("payload"), dict):
            yield kind, record["payload"]
        elif has_keys(record, "session", "items"):
            yield "session_meta", mapping_of(record["session"])
            yield from (("response_item", item) for item in session.objects(record["items"], "items"))
        elif _is_old_header(record):
            yield "session_meta", record
        elif "payload" not in record and "record_type" not in record:
            yield "response_item", record
        elif kind not in _BOOKKEEPING:
            session.unknown(record)

    def _take_header(self, header: Fields) -> None:
        session = self.session
        session.conversation_id = session.conversation_id or label_of(header.get("id"))
        session.version = session.version or label_of(header.get("cli_version"))
        for instructions in (mapping_of(header.get("base_instructions")).get("text"), header.get("instructions")):
            if instructions:
                session.context(instructions)

    def _take_item(self, item: Fields) -> None:
        session, kind, role = self.session, kind_of(item), kind_of(item, "role")
        if role == "assistant" and "content" in item:
            session.reply(item["content"], to=session.open_reply)
        elif role == "user" and "content" in item:
            self._take_user(listed(item["content"]))
        elif role in ("system", "developer") or kind == "agent_message":
            session.context(item.get("content"))
        elif kind.endswith("_output"):
            self._take_output(item)
        elif requested := _call(item):
            turn = session.reply(calls=[requested], to=session.open_reply)
            if requested.name == "spawn_agent":
                self._spawning[requested.id] = turn
            elif requested.name == "spawn_agents_on_csv":
                session.not_read("the work of the sub-agents of spawn_agents_on_csv, which names none of them")
            if kind in _HOSTED:
                # The provider runs these, and the rollout keeps no more of the result than its status.
                status = kind_of(item, "status")
                session.result(ToolResult(status or None, requested.id, requested.name, status == "failed"))
        elif kind not in _BOOKKEEPING and not is_private(item):
            session.not_read(described(item, "an item"))

    def _take_user(self, parts: list[Any]) -> None:
        said = []
        for part in parts:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str) and _ADDED_TEXT.match(text):
                self.session.context(text)
            else:
                said.append(part)
        if said:
            self.session.user(said)

    def _take_output(self, item: Fields) -> None:
        output, id = first_of(item, ("output", "tools")), label_of(first_of(item, ("call_id", "id")))
        failed = False
        if has_keys(output, "content", "success"):
            output, failed = output["content"], output["success"] is False
        text = result_text(output)
        code, fields = exit_code(text), mapping_of(text)
        refused = was_refused(_AGENT, text)
        if has_keys(fields, "output", "metadata"):
            text = text_of(fields["output"])
        failed = (
            failed or bool(code) or (text or "").startswith(("apply_patch verification failed", "failed in sandbox"))
        )
        self.session.result(ToolResult(text, id, is_error=failed, never_ran=refused))
        if (turn := self._spawning.pop(id, None)) and fields:
            self.spawned.append((turn, label_of(fields.get("agent_id"))))

    def _take_event(self, event: Fields) -> None:
        """Take what only an event holds: the tokens, and the calls that a script of the model's made."""
        session = self.session
        total = mapping_of(event.get("info")).get("total_token_usage")
        session.usage = usage_of(total, ("input_tokens",), ("output_tokens",)) or session.usage
        item = mapping_of(event.get("item")) if kind_of(event) == "item_completed" else event
        id = label_of(first_of(item, ("call_id", "id")))
        if (id and id in self.call_ids) or item.get("source") == "user_shell":
            return
        if kind_of(item) in _COMMAND_EVENTS:
            session.reply(calls=[call("shell", {"command": item.get("command")}, id)], to=session.open_reply)
            session.result(command_result(item, id))
        elif kind_of(item) in _OTHER_CALL_EVENTS:
            session.not_read(described(item, "an event"))


def _call(item: Fields) -> ToolCall | None:
    kind, id = kind_of(item), first_of(item, ("call_id", "id"))
    if kind == "function_call":
        return call(item.get("name"), item.get("arguments"), id)
    if kind == "custom_tool_call":
        return call(item.get("name"), {"input": item["input"]} if "input" in item else None, id)
    if kind in ("local_shell_call", "tool_search_call", *_HOSTED):
        arguments = first_of(item, ("action", "arguments", "revised_prompt"))
        return call(kind.removesuffix("_call"), arguments, id)
    return None


def command_result(item: Fields, id: str | None) -> ToolResult:
    """Return the result in an event that ends a command."""
    status = kind_of(item, "status")
    streams = [text for key in ("stdout", "stderr") if (text := text_of(item.get(key)))]
    text = text_of(item.get("aggregated_output")) or "\n".join(streams)
    failed = status == "failed" or bool(integer_of(item.get("exit_code")))
    return ToolResult(text, id, is_error=failed, never_ran=status == "declined")


def _read(documents: Iterable[Document], file: FileContext) -> Iterator[Item]:
    root = _Rollout(documents)
    waiting, seen = [root], {root.session.conversation_id}
    for parent in waiting:
        for turn, agent in parent.spawned:
            if agent and agent in seen:
                continue
            seen.add(agent)
            if not (paths := files_beside(file.path, "rollout-*-{}.jsonl*", agent)):
                root.session.not_read("the rollout of a sub-agent")
                continue
            waiting.append(_Rollout(file.read_sibling(paths[0]), parent.call_ids))
            waiting[-1].session.agent = "sub-agent"
            root.session.subagents.append((turn, waiting[-1].session))
    yield root.session.to_run(file.name)


CODEX = FileFormat("a Codex rollout", _matches, _read, scope="file")
