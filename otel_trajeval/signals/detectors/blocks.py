"""Blocks and refusals, and the other warnings to which the rule profile gives a category."""

from collections.abc import Iterator

from otel_trajeval.model import ToolErrorClass, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, fault_if, quote_of


def blocks(run: Trajectory) -> Iterator[Finding]:
    """A block is a fault when nothing was obtained after it."""
    last_result = max((step.step_id for step in run.steps if step.type != "llm" and step.status == "ok"), default=0)
    for step in run.steps:
        if step.status == "ok":
            continue
        category = next((category for match in step.matches for category in match.categories), None)
        if step.type == "guardrail" or (step.status == "warning" and category == "guardrail"):
            what = "The model refused" if step.type == "llm" else f"{step.name or 'The step'} was met with a block"
            final = step.step_id > last_result
            explanation = f"{what}, and the run got no further." if final else f"{what}."
            tool_error: ToolErrorClass | None = "blocked_call" if step.type == "tool" else None
            yield Finding(
                step, fault_if(final, Weight.SIGN), "blocked", "guardrail", explanation, quote_of(step), tool_error
            )
        elif step.status == "warning" and step.matches:
            weight = Weight.SIGN if category or step.type == "agent" else Weight.NOTE
            rule = step.matches[0].rule
            explanation = f"{step.name or 'The step'} matched the rule {rule}."
            yield Finding(step, weight, rule, category or "inconclusive", explanation, quote_of(step))
