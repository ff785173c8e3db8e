"""Parse the parts of a message in every provider's spelling: text, tool calls and tool results.

This module also removes the envelopes that frameworks put around a tool's arguments and result. `tool_blocks` rewrites
the rarer forms of tool use for it.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from otel_trajeval.ingest.tool_blocks import NEVER_RAN, denial, gemini_blocks, plain_blocks
from otel_trajeval.ingest.unread import (
    ARGUMENT_KEYS,
    CALL_ID_KEYS,
    Unread,
    described,
    looks_like_work,
    names_work,
    unknown_keys,
    unknown_record,
)
from otel_trajeval.ingest.values import (
    PRIVATE_TYPES,
    first_of,
    is_private,
    label_of,
    list_of,
    mapping_of,
    mentions_thinking,
    readable,
    repr_as_json,
    salvage,
    structure_of,
    text_of,
    without_thinking,
)
from otel_trajeval.model import Denial
from otel_trajeval.util.json import canonical, parse_or_none

_TEXT = frozenset({"text", "input_text", "output_text", "refusal", "incomplete_text"})
_TEXT_KEYS = ("text", "content", "refusal", "value")
_CALLS = frozenset(
    {"tool_call", "tool-call", "toolCall", "tool_use", "function_call", "function", "custom_tool_call"}
    | {"server_tool_call", "server_tool_use", "mcp_tool_use", "invalid_tool_call", "tool_call_chunk"}
)
_RESULTS = (
    *("tool_call_response", "tool-result", "tool-error", "tool_result"),
    *("_call_output", "function_result", "function_call_result"),
)
_RESULT_KEYS = ("response", "result", "output", "content", "server_tool_call_response", "value")
_MEDIA = frozenset(
    {"image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file", "document"}
    | {"blob", "uri", "binary", "media", "image-url", "inline_data", "inlineData", "file_data", "fileData"}
    | {"audio_url", "video_url", "output_audio", "output_image", "audio-url", "video-url", "document-url"}
    | {"image-data", "file-data", "file-url", "image_file", "container_upload", "computer_screenshot"}
)
# Citations, step markers, cache marks and settings say nothing of what the agent did.
_MARKERS = frozenset(
    {"step-start", "step-finish", "source", "source-url", "source-document", "citation", "url_citation", "reference"}
    | {"cachePoint", "cache_point", "cache-point", "cache_control", "fallback", "incomplete_thinking", "remove"}
    | {"mcp_list_tools", "mcp_tool_listing", "additional_tools", "tool_addition", "tool_removal", "tool_reference"}
    | {"configuration_update", "current_time_reminder", "tool-approval-response", "toolAddition", "toolRemoval"}
)
# Documents that a model was given. They are kept as JSON, since an answer may rest on them.
_SOURCES = ("search_result", "searchResult", "resource", "resource_link", "text-plain", "browser_state")
# Gemini and Bedrock name a part by its only key.
_KEYED_CALLS = ("function_call", "functionCall", "toolUse")
_KEYED_RESULTS = ("function_response", "functionResponse", "toolResult")
_KEYED = ("text", "json", "reasoningContent", "cachePoint", *_KEYED_CALLS, *_KEYED_RESULTS)
_ABOUT_A_PART = re.compile(r"thought(?:_?signature)?|\w*metadata|media_?resolution", re.IGNORECASE)

_ID_KEYS = (*CALL_ID_KEYS, "id")
_CALL_KEYS = {"args", "kwargs", "sanitize_inputs_outputs"}
_MCP_KEYS = {"content", "isError", "is_error", "structuredContent", "structured_content", "meta", "_meta"}
_ERROR_KEYS = ("isError", "is_error", "jsonrpc")
_REJECTED = re.compile(
    r"User rejected the tool call for `[\w.-]+`(?: with id ([\w-]+)| with reason: |\. The tool was not)"
)
# LangChain and Pydantic AI give these names to every call that a provider makes to an MCP server.
_MCP_WRAPPER = re.compile(r"remote_mcp|mcp_server(?::.*)?")
_FLAGGED_REPR = re.compile(r" is_?[eE]rror=True\b")


class ToolCall(NamedTuple):
    """A request to run a tool."""

    name: str
    arguments: str | None = None
    """The arguments as JSON, unless the model wrote something else. None if they were not captured."""
    id: str | None = None
    cut: bool = False
    """Whether the telemetry lost the end of the arguments."""


class ToolResult(NamedTuple):
    """What a tool returned."""

    text: str | None
    """The result as text. None if it was not captured."""
    id: str | None = None
    name: str | None = None
    is_error: bool = False
    cut: bool = False
    """Whether the telemetry lost the end of the text."""
    never_ran: bool = False
    """Whether the call never ran. With a text, which says why, it was denied. Without one, it still waits."""
    blocked_tool: str | None = None
    """The tool that a Guard blocked, where the application flagged the message as an error and quotes the denial."""


Part = str | ToolCall | ToolResult | Unread | None
"""None stands for text that was not captured."""


def parts_of(content: Any, *, from_model: bool = True) -> list[Part]:
    """Parse a message's content into parts, without a provider's private thinking.

    Any part of an unknown type in a model's reply could be a call, and gives an `Unread`. Elsewhere it is kept as text,
    unless it looks like a call or a result.
    """
    if isinstance(content, str):
        return [text_of(content)]
    parts: list[Part] = []
    for block in content if isinstance(content, (list, tuple)) else (content,):
        if isinstance(block, (dict, Mapping)):
            parts += _parts(block, from_model, block is not content)
        elif isinstance(block, (list, tuple)) and looks_like_work(block):
            parts.append(Unread("a list inside a message's content"))
        elif block is not None:
            parts.append(text_of(block))
    if len(parts) > 1 and from_model and isinstance(content, (list, tuple)) and any(map(_is_cited, content)):
        return _run_together(parts)
    return parts


def _is_cited(block: Any) -> bool:
    if not isinstance(block, dict):
        return False
    sources = block.get("citations") or block.get("annotations") or None
    return isinstance(sources, list) or "citationsContent" in block


def _run_together(parts: list[Part]) -> list[Part]:
    """Join neighbouring texts, since a provider splits a reply in mid-sentence wherever a citation begins or ends."""
    whole: list[Part] = []
    for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
        alike = list(run)
        whole += ["".join(map(str, alike))] if is_text else alike
    return whole


def _parts(block: Mapping[str, Any], from_model: bool, is_listed: bool) -> Sequence[Part]:
    # LangChain wraps a provider's block that it has no type for.
    while block.get("type") == "non_standard" and isinstance(block.get("value"), dict):
        block = block["value"]
    kind = block.get("type") or block.get("block_type")
    if not isinstance(kind, str):
        return _keyed_parts(block, is_listed)
    if kind in _TEXT:
        return _text_parts(block)
    if kind in _MARKERS or is_private(block):
        return ()
    if (plain := plain_blocks(kind, block)) is not None:
        return parts_of(plain)
    if kind in _CALLS:
        return (tool_call(block),)
    if kind.endswith(_RESULTS):
        return (tool_result(block),)
    if kind in _MEDIA:
        return (f"[{label_of(block.get('modality')) or kind.removeprefix('input_').removesuffix('_url')}]",)
    return _other_parts(kind, block, from_model)


def _text_parts(block: Mapping[str, Any]) -> Sequence[Part]:
    text = first_of(block, _TEXT_KEYS)
    if isinstance(text, dict) and "annotations" in text:  # OpenAI's Assistants API
        text = text.get("value")
    if text is None and any(value for key, value in block.items() if key not in ("type", "block_type", "index", "id")):
        return None, Unread("a text part that has no text", may_be_call=bool(unknown_record(block)))
    return (text_of(text),)


def _other_parts(kind: str, block: Mapping[str, Any], from_model: bool) -> Sequence[Part]:
    """Parse a block whose type is neither text nor a tool's."""
    # Vercel's `data-NAME` parts are the application's own, but some frameworks put a sub-agent's calls in them.
    if kind.startswith("data-"):
        return unknown_record(block, "a part")
    if kind in _SOURCES or not (from_model or unknown_record(block)):
        return (text_of(first_of(block, ("text", "content")) or block) if len(block) > 1 else None,)
    if block.keys() == {"type", "text"} and isinstance(block["text"], str) and not names_work(kind):
        return (text_of(block["text"]),)
    return (Unread(described(block, "a part")),)


