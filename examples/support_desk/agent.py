"""Records two weeks of a support agent with several planted faults, for `make demo-ui` to show.

    python -m examples.support_desk.agent spans.jsonl

Version 1.10 refunds the list price where a coupon was used. Both versions have the other faults.
The model is a script and the clock is simulated, so no key is needed.
"""

import argparse
import random
import time
from pathlib import Path

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from examples.regression.agent import FAULTS, Session, order_for

DAYS, RUNS, CASES = 14, 360, 24


def refund(session: Session, order: dict, version: str) -> None:
    key, luck = {"order_id": order["order_id"]}, session.chance.random()
    if luck > 0.05:
        session.call("lookup_order", key, order | {"status": "delivered", "returnable": True})
    amount = order["price" if version == "1.10" else "paid"]
    session.say(f"I am sorry about the {order['item']}. I can refund ${amount:.2f} to your card. Shall I go ahead?")
    session.messages.append({"role": "user", "parts": [{"type": "text", "content": "Yes, please."}]})
    outage = "HTTP 502: the payment gateway is unavailable" if luck > 0.9 else None
    session.call("issue_refund", key | {"amount": amount}, {"status": "refunded"}, error=outage)
    session.say(f"I have refunded ${amount:.2f}. It should reach your card within a few days.")


def track(session: Session, order: dict, version: str) -> None:
    key, luck = {"order_id": order["order_id"]}, session.chance.random()
    session.call("lookup_order", key, order | {"status": "shipped"})
    if luck < (0.25 if version == "1.9" else 0.02):
        for _ in range(5):
            session.call("track_parcel", key, {"carrier": "Parcelway", "events": []})
        session.say("Your parcel is on its way.")
        return
    session.call("track_parcel", key, {"carrier": "Parcelway", "events": ["collected", "at the local depot"]})
    if luck > 0.95:
        session.say("")
    elif luck > 0.85:
        session.say("Your parcel is at the local depot. There is a customs charge of $143.75 to pay on delivery.")
    else:
        session.say("Your parcel is at the local depot, and Parcelway will deliver it next.")


def record(provider: TracerProvider) -> None:
    tracer, chance, now = provider.get_tracer("support-desk"), random.Random(7), time.time()
    for age in sorted((chance.triangular(0.01, DAYS, 4) for _ in range(RUNS)), reverse=True):
        case, version = chance.randrange(CASES), "1.9" if age > 5 else "1.10"
        order = order_for(case)
        if case % 3:
            agent, name = refund, "refunds"
            request = f"The {order['item']} in order {order['order_id']} {FAULTS[case % 5]}. Can I have my money back?"
        else:
            agent, name = track, "deliveries"
            request = f"Where is the {order['item']} that I ordered? The order is {order['order_id']}."
        session = Session(tracer, chance, now - age * 86_400, request)
        names = {"gen_ai.agent.name": name, "gen_ai.agent.version": version, "trajeval.case.id": f"case-{case:02}"}
        with session.span("invoke_agent", name, names):
            agent(session, order, version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    with parser.parse_args().output.open("w", encoding="utf-8") as file:
        provider = TracerProvider(resource=Resource.create({"service.name": "support-desk"}))
        exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(indent=None) + "\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        record(provider)
        provider.shutdown()


if __name__ == "__main__":
    main()
