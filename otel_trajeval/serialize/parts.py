"""The texts that share the budget, and the blocks that hold them."""

from dataclasses import dataclass
from enum import Enum

from otel_trajeval.model import Status


class Kind(float, Enum):
    """What a text is. The value is its floor, as a multiple of its tier's: how dense in evidence such text is."""

    NOTES = 1.0
    """A model's structured bookkeeping."""
    RESULT = 2.0
    """What a tool or a page gave."""
    STATEMENT = 3.5
    """What an agent said."""
    ARGUMENTS = 4.0
    USER = 5.0
    PROPOSAL = 7.0
    """What an agent put to the user before a write."""
    PIVOT = 12.0
    """The request, or the final answer."""


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    units: list[str]
    kind: Kind
    source: str
    """How a reference to this text names it."""
    lead: str = " "
    """What goes before it in its block."""
    status: Status = "ok"
    quotes: tuple[str, ...] = ()
    """What a rule or the policy rests on."""
    emphasis: float = 1.0
    recorded: str = ""
    """The text before it was compacted."""

    @property
    def length(self) -> int:
        return sum(map(len, self.units))


@dataclass(frozen=True, slots=True)
class Block:
    header: str
    parts: tuple[Part, ...] = ()
    step_id: int | None = None

    @property
    def frame(self) -> int:
        """The characters that it takes with no content, its line break included."""
        return len(self.header) + 1 + sum(len(part.lead) for part in self.parts)
