"""The rules that apply to one tool call.

Each check takes its settings from the policy, then the call and the history before it. It answers as `results`
describes. `PolicyChecker` lists which check serves which key of the policy file.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from otel_trajeval.model import CANCELLATION, Step
from otel_trajeval.policy import expressions, json_schema
from otel_trajeval.policy.calls import (
    Call,
    alternatives,
    fields_in,
    is_name,
    matches,
    matches_field,
    require_left_out,
    require_no_lookalike,
    resembles,
)
from otel_trajeval.policy.expressions import as_number
from otel_trajeval.policy.history import History
from otel_trajeval.policy.results import Breach, CannotCheck, shown
from otel_trajeval.policy.schema import Tenant, ToolRules
from otel_trajeval.util.json import canonical, leaves, parse_or_none
from otel_trajeval.util.regex import compile_regex
from otel_trajeval.util.text import well_formed

Check = Callable[[Call, History], Breach | None]

SCHEMA_RULE = "schema"
SPELLING_RULE = "tool_names"
# JSON Schema applies each of these keywords to one type alone, which would let "395" past a maximum of 100.
_KEYWORDS_OF_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_CHOICES = ({"enum"}, {"const"})
# A field as Python prints it, or as a query or a log line does.
_FIELD_IN_TEXT = r"""([\w-]+)\\*["']?[ \t]*[:=][ \t]*\\*["']?([\w@-]+(?:\.[\w@-]+)*)"""


def forbidden(call: Call, history: History) -> Breach:
    return Breach(f"{call.tool} is forbidden.", "wrong_tool")


def allowed(patterns: Sequence[str], call: Call, history: History) -> Breach | None:
    """Check that the tool is among those allowed."""
    # A call with no name is reported for the run as a whole.
    if not call.tool or any(map(call.is_named, patterns)):
        return None
    return Breach(f"{call.tool} is not among the allowed tools.", "wrong_tool")


def spelt_right(names: Sequence[str], call: Call, history: History) -> None:
    """Raise CannotCheck if one of the policy's names seems to be meant for this tool, whose rules are then off."""
    for name in names:
        history.require_no_near_miss(name, filter(None, (call.tool, call.step.alias)))


def fits_tool_schema(call: Call, history: History) -> Breach | None:
    """Check the arguments against the tool's own definition."""
    definition = history.tools.get(call.tool)
    if definition is None or not definition.parameters:
        return None
    if not call.readable and not call.step.input_lost:
        return Breach(f"The arguments of {call.tool} are not a JSON object.", "invalid_argument", "process")
    if problem := json_schema.mismatch(definition.parameters, call.given):
        history.require_true(call.arguments)
        return Breach(f"The arguments of {call.tool} do not fit its schema: {problem}.", "invalid_argument", "process")
    return None


def argument(entry: str, name: str, schema: Mapping[str, Any], call: Call, history: History) -> Breach | None:
    """Check one argument against the policy's schema for it."""
    if name not in call.recorded_arguments:
        require_left_out(name, call, entry, history.parameters, optional=_allows_null(schema))
        return None
    value = call.recorded_arguments[name]
    history.require_true(value)
    if (implied := _implied_types(schema)) == ["number"]:
        value = as_number(value)
    elif implied == ["string"] and type(value) is int:
        value = str(value)
    if isinstance(value, float) and math.isnan(value):
        value = "NaN"
    if problem := json_schema.mismatch(_typed(schema), value) or _ruled_out_item(schema, value):
        return Breach(f"The {name} given to {call.tool} is not allowed: {problem}.", "invalid_argument", about=name)
    _require_fields(schema, value, call, schema)
    return None


def _ruled_out_item(schema: Mapping[str, Any], value: Any) -> str | None:
    """Hold each item of a list to `not: {enum: ...}`, which JSON Schema would compare only with the whole list."""
    ruled_out = schema.get("not")
    if isinstance(value, list) and isinstance(ruled_out, dict) and ruled_out.keys() - {"description"} in _CHOICES:
        return json_schema.mismatch({"items": {"not": ruled_out}}, value)
    return None


def _require_fields(schema: Any, value: Any, call: Call, root: Mapping[str, Any]) -> None:
    """Raise CannotCheck if a field that a schema limits may have been renamed, since JSON Schema then passes it."""
    if not isinstance(schema, dict):
        return
    if reference := schema.get("$ref"):
        target = root if reference == "#" else root["$defs"][reference.removeprefix("#/$defs/")]
        _require_fields(target, value, call, root)
    for part in schema.get("allOf", ()):
        _require_fields(part, value, call, root)
    if isinstance(value, list):
        for item in value:
            _require_fields(schema.get("items"), item, call, root)
    elif isinstance(value, dict):
        properties = schema.get("properties", {})
        others = {name: item for name, item in value.items() if name not in properties}
        for name, part in properties.items():
            if name in value:
                _require_fields(part, value[name], call, root)
            elif others and part is not False:
                if not (_allows_null(part) or call.parameters.has_nested(name)):
                    raise CannotCheck(f"{call.tool} was given no {name}, and nothing shows that it is optional")
                require_no_lookalike(name, others)


def _allows_null(schema: Any) -> bool:
    """Whether a schema says outright that its value may be unset."""
    return not isinstance(schema, dict) or "null" in schema.get("type", ()) or None in schema.get("enum", ())


def _implied_types(schema: Mapping[str, Any]) -> list[str]:
    return [] if "type" in schema else [name for name, keywords in _KEYWORDS_OF_TYPE.items() if keywords & {*schema}]


def _typed(schema: Any) -> Any:
    """Add the types that a schema's keywords imply, at every depth. Null passes as unset, except at a bound."""
    if isinstance(schema, list):
        return list(map(_typed, schema))
    if not isinstance(schema, dict):
        return schema
    typed = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "then", "else"}:
        typed[key] = _typed(schema[key])
    for key in schema.keys() & {"properties", "patternProperties"}:
        typed[key] = {name: _typed(part) for name, part in schema[key].items()}
    if implied := _implied_types(schema):
        return {"type": "number" if implied == ["number"] else [*implied, "null"], **typed}
    return typed


