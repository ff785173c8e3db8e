"""The Guard inside real frameworks, as the guide to writing a policy shows it. Only the model is scripted."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_trajeval import (
    Guard,
    PolicyDenied,
    TrajectoryProcessor,
    evaluate,
    evaluate_many,
    read_verdicts,
    record_approval,
)
from otel_trajeval.guard import records
from tests.support.backend import Backend, eventually
from tests.support.frameworks import instrumented
from tests.support.manual import blocks
from tests.support.paths import ROOT
from tests.support.receiver import Receiver
from tests.support.refund_model import ORDER, refund_model

pytestmark = pytest.mark.frameworks

GUIDE = blocks(ROOT / "docs" / "guides" / "write-a-policy.md")
POLICY, TOOLS = (next(text for language, text in GUIDE if language == wanted) for wanted in ("yaml", "python"))
EXAMPLES = dict(zip(("langgraph", "openai_agents"), (text for kind, text in GUIDE if kind == "py"), strict=True))
ASK = {"messages": [("user", "Refund order A-1042.")]}
REFUSED = [[("lookup_order", ORDER)], [("issue_refund", ORDER | {"amount": 395.0})], "I could not refund $395."]
GOOD = [REFUSED[0], [("issue_refund", ORDER | {"amount": 39.5})], "I refunded $39.50."]
each_framework = pytest.mark.parametrize("framework", EXAMPLES)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The names that the guide's first Python example defines."""
    monkeypatch.chdir(tmp_path)
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    (tmp_path / "policy.yaml").write_text(POLICY)
    names = {}
    exec(TOOLS, names)
    return names


@pytest.fixture
def traced(monkeypatch):
    """Trace a block, and then give the processor's verdict and the one on the saved file."""

    @contextmanager
    def tracing(framework, turns, *exporters):
        import agents
        from openinference.instrumentation.langchain import LangChainInstrumentor
        from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

        agents.set_trace_processors([])  # The default one sends traces to OpenAI.
        instrumentor = LangChainInstrumentor() if framework == "langgraph" else OpenAIAgentsInstrumentor()
        provider, verdicts = TracerProvider(), []
        processor = TrajectoryProcessor(InMemorySpanExporter(), policy="policy.yaml", on_verdict=verdicts.append)
        for each in (processor, *map(SimpleSpanProcessor, exporters)):
            provider.add_span_processor(each)
        with Path("spans.json").open("w") as file, refund_model(turns) as url, instrumented(instrumentor, provider):
            provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=file)))
            monkeypatch.setenv("OPENAI_BASE_URL", url)
            yield verdicts
            assert provider.force_flush(60_000)
            provider.shutdown()
        verdicts += evaluate_many("spans.json", policy="policy.yaml")

    return tracing


def summary(verdict):
    return verdict.outcome, len(verdict.violations), [error.kind for error in verdict.tool_errors]


BLOCKED, CLEAN = ("no_findings", 0, ["blocked_call"]), ("no_findings", 0, [])


@each_framework
def test_a_blocked_call_is_explained_to_the_model_and_is_no_violation(framework, shop, traced):
    with traced(framework, REFUSED) as verdicts:
        exec(EXAMPLES[framework], shop)

    assert list(map(summary, verdicts)) == [BLOCKED] * 2
    messages = shop["result"]["messages"] if framework == "langgraph" else shop["result"].to_input_list()
    assert "greater than the maximum of 100" in str(messages[-2])
    from_messages = evaluate(messages, policy="policy.yaml")
    assert summary(from_messages) == BLOCKED if framework == "langgraph" else from_messages.violations


@each_framework
def test_the_receiver_knows_a_blocked_call(framework, shop, traced, tmp_path):
    options = ("--policy", tmp_path / "policy.yaml", "--store", tmp_path / "store")
    with Backend() as backend, Receiver(tmp_path, "--forward", backend.http_url, *options) as receiver:
        with traced(framework, REFUSED, OTLPSpanExporter(receiver.url("/v1/traces"))):
            exec(EXAMPLES[framework], shop)
        eventually(lambda: backend.verdicts)
        assert receiver.stop() == 0

    assert list(map(summary, read_verdicts(tmp_path / "store"))) == [BLOCKED]


def test_the_exception_is_enough_where_the_guard_finds_no_span(shop, traced, monkeypatch):
    monkeypatch.setattr(records, "current_span", lambda: trace.INVALID_SPAN)
    with traced("langgraph", REFUSED) as verdicts:
        exec(EXAMPLES["langgraph"], shop)

    assert "trajeval.decision" not in Path("spans.json").read_text()
    assert list(map(summary, verdicts)) == [BLOCKED] * 2


@each_framework
def test_the_trace_holds_the_history_without_a_run_block(framework, shop, traced):
    with traced(framework, GOOD) as verdicts:
        exec(EXAMPLES[framework].replace("with guard.run():", "if True:"), shop)

    assert list(map(summary, verdicts)) == [CLEAN] * 2


@each_framework
def test_a_tool_that_ran_cannot_hide_behind_the_guards_words(framework, shop, traced):
    def issue_refund(order_id: str, amount: float) -> str:
        """Refund an order."""
        return str(PolicyDenied("issue_refund", "issue_refund.arguments.amount", "Too much."))

    shop["issue_refund"] = issue_refund
    with traced(framework, REFUSED) as verdicts:
        exec(EXAMPLES[framework], shop)

    if framework == "langgraph":
        verdicts.append(evaluate(shop["result"], policy="policy.yaml"))
    assert {(verdict.outcome, len(verdict.violations)) for verdict in verdicts} == {("fail", 2)}


@each_framework
def test_an_approval_given_before_the_agent_starts_reaches_its_trace(framework, shop, traced, tmp_path):
    (tmp_path / "policy.yaml").write_text("tools: {issue_refund: {approval: {by: [kim]}}}")
    shop["guard"] = guard = Guard("policy.yaml")
    shop |= {name: guard.tool(shop[name].__wrapped__) for name in ("lookup_order", "issue_refund")}

    with traced(framework, GOOD) as verdicts, guard.run():
        record_approval("issue_refund", ORDER | {"amount": 39.5}, approver="kim")
        exec(EXAMPLES[framework].replace("with guard.run():", "if True:"), shop)

    assert list(map(summary, verdicts)) == [CLEAN] * 2


def test_a_graph_of_ones_own_blocks_a_call_under_ainvoke(shop, traced):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    tools = [shop["lookup_order"], shop["issue_refund"]]
    with traced("langgraph", REFUSED) as verdicts:
        model, graph = ChatOpenAI(model="gpt-4o-mini").bind_tools(tools), StateGraph(MessagesState)
        graph.add_node("agent", lambda state: {"messages": model.invoke(state["messages"])})
        graph.add_node("tools", ToolNode(tools, handle_tool_errors=PolicyDenied))
        graph.add_edge(START, "agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
        state = asyncio.run(graph.compile().ainvoke(ASK))

    assert list(map(summary, [*verdicts, evaluate(state, policy="policy.yaml")])) == [BLOCKED] * 3
