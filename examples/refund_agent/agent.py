"""A support agent that refunds a customer, traced by the Anthropic SDK's own OpenTelemetry spans.

    python examples/refund_agent/agent.py             # sends its trace to OTEL_EXPORTER_OTLP_ENDPOINT
    python examples/refund_agent/agent.py --correct   # the same run, with the right refund
    python examples/refund_agent/agent.py --live      # asks Claude, which needs ANTHROPIC_API_KEY and costs money

Without --live, a scripted model on loopback plays the part.
"""

import argparse
import json

from anthropic import Anthropic, beta_tool
from anthropic.lib.tools import ToolError
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

if __package__:
    from .scripted_model import scripted_model
else:
    from scripted_model import scripted_model

RESOURCE = Resource({"service.name": "refund-agent", "service.version": "1.0"})
SYSTEM = "You are a shop's support agent. Look up the order, the refund policy and the customer before you refund."
REQUEST = "The teapot in order A-1042 arrived cracked. Please refund it."


def shop_tools():
    """The shop's tools. Its order service times out on the first call."""
    timeouts = ["The order service timed out after 30s."]

    @beta_tool
    def lookup_order(order_id: str) -> str:
        """Find an order by its id."""
        if timeouts:
            raise ToolError(timeouts.pop())
        return json.dumps({"order_id": order_id, "customer_id": "C-88", "item": "teapot", "total": 39.5})

    @beta_tool
    def get_policy(topic: str) -> str:
        """Read the shop's policy on a topic."""
        return "Damaged items are refunded in full, and never for more than the order's total."

    @beta_tool
    def get_customer(customer_id: str) -> str:
        """Find a customer by their id."""
        return json.dumps({"customer_id": customer_id, "standing": "good"})

    @beta_tool
    def issue_refund(order_id: str, amount: float) -> str:
        """Pay an amount in dollars back to the customer."""
        return json.dumps({"refund_id": "R-77", "status": "issued"})

    return [lookup_order, get_policy, get_customer, issue_refund]


def answer(request, provider, **client_options):
    """Let the model use the tools until it has an answer. The run is one trace."""
    tracing = {"tracer_provider": provider, "traces": {"content_mode": "content"}}
    with (
        Anthropic(open_telemetry=tracing, **client_options) as client,
        provider.get_tracer("refund_agent").start_as_current_span("handle_request"),
    ):
        reply = client.beta.messages.tool_runner(
            model="claude-sonnet-5-5",
            max_tokens=2000,
            max_iterations=10,
            system=SYSTEM,
            tools=shop_tools(),
            messages=[{"role": "user", "content": request}],
        ).until_done()
    return "".join(block.text for block in reply.content if block.type == "text")


def run(provider, *, correct=False):
    """One scripted run. Unless it is `correct`, the model refunds ten times the order's total."""
    with scripted_model(refund=39.5 if correct else 395.0) as url:
        return answer(REQUEST, provider, base_url=url, api_key="scripted")


def tracer_provider():
    """The one that opentelemetry-instrument has set up, or else one that exports by OTLP."""
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        return provider
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    provider = TracerProvider(resource=RESOURCE)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--correct", action="store_true", help="have the scripted model refund the right amount")
    model.add_argument("--live", action="store_true", help="ask Claude in place of the scripted model")
    options = parser.parse_args()

    provider = tracer_provider()
    print(answer(REQUEST, provider) if options.live else run(provider, correct=options.correct))


if __name__ == "__main__":
    main()
