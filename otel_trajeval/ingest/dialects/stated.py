"""What an agent or a chain was asked and what it answered, from the free-form input and output of its span."""

from typing import Any

from otel_trajeval.ingest.content.messages import Message, Role
from otel_trajeval.ingest.content.thinking import spoken
from otel_trajeval.ingest.content.values import first_of, text_of
from otel_trajeval.ingest.dialects.source import Source

_KEYS = {"user": ("task", "input", "question", "query"), "assistant": ("output", "answer", "result", "raw")}


def stated(source: Source, value: Any, role: Role) -> list[Message]:
    """The last message of that role in a graph's state, the text under a telling key, or the text itself."""
    parsed, cut = source.structure(value)
    if isinstance(parsed, dict) and isinstance(messages := parsed.get("messages"), list):
        last = messages[-1] if messages and not cut else None
        # LangGraph also takes a bare string, or a pair of role and text.
        if isinstance(last, list) and len(last) == 2:
            last = {"role": last[0], "content": last[1]}
        elif isinstance(last, str):
            last = {"role": "user", "content": last}
        return [message for message in source.salvaged_messages([last], False) if message.role == role]
    if parsed is not None:
        value = first_of(parsed, _KEYS[role]) if isinstance(parsed, dict) else None
    text = text_of(value) if isinstance(value, str) else None
    text = spoken(text) if text and role == "assistant" else text
    return [Message(role, text, lost=cut or source.limit.has_cut(value))] if text else []
