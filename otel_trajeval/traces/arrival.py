"""What the assembler is told about a span, and what it gives back."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from otel_trajeval.traces.span import CloseReason

T = TypeVar("T")

Admission = Literal["held", "duplicate", "late"]
"""Only a held item comes back in a `Closed`. A late one is the caller's to forward."""
Skip = Literal["no_agent", "has_verdict", "copy"]


@dataclass(slots=True)
class Arrival:
    """The facts about one span on which closing depends. One is made for every span, so it is not frozen."""

    trace_id: str
    span_id: str
    size: int = 0
    has_parent: bool = True
    remote_parent: bool = False
    is_agent: bool = False
    conversation_id: str | None = None
    call_keys: Sequence[Hashable] = ()
    """What identifies the span's model call, in this trace or another."""
    start_ns: int = 0
    end_ns: int = 0
    has_verdict: bool = False
    assembled: bool = False
    """A processor gathered this trace, and sends it whole."""


@dataclass(frozen=True, slots=True)
class Closed(Generic[T]):
    """One trace, or the traces of one conversation."""

    trace_ids: tuple[str, ...]
    items: list[T]
    size: int
    reason: CloseReason
    skip: Skip | None
    """Why it is not to be evaluated."""
