"""What a span says went wrong. Some exceptions only steer a framework, and are not errors."""

import re
from dataclasses import dataclass

from otel_trajeval.ingest.content.values import label_of, text_of
from otel_trajeval.traces.span import Span

_PAUSE = re.compile(
    r"(?:[\w.]+\.)?(?:(?:Graph|Node)Interrupt|InterruptException|ApprovalRequired|CallDeferred)\b|[(\[]Interrupt\("
)
_JUMP = re.compile(r"(?:[\w.]+\.)?(?:ParentCommand|GraphBubbleUp)\b")


@dataclass(frozen=True, slots=True)
class Ending:
    error: str | None = None
    paused: bool = False
    """The span stopped to wait for a person."""


_WELL = Ending()


def ending_of(span: Span) -> Ending:
    attributes = span.attributes
    failed = (
        span.status == "error" or bool(attributes.get("error.type")) or attributes.get("gen_ai.tool.status") == "error"
    )
    if not failed and not span.events:
        return _WELL
    message = _exception(span) or text_of(span.status_message) or label_of(attributes.get("error.type")) or ""
    if _PAUSE.match(message[:200]):
        return Ending(paused=True)
    if not failed or _JUMP.match(message[:200]):
        return _WELL
    return Ending(message or "The span has status ERROR and no message.")


def _exception(span: Span) -> str:
    for event in reversed(span.events):
        if event.name == "exception":
            kind = (label_of(event.attributes.get("exception.type")) or "").rpartition(".")[2]
            message = text_of(event.attributes.get("exception.message")) or ""
            return message if message.startswith(kind) else ": ".join(filter(None, (kind, message)))
    return ""
