"""What people said in a backend, as a run's feedback and as its label in the store."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from otel_trajeval.backends.base import Backend, Rating
from otel_trajeval.backends.scores import PREFIX
from otel_trajeval.errors import InputError
from otel_trajeval.model import Evaluation, Span, Trajectory
from otel_trajeval.model.span import OUTCOME
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import Settings
from otel_trajeval.sources import LoadedRun, OnProblem
from otel_trajeval.store import Label, Store, read_labels, save_labels
from otel_trajeval.util.text import clip, well_formed

_FAILED = {"fail": True, "failed": True, "incorrect": True, "pass": False, "passed": False, "correct": False}
# Under one of these names, a yes or a no is a pass or a fail. Under another it may mean either, as with `toxic`.
_PASS_NAMES = ("pass", "passed", "correct", "correctness", "success")
_PASSED = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_THUMB = re.compile("feedback|thumb", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class PulledRun(LoadedRun):
    """A run from a backend, with the label that people gave it there."""

    backend: Backend = field(kw_only=True)
    label: Label | None = None


def with_feedback(run: Trajectory, ratings: Sequence[Rating]) -> Trajectory:
    """Add a line to the run's feedback for each rating, in an order that is the same each time."""
    lines = sorted({_line(rating, _step_of(run, rating)) for rating in ratings})
    return replace(run, feedback=well_formed("\n".join(filter(None, (run.feedback, *lines))))) if lines else run


def label_of(run: Trajectory, ratings: Sequence[Rating], spans: Sequence[Span]) -> Label | None:
    """Return what people's passes and fails come to. `spans` are the run's.

    The latest under each name counts, and one fail fails the run, unless a person has corrected our outcome. A fail on
    a step blames that step, and a pass on a part of the run says nothing of the whole.
    """
    known = {span.span_id for span in spans}
    parts = {span.span_id for span in spans if span.parent_id in known} - {run.root_span_id}
    latest: dict[str, bool] = {}
    blamed: defaultdict[str, set[int]] = defaultdict(set)
    for rating in sorted(ratings, key=lambda rating: (rating.time_ns, bool(_is_fail(rating)))):
        if failed := _is_fail(rating):
            latest[rating.name] = failed
            blamed[rating.name].update(filter(None, [_step_of(run, rating)]))
        elif failed is False and rating.span_id not in parts:
            latest[rating.name] = failed
            blamed.pop(rating.name, None)
    if not latest:
        return None
    has_failed = latest.get(OUTCOME, any(latest.values()))
    return Label(run.id, has_failed, tuple(sorted(set().union(*blamed.values()))) if has_failed else ())


def saving_labels(
    evaluated: Iterable[tuple[LoadedRun, Evaluation]], settings: Settings, on_problem: OnProblem
) -> Iterator[tuple[LoadedRun, Evaluation]]:
    """Pass the evaluations on, and save their runs' labels.

    A label that the store has on the same content is kept, since a person may have corrected it there. A new rating
    changes the run's feedback, and so its content.
    """
    held: set[tuple[str, str | None]] | None = None
    for run, evaluation in evaluated:
        if settings.store and isinstance(run, PulledRun) and run.label:
            content = evaluation.verdict.fingerprints["run"]
            try:
                if held is None:
                    held = {(each.trajectory_id, each.run) for each in read_labels(settings.store, settings)}
                if (run.label.trajectory_id, content) not in held:
                    _save(run, content, evaluation.trajectory.feedback, settings)
            except InputError as error:
                on_problem(InputError(f"the label on run {run.trajectory.id} was not stored: {error}"))
        yield run, evaluation


def save_later_ratings(run: LoadedRun, settings: Settings) -> None:
    """Put a run's feedback and label with the verdict that was stored before it was rated. Raises InputError."""
    if not settings.store:
        return
    feedback = Redactor(settings.for_service(run.trajectory.service)).redact(run.trajectory).trajectory.feedback
    with closing(Store(settings)) as store:
        latest = store.set_feedback(run.trajectory.id, feedback)
    if latest and isinstance(run, PulledRun) and run.label:
        _save(run, latest.fingerprints["run"], feedback, settings)


def _save(run: PulledRun, content: str, redacted_feedback: str, settings: Settings) -> None:
    assert run.label and settings.store
    note = clip(f"From {run.backend.title}: {redacted_feedback}", 1000)
    save_labels(settings.store, [replace(run.label, note=note, run=content)], settings)


def _step_of(run: Trajectory, rating: Rating) -> int | None:
    """Return the step that a rating is about, or None if it is about the whole run."""
    if rating.span_id in (None, run.root_span_id):
        return None
    return next((step.step_id for step in run.steps if step.span_id == rating.span_id), None)


def _value(rating: Rating) -> str:
    value = rating.value
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value).strip()


def _line(rating: Rating, step: int | None) -> str:
    value = _value(rating)
    if isinstance(rating.value, bool):
        value = "yes" if rating.value else "no"
        if _THUMB.search(rating.name):
            value += " (thumbs up)" if rating.value else " (thumbs down)"
    place = f" on step {step}" if step else ""
    return f"{rating.name}{place}: {'. '.join(filter(None, (value, rating.comment.strip())))}"


def _is_fail(rating: Rating) -> bool | None:
    word = _value(rating).lower()
    if rating.name.startswith(PREFIX):
        # Any other word under one of our names, such as `correct`, is about the verdict and not the run.
        return {"fail": True, "pass": False}.get(word) if rating.name == OUTCOME else None
    if rating.name.lower() in _PASS_NAMES and word in _PASSED:
        return not _PASSED[word]
    return _FAILED.get(word)