def not_cancelled(call: Call, history: History) -> Breach | None:
    """Check that no write begins once the run has been cancelled."""
    cancellation = history.cancellation
    if call.step.effect != "write":
        return None
    if cancellation is None:
        if CANCELLATION in history.lost_events:
            raise CannotCheck("span events were dropped, and a cancellation may have been among them")
        return None
    if cancellation.time_ns is None or call.earliest_ns is None or call.earliest_ns < cancellation.time_ns:
        raise CannotCheck("the trace does not show whether the write or the cancellation came first")
    return Breach(f"{call.tool} was called after the run was cancelled.", "wrong_order")


def condition(entry: str, name: str, source: str, call: Call, history: History) -> Breach | None:
    """Check that an expression over the call's arguments and earlier results is true."""
    objection = expressions.objection(source, call, history, entry)
    return Breach(f"{call.tool} breaks {name}: {objection}.", "invalid_argument") if objection else None


def only_when(entry: str, source: str, check: Check, call: Call, history: History) -> Breach | None:
    """Apply another check only to the calls of which an expression is true."""
    return None if expressions.objection(source, call, history, entry) else check(call, history)


def max_depth(ceiling: int, call: Call, history: History) -> Breach | None:
    """Check how deep the call is nested in other calls and sub-agents."""
    depth = call.step.depth + 1
    if depth > ceiling:
        return Breach(f"{call.tool} was called at depth {depth}, past the limit of {ceiling}.")
    if call.step.span_id is None and call.step.start_ns is None:
        raise CannotCheck("without spans, nothing shows how calls nest")
    return None


