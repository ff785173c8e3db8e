"""Arguments against the tool's own schema, and against the policy's."""

import math
from collections.abc import Mapping
from typing import Any

from otel_trajeval.policy import schemas
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.findings import Breach
from otel_trajeval.policy.history import History

SCHEMA_RULE = "schema"
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}


def fit_definition(call: Call, history: History) -> Breach | None:
    definition = history.tools.get(call.tool)
    if definition is None or not definition.parameters:
        return None
    if not call.readable and not call.step.input_lost:
        return Breach(f"The arguments of {call.tool} are not a JSON object.", "invalid_argument", "process")
    if problem := schemas.mismatch(definition.parameters, call.arguments):
        history.require_true(call.arguments)
        return Breach(f"The arguments of {call.tool} do not fit its schema: {problem}.", "invalid_argument", "process")
    return None


def fit_range(name: str, schema: Mapping[str, Any], call: Call, history: History) -> Breach | None:
    if name not in call.arguments:
        return None
    value = call.arguments[name]
    history.require_true(value)
    # JSON Schema applies a bound to numbers alone, which would let "395" past a maximum of 100.
    if "type" not in schema and not _BOUNDS.isdisjoint(schema):
        schema, value = {"type": "number", **schema}, _as_number(value)
    if isinstance(value, float) and math.isnan(value):
        value = "NaN"
    if problem := schemas.mismatch(schema, value):
        return Breach(f"The {name} given to {call.tool} is not allowed: {problem}.", "invalid_argument", about=name)
    return None


def _as_number(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
