"""One run as the page shows it, cut to a size that can be sent."""

import heapq
import re
from collections import defaultdict
from typing import Any

from otel_trajeval.model import FailureStep, Step, Trajectory, Verdict
from otel_trajeval.text.jsontext import dumps
from otel_trajeval.text.safe import ELLIPSIS, clip, printable

MAX_STEPS = 300
STEP_CHARS = 600
BLAMED_STEP_CHARS = 2400
_MAX_ITEMS = 50
_WORD = re.compile(r"\w+")
_MAX_GAP = 20
_MAX_TRIES = 1000


def details_of(verdict: Verdict, trajectory: Trajectory | None) -> dict[str, Any]:
    return {
        "task": _short(trajectory.task) if trajectory else "",
        "reason": _short(verdict.reason),
        "rootCause": _short(verdict.root_cause or ""),
        "layers": verdict.layers,
        "failures": [_failure(failure) for failure in verdict.failure_steps],
        "violations": [
            (_short(found.rule), found.step_ids[:10], _short(found.explanation))
            for found in verdict.violations[:_MAX_ITEMS]
        ],
        "unchecked": [(_short(found.rule), _short(found.reason)) for found in verdict.unchecked[:_MAX_ITEMS]],
        "stateDiff": [
            (_short(found.path), _short(dumps(found.expected)), _short(dumps(found.actual)))
            for found in verdict.state_diff[:_MAX_ITEMS]
        ],
        "review": [_short(text) for text in verdict.review_reasons[:_MAX_ITEMS]],
        "observations": [_short(text) for text in verdict.observations[:_MAX_ITEMS]],
        "warnings": [_short(text) for text in verdict.warnings[:_MAX_ITEMS]],
        "stepCount": len(trajectory.steps) if trajectory else None,
        "steps": _steps(trajectory, verdict) if trajectory else [],
    }


def _failure(failure: FailureStep) -> dict[str, Any]:
    return {
        "step": failure.step_id,
        "category": failure.category,
        "source": failure.source,
        "explanation": _short(failure.explanation),
        "evidence": _short(failure.evidence),
        "verified": failure.verified,
    }


def _steps(trajectory: Trajectory, verdict: Verdict) -> list[dict[str, Any]]:
    """A long run keeps the steps nearest to its ends and to the blame."""
    quotes = {failure.step_id: failure.evidence for failure in reversed(verdict.failure_steps)}
    steps = trajectory.steps
    if len(steps) > MAX_STEPS:
        anchors = [1, len(steps), *quotes]
        kept = heapq.nsmallest(MAX_STEPS, steps, key=lambda step: min(abs(step.step_id - at) for at in anchors))
        steps = tuple(sorted(kept, key=lambda step: step.step_id))
    requests = defaultdict(list)
    for step in trajectory.tool_steps:
        requests[step.requested_by].append(_short(step.name, 80))
    return [
        _step(step, quotes.get(step.step_id), trajectory.start_ns) | {"requests": requests[step.step_id][:10]}
        for step in steps
    ]


def _step(step: Step, quote: str | None, origin_ns: int | None) -> dict[str, Any]:
    span = None
    if origin_ns and step.start_ns and step.end_ns:
        span = (step.start_ns - origin_ns) // 10**6, (step.end_ns - step.start_ns) // 10**6
    return {
        "id": step.step_id,
        "type": step.type,
        "name": _short(step.name, 80),
        "status": step.status,
        "retryOf": step.retry_of,
        "span": span,
        "input": _excerpt(step.input, quote),
        "output": _excerpt(step.output or step.error or "", quote),
    }


def _excerpt(text: str, quote: str | None) -> list[str]:
    """The text, or for a blamed step, what comes before its quote, the quote, and what follows."""
    if quote is None:
        return [_short(text)]
    start, end = _locate(text, quote)
    if start == end:
        return [_short(text, BLAMED_STEP_CHARS)]
    opening = max(start - STEP_CHARS, 0)
    before = (ELLIPSIS if opening else "") + text[opening:start]
    return [printable(before), _short(text[start:end], BLAMED_STEP_CHARS), _short(text[end:])]


def _locate(text: str, quote: str) -> tuple[int, int]:
    """Quotes come from a compacted text, so spacing and JSON's punctuation may differ, and a middle may be cut."""
    quote = max(quote.split(ELLIPSIS), key=len).strip()
    if (start := text.find(quote)) >= 0:
        return start, start + len(quote)
    words = _WORD.findall(quote)
    for _ in range(_MAX_TRIES if words else 0):
        if (start := text.find(words[0], start + 1)) < 0:
            break
        if end := _end_of(words, text, start):
            return start, end
    return 0, 0


def _end_of(words: list[str], text: str, position: int) -> int | None:
    """Where the words end, if each follows closely on the last."""
    for word in words:
        if (found := text.find(word, position, position + _MAX_GAP + len(word))) < 0:
            return None
        position = found + len(word)
    return position


def _short(text: str, limit: int = STEP_CHARS) -> str:
    text = clip(text, limit)
    return text if text.isprintable() else printable(text.replace("\r\n", "\n"))
