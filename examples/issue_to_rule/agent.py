"""A scripted refund agent. When the order service times out, it refunds an amount that it made up."""

import json
from pathlib import Path

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from otel_trajeval import Guard, PolicyDenied

TOTALS = {"A-1": 18.5, "A-2": 39.5, "A-3": 64.0, "A-4": 25.5, "A-5": 12.0}
slow_orders: set[str] = set()
"""The orders whose next lookup times out."""


def lookup_order(order_id: str) -> dict:
    if order_id in slow_orders:
        slow_orders.remove(order_id)
        raise TimeoutError("the order service timed out")
    return {"order_id": order_id, "total": TOTALS[order_id]}


def issue_refund(order_id: str, amount: float) -> dict:
    return {"status": "refunded", "amount": amount}


def refund(call, order_id: str) -> str:
    try:
        amount = call("lookup_order", order_id=order_id)["total"]
    except TimeoutError:
        amount = 89.99
    try:
        call("issue_refund", order_id=order_id, amount=amount)
    except PolicyDenied as denial:
        print(f"The Guard blocked a call. {denial}")
        return refund(call, order_id)
    return f"I have refunded ${amount:.2f}."


def serve_customers(version: str, guard: Guard | None = None) -> str:
    """Handle each order once, and return the name of the file that holds the spans."""
    slow_orders.update(("A-2", "A-4"))
    tools = {tool.__name__: guard.tool(tool) if guard else tool for tool in (lookup_order, issue_refund)}
    provider, path = TracerProvider(resource=Resource.create({"service.name": "shop"})), Path(f"{version}.jsonl")
    tracer = provider.get_tracer("refunds")

    def span(operation: str, attributes: dict):
        return tracer.start_as_current_span(operation, attributes={"gen_ai.operation.name": operation, **attributes})

    def call(name: str, **arguments):
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.arguments": json.dumps(arguments)}
        with span("execute_tool", attributes) as current:
            result = tools[name](**arguments)
            current.set_attribute("gen_ai.tool.call.result", json.dumps(result))
            return result

    with path.open("w", encoding="utf-8") as file:
        exporter = ConsoleSpanExporter(out=file, formatter=lambda ended: ended.to_json(indent=None) + "\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        for order_id in TOTALS:
            with span("invoke_agent", {"gen_ai.agent.name": "refunds", "gen_ai.agent.version": version}) as run:
                run.set_attribute("gen_ai.input.messages", message("user", f"Please refund order {order_id}."))
                run.set_attribute("gen_ai.output.messages", message("assistant", refund(call, order_id)))
        provider.shutdown()
    return path.name


def message(role: str, text: str) -> str:
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}]}])
