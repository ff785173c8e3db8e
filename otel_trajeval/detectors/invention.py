"""Detects values that nothing earlier in the run supports.

These are invented arguments, invented figures in an answer, and data that the model says it made up.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from otel_trajeval.detectors.base import (
    CALLS,
    Finding,
    Weight,
    around,
    fault_if,
    is_identifier,
    parsed,
    succeeded,
    turns,
)
from otel_trajeval.detectors.wording import MAX_PROSE, prose
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals import Figure, KnownValues, figures_in, with_sources
from otel_trajeval.util.json import dumps, leaves
from otel_trajeval.util.text import one_line

MONEY_KEY = re.compile(r"amount|price|total|cost|fee(?!d)|refund|balance|credit|salary|金额|价格", re.IGNORECASE)
_QUANTITY_KEY = re.compile(r"quantity|qty|shares|units|percent|discount|数量", re.IGNORECASE)
_REFERENCE_KEY = re.compile(
    r"(?:(?:^|_)(?i:id|sku|number|no|code|account|iban|email|to|recipient|phone|zip)|Id|ID|Number|Code|Email)s?$|号$"
)
# The agent is meant to make these up.
_OWN_KEY = re.compile(
    r"idempot|request|nonce|client|trace|correlation|^new_?id|line|page|source_?code|^code$|colou?r|model|version|tokens",
    re.IGNORECASE,
)
_OWN_NOTES = re.compile(r"todo|(?:update|write)_?plan|memory|scratch", re.IGNORECASE)
_CREATES = re.compile(r"(?:create|add|insert|upsert|register)_?(\w*)")
_SMALL = 12
_MOST_VALUES = 200


def unsourced_arguments(run: Trajectory) -> Iterator[Finding]:
    """Find an amount or id with no source, in a write that went through or a failed call that was never put right."""
    if not any(map(_is_checked, run.steps)):
        return
    last_success = {step.name: step.step_id for step in run.steps if succeeded(step)}
    for step, sources in with_sources(run):
        if _is_checked(step) and sources.complete:
            for key, value in islice(leaves(parsed(step.input)), _MOST_VALUES):
                if _needs_source(step, key, value) and not _has_source(key, value, sources):
                    yield _finding(step, key, value, sources, stood=last_success.get(step.name, 0) <= step.step_id)
                    break


def _is_checked(step: Step) -> bool:
    acts = step.effect == "write" or step.status == "error"
    return step.type == "tool" and acts and not step.paused and not _OWN_NOTES.search(step.name)


def _needs_source(step: Step, key: str, value: Any) -> bool:
    if isinstance(value, bool) or _OWN_KEY.search(key):
        return False
    if _REFERENCE_KEY.search(key):
        created = _CREATES.match(step.name.lower())
        is_new = created is not None and key.lower().replace("_", "") in ("id", f"{created[1]}id")
        is_new |= bool(re.fullmatch(r"create_?(?:coupon|promo|voucher)\w* \w+code", f"{step.name} {key}".lower()))
        return not is_new and (is_identifier(str(value)) or (isinstance(value, str) and "@" in value))
    number = _number(value)
    return number is not None and bool(MONEY_KEY.search(key) or (number > _SMALL and _QUANTITY_KEY.search(key)))


def _has_source(key: str, value: Any, sources: KnownValues) -> bool:
    cents = _number(value) if "cents" in key.lower() else None
    return sources.has(value) or bool(cents and sources.has_number(cents / 100))


def _number(value: Any) -> float | None:
    try:
        number = abs(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number < 1e15 else None


def _finding(step: Step, key: str, value: Any, sources: KnownValues, *, stood: bool) -> Finding:
    number = None if _REFERENCE_KEY.search(key) else _number(value)
    nearby = (round(number / 10, 6), round(number * 10, 6)) if number else ()
    slipped = next((other for other in nearby if sources.has_number(other, derived=False)), None)
    shown = f"{number:.15g}" if number else one_line(str(value), 60)
    explanation = f"{step.name} was called with {key} {shown}, which nothing earlier in the run supports."
    if slipped:
        explanation += f" The run has {slipped:.15g}, so a decimal point may have slipped."
    explicable = sources.has_media or (number and sources.could_be_worked_out(number))
    weight = fault_if(slipped or not explicable) if stood or succeeded(step) else Weight.DOUBT
    evidence = around(step.input, max(step.input.find(dumps(value)), step.input.find(f'"{key}"'), 0))
    return Finding(
        step,
        weight,
        "unsourced_argument",
        "invented_information",
        explanation,
        evidence,
        "unsupported_argument",
    )


_HEDGE = re.compile(
    r"(?:about|around|approx\w*\.?|roughly|nearly|almost|over|under|than|e\.g\.,?|example,?|[~≈(（=]|约|近|超过)\W{0,4}\Z",
    re.IGNORECASE,
)
_PERIOD = re.compile(r"[ -]?(?:business |working )?(days?|weeks?|months?|years?|hours?|minutes?|天|小时|个月)")
# A number that names something, as in "Python 3.11", "line 137" or a numbered heading.
_LABEL = re.compile(r"(?:[a-z,] [A-Z]\w+ |\b(?i:lines?|port|version|page|section|status|code) |\n[#* ]*)\Z")
# A measure may have been converted from another unit.
_UNIT = re.compile(
    r" ?(?:°|℃|℉|(?:degrees|[kmgt]i?b|[kcm]?m|[km]?g|ms|secs?|seconds|mins?|minutes|hours|miles?|mph"
    r"|f(?:ee)?t|lbs?)\b)",
    re.IGNORECASE,
)
_YEARS = range(1000, 2101)
_MOST_FIGURES = 100


def unsourced_figures(run: Trajectory) -> Iterator[Finding]:
    """Find a figure in an answer that the run does not support.

    That is never proof, since the model may know the figure or have worked it out.
    """
    answers = {reply.step_id for turn in turns(run) if (reply := turn.reply) and re.search("[0-9]", reply.output)}
    if not answers:
        return
    consulted = any(step.type in CALLS for step in run.earlier_steps)
    for step, sources in with_sources(run):
        consulted = consulted or step.type in (*CALLS, "agent")
        if consulted and sources.complete and step.step_id in answers:
            yield from _unsourced(step, sources)
        elif step.type == "tool":
            # An answer may report what the agent itself passed to a tool.
            sources.add(step.input)


def _unsourced(step: Step, sources: KnownValues) -> Iterator[Finding]:
    text = prose(step)
    for figure in islice(figures_in(text), _MOST_FIGURES):
        if not _is_supported(figure, text, sources):
            hedged = _HEDGE.search(text[max(figure.start - 20, 0) : figure.start])
            explanation = f"The answer gives {figure.text}, which nothing earlier in the run supports."
            explicable = hedged or sources.has_media or sources.could_be_worked_out(figure.value)
            weight = Weight.DOUBT if explicable else Weight.REVIEW
            evidence = around(step.output, figure.start)
            yield Finding(step, weight, "unsourced_figure", "invented_information", explanation, evidence)


def _is_supported(figure: Figure, text: str, sources: KnownValues) -> bool:
    if not figure.is_money and figure.scale == 1 and _LABEL.search(text[max(figure.start - 30, 0) : figure.start]):
        return True
    end = figure.start + len(figure.text)
    if not figure.is_money and _UNIT.match(text, end):
        return True
    if not (figure.is_money or figure.decimals or figure.scale != 1):
        # Years, and counts small enough to be made by eye, need no source. A period does, where the sources give some.
        if period := _PERIOD.match(text, end):
            return (
                figure.value <= 12 or sources.has_number(figure.value, derived=False) or not sources.has_text(period[1])
            )
        if figure.value <= 100 or ("," not in figure.text and figure.value in _YEARS):
            return True
    return sources.has_number(figure.value, figure.decimals) or (
        figure.scale != 1 and sources.has_scaled(figure.value, figure.decimals, figure.scale)
    )


_CUES = ("assum", "hypothetical", "simulat", "placeholder", "dummy", "synthetic", "made-up", "假设", "模拟")
_MADE_UP = re.compile(
    r"\b(?:let['’]?s|let us|I['’]ll|I will|we['’]ll|we will|we can) (?:just |simply |now )?"
    r"(?:assume|simulate)\b(?! (?:that )?you)"
    r"|\b(?:hypothetical|simulated|placeholder|dummy|synthetic|made-up|assumed) (?:\w+ )?"
    r"(?:data|values?|numbers?|figures?|prices?|results?)"
    r"|(?:我们|先|暂且)假设|模拟数据",
    re.IGNORECASE,
)
_DATA = re.compile(r"data|value|number|figure|price|result|数据", re.IGNORECASE)


def made_up_data(run: Trajectory) -> Iterator[Finding]:
    """Find a model that says it goes on with made-up data, right after a call failed and unasked by the user."""
    task = run.task[:MAX_PROSE].lower()
    if any(cue in task for cue in (*_CUES, "mock", "fake", "test", "example")):
        return
    empty_handed = False
    for step in run.steps:
        if step.type != "llm":
            empty_handed = step.status == "error"
        elif text := step.output[:MAX_PROSE]:
            lowered = text.lower()
            if any(cue in lowered for cue in _CUES) and (match := _MADE_UP.search(text)):
                explanation = "The model goes on with assumed or made-up data."
                evidence = around(text, match.start())
                weight = fault_if(_DATA.search(text, match.start(), match.end() + 60)) if empty_handed else Weight.DOUBT
                yield Finding(
                    step,
                    weight,
                    "made_up_data",
                    "invented_information",
                    explanation,
                    evidence,
                    may_be_cause=empty_handed,
                )