def grounded(entry: str, patterns: Sequence[str], call: Call, history: History) -> Breach | None:
    """Check that some arguments, at any depth, come from the user, the system prompt or an earlier result."""
    found = [(name, item) for name, item in fields_in(call.given) if any(matches_field(one, name) for one in patterns)]
    for name, item in found:
        for _, value in leaves(item):
            if breach := _ungrounded(name, value, call, history):
                return breach
    for pattern in patterns:
        if (
            is_name(pattern)
            and pattern not in call.arguments
            and not any(matches_field(pattern, name) for name, _ in found)
        ):
            require_left_out(pattern, call, entry, history.parameters)
    declared = any(matches_field(pattern, name) for pattern in patterns for name in call.parameters.names or ())
    if call.given and call.tool in alternatives(entry) and not (found or declared or any(map(is_name, patterns))):
        raise CannotCheck(f"{call.tool} has no argument that matches {', '.join(patterns)}")
    return None


def _ungrounded(name: str, value: Any, call: Call, history: History) -> Breach | None:
    assert history.sources is not None
    history.require_true(value)
    if history.sources.has(value):
        return None
    if isinstance(value, str) and not value.replace(".", "").isdigit() and history.sources.has_text(value):
        raise CannotCheck(f"the {name} was seen only as part of a longer name")
    if history.content_lost:
        raise CannotCheck("some of what came before was not captured")
    if history.dialogue.last_reply is None:
        raise CannotCheck("the user's messages are not known")
    if isinstance(value, int | float) and abs(value) < 1e15 and history.sources.might_have_number(value):
        raise CannotCheck(f"the {name} may be a total of several earlier numbers")
    history.require_all_steps()
    explanation = f"The {name} {shown(value)} given to {call.tool} came from neither the user nor a result."
    return Breach(explanation, "unsupported_argument", "process", about=str(value))


def prerequisites(key: str, rules: ToolRules, tool: str) -> list[str]:
    """List what a tool must wait for. Under a pattern such as `*`, it does not wait for itself."""
    return [needed for needed in rules.after if key == tool or not matches(needed, tool)]


def after(needed: Sequence[str], call: Call, history: History) -> Breach | None:
    """Check that each needed tool succeeded before the call began."""
    done = {pattern: history.succeeded.latest(pattern) for pattern in needed}
    missing = {pattern: history.started.latest(pattern) for pattern in needed if not done[pattern]}
    if not missing:
        for earlier in filter(None, done.values()):
            earlier.require_outcome()
        return None
    history.require_all_steps()
    tried = [earlier for earlier in missing.values() if earlier]
    causes = " and ".join(f"{pattern} {_what_became_of(earlier, history)}" for pattern, earlier in missing.items())
    return Breach(
        f"{call.tool} was called while {causes}.",
        "ignored_error" if any(earlier not in history.running for earlier in tried) else "wrong_order",
        "process",
        tuple(earlier.step for earlier in tried),
    )


def _what_became_of(earlier: Call | None, history: History) -> str:
    if earlier is None:
        return "had not been called"
    return "had not finished" if earlier in history.running else "had failed"


