"""The refund agent, written with each real framework. Each takes a tracer provider and the model's address."""

import json
from contextlib import contextmanager

from tests.support.refund_model import SYSTEM, TASK, shop_tools

MODEL = "gpt-4o-mini"


@contextmanager
def instrumented(instrumentor, provider):
    instrumentor.instrument(tracer_provider=provider)
    try:
        yield
    finally:
        instrumentor.uninstrument()


def pydantic_agent(provider, url, name, tools, **settings):
    from pydantic_ai import Agent, InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = Agent(model, name=name, instructions=SYSTEM, tools=tools)
    agent.instrument = InstrumentationSettings(tracer_provider=provider, **settings)
    return agent


def pydantic_ai(provider, url, **settings):
    from pydantic_ai import ModelRetry

    pydantic_agent(provider, url, "support_agent", shop_tools(ModelRetry), **settings).run_sync(TASK)


def pydantic_ai_delegating(provider, url):
    clerk = pydantic_agent(provider, url, "clerk", shop_tools()[1:])

    async def ask_clerk(question: str) -> str:
        return (await clerk.run(question)).output

    pydantic_agent(provider, url, "support_agent", [ask_clerk]).run_sync(TASK)


def _graph(url, tools):
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model=MODEL, base_url=url, api_key="none").bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": model.invoke([("system", SYSTEM), *state["messages"]])})
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
    return graph.compile(InMemorySaver(), name="support_agent").with_config(configurable={"thread_id": "conv-1"})


def langgraph(provider, url):
    from openinference.instrumentation.langchain import LangChainInstrumentor

    with instrumented(LangChainInstrumentor(), provider):
        _graph(url, shop_tools()).invoke({"messages": [("user", TASK)]})


def langgraph_with_approval(provider, url):
    """Two traces: one pauses inside the refund tool, and the next resumes it."""
    from langgraph.types import Command, interrupt
    from openinference.instrumentation.langchain import LangChainInstrumentor

    *reads, refund = shop_tools()

    def issue_refund(order_id: str, amount: float) -> dict:
        """Refund an amount."""
        interrupt("Approve this refund?")
        return refund(order_id, amount)

    with instrumented(LangChainInstrumentor(), provider):
        graph = _graph(url, [*reads, issue_refund])
        graph.invoke({"messages": [("user", TASK)]})
        graph.invoke(Command(resume="yes"))


def openai_agents(provider, url, *, triage=False):
    import agents
    from openai import AsyncOpenAI
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    @agents.input_guardrail(run_in_parallel=False)
    def on_topic(context, agent, request):
        return agents.GuardrailFunctionOutput(output_info=None, tripwire_triggered=False)

    # The SDK's default processor sends traces to OpenAI.
    agents.set_trace_processors([])
    model = agents.OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="none"))
    tools = [agents.function_tool(tool) for tool in shop_tools()]
    agent = agents.Agent("support_agent", instructions=SYSTEM, model=model, tools=tools)
    if triage:
        agent = agents.Agent(
            "triage", instructions="Route.", model=model, handoffs=[agent], input_guardrails=[on_topic]
        )
    with instrumented(OpenAIAgentsInstrumentor(), provider):
        agents.Runner.run_sync(agent, TASK)


def anthropic_loop(provider, url):
    """A hand-written loop with thinking on, for whichever instrumentor is active."""
    from anthropic import Anthropic

    tools = {tool.__name__: tool for tool in shop_tools()}
    offered = [{"name": name, "description": name, "input_schema": {"type": "object"}} for name in tools]
    client, messages = Anthropic(base_url=url, api_key="none"), [{"role": "user", "content": TASK}]

    def result(use):
        block = {"type": "tool_result", "tool_use_id": use.id}
        try:
            return block | {"content": json.dumps(tools[use.name](**use.input))}
        except TimeoutError as error:
            return block | {"content": f"TimeoutError: {error}", "is_error": True}

    with provider.get_tracer("shop").start_as_current_span("handle_ticket"):
        while True:
            reply = client.messages.create(
                model="claude", max_tokens=99, system=SYSTEM, tools=offered, messages=messages
            )
            if not (uses := [block for block in reply.content if block.type == "tool_use"]):
                return
            messages += [{"role": "assistant", "content": reply.content}]
            messages += [{"role": "user", "content": [result(use) for use in uses]}]


def anthropic_openinference(provider, url):
    from openinference.instrumentation.anthropic import AnthropicInstrumentor

    with instrumented(AnthropicInstrumentor(), provider):
        anthropic_loop(provider, url)
