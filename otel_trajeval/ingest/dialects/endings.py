"""The ways in which instrumentations say that a span failed or paused, other than by its status."""

import re

from otel_trajeval.ingest.values import first_of, list_of, text_of
from otel_trajeval.model import Attributes

# Each attribute, with the value in lower case by which it says that the span failed.
_FAILURES = {
    "gen_ai.tool.status": "error",
    "langfuse.observation.level": "error",
    "lk.function_tool.is_error": "true",
}
_DEFERRAL = "pydantic_ai.tool.deferral.name"
_MESSAGES = ("langfuse.observation.status_message", _DEFERRAL)
_ERROR_MESSAGES = (*_MESSAGES, "lk.pii.function_tool.output", "lk.function_tool.output")
_KEYS = frozenset({*_FAILURES, *_MESSAGES})
# LangSmith records every error as a plain Exception whose message is the repr of the real one.
_PAUSE = re.compile(
    r"(?:Exception: )?(?:[\w.]+\.)?(?:(?:Graph|Node)Interrupt|InterruptException|ApprovalRequired|CallDeferred)\b"
    r"|[(\[]Interrupt\("
)
# In JavaScript the message of an interrupt is its payload, as JSON. LangChain's tracers append the stack to it.
_PAYLOAD = re.compile(
    r"(?:Error: |Exception: )?(\[\s*(?:\{.*?\}\s*)?\])(?:\s*\Z|\n\n(Graph|Node)Interrupt\b)", re.DOTALL
)
_INTERRUPT_KEYS = {"id", "interrupt_id", "value", "when", "resumable", "ns"}


def stated_ending(attributes: Attributes) -> tuple[bool, str]:
    """Return whether a dialect's own attributes say that a span failed, and their message of a failure or a pause."""
    if _KEYS.isdisjoint(attributes):
        return False, ""
    failed = any(key in attributes and str(attributes[key]).lower() == value for key, value in _FAILURES.items())
    return failed, text_of(first_of(attributes, _ERROR_MESSAGES if failed else _MESSAGES)) or ""


def is_pause(attributes: Attributes, message: str) -> bool:
    """Whether a span, which ended with this message, stopped only to wait for a person or an outside result."""
    if _DEFERRAL in attributes or _PAUSE.match(message[:200]):
        return True
    if not (found := _PAYLOAD.match(message)):
        return False
    interrupts = list_of(found[1])
    return bool(found[2]) or (bool(interrupts) and all(map(_is_interrupt, interrupts)))


def _is_interrupt(item: object) -> bool:
    return isinstance(item, dict) and "value" in item and len(item) > 1 and item.keys() <= _INTERRUPT_KEYS
