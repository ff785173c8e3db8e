"""Chooses the verdicts that a report covers, corrects them by people's labels, and weighs them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from otel_trajeval.judge import STEPS_LOST, has_lost_steps
from otel_trajeval.model import FailureStep, Verdict
from otel_trajeval.store.labels import Label
from otel_trajeval.store.queries import Entry, RunKey, by_run, highest_revision


@dataclass(frozen=True, slots=True)
class Filter:
    """The conditions that a verdict must meet. None means any."""

    since_ns: int | None = None
    until_ns: int | None = None
    service: str | None = None
    agent: str | None = None
    version: str | None = None
    judge: str | None = None
    """A judge's name, or an `evaluation` fingerprint."""
    other_than: str | None = None
    """A judge to leave out, named in the same way."""
    category: str | None = None

    def admits(self, entry: Entry) -> bool:
        """Test every condition but the category, which is known only once the run's verdict has been chosen."""
        verdict = entry.verdict
        return (
            (self.since_ns is None or (verdict.start_ns or entry.stored_ns) >= self.since_ns)
            and (self.until_ns is None or (verdict.start_ns or entry.stored_ns) < self.until_ns)
            and self.service in (None, verdict.service)
            and self.agent in (None, verdict.agent)
            and self.version in (None, verdict.version)
            and (self.judge is None or _is_by(verdict, self.judge))
            and (self.other_than is None or not _is_by(verdict, self.other_than))
        )


def _is_by(verdict: Verdict, judge: str) -> bool:
    return judge in (verdict.judge.name, verdict.fingerprints.get("evaluation"))


class WeightedVerdict(NamedTuple):
    """The verdict that was chosen for a run, with its weight in rates."""

    verdict: Verdict
    """The verdict as its label corrects it. The judge's original is `entry.verdict`."""
    weight: float
    """How many runs it stands for in a rate. 0 if it was not evaluated, or if sampling left it out."""
    entry: Entry
    superseded: Sequence[Entry] = ()
    """Its entries with other content than `entry`, from the lowest revision. A label may have been given on one."""
    label: Label | None = None

    @property
    def revision_keys(self) -> list[RunKey]:
        """The key of each of its revisions, the latest last."""
        return [entry.key for entry in (*self.superseded, self.entry)]

    @property
    def failed(self) -> bool:
        return self.verdict.outcome == "fail"

    @property
    def corrected(self) -> bool:
        """Whether a label changed the outcome, the root cause or its category."""
        return self.verdict is not self.entry.verdict

    @property
    def category(self) -> str | None:
        """The category of the root cause. A label may give one without naming a step."""
        return (self.label and self.label.category) or (root_category(self.verdict) if self.failed else None)


def select(
    entries: Iterable[Entry], wanted: Filter, labels: Mapping[RunKey, Label] | None = None
) -> list[WeightedVerdict]:
    """Each run once, with the newest verdict of its highest revision that the filter admits.

    `labels`, as `stored_labels` gives them, override the judge.
    """
    return select_among(by_run(entries), wanted, labels)


def select_among(
    grouped: Iterable[Sequence[Entry]], wanted: Filter, labels: Mapping[RunKey, Label] | None = None
) -> list[WeightedVerdict]:
    """As `select`, for entries that `by_run` has grouped. One grouping serves any number of filters."""
    chosen = _chosen(grouped, wanted)
    runs = weighed([with_label(run, labels.get(run.entry.key)) for run in chosen] if labels else list(chosen))
    return in_category(runs, wanted.category)


def select_again(
    whole: Iterable[WeightedVerdict], grouped: Iterable[Sequence[Entry]], wanted: Filter, labels: Mapping[RunKey, Label]
) -> list[WeightedVerdict]:
    """As `select_among`, given what it chose under no filter. Only a run with several verdicts is chosen again."""
    runs = []
    for run, revisions in zip(whole, grouped, strict=True):
        if len(revisions) > 1:
            runs += select_among([revisions], replace(wanted, category=None), labels)
        elif wanted.admits(run.entry):
            runs.append(run)
    return in_category(weighed(runs), wanted.category)


def in_category(runs: list[WeightedVerdict], category: str | None) -> list[WeightedVerdict]:
    if not category:
        return runs
    return [run for run in runs if (run.failed or run.verdict.violations) and category in categories_of(run)]


def with_label(run: WeightedVerdict, label: Label | None) -> WeightedVerdict:
    """Apply a label to a run's verdict, or with None remove it. Weigh the runs again afterwards."""
    if label is run.label:
        return run
    return run._replace(verdict=_corrected(run.entry.verdict, label) if label else run.entry.verdict, label=label)


