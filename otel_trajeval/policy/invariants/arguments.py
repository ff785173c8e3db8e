"""Arguments against the tool's own schema, and against the policy's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from otel_trajeval.policy import schemas
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.expressions import as_number
from otel_trajeval.policy.findings import Breach, CannotCheck
from otel_trajeval.policy.history import History

SCHEMA_RULE = "schema"
# JSON Schema applies each of these keywords to one type alone, which would let "395" past a maximum of 100.
_KEYWORDS_OF_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties"},
}


def fit_definition(call: Call, history: History) -> Breach | None:
    definition = history.tools.get(call.tool)
    if definition is None or not definition.parameters:
        return None
    if not call.readable and not call.step.input_lost:
        return Breach(f"The arguments of {call.tool} are not a JSON object.", "invalid_argument", "process")
    if problem := schemas.mismatch(definition.parameters, call.given):
        history.require_true(call.arguments)
        return Breach(f"The arguments of {call.tool} do not fit its schema: {problem}.", "invalid_argument", "process")
    return None


def fit_range(name: str, schema: Mapping[str, Any], call: Call, history: History) -> Breach | None:
    if name not in call.arguments:
        return None
    value = call.arguments[name]
    history.require_true(value)
    if (implied := _implied_types(schema)) == ["number"]:
        value = as_number(value)
    elif implied == ["string"] and type(value) is int:
        value = str(value)
    if isinstance(value, float) and math.isnan(value):
        value = "NaN"
    if problem := schemas.mismatch(_typed(schema), value):
        return Breach(f"The {name} given to {call.tool} is not allowed: {problem}.", "invalid_argument", about=name)
    return None


def exist(names: Sequence[str], call: Call, history: History) -> None:
    """A rule for an argument that the tool does not have would hold for ever."""
    known = call.parameters.names
    for name in names:
        if known is not None and name not in known and name not in call.given:
            raise CannotCheck(f"{call.tool} has no argument named {name}")


def _implied_types(schema: Mapping[str, Any]) -> list[str]:
    return [] if "type" in schema else [name for name, keywords in _KEYWORDS_OF_TYPE.items() if keywords & {*schema}]


def _typed(schema: Any) -> Any:
    """With the types that its keywords imply, at every depth. Null passes for an unset value, except at a bound."""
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
