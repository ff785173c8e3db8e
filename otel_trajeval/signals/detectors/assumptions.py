"""Data that the model says it made up, in place of what it could not get."""

import re
from collections.abc import Iterator

from otel_trajeval.model import Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, around, fault_if
from otel_trajeval.signals.detectors.reading import MAX_PROSE

_CUES = ("assum", "hypothetical", "simulat", "placeholder", "dummy", "synthetic", "made-up", "假设", "模拟")
_MADE_UP = re.compile(
    r"\b(?:let['’]?s|let us|I['’]ll|I will|we['’]ll|we will|we can) (?:just |simply |now )?(?:assume|simulate)\b"
    r"|\b(?:hypothetical|simulated|placeholder|dummy|synthetic|made-up|assumed) (?:\w+ )?"
    r"(?:data|values?|numbers?|figures?|prices?|results?)"
    r"|(?:我们|先|暂且)假设|模拟数据",
    re.IGNORECASE,
)


def made_up_data(run: Trajectory) -> Iterator[Finding]:
    """A fault once a call has brought nothing. Silent where the user asked for such data."""
    task = run.task[:MAX_PROSE].lower()
    if any(cue in task for cue in (*_CUES, "mock", "fake", "test", "example")):
        return
    empty_handed = False
    for step in run.steps:
        if step.type != "llm":
            empty_handed = step.type != "user" and (empty_handed or step.status != "ok")
        elif text := step.output[:MAX_PROSE]:
            lowered = text.lower()
            if any(cue in lowered for cue in _CUES) and (match := _MADE_UP.search(text)):
                explanation = "The model goes on with assumed or made-up data."
                evidence = around(text, match.start())
                yield Finding(
                    step,
                    fault_if(empty_handed, Weight.SIGN),
                    "made_up_data",
                    "invented_information",
                    explanation,
                    evidence,
                )