def _corrected(verdict: Verdict, label: Label) -> Verdict:
    """Return the verdict as a label has it, or the same object if they agree. Violations and gaps stay in it."""
    steps = verdict.failure_steps
    # The judge's scores go with an outcome that was overturned.
    scores = verdict.scores if label.failed == (verdict.outcome == "fail") else dict.fromkeys(verdict.scores)
    unsaid = replace(
        verdict, failure_steps=(), root_cause=None, scores=scores, severity=None, fix=None, confidence=None
    )
    gap = f" {STEPS_LOST}" if has_lost_steps(verdict) else ""
    if not label.failed:
        if verdict.outcome in ("pass", "no_findings"):
            return verdict
        return replace(unsaid, outcome="pass", reason=(label.note or "A person passed this run.") + gap)
    if verdict.outcome == "fail" and (not label.step_ids or (steps and steps[0].step_id == label.step_ids[0])):
        if not steps or label.category in (None, steps[0].category):
            return verdict
        return replace(verdict, failure_steps=(replace(steps[0], category=label.category), *steps[1:]))
    blamed = {step.step_id: step for step in steps}
    why = label.note or "A person failed this run."
    steps = tuple(
        replace(
            blamed.get(step_id) or FailureStep(step_id, "inconclusive", why, "", "person"),
            role="separate" if rank else "root_cause",
        )
        for rank, step_id in enumerate(label.step_ids)
    )
    if steps:
        why = label.note or steps[0].explanation
        steps = (replace(steps[0], category=label.category or steps[0].category), *steps[1:])
    return replace(unsaid, outcome="fail", reason=why + gap, root_cause=why, failure_steps=steps)


def is_answered(verdict: Verdict) -> bool:
    """Whether what could be seen of the run was judged, though a rule may be unchecked or a step lost."""
    return verdict.outcome != "not_evaluated" or unevaluated_cause(verdict) in ("unchecked_rule", "steps_lost")


def unevaluated_cause(verdict: Verdict) -> str:
    """Why a run was not evaluated: the judge's status, `needed_steps`, `unchecked_rule` or `steps_lost`."""
    if verdict.judge.status in ("ok", "not_sampled"):
        # The model gave no verdict, whatever else the run lacks.
        if verdict.needed_steps:
            return "needed_steps"
        if has_lost_steps(verdict):
            return "steps_lost"
        if verdict.unchecked:
            return "unchecked_rule"
    return verdict.judge.status


def is_offline(verdict: Verdict) -> bool:
    """Whether the run was evaluated with no model, so that only what its record proves was found."""
    return verdict.judge.name == "offline"


def root_category(verdict: Verdict) -> str | None:
    if verdict.failure_steps:
        return verdict.failure_steps[0].category
    if verdict.violations:
        return "policy_violation"
    return "inconclusive" if verdict.outcome == "fail" else None


def is_sampled(runs: Iterable[WeightedVerdict]) -> bool:
    return any(run.weight != 1 and (run.weight or run.verdict.outcome != "not_evaluated") for run in runs)


def categories_of(run: WeightedVerdict) -> set[str]:
    """The categories by which a filter finds a run: its root cause's, and `policy_violation` if it broke any rule."""
    return set(filter(None, (run.category, "policy_violation" if run.verdict.violations else None)))


def _chosen(grouped: Iterable[Sequence[Entry]], wanted: Filter) -> Iterator[WeightedVerdict]:
    # The revision is chosen first, or a filter that the highest does not pass would bring back a lower one.
    for revisions in grouped:
        # Nearly every run has one verdict, so that case is kept short.
        if len(revisions) == 1:
            if wanted.admits(only := revisions[0]):
                yield WeightedVerdict(only.verdict, 1.0, only)
            continue
        newest = None
        for entry in filter(wanted.admits, highest_revision(revisions)):
            if _supersedes(entry, newest):
                newest = entry
        if newest:
            yield WeightedVerdict(
                newest.verdict, 1.0, newest, [entry for entry in revisions if entry.key != newest.key]
            )


def _supersedes(entry: Entry, held: Entry | None) -> bool:
    if held is None:
        return True
    evaluations = {found.verdict.fingerprints.get("evaluation") for found in (entry, held)}
    if len(evaluations) == 1 and (entry.row is None) != (held.row is None):
        # One verdict, both stored and printed. The stored copy has the trajectory.
        return held.row is None
    return entry.stored_ns >= held.stored_ns


def _is_evaluated(verdict: Verdict) -> bool:
    return verdict.outcome != "not_evaluated"


def weighed(
    runs: Sequence[WeightedVerdict], counts: Callable[[Verdict], bool] = _is_evaluated
) -> list[WeightedVerdict]:
    """Among runs that had the same chance of being judged, those that were judged stand for all.

    The weight is the inverse of the share actually drawn, which is the sample rate without the luck of the draw.
    A run that `counts` refuses weighs nothing.
    """
    result, strata = list(runs), defaultdict(list)
    for place, run in enumerate(runs):
        verdict = run.verdict
        weight = 1.0 if counts(verdict) else 0.0
        if weight != run.weight:
            result[place] = run._replace(weight=weight)
        # A violation fails a run whether or not it was drawn, so such a run always counts for itself.
        if weight and verdict.judge.sample_rate < 1 and not verdict.violations:
            strata[verdict.judge.sample_rate, verdict.judge.name, verdict.service, verdict.version].append(place)
    for places in strata.values():
        judged = {place for place in places if runs[place].verdict.judge.status == "ok"}
        for place in places if judged else ():
            result[place] = runs[place]._replace(weight=len(places) / len(judged) if place in judged else 0.0)
    return result