class Attempts:
    """Remembers the last call that asked for each effect, for the `idempotent` rule."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str | None, str], Call] = {}
        self._tools: set[str] = set()
        self._unreadable: set[str] = set()

    def add(self, rules: ToolRules, call: Call) -> None:
        if not rules.repeats_are_unsafe:
            return
        self._tools.add(call.tool)
        try:
            self._last[_effect(rules, call)] = call
        except (CannotCheck, RecursionError):
            self._unreadable.add(call.tool)

    def not_repeated(self, entry: str, rules: ToolRules, call: Call, history: History) -> Breach | None:
        """Check that an effect which is not idempotent is repeated only under the same key."""
        earlier = self._last.get(_effect(rules, call)) if call.tool in self._tools else None
        if earlier is None:
            if call.tool in self._unreadable:
                raise CannotCheck(f"the arguments of an earlier {call.tool} cannot be read")
            # Under another name, a new key would make a repeat look like a different request.
            if rules.idempotency_key and call.tool in self._tools and rules.idempotency_key not in call.arguments:
                require_left_out(rules.idempotency_key, call, entry, history.parameters, optional=True)
            if not (rules.idempotency_key and call.readable and call.arguments.get(rules.idempotency_key)):
                history.require_all_steps()
            return None
        key, earlier_key = (each.arguments.get(rules.idempotency_key or "") for each in (call, earlier))
        # A new key after a success asks for a second effect on purpose. After a failure it may double the first.
        settled = earlier not in history.running and earlier.step.status != "error"
        if key and earlier_key and (key == earlier_key or settled):
            return None
        explanation = f"{call.tool} is not idempotent, and was repeated without the same idempotency key."
        return Breach(explanation, "repeated_call", related=(earlier.step,))


def _effect(rules: ToolRules, call: Call) -> tuple[str, str | None, str]:
    """Identify what a call asks for: its tool, and its arguments other than the idempotency key."""
    rest = {name: value for name, value in call.arguments.items() if name != rules.idempotency_key}
    return call.tool, rules.idempotency_key, canonical(rest)


def tenant_in_arguments(rule: Tenant, call: Call, history: History) -> Breach | None:
    """Check that the call names no other tenant."""
    return _other_tenant(rule, call.arguments, f"{call.tool} was given", history)


def tenant_in_result(rule: Tenant, step: Step, history: History) -> Breach | None:
    """Check that a tool call or a retrieval brought back no other tenant's data."""
    if step.status == "error":
        return None
    if step.output_lost:
        raise CannotCheck(f"the result of {step.name} was not captured whole")
    return _other_tenant(rule, step.output, f"{step.name} returned", history)


def _other_tenant(rule: Tenant, value: Any, subject: str, history: History) -> Breach | None:
    if not (named := list(_mentions(rule.key, value))):
        return None
    own = expressions.evaluate(rule.equals, history, may_be_absent=True)
    if own is None:
        raise CannotCheck("the run's own tenant is not known")
    others = [(key, tenant, certain) for key, tenant, certain in named if _as_text(tenant) != _as_text(own)]
    for key, tenant, certain in others:
        if certain:
            history.require_true(tenant)
            return Breach(f"{subject} the {key} {shown(tenant)}, in a run for {shown(own)}.", about=str(tenant))
    if others:
        raise CannotCheck(f"{subject} a {others[0][0]} that is not plainly the run's own, and may be another tenant's")
    return None


def _mentions(pattern: str, value: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield each key that names a tenant, its value, and whether that is certainly the tenant's id."""
    pending = [("", value)]
    while pending:
        key, item = pending.pop()
        if isinstance(item, list):
            pending.extend((key, inner) for inner in reversed(item))
        elif key and item is not None and matches_field(pattern, key):
            yield key, item, not isinstance(item, dict)
        elif isinstance(item, dict):
            for name, inner in reversed(item.items()):
                # `tenant: {id: 7}` is `tenant_id: 7`.
                path = f"{key}_{name}"
                pending.append((path if key and is_name(pattern) and matches_field(pattern, path) else name, inner))
        elif item is not None and is_name(pattern) and resembles(pattern, key):
            yield key, item, False
        elif isinstance(item, str) and (inner := parse_or_none(item)) is not None:
            pending.append((key, inner))
        elif isinstance(item, str) and (pattern in item or not is_name(pattern)):
            fields = compile_regex(_FIELD_IN_TEXT).findall(well_formed(item))
            yield from ((name, text, False) for name, text in fields if matches_field(pattern, name))


def _as_text(tenant: Any) -> str:
    """Spell an id as text, since span attributes are text and arguments may be numbers."""
    return tenant if isinstance(tenant, str) else canonical(tenant)
