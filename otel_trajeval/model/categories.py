"""The kinds of failure: AgentRx's ten, so that results compare with public labels, and one of our own."""

from typing import Literal, get_args

Category = Literal[
    "plan_adherence",
    "invented_information",
    "invalid_invocation",
    "misread_output",
    "intent_misalignment",
    "underspecified_intent",
    "unsupported_intent",
    "guardrail",
    "system_failure",
    "inconclusive",
    "policy_violation",
]
CATEGORIES: tuple[Category, ...] = get_args(Category)

ToolErrorClass = Literal[
    "unnecessary_call",
    "missing_call",
    "wrong_tool",
    "invalid_argument",
    "unsupported_argument",
    "wrong_order",
    "ignored_error",
    "repeated_call",
    "blocked_call",
]
TOOL_ERROR_CLASSES: tuple[ToolErrorClass, ...] = get_args(ToolErrorClass)
