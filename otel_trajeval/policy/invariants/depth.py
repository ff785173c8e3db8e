"""A ceiling on how deep tool calls and sub-agents nest."""

from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.findings import Breach, CannotCheck
from otel_trajeval.policy.history import History


def within(ceiling: int, call: Call, history: History) -> Breach | None:
    depth = call.step.depth + 1
    if depth > ceiling:
        return Breach(f"{call.tool} was called at depth {depth}, past the limit of {ceiling}.")
    if call.step.span_id is None and call.step.start_ns is None:
        raise CannotCheck("without spans, nothing shows how calls nest")
    return None
