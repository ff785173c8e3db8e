"""The same call, with the same result, again and again."""

from collections import Counter
from collections.abc import Iterator

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, fault_if, opening
from otel_trajeval.signals.detectors.reading import CALLS, parsed, succeeded
from otel_trajeval.signals.normalise import normalise
from otel_trajeval.signals.sources import shows_media
from otel_trajeval.text.jsontext import canonical

REPEATS = 3
_SHORT_RESULT = 500

Request = tuple[str | None, str, str]


def loops(run: Trajectory) -> Iterator[Finding]:
    """A stretch of calls with no new result. Polling that ends in a new result has advanced, however long it waited."""
    results = [_result(step) for step in run.steps if step.type in CALLS]
    # Comparing arguments means parsing them, which is needless unless results recur.
    if len(results) - len(set(results)) < REPEATS - 1:
        return
    seen: set[tuple[Request, str]] = set()
    stretch: list[tuple[Request, Step]] = []
    for step in run.steps:
        if step.type == "user":
            yield from _loop(stretch)
            seen, stretch = set(), []
        elif step.type in CALLS and not step.paused:
            request = _request(step)
            exchange = (request, _result(step))
            if exchange in seen and not (step.input_lost or step.output_lost or shows_media(step.output)):
                stretch.append((request, step))
                continue
            if all(request != repeated for repeated, _ in stretch):
                yield from _loop(stretch)
            seen.add(exchange)
            stretch = []
    yield from _loop(stretch)


def repeated_writes(run: Trajectory) -> Iterator[Finding]:
    """Two different results mean two effects. Equal ones may come from a tool that ignores a repeat."""
    previous: Step | None = None
    for step in run.steps:
        if step.type == "user":
            previous = None
        elif step.effect == "write" and succeeded(step):
            # Equal calls in one reply were meant, as when two of a thing are ordered.
            apart = previous and (step.requested_by is None or step.requested_by != previous.requested_by)
            if previous and apart and step.input and not step.input_lost and _request(step) == _request(previous):
                explanation = f"{step.name} had already succeeded with the same arguments at step {previous.step_id}."
                weight = fault_if(step.output != previous.output and previous.status == "ok")
                evidence = opening(step.input)
                yield Finding(step, weight, "repeated_write", "plan_adherence", explanation, evidence, "repeated_call")
            previous = step


def _loop(stretch: list[tuple[Request, Step]]) -> Iterator[Finding]:
    if not stretch:
        return
    [(most, again)] = Counter(request for request, _ in stretch).most_common(1)
    if again + 1 >= REPEATS:
        step = next(step for request, step in stretch if request == most)
        explanation = f"{step.name} was called {again + 1} times with the same arguments and the same result."
        evidence = opening(step.input or step.output)
        yield Finding(step, Weight.FAULT, "loop", "plan_adherence", explanation, evidence, "repeated_call")


def _request(step: Step) -> Request:
    value = parsed(step.input)
    try:
        return step.agent, step.name, step.input if value is None else canonical(value)
    except RecursionError:
        return step.agent, step.name, step.input


def _result(step: Step) -> str:
    """An error's request id or time changes with every try."""
    return normalise(step.output) if step.status == "error" and len(step.output) < _SHORT_RESULT else step.output
