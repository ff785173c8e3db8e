"""Trajectories written in a line or two."""

import json
from dataclasses import replace

from otel_trajeval.model import Step, Trajectory


def user(text, **fields):
    return Step(0, "user", "user", output=text, **fields)


def llm(text="", **fields):
    return Step(0, "llm", **{"name": "model", "output": text} | fields)


def tool(name, arguments=None, result="", **fields):
    output = result if isinstance(result, str) else json.dumps(result)
    return Step(0, "tool", name, input=json.dumps(arguments or {}), output=output, **fields)


def run(*steps, earlier=(), **fields):
    """Number the steps. The first user message is the task, and a closing model step the final output."""
    defaults = {
        "id": "run-1",
        "task": next((step.output for step in steps if step.type == "user"), ""),
        "final_output": steps[-1].output if steps and steps[-1].type == "llm" else "",
        "steps": tuple(replace(step, step_id=number) for number, step in enumerate(steps, 1)),
        "earlier_steps": tuple(replace(step, step_id=number) for number, step in enumerate(earlier, -len(earlier))),
    }
    return Trajectory(**defaults | fields)


def refund_run(amount=395.0, **fields):
    """A timeout that is retried, then a refund at step 7. The order's total is 39.5."""
    order = {"order_id": "A-1042"}
    return run(
        user("Please refund the cracked teapot in order A-1042."),
        llm(),
        tool("lookup_order", order, "order service timed out after 30s", status="error", requested_by=2),
        llm(),
        tool("lookup_order", order, order | {"item": "teapot", "total": 39.5}, retry_of=3, requested_by=4),
        llm(),
        tool("issue_refund", order | {"amount": amount}, {"refund_id": "R-77"}, requested_by=6),
        llm("I refunded $39.50 for the teapot."),
        **fields,
    )
