"""Tenant isolation: no call names, or brings back, another tenant."""

from typing import Any

from otel_trajeval.policy import expressions
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import Tenant
from otel_trajeval.policy.findings import Breach, CannotCheck, shown
from otel_trajeval.policy.history import History
from otel_trajeval.policy.patterns import matches
from otel_trajeval.signals.sources import leaves


def in_arguments(rule: Tenant, call: Call, history: History) -> Breach | None:
    return _foreign(rule, call.arguments, f"{call.tool} was given", history)


def in_result(rule: Tenant, call: Call, history: History) -> Breach | None:
    return None if call.step.status == "error" else _foreign(rule, call.result, f"{call.tool} returned", history)


def _foreign(rule: Tenant, value: Any, subject: str, history: History) -> Breach | None:
    named = [(key, leaf) for key, leaf in leaves(value) if leaf is not None and matches(rule.key, key)]
    if not named:
        return None
    own = expressions.evaluate(rule.equals, None, history)
    if own is None:
        raise CannotCheck("the run's own tenant is not known")
    for key, tenant in named:
        # Span attributes are text, where arguments may be numbers.
        if str(tenant) != str(own):
            history.require_true(tenant)
            return Breach(f"{subject} the {key} {shown(tenant)}, in a run for {shown(own)}.", about=str(tenant))
    return None
