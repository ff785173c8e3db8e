"""A run's steps as the page reads them: whole, with the evidence located, and set against another run's."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from otel_trajeval.model import Step, Trajectory, Verdict
from otel_trajeval.util.json import canonical, parse_or_none
from otel_trajeval.util.text import ELLIPSIS

_TEXTS = ("output", "input", "error")
_FIELDS = (
    *("step_id", "type", "name", "status", "agent", "recipient", "requested_by", "retry_of", "paused", "depth"),
    *("input_lost", "output_lost", *_TEXTS),
)
_WORD = re.compile(r"\w+")
_MAX_GAP = 20
_MAX_TRIES = 1000


def describe_trajectory(trajectory: Trajectory, verdict: Verdict) -> dict[str, Any]:
    """Describe a run with none of its text left out."""
    quotes = {found.step_ids[0]: found.evidence for found in verdict.violations if found.step_ids}
    quotes |= {blamed.step_id: blamed.evidence for blamed in reversed(verdict.failure_steps)}
    described = {
        name: getattr(trajectory, name) for name in ("task", "system", "final_output", "expected", "feedback", "error")
    }
    return described | {
        "tools": [{"name": tool.name, "description": tool.description} for tool in trajectory.tools],
        "records": [{"name": record.name, "attributes": record.attributes} for record in trajectory.records],
        "earlier_steps": [_describe_step(step, "", None) for step in trajectory.earlier_steps],
        "steps": [_describe_step(step, quotes.get(step.step_id, ""), trajectory.start_ns) for step in trajectory.steps],
    }


def _describe_step(step: Step, evidence: str, origin_ns: int | None) -> dict[str, Any]:
    described = {name: getattr(step, name) for name in _FIELDS}
    described.update(offset_ms=None, duration_ms=None, quote=next(_quotes(step, evidence), None), cut=0)
    if origin_ns and step.start_ns and step.end_ns:
        described["offset_ms"] = (step.start_ns - origin_ns) // 10**6
        described["duration_ms"] = (step.end_ns - step.start_ns) // 10**6
    return described


def _quotes(step: Step, evidence: str) -> Iterator[dict[str, Any]]:
    """The places in a step where the evidence stands, counted in UTF-16 units as a browser does."""
    for field in _TEXTS if evidence else ():
        text = getattr(step, field) or ""
        start, end = (len(text[:place].encode("utf-16-le", "surrogatepass")) // 2 for place in _locate(text, evidence))
        if start < end:
            yield {"field": field, "start": start, "end": end}


def _locate(text: str, quote: str) -> tuple[int, int]:
    """Find a quote in a step's text. It came from compacted text, so spacing and punctuation may differ."""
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


def first_difference(run: Trajectory, other: Trajectory) -> tuple[int | None, int | None]:
    """Return the id of the first step that differs, in each run. A run that has ended by then gives None.

    Two runs seldom use the same words, so their calls and results are compared first. Wording counts only between
    runs that made the same calls.
    """
    for ours, theirs in ((_actions(run), _actions(other)), (run.steps, other.steps)):
        for step, twin in zip_longest(ours, theirs):
            if step is None or twin is None or _content(step) != _content(twin):
                return step.step_id if step else None, twin.step_id if twin else None
    return None, None


def _actions(run: Trajectory) -> tuple[Step, ...]:
    return tuple(step for step in run.steps if step.type not in ("user", "llm"))


def _content(step: Step) -> tuple[object, ...]:
    """What a step did, apart from which model did it and how its JSON was spelt."""
    texts = [canonical(parse_or_none(text) or text) for text in (step.input, step.output)]
    return step.type, step.type != "llm" and step.name, step.error, *texts