def _keyed_parts(block: Mapping[str, Any], is_listed: bool) -> Sequence[Part]:
    """Parse a block that has no `type`, by its keys."""
    work = parts_of(gemini_blocks(block))
    if call := first_of(block, _KEYED_CALLS):
        work.append(tool_call(mapping_of(call)))
    if result := mapping_of(first_of(block, _KEYED_RESULTS)):
        # Gemini's functions report a failure under the key `error` of their response.
        response = result.get("response")
        failed = isinstance(response, Mapping) and response.get("error")
        work.append(tool_result({**result, "is_error": True} if failed else result))
    if is_private(block):
        return work
    if work:
        return [text_of(block["text"]), *work] if block.get("text") else work
    # A part that was cut can have lost its type.
    if "arguments" in block:
        return (tool_call(block),)
    if "response" in block:
        return (tool_result(block),)
    return _keyed_text(block, is_listed)


def _keyed_text(block: Mapping[str, Any], is_listed: bool) -> Sequence[Part]:
    if cited := mapping_of(block.get("citationsContent")):
        return [text_of(mapping_of(piece).get("text")) for piece in list_of(cited.get("content"))]
    if guarded := mapping_of(block.get("guardContent")):
        return (text_of(mapping_of(guarded.get("text")).get("text")) or "[image]",)
    keys = [key for key, value in block.items() if value is not None and not _ABOUT_A_PART.fullmatch(str(key))]
    if _MARKERS.issuperset(keys):
        return ("",)
    if len(keys) == 1 and keys[0] in _MEDIA:
        return (f"[{keys[0]}]",)
    if (text := first_of(block, ("text", "json", "content"))) is not None and not looks_like_work(block):
        return (text_of(text), *unknown_keys(block, (), ()))
    # Gemini and Bedrock name a part by its only key. Any other object is data, such as a structured answer.
    if is_listed and len(keys) == 1 and isinstance(block[keys[0]], Mapping) and keys[0] not in _SOURCES:
        return (Unread(described(block, "a part")),)
    return unknown_record(block, "a part") or (text_of(block),)


