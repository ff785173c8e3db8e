"""`AttributeTable`, the short form of a dialect that differs from the others only in the names of its attributes."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from otel_trajeval.ingest.dialects import genai
from otel_trajeval.ingest.dialects.base import Content, Dialect, Kind
from otel_trajeval.ingest.dialects.payloads import read_exchange
from otel_trajeval.ingest.dialects.reader import SpanReader, stated
from otel_trajeval.ingest.messages import Role
from otel_trajeval.ingest.parts import keyword_arguments
from otel_trajeval.ingest.values import first_of, label_of, mapping_of
from otel_trajeval.model import Attributes
from otel_trajeval.util.json import loads

Keys = tuple[str, ...]
"""The names that an attribute has had. The first one that a span has is used."""

# What frameworks put before the tool's name in a span's name, which a backend may keep without the attributes.
_OPERATION_PREFIX = re.compile(r"^(?:execute_tool|tools/call|running tool:) ")


@dataclass(frozen=True, slots=True, kw_only=True)
class AttributeTable:
    """A dialect given by the names of its attributes. The GenAI conventions fill in whatever it leaves out.

    Attributes:
        name: The dialect's name.
        marks: A span is in this dialect only if it has one of these attributes.
        content_setting: The setting that makes the producer record content.
        type_key: The attribute that holds a span's type.
        kinds: What each type records, by the type in lower case. A type that is not known is left to other dialects.
        containers: The types that say nothing of a span, which is a wrapper unless the GenAI conventions say more.
        input: A model's request, a tool's arguments, or what an agent was asked.
        output: A model's response, a tool's result, or an agent's answer.
        tool_name: The tool's name, if it is not the span's.
        call_id: The id that the model gave a tool call.
        tools: The definitions of the tools that a model was offered.
        model: The model's name.
        usage: A JSON object of token counts.
        is_wrapper: Tells the spans that are typed as agents and are not.
        decode: Undoes what the producer does to each value.
    """

    name: str
    marks: Keys
    content_setting: str
    type_key: str
    kinds: Mapping[str, Kind]
    containers: Keys = ()
    input: Keys = ()
    output: Keys = ()
    tool_name: Keys = ()
    call_id: Keys = ()
    tools: Keys = ()
    model: Keys = ()
    usage: Keys = ()
    is_wrapper: Callable[[SpanReader], bool] = lambda _: False
    decode: Callable[[Any], Any] = lambda value: value

    def dialect(self) -> Dialect:
        return Dialect(self.name, self._kind, self._read, lambda _: self.content_setting)

    def _get(self, attributes: Attributes, keys: Keys) -> Any:
        return self.decode(first_of(attributes, keys))

    def _kind(self, attributes: Attributes) -> Kind | None:
        if not any(mark in attributes for mark in self.marks):
            return None
        given = (label_of(self._get(attributes, (self.type_key,))) or "").lower()
        if given in self.containers:
            return genai.DIALECT.kind(attributes) or "wrapper"
        return self.kinds.get(given)

    def _read(self, source: SpanReader, kind: Kind) -> Content:
        given, returned = self._get(source.attributes, self.input), self._get(source.attributes, self.output)
        if kind == "model":
            return self._model_call(source, given, returned)
        if kind not in ("agent", "wrapper"):
            return self._call(source, given, returned)
        return Content(
            inputs=stated(source, _lone_text(given, "user"), "user"),
            outputs=stated(source, _lone_text(returned, "assistant"), "assistant"),
            is_wrapper=self.is_wrapper(source),
        )

    def _model_call(self, source: SpanReader, request: Any, response: Any) -> Content:
        attributes = source.attributes
        # Where a span has the conventions' messages too, those are in a known shape, and so are preferred.
        content = read_exchange(
            source,
            None if "gen_ai.input.messages" in attributes else request,
            None if "gen_ai.output.messages" in attributes else response,
        )
        if offered := self._get(attributes, self.tools):
            content.tools = [offered]
        content.model = label_of(self._get(attributes, self.model))
        # Before Langfuse had a type for embeddings, they were generations.
        content.is_wrapper = "embed" in (content.model or "").lower()
        counts = mapping_of(self._get(attributes, self.usage))
        if counts:
            content.tokens = (
                first_of(counts, ("input_tokens", "prompt_tokens", "input")),
                first_of(counts, ("output_tokens", "completion_tokens", "output")),
            )
        return content

    def _call(self, source: SpanReader, arguments: Any, result: Any) -> Content:
        attributes = source.attributes
        name = self._get(attributes, (*self.tool_name, "gen_ai.tool.name"))
        name = name or _OPERATION_PREFIX.sub("", source.span.name)
        call_id = self._get(attributes, (*self.call_id, "gen_ai.tool.call.id"))
        return Content(
            call=source.call(name, arguments, call_id, _arguments), result=source.result(result, _lone_output)
        )


def unquoted(value: Any) -> Any:
    """Decode text that was recorded as a JSON string. Any other value is unchanged."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return loads(value)
    return value


def _arguments(value: Any) -> Any:
    """Take a tool's arguments out of a recorded Python call, or out of LangChain's record of the model's request."""
    if isinstance(value, dict) and value.get("type") == "tool_call" and "args" in value:
        return value["args"]
    return keyword_arguments(value)


def _lone_output(value: Any) -> Any:
    """Open the object in which LangSmith puts a result that is not one itself."""
    return value["output"] if isinstance(value, dict) and value.keys() == {"output"} else value


def _lone_text(value: Any, role: Role) -> Any:
    """Reduce a function's recorded input to its argument, if it has only one and that is text or messages."""
    fields = keyword_arguments(mapping_of(value))
    if isinstance(fields, dict) and len(fields) == 1 and "messages" not in fields:
        [fields] = fields.values()
    if isinstance(fields, list) and role == "user":
        return {"messages": fields}
    return fields or value
