"""Detects runs that end with an empty answer, by giving up, or with a go-ahead that nothing follows."""

import re
from collections.abc import Iterator

from otel_trajeval.detectors.base import Finding, Turn, Weight, around, fault_if, turns
from otel_trajeval.detectors.wording import asserted, prose
from otel_trajeval.model import Step, Trajectory

_DELIVERS = re.compile(r"answer|reply|respond|send|say|speak|post|final|finish|done|submit|transfer|hand|end_|exit")
_GIVES_UP = re.compile(
    # The lookahead lists the first letters, which spares trying every form at every character.
    r"(?=[iwu无未没])(?:\b(?:I|we)(?: was| were| am| are|['’]m| have been|['’]ve been)? "
    r"(?:unable to|not able to|wasn['’]t able to|could ?n['’]?o?t|can ?n?['’]?o?t|failed to) (?:\w+ly )?"
    r"(?:determine|complete|finish|solve|fix|resolve|figure out|(?P<lookup>find|locate|retrieve|obtain|answer))\b"
    r"|\bI give up\b|\bunable to determine\b|(?:无法|未能|没能)(?:完成|确定|解决|(?P<lookup_zh>找到|获取|回答)))",
    re.IGNORECASE,
)
_ASKS = re.compile(r"[?？]|\bplease (?:provide|confirm|check|share|double)|请(?:提供|确认|核对)", re.IGNORECASE)
_EXPLAINS = re.compile(r"\b(?:but|however|because|since|without|policy|transfer\w*|escalat\w+)\b|但|因", re.IGNORECASE)
_GO_AHEAD = re.compile(
    r"(?:\A\W*|\b(?:please|yes|ok|okay|sure|alright|just)\W+)(?:go ahead|proceed)\b|请(?:继续|执行|办理)", re.IGNORECASE
)
_LEAD = 300


def bad_endings(run: Trajectory) -> Iterator[Finding]:
    """Look at the run's last step. A run that lost steps or crashed has no known ending of its own."""
    if not run.steps or run.steps_lost or run.error:
        return
    last = run.steps[-1]
    if last.type == "user":
        yield from _left_undone(run, last)
    elif last.type == "llm" and last.status == "ok" and not last.output_lost:
        *_, turn = turns(run)
        yield from _given_up(turn, last) if last.output.strip() else _empty(run, turn, last)


def _empty(run: Trajectory, turn: Turn, answer: Step) -> Iterator[Finding]:
    """Blame an empty answer, unless a tool delivered the answer or the agent had nothing left to say."""
    calls = turn.calls
    if run.coverage != "full" or (calls and (calls[-1].paused or _DELIVERS.search(calls[-1].name.lower()))):
        return
    spoke_last = len(turn.steps) > 1 and turn.steps[-2].type in ("llm", "agent") and turn.steps[-2].output.strip()
    may_be_farewell = not calls and (run.earlier_steps or len(run.steps) > 2) and not _ASKS.search(turn.request)
    weight = fault_if(not (spoke_last or may_be_farewell), Weight.DOUBT)
    yield Finding(answer, weight, "empty_answer", "inconclusive", "The agent's final answer is empty.", "")


def _given_up(turn: Turn, answer: Step) -> Iterator[Finding]:
    """Blame an answer that opens by giving up, and gives no reason.

    Asking for what is missing is not giving up. Finding nothing, or passing on a refusal, may be the right answer.
    """
    text = prose(answer)
    if (match := _GIVES_UP.search(text)) and not _ASKS.search(text):
        was_refused = any(call.status != "ok" or call.paused for call in turn.calls[-1:])
        if was_refused or match.start() > _LEAD or text.startswith(" any", match.end()):
            weight = Weight.DOUBT
        else:
            weight = fault_if(not (match["lookup"] or match["lookup_zh"] or _EXPLAINS.search(text)))
        evidence = around(answer.output, match.start())
        yield Finding(answer, weight, "gave_up", "inconclusive", "The agent gave up without an answer.", evidence)


def _left_undone(run: Trajectory, request: Step) -> Iterator[Finding]:
    """Blame a closing go-ahead. It must be an order, which "I'll go ahead" and "I can't proceed" are not."""
    if run.coverage == "full" and len(run.steps) > 1:
        for _, clause in asserted(_GO_AHEAD, request):
            explanation = "The user told the agent to go ahead, and the run ended with nothing done."
            evidence = around(clause, 0)
            yield Finding(request, Weight.FAULT, "left_undone", "plan_adherence", explanation, evidence, "missing_call")