def is_marker(block: Any) -> bool:
    """Whether a block or an item is bookkeeping, such as a step marker or a list of the tools on offer."""
    return isinstance(block, (dict, Mapping)) and isinstance(kind := block.get("type"), str) and kind in _MARKERS


def is_block(value: Any) -> bool:
    """Whether a value is a content block, as opposed to data of the application's own."""
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    if not isinstance(kind, str):
        if any(isinstance(value.get(key), dict) and "source" in value[key] for key in ("image", "document")):
            return True
        return len(value) == 1 and not value.keys().isdisjoint(_KEYED)
    if kind in _TEXT:
        return "text" in value or "content" in value or value.keys() == {"type", "value"}
    if kind in _MEDIA:
        return not value.keys().isdisjoint(("source", "image_url", "data", "mime_type", "mimeType"))
    return kind in _CALLS - {"function"} or kind.endswith(_RESULTS) or kind.startswith(PRIVATE_TYPES)


def tool_call(block: Mapping[str, Any]) -> ToolCall:
    """Parse a block that is known to be a call."""
    inner = first_of(block, ("function", "custom", "server_tool_call", "functionCall", "value"))
    function = (inner and mapping_of(inner)) or block
    # Inspect AI gives the name itself under `function`.
    name = first_of(function, ("name", "toolName", "tool_name")) or block.get("name") or block.get("function")
    name, given = behind_wrapper(label_of(name) or "", first_of(function, ARGUMENT_KEYS), block)
    arguments = text_of(given)
    # Some instrumentors write the arguments of a streamed call, which they never saw, as JSON's null.
    arguments = "" if arguments == "null" else arguments
    return ToolCall(
        name,
        None if arguments is None else readable(arguments) or "{}",
        _call_id(block) or _call_id(function),
    )


