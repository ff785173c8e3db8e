"""Steps while they are being pieced together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from otel_trajeval.ingest.content.messages import Message
from otel_trajeval.ingest.content.parts import ToolCall, ToolResult
from otel_trajeval.model.trajectory import StepType, Usage


@dataclass(slots=True, eq=False)
class Draft:
    """A Step that later evidence may still complete. The fields that they share mean the same."""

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
    """A message has given this tool call's result."""
    agent: str | None = None
    recipient: str | None = None
    source_index: int | None = None
    trace_id: str | None = None
    span_id: str | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    usage: Usage | None = None
    depth: int = 0

    def request(self, call: ToolCall) -> "Draft":
        """Add a tool call that this model step asks for."""
        draft = Draft("tool", call.name, call.arguments or "")
        draft.input_lost, draft.output_lost = call.arguments is None or call.cut, True
        draft.call_id, draft.requester, draft.agent = call.id, self, self.agent
        draft.source_index, draft.trace_id, draft.span_id = self.source_index, self.trace_id, self.span_id
        self.requests.append(draft)
        return draft

    def answer(self, result: ToolResult) -> None:
        self.answered, self.failed = True, self.failed or result.is_error
        self.output, self.output_lost = result.text or "", result.text is None or result.cut


class OpenCalls:
    """Tool calls that wait for a result. Ids can be missing or reused, so the latest reply's calls come first."""

    def __init__(self) -> None:
        self._stacks: defaultdict[tuple[str, str | None], list[Draft]] = defaultdict(list)

    def add(self, requests: Sequence[Draft]) -> None:
        """Add the calls of one reply, which are taken in the order given."""
        for draft in reversed(requests):
            for key in (("id", draft.call_id), ("name", draft.name), ("any", None)):
                self._stacks[key].append(draft)

    def take(self, result: ToolResult) -> Draft | None:
        if result.id:
            return self._next(("id", result.id)) or self._next(("id", None))
        return self._next(("name", result.name) if result.name else ("any", None))

    def _next(self, key: tuple[str, str | None]) -> Draft | None:
        stack = self._stacks.get(key)
        while stack:
            if not (draft := stack.pop()).answered:
                return draft
        return None


def drafts_from(messages: Iterable[Message], open_calls: OpenCalls) -> list[Draft]:
    """One draft for each thing said and each tool called, a tool call right after the reply that asked for it."""
    drafts: list[Draft] = []
    for message in messages:
        if message.role == "assistant":
            reply = _said("llm", message)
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
            drafts.append(_said("user", message))
    return drafts


def _said(kind: StepType, message: Message) -> Draft:
    return Draft(
        kind,
        message.name or message.role,
        output=message.text,
        output_lost=message.lost,
        agent=message.name if kind == "llm" else None,
        source_index=message.position,
    )
