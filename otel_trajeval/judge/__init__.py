"""The model judge's prompt and reply, and the decision that turns all findings into one outcome."""

from otel_trajeval.judge.decision import (
    STEPS_LOST,
    Findings,
    broken_rules,
    content_capture_hint,
    decide,
    has_lost_steps,
    is_sampled,
    lacks_evidence,
    restated,
    sample_rate,
    unchecked_reason,
)
from otel_trajeval.judge.prompt import (
    CATEGORY_MEANINGS,
    Rubric,
    build_prompt,
    check_rubric_fits,
    closed_object,
    load_rubric,
    with_accepted,
)
from otel_trajeval.judge.reply import Judgement, parse_reply, read_reply
from otel_trajeval.judge.request import NOT_BILLED, Bill, Completion, JudgeError, Model, Prompt

__all__ = [
    "CATEGORY_MEANINGS",
    "NOT_BILLED",
    "STEPS_LOST",
    "Bill",
    "Completion",
    "Findings",
    "JudgeError",
    "Judgement",
    "Model",
    "Prompt",
    "Rubric",
    "broken_rules",
    "build_prompt",
    "check_rubric_fits",
    "closed_object",
    "content_capture_hint",
    "decide",
    "has_lost_steps",
    "is_sampled",
    "lacks_evidence",
    "load_rubric",
    "parse_reply",
    "read_reply",
    "restated",
    "sample_rate",
    "unchecked_reason",
    "with_accepted",
]