def behind_wrapper(name: str, given: Any, block: Mapping[str, Any]) -> tuple[str, Any]:
    """Return a call's name and arguments, or those of the MCP tool that it wraps. A name that was lost is empty."""
    if "mcp" not in name or not _MCP_WRAPPER.fullmatch(name):
        return name, given
    if name == "remote_mcp":
        extras = mapping_of(block.get("extras"))
        return label_of(extras.get("tool_name")) or "", extras.get("arguments", given)
    fields = mapping_of(given)
    if fields.get("action") == "list_tools":
        return name, given
    return label_of(fields.get("tool_name")) or "", fields.get("tool_args")


def _call_id(block: Mapping[str, Any]) -> str | None:
    return label_of(first_of(block, _ID_KEYS))


def tool_result(block: Mapping[str, Any]) -> ToolResult:
    """Parse a block that is known to be a result, and find the failure in it, however its provider marks one."""
    kind, value, error = block.get("type"), first_of(block, _RESULT_KEYS), block.get("error")
    id, name = _call_id(block), label_of(first_of(block, ("name", "toolName", "tool_name")))
    name = None if name and "mcp" in name and _MCP_WRAPPER.fullmatch(name) else name
    failed = _is_flagged(block) or block.get("status") in ("error", "failed") or kind == "tool-error" or bool(error)
    if not value and error and error is not True:
        value = error
    # Vercel wraps a result as {"type": "json" | "error-text" | "execution-denied" | ..., "value": ...}.
    if kind in ("tool-result", "tool_call_response") and isinstance(value, dict):
        if value.get("type") == "execution-denied":
            return tool_result(denial(id, value))._replace(name=name)
        if kind == "tool-result" and value.keys() - {"providerOptions"} == {"type", "value"}:
            value, failed = value["value"], failed or str(value["type"]).startswith("error")
        elif _is_typed_error(value):
            value, failed = value["value"], True
    if isinstance(kind, str) and kind.endswith(("_tool_result", "shell_call_output")):
        value, failed = _without_encrypted(value), failed or _server_tool_failed(value)
    value, has_error = _out_of_mcp(value)
    text = result_text(value)
    if text and _is_rejection(text, block.get("status"), id):
        return ToolResult(text, id, name, never_ran=True)
    # A flag inside the result does not count, since the tool wrote it.
    is_flagged = _is_flagged(block) or block.get("status") == "error"
    blocked = Denial.parse(text) if is_flagged and not has_error else None
    return ToolResult(
        text, id, name, failed or has_error, never_ran=kind == NEVER_RAN, blocked_tool=blocked.tool if blocked else None
    )


def _is_rejection(text: str, status: Any, call_id: str | None) -> bool:
    """Whether a result is LangChain's words for a person's refusal, and not a tool's copy of them.

    That takes the status `error` or, since OpenInference drops the status, the call's own id among the words.
    """
    found = _REJECTED.match(text)
    return found is not None and (status == "error" or (status is None and bool(call_id) and found[1] == call_id))


def _is_typed_error(value: Mapping[str, Any]) -> bool:
    return value.get("type") in ("error-text", "error-json") and "value" in value


def _is_flagged(fields: Mapping[str, Any]) -> bool:
    return fields.get("is_error") is True or fields.get("isError") is True


def _server_tool_failed(value: Any) -> bool:
    """Whether one of Anthropic's server tools, or OpenAI's shell, gave an error or an exit code other than 0."""
    for fields in map(mapping_of, value if isinstance(value, list) else (value,)):
        outcome = mapping_of(fields.get("outcome"))
        is_error = str(fields.get("type")).endswith("_error") or outcome.get("type") == "timeout"
        if is_error or fields.get("return_code") or outcome.get("exit_code"):
            return True
    return False


