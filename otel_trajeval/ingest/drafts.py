"""Mutable steps, for use while a run is being read.

A step's content may come from several spans and prompts. Once all are read, `numbered` turns the drafts into frozen
`Step` values and links each retry to the attempt before it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from otel_trajeval.ingest.messages import Message
from otel_trajeval.ingest.parts import ToolCall, ToolResult
from otel_trajeval.ingest.values import first_of, mapping_of, repr_as_json
from otel_trajeval.model import Step, StepType, Usage, is_scrubbed
from otel_trajeval.util.json import canonical, parse_or_none

# Rule profiles decide later what counts as a failure. These only have to tell a retry from polling.
# A lookbehind after a word stands for \b before it. When every form begins with a letter, the search can skip ahead.
_ERROR_WORDS = re.compile(
    r"e(?:rror|xception)s?\b(?!['\"]?: ?(?:null|none|false|0|\[\]|\"\"))|fail(?<!\wfail)(?:ed|ure)\b|rate.limit"
    r"|timeout(?<!\wtimeout)\b|traceback|timed out|unavailable|too many requests|try again|not found|denied|refused"
    r"|错误|失败|超时"
)
_HEAD = 160
_PAUSED = "[paused to wait for a person]"


@dataclass(slots=True, eq=False)
class Draft:
    """A `Step` that later evidence may still complete. Fields with the same name mean the same in both."""

    type: StepType
    name: str = ""
    input: str = ""
    output: str = ""
    failed: bool = False
    error: str | None = None
    input_lost: bool = False
    output_lost: bool = False
    paused: bool = False
    call_id: str | None = None
    requester: "Draft | None" = None
    requests: list["Draft"] = field(default_factory=list)
    answered: bool = False
    """Whether a message has given this tool call's result."""
    agent: str | None = None
    recipient: str | None = None
    source_index: int | None = None
    trace_id: str | None = None
    span_id: str | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    usage: Usage | None = None
    depth: int = 0
    alias: str | None = None

    def request(self, call: ToolCall) -> "Draft":
        """Add a tool call that this model step asks for."""
        draft = Draft("tool", call.name, call.arguments or "")
        draft.input_lost, draft.output_lost = call.arguments is None or call.cut, True
        draft.call_id, draft.requester, draft.agent = call.id, self, self.agent
        draft.source_index, draft.trace_id, draft.span_id = self.source_index, self.trace_id, self.span_id
        self.requests.append(draft)
        return draft

    def take_arguments(self, call: ToolCall) -> bool:
        """Take the arguments from another record of this tool call, if they are better. Returns whether they were.

        A streamed request may be recorded with no arguments or only their start, and a scrubber may spare one record.
        """
        if not call.arguments or call.arguments == self.input or (self.input and not self._may_gain(call)):
            return False
        self.input, self.input_lost = repr_as_json(call.arguments), call.cut
        return True

    def _may_gain(self, call: ToolCall) -> bool:
        if self.input == "{}":
            return True
        if call.cut or is_scrubbed(call.arguments or ""):
            return False
        is_start = self.input.startswith("{") and not mapping_of(self.input) and bool(mapping_of(call.arguments))
        return self.input_lost or is_start or is_scrubbed(self.input)

    def answer(self, result: ToolResult) -> None:
        """Take the result that a message gives for this tool call."""
        self.paused = False
        self.answered, self.failed = not _waits(result), self.failed or result.is_error
        self.output, self.output_lost = result.text or "", result.text is None or result.cut
        if result.never_ran or result.blocked_tool == self.name:
            self.pause(result.text)

    def pause(self, reason: str | None = None) -> None:
        """Mark this tool call as one that was requested and never ran."""
        self.paused, self.failed, self.error = True, False, None
        self.output, self.output_lost = reason or _PAUSED, False


class OpenCalls:
    """The tool calls that wait for a result. Ids can be missing or reused, so the latest reply's calls come first."""

    def __init__(self) -> None:
        self._stacks: defaultdict[tuple[str, str | None], list[Draft]] = defaultdict(list)

    def add(self, requests: Sequence[Draft]) -> None:
        """Add the calls of one reply, which are taken in the order given."""
        for draft in reversed(requests):
            for key in (("id", draft.call_id), ("name", draft.name), ("any", None)):
                self._stacks[key].append(draft)

    def add_id(self, call_id: str, draft: Draft) -> None:
        """Let a call be answered under another id too."""
        self._stacks["id", call_id].append(draft)

    def take(self, result: ToolResult) -> Draft | None:
        """Remove and return the call that a result answers: by id, else by name, else the next one."""
        if not result.id:
            return self._next(("name", result.name) if result.name else ("any", None))
        draft = self._next(("id", result.id)) or self._next(("id", None))
        if draft and _waits(result):
            self.add_id(result.id, draft)
        return draft

    def _next(self, key: tuple[str, str | None]) -> Draft | None:
        stack = self._stacks.get(key)
        while stack:
            if not (draft := stack.pop()).answered:
                return draft
        return None


