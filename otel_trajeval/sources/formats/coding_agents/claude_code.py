"""Claude Code: the sessions under `~/.claude/projects`, and what `--output-format stream-json` prints.

A record holds one block of an Anthropic message. Records are read in the order written, so a branch that the user
rewound is kept, since its calls did run. A sub-agent's records are in the same file or in `agent-ID.jsonl`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from otel_trajeval.ingest.messages import parse_messages
from otel_trajeval.ingest.parts import ToolCall, ToolResult
from otel_trajeval.ingest.unread import unknown_keys
from otel_trajeval.ingest.values import first_of, label_of, list_of, mapping_of, text_of
from otel_trajeval.sources.formats.base import FileContext, FileFormat, Item, has_keys
from otel_trajeval.sources.formats.coding_agents.folders import files_beside
from otel_trajeval.sources.formats.coding_agents.session import (
    Fields,
    LoggedMessage,
    Session,
    kind_of,
    listed,
    usage_of,
)
from otel_trajeval.sources.formats.coding_agents.shell import was_refused
from otel_trajeval.sources.framing import Document, ReadProblem

_AGENT = "claude-code"
_MAIN = ""
_NO_REPLY = "No response requested."
_INTERRUPTED = ("[Request interrupted by user]", "[Request interrupted by user for tool use]")
_STARTS_AGENT = ("Task", "Agent", "Workflow")
_INPUT_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# These hold no work, or only repeat what a message holds.
_BOOKKEEPING = frozenset(
    {"system", "summary", "progress", "attachment", "queue-operation", "file-history-snapshot", "file-history-delta"}
    | {"attribution-snapshot", "content-replacement", "worktree-state", "last-prompt", "stream_event", "tool_progress"}
    | {"tool_use_summary", "rate_limit_event", "auth_status", "control_request", "control_response"}
)
_OPENING_RECORDS = {"summary": "leafUuid", "file-history-snapshot": "snapshot", "queue-operation": "operation"}
_ADDED_TEXT = re.compile(r"<(system-reminder|ide_\w+|task-notification|bash-\w+|local-command-\w+)>")
_COMMAND_PART = re.compile(r"<command-(name|args)>(.*?)(?:</command-\1>|\Z)", re.DOTALL)
# A workflow's id names the folder that holds its agents' logs.
_AGENT_ID = re.compile(r"^(?:agentId: |Run ID: |Transcript dir: .*[/\\])([\w-]+)", re.MULTILINE)


def _matches(value: Any) -> bool:
    return any(map(_is_record, listed(value)[:10]))


def _is_record(value: Any) -> bool:
    kind = kind_of(value)
    if kind in ("user", "assistant") and has_keys(value, "message"):
        return not value.keys().isdisjoint(("sessionId", "session_id", "parentUuid", "uuid", "parent_tool_use_id"))
    if kind in _BOOKKEEPING and has_keys(value, "sessionId", "uuid"):
        return True
    if kind in ("system", "result"):
        return has_keys(value, "subtype", "session_id")
    return kind in _OPENING_RECORDS and _OPENING_RECORDS[kind] in value


@dataclass(slots=True)
class _AgentLog:
    """The messages of the main agent or of one sub-agent."""

    session: Session
    prompt: str | None = None
    replies: dict[str, LoggedMessage] = field(default_factory=dict)
    """The replies since the user last spoke, by message id."""
    command: str | None = None
    """A slash command. It is a request only if the model replies, since many are handled by the program."""
    calls: int = 0


class _TranscriptReader:
    """Sorts records into threads, and then puts each sub-agent under the call that started it."""

    def __init__(self, file: FileContext) -> None:
        self._file = file
        self._root = Session(_AGENT)
        self._threads = {_MAIN: _AgentLog(self._root)}
        self._thread_of: dict[str | None, str] = {}
        self._seen: set[tuple[str, str | None]] = set()
        self._calls: dict[str, tuple[ToolCall, LoggedMessage]] = {}
        self._denied: set[str] = set()
        self._session_ids: dict[str | None, None] = {}
        self._progress: defaultdict[str, list[Fields]] = defaultdict(list)
        self._started_by: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """For each sub-agent's thread, the ids of the calls that started and resumed it."""
        self._expected: dict[str, int | None] = {}
        """The calls that started a sub-agent, each with the number of calls that it is said to have made."""

    def read(self, documents: Iterable[Document]) -> Item:
        records = self._root.records(documents)
        denials = (denial for record in records for denial in list_of(record.get("permission_denials")))
        self._denied = {kind_of(denial, "tool_use_id") for denial in denials}
        # A sub-agent's log that is given by itself is a run.
        is_alone = all(record.get("isSidechain") for record in records if "message" in record)
        for record in records:
            self._take(record, _MAIN if is_alone else self._key(record))
        if is_alone and self._threads[_MAIN].prompt == "Warmup" and not (self._calls or self._root.unread):
            return ReadProblem("foreign", "holds only the request with which Claude Code warms its cache")
        self._read_subagents()
        self._nest()
        return self._root.to_run(self._file.name)

    def _key(self, record: Fields) -> str:
        """Return the key of a record's thread: the call that started it, its agent's id, or its first record's id."""
        if started_by := label_of(record.get("parent_tool_use_id")):
            self._started_by[started_by][started_by] = None
            return started_by
        if not record.get("isSidechain"):
            return _MAIN
        uuid, parent = label_of(record.get("uuid")), label_of(record.get("parentUuid"))
        key = label_of(record.get("agentId")) or (parent and self._thread_of.get(parent)) or uuid or "sidechain"
        self._thread_of[uuid] = key
        return key

    def _take(self, record: Fields, key: str) -> None:
        root, kind = self._root, kind_of(record)
        root.note_time(record.get("timestamp"))
        if key == _MAIN:
            root.version = label_of(first_of(record, ("version", "claude_code_version"))) or root.version
            root.conversation_id = label_of(first_of(record, ("sessionId", "session_id"))) or root.conversation_id
            self._session_ids[root.conversation_id] = None
        data, attached = mapping_of(record.get("data")), mapping_of(record.get("attachment"))
        if kind in ("user", "assistant"):
            self._take_message(record, key)
        elif kind == "result":
            self._take_ending(record)
        elif kind_of(attached) == "queued_command":
            self._take_message({**record, "type": "user", "message": {"content": attached.get("prompt")}}, key)
        elif kind == "progress" and isinstance(data.get("message"), dict):
            started_by = label_of(record.get("parentToolUseID")) or "progress"
            agent = label_of(data.get("agentId")) or started_by
            self._started_by[agent][started_by] = None
            self._progress[agent].append(data["message"])
        elif kind not in _BOOKKEEPING:
            root.unknown(record)

    def _take_message(self, record: Fields, key: str) -> None:
        message = record.get("message")
        if not isinstance(message, dict) or message.get("content") is None:
            self._root.not_read(f"a record of type {kind_of(record)} with no message")
            return
        # A resumed or compacted session writes earlier records again.
        if uuid := label_of(record.get("uuid")):
            if (identity := (uuid, text_of(message["content"]))) in self._seen:
                return
            self._seen.add(identity)
        self._root.unread += unknown_keys(message, ("content", "usage"), ())
        if key not in self._threads:
            self._threads[key] = _AgentLog(Session("sub-agent"))
        if kind_of(record) == "assistant":
            self._take_reply(record, message, self._threads[key])
        else:
            self._take_user(record, listed(message["content"]), self._threads[key])

    def _take_reply(self, record: Fields, message: Fields, thread: _AgentLog) -> None:
        session = thread.session
        if record.get("isApiErrorMessage") or record.get("error"):
            if not (parsed := parse_messages([message])) or not parsed[0].calls:
                session.reply().error = (parsed and parsed[0].text) or "The model call failed."
                return
        elif message.get("model") == "<synthetic>" and _NO_REPLY in (text_of(message["content"]) or "")[:60]:
            return
        if thread.command:
            session.user(thread.command)
        id = label_of(message.get("id")) or ""
        earlier = thread.replies.get(id) if id else None
        known = len(earlier.pieces) if earlier else 0
        turn = thread.replies[id] = session.reply(message["content"], to=earlier)
        turn.model, thread.command = label_of(message.get("model")), None
        turn.usage = usage_of(message.get("usage"), _INPUT_TOKENS, ("output_tokens",)) or turn.usage
        turn.pieces[known:] = [piece._replace(calls=self._new(piece.calls, turn)) for piece in turn.pieces[known:]]
        thread.calls += sum(len(piece.calls) for piece in turn.pieces[known:])

    def _new(self, calls: Iterable[ToolCall], turn: LoggedMessage) -> tuple[ToolCall, ...]:
        """Note a reply's calls, and return those that an earlier record of it did not hold."""
        new = tuple(call for call in calls if self._calls.get(call.id or "") != (call, turn))
        self._calls.update((call.id, (call, turn)) for call in new if call.id)
        self._expected.update((call.id, None) for call in new if call.id and call.name in _STARTS_AGENT)
        return new

    def _take_user(self, record: Fields, blocks: list[Any], thread: _AgentLog) -> None:
        session, said = thread.session, []
        for block in blocks:
            text = block.get("text") if kind_of(block) == "text" else block
            if not isinstance(text, str):
                said.append(block)
            elif record.get("isCompactSummary"):
                # It only repeats what came before, unless the file begins with it.
                said += [] if session.turns else [block]
            elif text.lstrip().startswith(("<command-name>", "<command-message>")):
                thread.command = " ".join(value for _, value in _COMMAND_PART.findall(text)).strip()
            elif text.startswith(("<local-command-", "Caveat: The messages below")):
                continue
            elif record.get("isMeta") or record.get("isSynthetic") or _is_added(text):
                session.context(text)
            else:
                said.append(block)
        for message in parse_messages([{"role": "user", "content": said}]) if said else ():
            session.add(message._replace(results=tuple(self._result(result, record) for result in message.results)))
            if not message.results:
                thread.prompt, thread.command = thread.prompt or message.text, None
                thread.replies.clear()

    def _result(self, result: ToolResult, record: Fields) -> ToolResult:
        refused = result.is_error and (was_refused(_AGENT, result.text) or result.id in self._denied)
        details = mapping_of(first_of(record, ("toolUseResult", "tool_use_result")))
        text, id = result.text or "", result.id
        agents = _AGENT_ID.findall(text)[-1:] if id in self._expected else []
        if id and (agent := label_of(details.get("agentId")) or "".join(agents)):
            self._started_by[agent][id] = None
            self._expected.setdefault(id, None)
        if id and id in self._expected:
            never_began = refused or (result.is_error and text.startswith(("<tool_use_error>", "Agent type")))
            count = 0 if never_began else details.get("totalToolUseCount")
            self._expected[id] = count if isinstance(count, int) else None
        # A command that exits with an error is flagged too, and may have printed a Guard's words.
        return result._replace(never_ran=result.never_ran or refused, blocked_tool=None)

    def _take_ending(self, record: Fields) -> None:
        """Take the record with which a stream ends."""
        root, subtype, text = self._root, kind_of(record, "subtype"), text_of(record.get("result"))
        failed = record.get("is_error") is True or subtype.startswith("error")
        root.error = (text or subtype or "error") if failed else None
        if not root.turns and record.get("num_turns") not in (0, None):
            root.reply(None if failed else text)
            root.not_read("the turns before the result, which only --output-format stream-json --verbose prints")

    def _read_subagents(self) -> None:
        log = self._file.path
        names = dict.fromkeys([log.stem if log else None, *self._session_ids])
        paths = [path for name in names for path in files_beside(log, "{}/subagents/**/*.jsonl", name)]
        paths += [path for agent in self._started_by for path in files_beside(log, "agent-{}.jsonl", agent)]
        for path in dict.fromkeys(paths):
            if path.name == "journal.jsonl":
                self._check_journal(path)
            elif path != log:
                self._read_log(path)
        # Progress records repeat a sub-agent's messages, and stand in for a log that is not there.
        for agent, records in list(self._progress.items()):
            for record in records if agent not in self._threads else ():
                self._take(record, agent)

    def _read_log(self, path: Path) -> None:
        agent = path.stem.removeprefix("agent-")
        self._started_by[agent] |= self._started_by.get(path.parent.name, {})
        for record in self._root.records(self._file.read_sibling(path)):
            self._take(record, agent)

    def _check_journal(self, path: Path) -> None:
        """Report each agent that a workflow's journal lists, and whose log is not beside it."""
        for record in self._root.records(self._file.read_sibling(path)):
            if (agent := label_of(record.get("agentId"))) and not files_beside(path, "agent-{}.jsonl", agent):
                self._root.not_read(f"the log of the sub-agent {agent}")

    def _nest(self) -> None:
        subagents = {key: thread for key, thread in self._threads.items() if key != _MAIN}
        # Older logs do not say which call started a sub-agent, but its first message is that call's prompt.
        linked = {id for key in subagents for id in self._started_by[key]}
        by_prompt: defaultdict[str | None, list[str]] = defaultdict(list)
        for id in reversed(self._expected):
            if id not in linked:
                by_prompt[text_of(self._argument(id, "prompt"))].append(id)
        found: Counter[str] = Counter()
        for key, thread in subagents.items():
            same_prompt = by_prompt[thread.prompt]
            ids = list(self._started_by[key]) or ([same_prompt.pop()] if same_prompt else [])
            found.update(dict.fromkeys(ids, thread.calls))
            if ids and ids[0] in self._calls:
                thread.session.agent = label_of(self._argument(ids[0], "subagent_type")) or thread.session.agent
                self._root.subagents.append((self._calls[ids[0]][1], thread.session))
            elif thread.calls or any(piece.unread for turn in thread.session.turns for piece in turn.pieces):
                self._root.subagents.append((None, thread.session))
        for id, count in self._expected.items():
            if id not in found if count is None else found[id] < count:
                self._root.not_read(f"the log of the sub-agent that call {id} started")

    def _argument(self, call_id: str, name: str) -> Any:
        return mapping_of(self._calls[call_id][0].arguments).get(name) if call_id in self._calls else None


def _is_added(text: str) -> bool:
    """Whether the program wrote all of a text. It may also put a note in front of what the user typed."""
    tag = _ADDED_TEXT.match(text.lstrip())
    return text in _INTERRUPTED or (tag is not None and text.rstrip().endswith(">"))


def _read(documents: Iterable[Document], file: FileContext) -> Iterator[Item]:
    yield _TranscriptReader(file).read(documents)


CLAUDE_CODE = FileFormat("a Claude Code session", _matches, _read, scope="file")