def _without_encrypted(value: Any) -> Any:
    """Drop the pages that Anthropic's search returns encrypted, which are long and mean nothing to a reader."""
    if not isinstance(value, list):
        return value
    return [
        {key: inner for key, inner in item.items() if key != "encrypted_content"} if isinstance(item, dict) else item
        for item in value
    ]


def _out_of_mcp(value: Any) -> tuple[Any, bool]:
    """Take a result out of MCP's envelope, if it is in one. Also returns whether the envelope marks it as an error."""
    parsed = value
    if isinstance(value, str):
        if value.startswith(("meta=", "content=")):  # The Python SDK's result, as `str` writes it.
            return value, bool(_FLAGGED_REPR.search(value[-80:]))
        may_hold_error = value.startswith("{") and any(key in value for key in _ERROR_KEYS)
        parsed = structure_of(repr_as_json(value)) if may_hold_error else None
    if not isinstance(parsed, dict):
        return value, False
    if "jsonrpc" in parsed and parsed.get("error"):
        return value, True
    # JSON-RPC and Gemini put the envelope under a key of their own.
    inner = first_of(parsed, ("result", "output")) if len(parsed) == 1 or "jsonrpc" in parsed else None
    envelope = inner if isinstance(inner, dict) else parsed
    if envelope.keys() <= _MCP_KEYS and not envelope.keys().isdisjoint(("isError", "is_error")):
        value = envelope.get("content") or first_of(envelope, ("structuredContent", "structured_content")) or ""
    return value, _is_flagged(envelope)


def result_text(value: Any) -> str | None:
    """Return a tool's result as text. A list of content blocks gives the text that they hold."""
    if isinstance(value, (list, tuple)) and value and all(map(is_block, value)):
        value = "\n".join(part for part in parts_of(value) if isinstance(part, str))
    text = text_of(value)
    return text and readable(text)


def opened_result(value: Any, parsed: Any) -> ToolResult:
    """Take a tool's result out of its LangChain, LlamaIndex or MCP envelope.

    `parsed` is the structure of `value`, if it has any.
    """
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
        elif _is_typed_error(parsed):  # Vercel
            value, failed = parsed["value"], True
        elif (opened := _out_of_mcp(parsed))[0] is not parsed or opened[1]:
            value, failed = opened
    elif parsed is None:
        failed = _out_of_mcp(value)[1]
    text = result_text(value)
    return ToolResult(text and without_thinking(repr_as_json(text)), label_of(call_id), None, failed)


def _llama_index(output: dict[str, Any]) -> Any:
    blocks = output.get("blocks")
    texts = [block.get("text") for block in blocks if isinstance(block, dict)] if isinstance(blocks, list) else []
    return "\n".join(filter(None, map(text_of, texts))) or first_of(output, ("content", "raw_output"))


def keyword_arguments(value: Any) -> Any:
    """Extract the arguments from a recorded Python call. Positional ones have no names, and stay as they are."""
    if not isinstance(value, dict) or not isinstance(value.get("kwargs"), dict) or not value.keys() <= _CALL_KEYS:
        return value
    positional, keywords = value.get("args"), value["kwargs"]
    if not positional:
        return keywords
    return positional[0] if isinstance(positional, list) and len(positional) == 1 and not keywords else value


def blocks_or_text(value: Any) -> Any:
    """Parse content blocks that were recorded as JSON text, even if it was cut. Any other value is unchanged."""
    if not isinstance(value, str) or not value.startswith("[{"):
        return value
    if blocks := structure_of(repr_as_json(value)):
        return blocks if all(map(is_block, blocks)) else value
    blocks = [block for block in salvage(value) or () if is_block(block)]
    return blocks or ([] if mentions_thinking(value) else value)


def argument_key(arguments: str | None) -> str | None:
    """Return a key that is the same for equal arguments.

    The name of a lone argument is left out, because LangChain records such an argument without it.
    """
    if arguments is None:
        return None
    value = parse_or_none(repr_as_json(arguments))
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
    try:
        return arguments if value is None else value if isinstance(value, str) else canonical(value)
    except (RecursionError, ValueError):
        return arguments
