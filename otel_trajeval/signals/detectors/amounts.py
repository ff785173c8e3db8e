"""A write made with one amount, and reported with another."""

from collections.abc import Iterator

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.arguments import MONEY_KEY
from otel_trajeval.signals.detectors.finding import Finding, Weight, opening
from otel_trajeval.signals.detectors.reading import MAX_JSON, parsed, prose, replies, succeeded
from otel_trajeval.signals.figures import figures_in, numbers_in
from otel_trajeval.text.jsontext import leaves


def misreported_amounts(run: Trajectory) -> Iterator[Finding]:
    """Only a turn with one write is read, since a report of several may give their sum."""
    answers = {step.step_id for step in replies(run) if not step.output_lost}
    writes: list[Step] = []
    for step in run.steps:
        if step.type == "user":
            writes = []
        elif step.effect == "write" and succeeded(step):
            writes.append(step)
        elif step.step_id in answers and len(writes) == 1:
            yield from _compared(writes[0], step)


def _compared(write: Step, answer: Step) -> Iterator[Finding]:
    amounts = [
        (key, abs(value))
        for key, value in leaves(parsed(write.input))
        if MONEY_KEY.search(key) and type(value) in (int, float) and 0 < abs(value) < 1e15
    ]
    figures = list(figures_in(prose(answer))) if len(amounts) == 1 else []
    if not (said := [figure for figure in figures if figure.is_money]) or write.output_lost:
        return
    [(key, amount)] = amounts
    # The result may give a figure of its own to report, such as a new balance.
    true = {amount, amount / 100, *numbers_in(write.output[:MAX_JSON])}
    if not any(abs(figure.value * figure.scale - value) < 0.51 for figure in figures[:50] for value in true):
        explanation = f"{write.name} was called with {key} {amount:.15g}, but the agent reported {said[0].text}."
        evidence = opening(write.input)
        yield Finding(
            write, Weight.FAULT, "misreported_amount", "misread_output", explanation, evidence, "invalid_argument"
        )