def _waits(result: ToolResult) -> bool:
    """Whether a result only says that its call waits for approval, so that the true result may still follow."""
    return result.never_ran and result.text is None


def drafts_from(messages: Iterable[Message], open_calls: OpenCalls) -> list[Draft]:
    """Make a draft for each message and each tool call. A call comes right after the reply that asked for it."""
    drafts: list[Draft] = []
    for message in messages:
        if message.role == "assistant":
            reply = _message_draft("llm", message)
            open_calls.add([reply.request(call) for call in message.calls])
            drafts += [reply, *reply.requests]
        for result in message.results:
            if (call := open_calls.take(result)) is None:
                call = Draft(
                    "tool", result.name or "", input_lost=True, call_id=result.id, source_index=message.position
                )
                drafts.append(call)
            call.answer(result)
        if message.role == "user" and (message.text or not message.results):
            drafts.append(_message_draft("user", message))
    return drafts


def _message_draft(kind: StepType, message: Message) -> Draft:
    return Draft(
        kind,
        message.name or message.role,
        output=message.text,
        output_lost=message.lost,
        agent=message.name if kind == "llm" else None,
        source_index=message.position,
    )


def numbered(drafts: Sequence[Draft], first: int = 1) -> tuple[Step, ...]:
    """Turn drafts into steps, with ids that count up from `first`."""
    ids: dict[Draft | None, int] = {draft: number for number, draft in enumerate(drafts, first)}
    retried = {position: first + earlier for position, earlier in retried_positions(drafts)}
    return tuple(
        _step(draft, ids[draft], retried.get(position), ids.get(draft.requester))
        for position, draft in enumerate(drafts)
    )


def _step(draft: Draft, step_id: int, retry_of: int | None, requested_by: int | None) -> Step:
    return Step(
        step_id,
        draft.type,
        status="error" if draft.failed else "ok",
        retry_of=retry_of,
        requested_by=requested_by,
        name=draft.name,
        input=draft.input,
        output=draft.output,
        error=draft.error,
        input_lost=draft.input_lost or is_scrubbed(draft.input),
        output_lost=draft.output_lost or is_scrubbed(draft.output),
        paused=draft.paused,
        call_id=draft.call_id,
        agent=draft.agent,
        recipient=draft.recipient,
        source_index=draft.source_index,
        trace_id=draft.trace_id,
        span_id=draft.span_id,
        start_ns=draft.start_ns,
        end_ns=draft.end_ns,
        usage=draft.usage,
        depth=draft.depth,
        alias=draft.alias,
    )


def retried_positions(drafts: Sequence[Draft]) -> Iterator[tuple[int, int]]:
    """Yield the position of each retry, with that of the failed attempt before it.

    A retry repeats the arguments, or is the very next tool call and goes to the same tool. Repeating a call that
    succeeded is polling, and is not a retry.
    """
    failed_attempts: dict[tuple[str | None, str], dict[str, int]] = {}
    last_use = {(draft.agent, draft.name): draft for draft in drafts}
    last_tool: int | None = None
    failed_replies: dict[str | None, int] = {}
    for position, draft in enumerate(drafts):
        if draft.type == "llm":
            if (failed := failed_replies.pop(draft.agent, None)) is not None:
                yield position, failed
            if draft.failed:
                failed_replies[draft.agent] = position
        elif draft.type in ("tool", "retrieval"):
            tool = draft.agent, draft.name
            attempts = failed_attempts.setdefault(tool, {})
            if attempts and (earlier := _take_attempt(attempts, draft, drafts, last_tool)) is not None:
                yield position, earlier
            if draft is not last_use[tool] and _went_wrong(draft):
                attempts[_arguments(draft)] = position
            last_tool = position


def _take_attempt(attempts: dict[str, int], draft: Draft, drafts: Sequence[Draft], last: int | None) -> int | None:
    """Remove and return the failed attempt that a call retries. Calls of one reply cannot retry each other."""
    key = _arguments(draft)
    if key not in attempts and last is not None and attempts.get(previous := _arguments(drafts[last])) == last:
        key = previous if _program(draft) == _program(drafts[last]) else key
    if key not in attempts or (draft.requester and draft.requester is drafts[attempts[key]].requester):
        return None
    return attempts.pop(key)


def _program(draft: Draft) -> list[str]:
    """Return the first word of a shell command. All commands go to one tool, so its name does not tell them apart."""
    command = first_of(mapping_of(draft.input), ("command", "cmd"))
    return command.split(maxsplit=1)[:1] if isinstance(command, str) else []


def _arguments(draft: Draft) -> str:
    try:
        return canonical(parse_or_none(draft.input) or draft.input)
    except RecursionError:
        return draft.input


def _went_wrong(draft: Draft) -> bool:
    return draft.failed or bool(_ERROR_WORDS.search(draft.output[:_HEAD].lower()))
