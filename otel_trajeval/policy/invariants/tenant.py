"""Tenant isolation: no call names, or brings back, another tenant."""

from collections.abc import Iterator
from typing import Any

from otel_trajeval.model import Step
from otel_trajeval.policy import expressions
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import Tenant
from otel_trajeval.policy.findings import Breach, CannotCheck, shown
from otel_trajeval.policy.history import History
from otel_trajeval.policy.patterns import is_name, matches, regex
from otel_trajeval.text.jsontext import canonical, parse_or_none
from otel_trajeval.text.safe import well_formed

# A field as Python prints it, or as a query or a log line does.
_FIELD_IN_TEXT = r"""([\w-]+)\\*["']?[ \t]*[:=][ \t]*\\*["']?([\w@-]+(?:\.[\w@-]+)*)"""


def in_arguments(rule: Tenant, call: Call, history: History) -> Breach | None:
    return _foreign(rule, call.arguments, f"{call.tool} was given", history)


def in_result(rule: Tenant, step: Step, history: History) -> Breach | None:
    """For a tool call or a retrieval."""
    if step.status == "error":
        return None
    if step.output_lost:
        raise CannotCheck(f"the result of {step.name} was not captured whole")
    return _foreign(rule, step.output, f"{step.name} returned", history)


def _foreign(rule: Tenant, value: Any, subject: str, history: History) -> Breach | None:
    if not (named := list(_mentions(rule.key, value))):
        return None
    own = expressions.evaluate(rule.equals, None, history)
    if own is None:
        raise CannotCheck("the run's own tenant is not known")
    others = [(key, tenant, certain) for key, tenant, certain in named if _as_text(tenant) != _as_text(own)]
    for key, tenant, certain in others:
        if certain:
            history.require_true(tenant)
            return Breach(f"{subject} the {key} {shown(tenant)}, in a run for {shown(own)}.", about=str(tenant))
    if others:
        raise CannotCheck(f"{subject} a {others[0][0]} in free text or as an object, which may be another tenant's")
    return None


def _mentions(pattern: str, value: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each key that names a tenant, its value, and whether that is certainly the tenant's id."""
    pending = [("", value)]
    while pending:
        key, item = pending.pop()
        if isinstance(item, list):
            pending.extend((key, inner) for inner in reversed(item))
        elif key and item is not None and matches(pattern, key):
            yield key, item, not isinstance(item, dict)
        elif isinstance(item, dict):
            pending.extend(reversed(item.items()))
        elif isinstance(item, str) and (inner := parse_or_none(item)) is not None:
            pending.append((key, inner))
        elif isinstance(item, str) and (pattern in item or not is_name(pattern)):
            fields = regex(_FIELD_IN_TEXT).findall(well_formed(item))
            yield from ((name, text, False) for name, text in fields if matches(pattern, name))


def _as_text(tenant: Any) -> str:
    """Span attributes are text, where arguments may be numbers."""
    return tenant if isinstance(tenant, str) else canonical(tenant)
