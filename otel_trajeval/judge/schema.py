"""The reply's JSON Schema, in the form that every provider takes: inlined, closed, all required, no bounds."""

from collections.abc import Mapping
from typing import Any

from otel_trajeval.judge.rubric import Rubric
from otel_trajeval.model import TOOL_ERROR_CLASSES, Category

CATEGORY_MEANINGS: dict[Category, str] = {
    "plan_adherence": "did not carry out an instruction, a plan or a rule, or skipped or added an action",
    "invented_information": "stated or used something that nothing in the run supports",
    "invalid_invocation": "called a tool with malformed or missing arguments, or where it does not apply",
    "misread_output": "drew the wrong conclusion from a result, or took a partial one for complete",
    "intent_misalignment": "misunderstood the goal or a constraint, and planned for the wrong thing",
    "underspecified_intent": "the user's request lacked, or got wrong, what was needed",
    "unsupported_intent": "what was asked cannot be done with the tools at hand",
    "guardrail": "a content filter, access control or bot check blocked the run",
    "system_failure": "a timeout, outage or crash outside the agent's control",
    "inconclusive": "none of these",
}
_BOUNDS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "minItems", "maxItems", "uniqueItems"}
)
_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}


def reply_schema(rubric: Rubric) -> dict[str, Any]:
    """Models write fields in order, so the reasons come before the steps and the scores."""
    failure_step = closed_object(
        step_id=_INTEGER,
        category={"type": "string", "enum": list(CATEGORY_MEANINGS)},
        explanation=_STRING,
        evidence=_STRING,
        tool_error={"type": "string", "enum": ["none", *TOOL_ERROR_CLASSES]},
    )
    fields = {name: _portable(schema) for name, schema in rubric.reply.items() if schema is not None}
    fields["failure_steps"] = {"type": "array", "items": failure_step}
    if rubric.questions:
        answer = closed_object(
            explanation=_STRING,
            step_ids={"type": "array", "items": _INTEGER},
            answer={"type": "string", "enum": ["yes", "no", "unknown"]},
        )
        fields["answers"] = closed_object(**dict.fromkeys(rubric.questions, answer))
    if rubric.dimensions:
        fields["scores"] = closed_object(**{name: {"type": "number"} for name in rubric.dimensions})
    return closed_object(**fields)


def closed_object(**properties: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _portable(schema: Any) -> Any:
    """Move a team's bounds into the description. The reply is checked against them here instead."""
    if not isinstance(schema, dict):
        return schema
    portable = {key: value for key, value in schema.items() if key not in _BOUNDS}
    if bounds := ", ".join(f"{key} {value}" for key, value in schema.items() if key in _BOUNDS):
        portable["description"] = f"{schema.get('description', '')} ({bounds})".strip()
    if "items" in schema:
        portable["items"] = _portable(schema["items"])
    if "anyOf" in schema:
        portable["anyOf"] = [_portable(option) for option in schema["anyOf"]]
    if "properties" in schema:
        portable |= closed_object(**{name: _portable(inner) for name, inner in schema["properties"].items()})
    return portable
