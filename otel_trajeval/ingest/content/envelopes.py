"""The envelopes that frameworks put around a tool's arguments and result."""

from typing import Any

from otel_trajeval.ingest.content.parts import ToolResult, is_block, result_text
from otel_trajeval.ingest.content.repair import repr_as_json, salvage
from otel_trajeval.ingest.content.thinking import mentions_thinking, without_thinking
from otel_trajeval.ingest.content.values import first_of, label_of, structure_of, text_of
from otel_trajeval.text.jsontext import canonical, parse_or_none

_CALL_KEYS = {"args", "kwargs", "sanitize_inputs_outputs"}
_MCP_KEYS = {"content", "isError", "structuredContent", "meta", "_meta"}
# An object with none of these keys is in no envelope.
_ENVELOPE_KEYS = ('"content"', '"raw_output"', '"isError"')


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


def argument_key(arguments: str | None) -> str | None:
    """The same for equal arguments. LangChain records a lone argument without its name."""
    if arguments is None:
        return None
    value = parse_or_none(repr_as_json(arguments))
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    try:
        return arguments if value is None else value if isinstance(value, str) else canonical(value)
    except (RecursionError, ValueError):
        return arguments
