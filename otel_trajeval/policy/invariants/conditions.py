"""Expressions over a call's arguments and earlier results."""

from otel_trajeval.policy import expressions
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.findings import Breach
from otel_trajeval.policy.history import History


def hold(name: str, source: str, call: Call, history: History) -> Breach | None:
    objection = expressions.objection(source, call, history)
    return Breach(f"{call.tool} breaks {name}: {objection}.", "invalid_argument") if objection else None
