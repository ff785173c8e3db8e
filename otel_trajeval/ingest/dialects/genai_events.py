"""The GenAI conventions' older form: one span event or log record for each message."""

from collections.abc import Mapping
from typing import Any

from otel_trajeval.ingest.content.envelopes import blocks_or_text
from otel_trajeval.ingest.content.messages import Message
from otel_trajeval.ingest.content.values import first_of, mapping_of, structure_of
from otel_trajeval.ingest.dialects.source import Source

_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE = "gen_ai.choice"


def read_events(source: Source) -> tuple[list[Message], list[Message]]:
    """The prompt and the reply."""
    inputs: list[Message] = []
    outputs: list[Message] = []
    for event in source.events:
        name, fields = event.event_name, _fields(event.body, event.attributes)
        if name in _ROLES:
            inputs += source.message(name, fields, event_message)
        elif name == _CHOICE:
            outputs += source.message(name, fields, event_message)
        elif name == "gen_ai.content.prompt":
            inputs += source.messages(fields.get("gen_ai.prompt"))
        elif name == "gen_ai.content.completion":
            outputs += source.messages(fields.get("gen_ai.completion"))
    return inputs, outputs


def _fields(body: Any, attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    if body is None:
        body = attributes.get("gen_ai.event.content", attributes)
    parsed = structure_of(body)
    return parsed if isinstance(parsed, (dict, Mapping)) else {"content": body}


def event_message(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """An event's fields as a message dict."""
    # A choice has its content under `message`. Gemini's instrumentation has a whole message under `content`.
    inner = first_of(fields, ("message", "content"))
    # A span event cannot hold a map, so there the message is JSON text.
    if name == _CHOICE and "role" in (message := mapping_of(inner)):
        inner = message
    if isinstance(inner, dict) and (name == _CHOICE or "parts" in inner):
        return {"role": _ROLES.get(name, "assistant"), **inner}
    return {**fields, "role": _ROLES.get(name, "assistant"), "content": blocks_or_text(inner)}
