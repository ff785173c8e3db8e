"""Chooses the verdicts that a report covers, corrects them by people's labels, and weighs them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from operator import and_
from typing import NamedTuple

from otel_trajeval.judge import STEPS_LOST, has_lost_steps
from otel_trajeval.model import FailureStep, Verdict
from otel_trajeval.store.answers import has_answer, with_answer
from otel_trajeval.store.labels import Label
from otel_trajeval.store.queries import Entry, RunKey, by_run, highest_revision
from otel_trajeval.util.table import Table, attribute, column, where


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
) -> Sequence[WeightedVerdict]:
    """Each run once, with the newest verdict of its highest revision that the filter admits.

    If no model answered in that one, it is joined to the newest in which one did.
    `labels`, as `stored_labels` gives them, override the judge.
    """
    return Candidates(entries, labels).select(wanted)


class Candidates:
    """Every verdict that some filter could choose for its run. One set of them serves any number of filters."""

    def __init__(self, entries: Iterable[Entry], labels: Mapping[RunKey, Label] | None = None) -> None:
        rows: list[WeightedVerdict] = []
        self._rivals: list[list[tuple[int, int, int]]] = []
        """For each run that has several rows, from the best: the row, and the two that a filter must admit for it."""
        for revisions in by_run(entries):
            if len(revisions) == 1:
                rows.append(_candidate(revisions[0], revisions, labels))
                continue
            # The revision is chosen first, or a filter that the highest does not pass would bring back a lower one.
            ranked = list(enumerate(_newest_first(highest_revision(revisions)), len(rows)))
            rows += [_candidate(entry, revisions, labels) for _, entry in ranked]
            self._rivals.append(rivals := [])
            for rank, (row, entry) in enumerate(ranked, 1):
                for other, older in () if has_answer(entry.verdict) else ranked[rank:]:
                    if has_answer(older.verdict) and older.key == entry.key:
                        rivals.append((len(rows), row, other))
                        joined = entry._replace(verdict=with_answer(entry.verdict, older.verdict))
                        rows.append(_candidate(joined, revisions, labels))
                rivals.append((row, row, row))
        self._rows = Table(rows)

    def select(self, wanted: Filter) -> Sequence[WeightedVerdict]:
        """Choose as `select` does. The results of all filters share the columns that reports read from them."""
        chosen = [True] * len(self._rows)
        for passed in _tested(self._rows, wanted):
            chosen = list(map(and_, chosen, passed))
        for rivals in self._rivals:
            best = next((row for row, one, other in rivals if chosen[one] and chosen[other]), None)
            for row, _, _ in rivals:
                chosen[row] = row == best
        runs = _weigh_samples(where(self._rows, chosen))
        # The category is tested last, since a run weighs the same whichever category is asked for.
        if wanted.category:
            return where(runs, [wanted.category in found for found in column(runs, categories_of)])
        return runs


def _candidate(entry: Entry, revisions: Sequence[Entry], labels: Mapping[RunKey, Label] | None) -> WeightedVerdict:
    label = labels.get(entry.key) if labels else None
    verdict = _corrected(entry.verdict, label) if label else entry.verdict
    superseded = [other for other in revisions if other.key != entry.key] if len(revisions) > 1 else ()
    return WeightedVerdict(verdict, float(verdict.outcome != "not_evaluated"), entry, superseded, label)


def _tested(runs: Sequence[WeightedVerdict], wanted: Filter) -> Iterator[list[bool]]:
    """Yield, for each condition of a filter but the category, whether each run meets it."""
    if wanted.since_ns is not None:
        yield [at >= wanted.since_ns for at in column(runs, _time_ns)]
    if wanted.until_ns is not None:
        yield [at < wanted.until_ns for at in column(runs, _time_ns)]
    for name in ("service", "agent", "version"):
        if (value := getattr(wanted, name)) is not None:
            yield [each == value for each in attribute(runs, f"verdict.{name}")]
    if wanted.judge is not None:
        yield [wanted.judge in names for names in column(runs, _judge_names)]
    if wanted.other_than is not None:
        yield [wanted.other_than not in names for names in column(runs, _judge_names)]


def _time_ns(run: WeightedVerdict) -> int:
    return run.verdict.start_ns or run.entry.stored_ns


def _judge_names(run: WeightedVerdict) -> tuple[str | None, ...]:
    return run.verdict.judge.name, run.verdict.fingerprints.get("evaluation")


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
    return any(run.weight or run.verdict.outcome != "not_evaluated" for run in runs if run.weight != 1)


def categories_of(run: WeightedVerdict) -> tuple[str, ...]:
    """The categories by which a filter finds a run: its root cause's, and `policy_violation` if it broke any rule."""
    if not (run.failed or run.verdict.violations):
        return ()
    named = run.category, "policy_violation" if run.verdict.violations else None
    return tuple(dict.fromkeys(filter(None, named)))


def _newest_first(entries: Sequence[Entry]) -> list[Entry]:
    """Order one run's entries. Of a verdict that is both stored and printed, the stored copy has the trajectory."""
    stored = {entry.verdict.fingerprints.get("evaluation") for entry in entries if entry.row is not None}

    def rank(entry: Entry) -> tuple[bool, int, bool]:
        verdict = entry.verdict
        is_best_copy = entry.row is not None or verdict.fingerprints.get("evaluation") not in stored
        # In one file of verdicts, runs that differ only in a redacted value look like one run.
        return is_best_copy, entry.stored_ns, bool(verdict.redactions and verdict.violations)

    return sorted(entries, key=rank)[::-1]


def weighed(runs: Sequence[WeightedVerdict], counts: Callable[[Verdict], bool]) -> list[WeightedVerdict]:
    """Weigh runs again, so that one that `counts` refuses weighs nothing."""
    return _weigh_samples([run._replace(weight=float(counts(run.verdict))) for run in runs])


def _weigh_samples(runs: list[WeightedVerdict]) -> list[WeightedVerdict]:
    """Among runs that had the same chance of being judged, let those that were judged stand for all. This is in place.

    The weight is the inverse of the share actually drawn, which is the sample rate without the luck of the draw.
    """
    strata, stratum_of = defaultdict(list), column(runs, _stratum)
    for place in compress(count(), stratum_of):
        if runs[place].weight:
            strata[stratum_of[place]].append(place)
    for places in strata.values():
        judged = {place for place in places if runs[place].verdict.judge.status == "ok"}
        for place in places if judged else ():
            runs[place] = runs[place]._replace(weight=len(places) / len(judged) if place in judged else 0.0)
    return runs


def _stratum(run: WeightedVerdict) -> tuple[object, ...] | None:
    verdict = run.verdict
    # A violation fails a run whether or not it was drawn, so such a run always counts for itself.
    if verdict.judge.sample_rate >= 1 or verdict.violations:
        return None
    return verdict.judge.sample_rate, verdict.judge.name, verdict.service, verdict.version
