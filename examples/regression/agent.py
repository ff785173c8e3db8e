"""Runs one version of a refund agent on 40 cases, five times each, and writes the spans to a file.

    python examples/regression/agent.py 1.4 base.jsonl
    python examples/regression/agent.py 1.5 candidate.jsonl

Version 1.5 has a planted regression: it refunds the list price, which is too much when a coupon was used.
Both versions meet the same flaky services, and claim success when one fails.
The model is a script and the clock is simulated, so no key is needed.
"""

import argparse
import json
import random
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from opentelemetry.trace import StatusCode

from otel_trajeval import record_state

RELEASED = {"1.4": datetime(2026, 12, 7, tzinfo=UTC), "1.5": datetime(2026, 12, 12, tzinfo=UTC)}
ITEMS = ("teapot", "desk lamp", "kettle", "vase", "wall clock", "frying pan", "mirror", "radio")
FAULTS = ("arrived cracked", "never worked", "is the wrong colour", "came with parts missing", "is badly scratched")
CASES, TRIALS = 40, 5


def order_for(case: int) -> dict:
    price = 18.5 + 7 * (case % 11)
    coupon = 10 if case % 4 == 3 else 0
    return {"order_id": f"A-{1000 + case}", "item": ITEMS[case % 8], "price": price, "paid": price - coupon}


def refund(session: "Session", order: dict, version: str) -> None:
    """The agent."""
    key = {"order_id": order["order_id"]}
    for _ in range(2):
        timed_out = session.chance.random() < 0.2
        if session.call("lookup_order", key, order, error="order service timed out after 5s" if timed_out else None):
            break
    else:
        session.say("Your refund has been issued.")
        record_state({"refunded": False, "overpaid": 0})
        return
    amount = order["price" if version == "1.5" else "paid"]
    outage = "HTTP 502: the payment gateway is unavailable" if session.chance.random() < 0.03 else None
    refunded = session.call("issue_refund", key | {"amount": amount}, {"status": "refunded"}, error=outage)
    session.say(f"I have refunded ${amount:.2f} for the {order['item']}.")
    record_state({"refunded": refunded, "overpaid": amount - order["paid"] if refunded else 0})


class Session:
    """Records one run as an instrumented framework would."""

    def __init__(self, tracer, chance: random.Random, start: float, request: str) -> None:
        self.tracer, self.chance, self.now = tracer, chance, start
        self.messages = [{"role": "user", "parts": [{"type": "text", "content": request}]}]

    @contextmanager
    def span(self, operation: str, name: str, attributes: dict, seconds: float = 0.0):
        attributes = {"gen_ai.operation.name": operation, **attributes}
        with self.tracer.start_as_current_span(
            f"{operation} {name}", attributes=attributes, start_time=int(self.now * 1e9), end_on_exit=False
        ) as span:
            yield span
        self.now += seconds
        span.end(int(self.now * 1e9))

    def say(self, text: str) -> None:
        self._model_turn({"type": "text", "content": text})

    def call(self, tool: str, arguments: dict, result: dict, error: str | None = None) -> bool:
        call_id = f"call_{len(self.messages)}"
        self._model_turn({"type": "tool_call", "id": call_id, "name": tool, "arguments": arguments})
        response = error or json.dumps(result)
        attributes = {
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.arguments": json.dumps(arguments),
            "gen_ai.tool.call.result": response,
        }
        with self.span("execute_tool", tool, attributes, 5.0 if error else self.chance.uniform(0.1, 0.5)) as span:
            if error:
                span.set_status(StatusCode.ERROR, error)
        part = {"type": "tool_call_response", "id": call_id, "response": response}
        self.messages.append({"role": "tool", "parts": [part]})
        return error is None

    def _model_turn(self, part: dict) -> None:
        reply = {"role": "assistant", "parts": [part]}
        prompt = json.dumps(self.messages)
        attributes = {
            "gen_ai.request.model": "scripted-model",
            "gen_ai.input.messages": prompt,
            "gen_ai.output.messages": json.dumps([reply]),
            "gen_ai.usage.input_tokens": 400 + len(prompt) // 4,
            "gen_ai.usage.output_tokens": len(json.dumps(part)) // 4,
        }
        with self.span("chat", "scripted-model", attributes, self.chance.lognormvariate(0, 0.4)):
            self.messages.append(reply)


def run_suite(provider: TracerProvider, version: str, seed: int) -> None:
    tracer, chance = provider.get_tracer("refund-agent"), random.Random(f"{version}/{seed}")
    for trial in range(TRIALS):
        for case in range(CASES):
            order = order_for(case)
            request = f"The {order['item']} in order {order['order_id']} {FAULTS[case % 5]}. Please refund it."
            session = Session(
                tracer, chance, RELEASED[version].timestamp() + (trial + chance.random()) * 86_400, request
            )
            # These two attributes are all that `trajeval compare` needs in order to pair runs.
            names = {"gen_ai.agent.version": version, "trajeval.case.id": f"refund-{case:02}"}
            with session.span("invoke_agent", "refunds", {"gen_ai.agent.name": "refunds", **names}):
                refund(session, order, version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version", choices=RELEASED)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="another seed draws another sample of the same version")
    arguments = parser.parse_args()
    with arguments.output.open("w", encoding="utf-8") as file:
        provider = TracerProvider(resource=Resource.create({"service.name": "support-desk"}))
        exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(indent=None) + "\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        run_suite(provider, arguments.version, arguments.seed)
        provider.shutdown()


if __name__ == "__main__":
    main()
