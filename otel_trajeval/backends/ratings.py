"""What people said in a backend, as a run's feedback and as its label in the store."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from otel_trajeval.backends.base import Backend, Rating
from otel_trajeval.errors import InputError
from otel_trajeval.model import Evaluation, Trajectory
from otel_trajeval.settings import Settings
from otel_trajeval.sources import LoadedRun, OnProblem
from otel_trajeval.store import Label, read_labels, save_labels
from otel_trajeval.util.text import clip, well_formed

_FAILED = {"fail": True, "failed": True, "incorrect": True, "pass": False, "passed": False, "correct": False}
# Under one of these names, a yes or a no is a pass or a fail. Under another it may mean either, as with `toxic`.
_PASS_NAMES = ("pass", "passed", "correct", "correctness", "success")
_PASSED = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class PulledRun(LoadedRun):
    """A run from a backend, with the label that people gave it there."""

    backend: Backend = field(kw_only=True)
    label: Label | None = None


def with_feedback(run: Trajectory, ratings: Sequence[Rating]) -> Trajectory:
    """Add a line to the run's feedback for each rating, in an order that is the same each time."""
    lines = sorted({_line(rating, _step_of(run, rating)) for rating in ratings})
    return replace(run, feedback=well_formed("\n".join(filter(None, (run.feedback, *lines))))) if lines else run


def label_of(run: Trajectory, ratings: Sequence[Rating]) -> Label | None:
    """Return the latest pass or fail. A fail on a step blames that step, and a pass on one says nothing of the run."""
    said = [(rating.time_ns, _is_fail(rating), _step_of(run, rating)) for rating in ratings]
    counted = [(time_ns, failed) for time_ns, failed, step in said if failed or (failed is False and not step)]
    if not counted:
        return None
    _, has_failed = max(counted)
    blamed = sorted({step for _, failed, step in said if failed and step and has_failed})
    return Label(run.id, has_failed, tuple(blamed))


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
            # The note is taken from the redacted run.
            note = clip(f"From {run.backend.title}: {evaluation.trajectory.feedback}", 1000)
            label = replace(run.label, note=note, run=evaluation.verdict.fingerprints["run"])
            try:
                if held is None:
                    held = {(each.trajectory_id, each.run) for each in read_labels(settings.store, settings)}
                if (label.trajectory_id, label.run) not in held:
                    save_labels(settings.store, [label], settings)
            except InputError as error:
                on_problem(InputError(f"the label on run {run.trajectory.id} was not stored: {error}"))
        yield run, evaluation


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
        value = "yes (thumbs up)" if rating.value else "no (thumbs down)"
    place = f" on step {step}" if step else ""
    return f"{rating.name}{place}: {'. '.join(filter(None, (value, rating.comment.strip())))}"


def _is_fail(rating: Rating) -> bool | None:
    word = _value(rating).lower()
    if rating.name.lower() in _PASS_NAMES and word in _PASSED:
        return not _PASSED[word]
    return _FAILED.get(word)
