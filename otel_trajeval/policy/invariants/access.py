"""Forbidden tools and the allowed set."""

from collections.abc import Sequence

from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.findings import Breach
from otel_trajeval.policy.history import History
from otel_trajeval.policy.patterns import matches


def forbidden(call: Call, history: History) -> Breach:
    return Breach(f"{call.tool} is forbidden.", "wrong_tool")


def allowed(patterns: Sequence[str], call: Call, history: History) -> Breach | None:
    # A call with no name is reported for the run as a whole.
    if not call.tool or any(matches(pattern, call.tool) for pattern in patterns):
        return None
    return Breach(f"{call.tool} is not among the allowed tools.", "wrong_tool")
