"""A provider's private thinking, which is dropped wherever it turns up."""

import re
from collections.abc import Mapping
from typing import Any

from otel_trajeval.ingest.content.values import structure_of, text_of
from otel_trajeval.text.jsontext import opens_structure

PRIVATE_TYPES = ("reasoning", "thinking", "redacted_thinking", "redacted-reasoning", "thought", "compaction")
_THINKING_MARKERS = ('"thinking"', '"reasoning', "'thinking'", "'reasoning", '"thought": true', '"thought":true')
# In JSON that was cut, or in the repr of a framework's objects. A closing quote is optional, so each is scanned once.
_UNPARSED_THINKING = re.compile(
    r"""["'](?:thinking|reasoning_content|reasoning["'], ?["'](?:content|text))["']: ?"""
    r"""(?:"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?)""",
    re.DOTALL,
)


def is_private(block: Mapping[str, Any]) -> bool:
    kind = block.get("type") or block.get("block_type") or block.get("part_kind")
    if isinstance(kind, str):
        return kind.startswith(PRIVATE_TYPES)
    return block.get("thought") is True or "reasoningContent" in block


def spoken(text: str) -> str:
    """Open-weight reasoning models begin the reply with their thinking. Its opening tag may be in the prompt."""
    if text[:32].lstrip().startswith("<think>"):
        return text.partition("</think>")[2].lstrip()
    thinking, closed, rest = text.partition("\n</think>")
    return rest.lstrip() if closed and "<think>" not in thinking else text


def mentions_thinking(text: str) -> bool:
    has_the_word = "thinking" in text or "reasoning" in text or "thought" in text
    return has_the_word and any(marker in text for marker in _THINKING_MARKERS)


def without_thinking(text: str) -> str:
    """A guardrail may be given a whole conversation, and a sub-agent that runs as a tool may return one."""
    if not opens_structure(text) or not mentions_thinking(text):
        return text
    if (parsed := structure_of(text)) is None:
        return _UNPARSED_THINKING.sub("[thinking]", text) if text.startswith(("{", "[")) else text
    try:
        public = _public(parsed)
        return text if public == parsed else text_of(public) or ""
    except RecursionError:
        return ""


def _public(value: Any, *, is_content: bool = False) -> Any:
    if isinstance(value, list):
        return [_public(item) for item in value if not (is_content and isinstance(item, dict) and is_private(item))]
    if isinstance(value, dict):
        kept = (key for key in value if key != "reasoning_content")
        return {key: _public(value[key], is_content=key in ("content", "parts", "output")) for key in kept}
    return value
