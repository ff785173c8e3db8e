"""The envelopes that frameworks put around a tool's arguments and result."""

import re
from typing import Any

from otel_trajeval.ingest.parts import ToolResult, is_block, is_private, result_text
from otel_trajeval.ingest.payloads import first_of, label_of, repr_as_json, salvage, structure_of, text_of

_CALL_KEYS = {"args", "kwargs", "sanitize_inputs_outputs"}
_MCP_KEYS = {"content", "isError", "structuredContent", "meta", "_meta"}
# An object with none of these keys is in no envelope.
_ENVELOPE_KEYS = ('"content"', '"raw_output"', '"isError"')
_THINKING_MARKERS = ('"thinking"', '"reasoning', "'thinking'", "'reasoning", '"thought": true', '"thought":true')
# In JSON that was cut, or in the repr of a framework's objects. A closing quote is optional, so each is scanned once.
_UNPARSED_THINKING = re.compile(
    r"""["'](?:thinking|reasoning_content|reasoning["'], ?["'](?:content|text))["']: ?"""
    r"""(?:"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?)""",
    re.DOTALL,
)


def keyword_arguments(value: Any) -> Any:
    """The arguments in a recorded Python call. Positional ones have no names, and stay as they are."""
    if not isinstance(value, dict) or not isinstance(value.get("kwargs"), dict) or not value.keys() <= _CALL_KEYS:
        return value
    positional, keywords = value.get("args"), value["kwargs"]
    if not positional:
        return keywords
    return positional[0] if isinstance(positional, list) and len(positional) == 1 and not keywords else value


def blocks_or_text(value: Any) -> Any:
    """Content blocks that were recorded as JSON text, even if that was cut. Any other value is unchanged."""
    if not isinstance(value, str) or not value.startswith("[{"):
        return value
    if blocks := structure_of(repr_as_json(value)):
        return blocks if all(map(is_block, blocks)) else value
    blocks = [block for block in salvage(value) or () if is_block(block)]
    return blocks or ([] if mentions_thinking(value) else value)


def mentions_thinking(text: str) -> bool:
    has_the_word = "thinking" in text or "reasoning" in text or "thought" in text
    return has_the_word and any(marker in text for marker in _THINKING_MARKERS)


def possible_envelope(result: Any) -> Any:
    """The structure of a result, or None where its text shows that it is plain data and need not be parsed."""
    if isinstance(result, str) and result.startswith("{") and not any(map(result.__contains__, _ENVELOPE_KEYS)):
        return None
    return structure_of(result)


def opened_result(value: Any, parsed: Any) -> ToolResult:
    """A tool's result without its envelope. `parsed` is its structure, if it has any."""
    failed, call_id = False, None
    if isinstance(parsed, list) and parsed and all(map(is_block, parsed)):
        value = parsed
    elif isinstance(parsed, dict):
        message = first_of(parsed, ("data", "kwargs")) if "type" in parsed else None
        message = message if isinstance(message, dict) else parsed
        if "content" in message and ("tool_call_id" in message or "additional_kwargs" in message):  # LangChain
            value, failed, call_id = message["content"], message.get("status") == "error", message.get("tool_call_id")
        elif "tool_name" in parsed and "raw_output" in parsed:  # LlamaIndex
            value, failed = _llama_index(parsed), parsed.get("is_error") is True
        elif "isError" in parsed and parsed.keys() <= _MCP_KEYS:
            value, failed = parsed.get("content") or parsed.get("structuredContent", ""), parsed["isError"] is True
    text = result_text(value)
    return ToolResult(text and without_thinking(repr_as_json(text)), label_of(call_id), None, failed)


def _llama_index(output: dict[str, Any]) -> Any:
    blocks = output.get("blocks")
    texts = [block.get("text") for block in blocks if isinstance(block, dict)] if isinstance(blocks, list) else []
    return "\n".join(filter(None, map(text_of, texts))) or first_of(output, ("content", "raw_output"))


def without_thinking(text: str) -> str:
    """A guardrail may be given a whole conversation, and a sub-agent that runs as a tool may return one."""
    if not mentions_thinking(text):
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
