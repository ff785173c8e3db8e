"""The events of a run's log, and the span events in which an application records its own."""

import hmac
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, Self

from otel_trajeval.model.trajectory import Record, Usage
from otel_trajeval.util.json import canonical, digest

APPROVAL = "trajeval.approval"
APPROVAL_USE = "trajeval.approval_use"
"""A call in another trace of the conversation, which may have spent an approval."""
CANCELLATION = "trajeval.cancellation"
DECISION = "trajeval.decision"
STATE = "trajeval.state"
LOST = "trajeval.lost"
"""A record that the reader adds for a span whose events the SDK dropped or cut. It names the kinds affected."""

EventType = Literal[
    "model.response", "tool.request", "policy.decision", "tool.result", "approval", "cancellation", "state.snapshot"
]

_DENIAL_MESSAGE = re.compile(
    r"(?:Error: )?(?:(?:[\w.]+\.)?PolicyDenied: )?Denied by policy \((?P<rule>.{1,300}?)\): "
    r"(?:(?P<tool>\S+) did not run\. )?(?P<reason>.*)"
)
# LangGraph's ToolNode and LangSmith write an exception's repr.
_DENIAL_REPR = re.compile(
    r"(?:Error: |Exception: )?PolicyDenied\('(?P<tool>[^']+)', '(?P<rule>[^']+)', ['\"](?P<reason>.*?)['\"]\)"
)


@dataclass(frozen=True, slots=True)
class Event:
    """One entry in a run's ordered log. It holds a digest, and the step or record holds the content."""

    seq: int
    """Its position in the log, from 1."""
    type: EventType
    digest: str
    time_ns: int | None = None
    step_id: int | None = None
    name: str = ""
    """The name of the model or the tool."""
    status: str | None = None
    """A step's status, or a decision's `allow` or `deny`."""
    rule: str | None = None
    duration_ns: int | None = None
    usage: Usage | None = None
    span_id: str | None = None
    trace_id: str | None = None


@dataclass(frozen=True, slots=True)
class Approval:
    """A person's permission for one tool call.

    Attributes:
        id: Names the approval, so that it is used only once.
        approver: Who gave it.
        tool: The tool that it allows.
        arguments_digest: The digest of the arguments that it allows.
        expires_at: When it stops being valid, in whole seconds since 1970.
        signature: An HMAC of the other fields, or empty if it is not signed.
    """

    id: str
    approver: str
    tool: str
    arguments_digest: str
    expires_at: int
    signature: str = ""

    @classmethod
    def from_record(cls, record: Record) -> Self | None:
        """Read an approval from its span event. Returns None if a field is missing or malformed."""
        values = {field.name: field_of(record, field.name) for field in fields(cls)}
        expiry, signature = values.pop("expires_at"), values.pop("signature")
        if not all(values.values()) or not (expiry.isdecimal() and len(expiry) < 20):
            return None
        return cls(**values, expires_at=int(expiry), signature=signature)

    @property
    def identity(self) -> str:
        """A key that is the same for an approval that is recorded again, even with a later expiry."""
        return canonical([self.id, self.approver, self.tool, self.arguments_digest])

    def signature_under(self, key: bytes) -> str:
        """Compute the signature that this approval has under a key."""
        message = canonical([self.id, self.approver, self.tool, self.arguments_digest, self.expires_at])
        return hmac.new(key, message.encode(), "sha256").hexdigest()


@dataclass(frozen=True, slots=True)
class Denial:
    """What the Guard says of a call that it blocked.

    The words always name the tool, since the exception also passes through any outer tool, and that one did run.
    """

    tool: str
    rule: str
    reason: str

    def __str__(self) -> str:
        named = "" if self.rule.partition(".")[0] == self.tool else f"{self.tool} did not run. "
        return f"Denied by policy ({self.rule}): {named}{self.reason}"

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Read the denial that a text starts with. Any tool can print one, so the caller must know who wrote it."""
        found = text and (_DENIAL_MESSAGE.match(text) or _DENIAL_REPR.match(text))
        return cls(found["tool"] or found["rule"].partition(".")[0], found["rule"], found["reason"]) if found else None


def arguments_digest(arguments: Any) -> str:
    """Hash a call's arguments. Key order, and whether a whole number is written as a float, make no difference."""
    return digest(canonical(arguments))


def plain(value: Any) -> Any:
    """Convert a Python value to the JSON that a model would have sent for it."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    return plain(asdict(value)) if is_dataclass(value) and not isinstance(value, type) else value


def attributes_for(event: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Prefix each key with its event's name, as in `trajeval.approval.tool`, and drop the empty values."""
    return {f"{event}.{key}": value for key, value in values.items() if value not in (None, "")}


def lost_events(record: Record) -> list[str]:
    """List the names of the events that a `LOST` record stands for. Any other record gives none."""
    return field_of(record, "events").split() if record.name == LOST else []


def field_of(record: Record, key: str) -> str:
    """Return an attribute of a record as text, or an empty string if it is absent."""
    value = record.attributes.get(f"{record.name}.{key}", "")
    return value if isinstance(value, str) else canonical(value)
