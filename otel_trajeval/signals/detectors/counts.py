"""An answer that miscounts the records in a result."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, opening
from otel_trajeval.signals.detectors.reading import HYPOTHETICAL, parsed, phrases, replies, sentences
from otel_trajeval.text.similarity import words

_COUNT = phrases(
    r"\b(?:there are|we have|you have|found|has)(?: \w+ly)? \**(\d{1,4})\**((?: [\w-]+){1,5})", initials="twyfh"
)
_NARROWED = re.compile(
    r"\b(?:that|which|with|under|over|above|below|match\w*|between|from|for|other|more)\b|[$(]", re.IGNORECASE
)


def miscounts(run: Trajectory) -> Iterator[Finding]:
    """Only where the turn had one list, and the answer counts all of it or those with one true flag."""
    answers = {step.step_id for step in replies(run)}
    results: list[Step] = []
    for step in run.steps:
        if step.type == "user":
            results = []
        elif step.type == "tool":
            results.append(step)
        elif step.step_id in answers and _COUNT.search(step.output) and not any(one.output_lost for one in results):
            lists = [found for result in results for found in _lists(result)]
            if len(lists) == 1:
                yield from _checked(step, *lists[0])


def _lists(result: Step) -> Iterator[tuple[Step, str, list[dict[str, Any]]]]:
    value = parsed(result.output)
    for name, items in value.items() if isinstance(value, dict) else [(result.name, value)]:
        rows = list(items.values()) if isinstance(items, dict) else items
        if isinstance(rows, list) and len(rows) > 1 and all(isinstance(row, dict) for row in rows):
            yield result, name, rows


def _checked(answer: Step, result: Step, name: str, rows: list[dict[str, Any]]) -> Iterator[Finding]:
    flags = Counter(key.lower() for row in rows for key, value in row.items() if value is True)
    for sentence in sentences(answer):
        claim = _COUNT.search(sentence)
        if not claim or HYPOTHETICAL.search(sentence) or _NARROWED.search(sentence, claim.start()):
            continue
        counted = words(claim[2])
        flag = next((word for word in counted if word in flags), None)
        true = flags[flag] if flag else len(rows) if counted[:1] == words(name.replace("_", " "))[-1:] else None
        # A page of results may state the whole count itself.
        if true and int(claim[1]) != true and not re.search(rf'(?i)(?:total|count)\w*": ?{claim[1]}\b', result.output):
            explanation = f"The answer counts {claim[1]}, but {result.name} returned {true} {flag or 'of them'}."
            yield Finding(answer, Weight.FAULT, "miscount", "misread_output", explanation, opening(sentence))
            return
