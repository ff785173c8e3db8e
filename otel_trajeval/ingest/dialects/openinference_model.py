"""A model call in OpenInference, which records it twice: as flattened messages, and as the provider's own JSON."""

import re
from typing import Any

from otel_trajeval.ingest.content.messages import Message, parse_messages
from otel_trajeval.ingest.content.values import first_of, label_of, list_of, mapping_of, structure_of, text_of
from otel_trajeval.ingest.dialects.base import Content
from otel_trajeval.ingest.dialects.indexed import indexed
from otel_trajeval.ingest.dialects.source import Source
from otel_trajeval.traces.span import Attributes

# Flattening can pass thinking off as text, drops `is_error`, and keeps one of several results in a message.
_SPOILT_BY_FLATTENING = re.compile(r'"type": ?"(?:reasoning|thinking|tool_result)"')


def read_model_call(source: Source) -> Content:
    attributes = source.attributes
    inputs, outputs = (
        source.flattened(f"llm.{side}_messages.", "openinference", _message) for side in ("input", "output")
    )
    request, response = attributes.get("input.value"), attributes.get("output.value")
    system: list[Message] = []
    if _prefers_raw(source, inputs, request) and (raw := _raw_prompt(source, request)):
        system = [message for message in inputs if message.role == "system"]
        inputs = raw
    if _prefers_raw(source, outputs, response):
        outputs = _raw_reply(response) or outputs
    counted = "llm.token_count.prompt" in attributes or source.span.status == "error"
    return Content(
        inputs=inputs or _plain(source, "user", first_of(attributes, ("llm.prompts.0.prompt.text", "input.value"))),
        outputs=outputs or _plain(source, "assistant", response),
        system=system,
        agent=_langchain_agent(attributes.get("metadata")),
        tools=[tool.get("tool.json_schema") for tool in indexed(attributes, "llm.tools.")],
        # LlamaIndex gives the kind LLM to private helpers that call no model.
        is_wrapper="._" in source.span.name and not outputs and not counted,
    )


def _langchain_agent(metadata: Any) -> str | None:
    is_named = isinstance(metadata, str) and "lc_agent_name" in metadata
    return label_of(mapping_of(metadata).get("lc_agent_name")) if is_named else None


def _message(_: str, fields: Attributes) -> dict[str, Any]:
    blocks = [
        {"type": block.get("message_content.type", "text"), "text": block.get("message_content.text")}
        for block in indexed(fields, "message.contents.")
    ]
    calls = [
        {key: call.get(f"tool_call.function.{key}") for key in ("name", "arguments")} | {"id": call.get("tool_call.id")}
        for call in indexed(fields, "message.tool_calls.")
    ]
    if name := fields.get("message.function_call_name"):
        calls.append({"name": name, "arguments": fields.get("message.function_call_arguments_json")})
    call_id, content = fields.get("message.tool_call_id"), fields.get("message.content")
    return {
        # A message can lose its role to the attribute limit, and is then of no use unless it is a result.
        "role": "tool" if call_id and not calls else fields.get("message.role", "assistant" if calls else None),
        "content": content or [block for block in blocks if block["type"] != "tool_use"] or content,
        "name": fields.get("message.name"),
        "tool_calls": calls,
        "tool_call_id": call_id,
    }


def _prefers_raw(source: Source, flattened: list[Message], raw: Any) -> bool:
    if not isinstance(raw, str):
        return False
    return not flattened or source.dropped_attributes or bool(_SPOILT_BY_FLATTENING.search(raw))


def _raw_prompt(source: Source, request: Any) -> list[Message]:
    value = structure_of(request)
    fields = mapping_of(value)
    items = list_of(first_of(fields, ("messages", "input", "contents")) if fields else value)
    # LangChain sends a batch of one.
    messages = parse_messages(list_of(items[0]) if items and isinstance(items[0], list) else items)
    return messages and source.instructions(first_of(fields, ("system", "instructions"))) + messages


def _raw_reply(response: Any) -> list[Message]:
    fields = mapping_of(response)
    if choices := list_of(first_of(fields, ("choices", "generations"))):
        choice = next(iter(choices[0]), None) if isinstance(choices[0], list) else choices[0]
        return parse_messages([mapping_of(choice).get("message")])
    return parse_messages([fields] if "role" in fields else list_of(fields.get("output")))


def _plain(source: Source, role: str, value: Any) -> list[Message]:
    """A completion model's prompt or reply. JSON in a shape that is not known could hold thinking."""
    text = text_of(value)
    if not text or text.startswith(("{", "[")):
        return []
    return source.salvaged_messages({"role": role, "content": text}, source.limit.has_cut(text))
