"""OpenInference, with the departures of LangChain, OpenAI Agents, smolagents, LlamaIndex and CrewAI."""

from otel_trajeval.ingest.content.envelopes import keyword_arguments
from otel_trajeval.ingest.content.parts import ToolCall, ToolResult
from otel_trajeval.ingest.content.values import first_of, label_of, mapping_of, text_of
from otel_trajeval.ingest.dialects.base import Content, Dialect, Kind
from otel_trajeval.ingest.dialects.indexed import indexed
from otel_trajeval.ingest.dialects.openinference_model import read_model_call
from otel_trajeval.ingest.dialects.source import Source
from otel_trajeval.ingest.dialects.stated import stated
from otel_trajeval.traces.span import Attributes

_KIND, _FIRST_ROLE = "openinference.span.kind", "llm.input_messages.0.message.role"
MARKS = (_KIND, _FIRST_ROLE)
_KINDS: dict[str, Kind] = {
    "LLM": "model",
    "TOOL": "tool",
    "AGENT": "agent",
    "RETRIEVER": "retrieval",
    "RERANKER": "retrieval",
    "GUARDRAIL": "guardrail",
}
_HANDOFF = "handoff to "
_SETTING = "OPENINFERENCE_HIDE_INPUTS=false and OPENINFERENCE_HIDE_OUTPUTS=false"


def _kind(attributes: Attributes) -> Kind | None:
    if (kind := attributes.get(_KIND)) is not None:
        return _KINDS.get(kind.upper(), "wrapper") if isinstance(kind, str) else "wrapper"
    # The kind is set last, so it is the first to go where the attribute limit refuses new attributes.
    return "model" if _FIRST_ROLE in attributes else None


def _read(source: Source, kind: Kind) -> Content:
    if kind == "model":
        return read_model_call(source)
    if kind == "tool":
        return _tool(source)
    if kind in ("agent", "wrapper"):
        return _agent(source, kind)
    attributes = source.attributes
    documents = indexed(attributes, "retrieval.documents.") or indexed(attributes, "reranker.output_documents.")
    found = "\n\n".join(filter(None, (text_of(document.get("document.content")) for document in documents)))
    return Content(
        call=source.call(source.span.name, first_of(attributes, ("reranker.query", "input.value"))),
        result=source.result(found or attributes.get("output.value")),
    )


def _tool(source: Source) -> Content:
    attributes, span_name = source.attributes, source.span.name
    name = attributes.get("tool.name")
    if name is None and span_name.startswith(_HANDOFF):
        return Content(
            call=ToolCall("handoff", ""), result=ToolResult(""), recipient=text_of(span_name[len(_HANDOFF) :])
        )
    call_id = first_of(attributes, ("tool.id", "tool_call.id", "gen_ai.tool.call.id"))
    call_id = call_id or mapping_of(attributes.get("metadata")).get("lc_tool_call_id")
    description, schema = attributes.get("tool.description"), attributes.get("tool.parameters")
    return Content(
        call=source.call(name or span_name, attributes.get("input.value"), call_id, keyword_arguments),
        result=source.result(attributes.get("output.value")),
        # Some instrumentors put the arguments where the schema belongs.
        tools=[{"name": name, "description": description, "parameters": schema if '"type"' in str(schema) else None}],
    )


def _agent(source: Source, kind: Kind) -> Content:
    attributes, span_name = source.attributes, source.span.name
    name = label_of(first_of(attributes, ("agent.name", "graph.node.id")))
    if kind == "agent" and name is None and _is_langchain_wrapper(source):
        return Content(is_wrapper=True)
    return Content(
        inputs=stated(source, attributes.get("input.value"), "user"),
        outputs=stated(source, attributes.get("output.value"), "assistant"),
        agent=name or text_of(span_name.removesuffix(".run").removesuffix("._execute_core")),
    )


def _is_langchain_wrapper(source: Source) -> bool:
    """LangChain's instrumentor calls anything an agent that has the word in its name."""
    name = source.span.name
    is_model_node = name == "agent" and "langgraph_node" in str(source.attributes.get("metadata"))
    return is_model_node or name.endswith("OutputParser") or name.startswith(("Runnable", "_"))


DIALECT = Dialect("openinference", _kind, _read, lambda _: _SETTING)
