"""Runs that give up, or stop with the work undone."""

import re
from collections.abc import Iterator

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, around, fault_if
from otel_trajeval.signals.detectors.reading import MAX_PROSE, phrases, prose

_GIVES_UP = phrases(
    r"\b(?:I|we)(?: was| were| am| are|['’]m| have been|['’]ve been)? "
    r"(?:unable to|not able to|wasn['’]t able to|could ?n['’]?o?t|can ?n?['’]?o?t|failed to)"
    r" (?:\w+ly )?(?:find|determine|complete|finish|locate|retrieve|obtain|answer|solve|fix|resolve|figure out)\b"
    r"|\bI give up\b|\bunable to determine\b|(?:无法|未能|没能)(?:完成|找到|确定|获取|解决|回答)",
    initials="iwu无未没",
)
_ASKS = re.compile(r"[?？]|\bplease (?:provide|confirm|check|share|double)|请(?:提供|确认|核对)", re.IGNORECASE)
_GO_AHEAD = re.compile(r"\b(?:go ahead|please proceed|proceed with)\b|请(?:继续|执行|办理)", re.IGNORECASE)
_LEAD = 300


def bad_endings(run: Trajectory) -> Iterator[Finding]:
    if not run.steps:
        return
    last = run.steps[-1]
    if last.type == "user":
        yield from _unanswered(run, last)
    elif last.type == "llm" and last.status == "ok":
        yield from _given_up(last)


def _given_up(answer: Step) -> Iterator[Finding]:
    """Asking the user for what is missing is not giving up, and neither is a caveat after an answer."""
    text = prose(answer)
    if (match := _GIVES_UP.search(text)) and not _ASKS.search(text):
        leads = match.start() < _LEAD and not re.search(r"\b(?:but|however)\b.*\d|但", text[match.end() :][:_LEAD])
        # Finding none of a thing can be the answer.
        leads = leads and not text.startswith(" any", match.end())
        explanation = "The agent gave up without an answer."
        yield Finding(
            answer, fault_if(leads), "gave_up", "inconclusive", explanation, around(answer.output, match.start())
        )


def _unanswered(run: Trajectory, request: Step) -> Iterator[Finding]:
    text = request.output[:MAX_PROSE]
    if run.coverage == "full" and len(run.steps) > 1 and (match := _GO_AHEAD.search(text)):
        explanation = "The user told the agent to go ahead, and the run ended with nothing done."
        evidence = around(text, match.start())
        yield Finding(request, Weight.FAULT, "left_undone", "system_failure", explanation, evidence, "missing_call")
