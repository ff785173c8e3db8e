"""The dialects that differ only in the names of their attributes."""

from typing import Any

from otel_trajeval.ingest.dialects.genai import SPRING_AI_SETTING
from otel_trajeval.ingest.dialects.reader import SpanReader
from otel_trajeval.ingest.dialects.table import AttributeTable, unquoted
from otel_trajeval.ingest.values import list_of, mapping_of


def _is_langchain_wrapper(source: SpanReader) -> bool:
    """Whether an agent's span is a graph node or a parser. Langfuse calls anything an agent that is named so."""
    name, node = source.span.name, unquoted(source.attributes.get("langfuse.observation.metadata.langgraph_node"))
    return name == node == "agent" or name.endswith("OutputParser") or name.startswith("Runnable")


def _mlflow_value(value: Any) -> Any:
    """Decode an attribute of MLflow's, which writes every value as JSON."""
    return None if value == "null" else unquoted(value)


def _langsmith_value(value: Any) -> Any:
    """Drop the empty object that LangSmith writes for content that it hides, and as the output of a failure."""
    return None if value in ("{}", {}) else value


def _any_agent_value(value: Any) -> Any:
    """Convert any-agent's list of the calls in a reply to a message. Any other value is unchanged."""
    calls = [mapping_of(item) for item in list_of(value)] if '"tool.name"' in str(value) else []
    if not calls or not all("tool.name" in call for call in calls):
        return value
    listed = [{"name": call["tool.name"], "arguments": call.get("tool.args")} for call in calls]
    return {"role": "assistant", "tool_calls": listed}


LANGFUSE = AttributeTable(
    name="langfuse",
    marks=("langfuse.observation.type",),
    content_setting="LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED=true, with capture_input and capture_output left on",
    type_key="langfuse.observation.type",
    kinds={
        "generation": "model",
        "tool": "tool",
        "agent": "agent",
        "retriever": "retrieval",
        "guardrail": "guardrail",
        "embedding": "wrapper",
        "evaluator": "wrapper",
    },
    containers=("span", "chain", "event"),
    input=("langfuse.observation.input",),
    output=("langfuse.observation.output",),
    model=("langfuse.observation.model.name",),
    usage=("langfuse.observation.usage_details",),
    is_wrapper=_is_langchain_wrapper,
)

MLFLOW = AttributeTable(
    name="mlflow",
    marks=("mlflow.spanType",),
    content_setting="@mlflow.trace or autolog, or span.set_inputs() and span.set_outputs() on spans of your own",
    type_key="mlflow.spanType",
    kinds={
        "llm": "model",
        "chat_model": "model",
        "tool": "tool",
        "agent": "agent",
        "retriever": "retrieval",
        "reranker": "retrieval",
        "guardrail": "guardrail",
        "embedding": "wrapper",
        "evaluator": "wrapper",
    },
    containers=("chain", "parser", "memory", "workflow", "task", "unknown", ""),
    input=("mlflow.spanInputs",),
    output=("mlflow.spanOutputs",),
    call_id=("tool_call_id",),
    tools=("mlflow.chat.tools",),
    model=("mlflow.llm.model", "model"),
    usage=("mlflow.chat.tokenUsage",),
    decode=_mlflow_value,
)

LANGSMITH = AttributeTable(
    name="langsmith",
    marks=("langsmith.span.kind",),
    content_setting="LANGSMITH_HIDE_INPUTS=false and LANGSMITH_HIDE_OUTPUTS=false",
    type_key="langsmith.span.kind",
    # A prompt template has the operation name `chat`, although it calls no model.
    kinds={"llm": "model", "tool": "tool", "retriever": "retrieval", "prompt": "wrapper", "embedding": "wrapper"},
    containers=("chain", "parser"),
    input=("gen_ai.prompt",),
    output=("gen_ai.completion",),
    decode=_langsmith_value,
)

SPRING_AI = AttributeTable(
    name="spring_ai",
    marks=("spring.ai.kind",),
    content_setting=SPRING_AI_SETTING,
    type_key="spring.ai.kind",
    kinds={"tool_call": "tool"},
    containers=("chat_client", "advisor", "vector_store"),
    input=("spring.ai.tool.call.arguments",),
    output=("spring.ai.tool.call.result",),
    tool_name=("spring.ai.tool.definition.name",),
    call_id=("spring.ai.tool.call.id",),
    decode=unquoted,
)

PIPECAT = AttributeTable(
    name="pipecat",
    marks=("input", "output", "stream", "tool.function_name"),
    content_setting="enable_tracing=True in Pipecat, and a model service that is given its context",
    type_key="gen_ai.operation.name",
    kinds={"chat": "model", "llm_tool_call": "tool", "llm_tool_result": "wrapper"},
    input=("input", "tool.arguments"),
    output=("output",),
    tool_name=("tool.function_name",),
    call_id=("tool.call_id",),
    tools=("tools",),
)

ANY_AGENT = AttributeTable(
    name="any_agent",
    marks=("gen_ai.output", "gen_ai.tool.args"),
    content_setting="any-agent's own span callbacks, which always record content, and an exporter that keeps it",
    type_key="gen_ai.operation.name",
    kinds={"call_llm": "model", "execute_tool": "tool"},
    input=("gen_ai.tool.args",),
    output=("gen_ai.output",),
    decode=_any_agent_value,
)

TABLES = (LANGFUSE, MLFLOW, LANGSMITH, SPRING_AI, PIPECAT, ANY_AGENT)
