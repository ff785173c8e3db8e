"""What is written back: a verdict as named scores on its run and on each blamed span, in no vendor's form."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from otel_trajeval.annotate import attribute_text, markers
from otel_trajeval.model import Evaluation, FailureStep, Span, Step, Verdict
from otel_trajeval.model import span as names
from otel_trajeval.util.json import digest

PREFIX = "trajeval."
"""The name of each of our scores starts with this, so that none is taken for a person's."""
FAILURE = "trajeval.failure"
OFFLINE = "offline"


@dataclass(frozen=True, slots=True)
class Score:
    """One named result. It has a label or a value. A run has one of each name on each span."""

    name: str
    trace_id: str
    span_id: str | None
    """The blamed span, or None for a score on the whole run."""
    label: str | None = None
    value: float | None = None
    explanation: str = ""


@dataclass(frozen=True, slots=True)
class WriteBack:
    """All that is written about one run. Its text comes from the verdict, and so is redacted."""

    run_id: str
    """The same in each revision. One trace may hold several runs."""
    trace_id: str
    root_span_id: str
    scores: tuple[Score, ...]
    """The outcome comes first."""
    metadata: Mapping[str, str]
    """The run's id and what the verdict rests on, to be kept with each score. `gives_way_to` reads it."""
    has_policy: bool
    trace_ids: tuple[str, ...]
    """All the run's traces. An earlier revision may have blamed any span in them."""
    markers: tuple[Span, ...]
    """The verdict as marker spans, for a backend that has no scores."""

    @property
    def by_model(self) -> bool:
        return self.metadata["judge"] != OFFLINE

    def gives_way_to(self, held: Mapping[str, object]) -> bool:
        """Whether the verdict that a backend holds must stay, because this one knows less. `held` is its metadata.

        Only a policy that could check the rule takes back a violation. Without a model's answer, a verdict replaces a
        model's only if the run has grown or a policy now finds other violations.
        """
        own = self.metadata
        cleared = _rules(held.get("violated")) - _rules(own.get("violated"))
        if cleared and (not self.has_policy or cleared & _rules(own.get("unchecked"))):
            return True
        has_grown = int(own["steps"]) > int(str(held.get("steps", own["steps"])))
        policy_differs = self.has_policy and held.get("violated") != own.get("violated")
        return held.get("judge", OFFLINE) != OFFLINE and not (self.by_model or has_grown or policy_differs)

    @property
    def key(self) -> str:
        """A name for this run's scores that is the same in each revision."""
        return f"trajeval-{digest(self.run_id)[:16]}"

    def id_of(self, score: Score) -> str:
        """Return a name for one score that is the same in each revision."""
        return f"trajeval-{digest(ascii((self.run_id, score.trace_id, score.span_id, score.name)))[:32]}"


def as_write_back(evaluation: Evaluation, spans: Sequence[Span] = ()) -> WriteBack | None:
    """State a verdict as scores. A run that came from no trace gives None.

    Without the run's `spans`, the markers have no times or resource, and so only the scores are of use.
    """
    verdict = evaluation.verdict
    spans = spans or _named_spans(evaluation)
    placed = tuple(markers(evaluation.trajectory, verdict, spans))
    if not placed:
        return None
    summary, *blames = placed
    blamed: defaultdict[tuple[str, str | None], list[FailureStep]] = defaultdict(list)
    for marker, failure in zip(blames, verdict.failure_steps, strict=True):
        blamed[marker.trace_id, marker.parent_id].append(failure)
    on_spans = (Score(FAILURE, *place, found[0].category, None, _explained(found)) for place, found in blamed.items())
    return WriteBack(
        run_id=verdict.trajectory_id,
        trace_id=summary.trace_id,
        root_span_id=summary.parent_id or "",
        scores=(*_on_run(verdict, summary.trace_id), *on_spans),
        metadata=_metadata(evaluation),
        has_policy=bool(verdict.policy_rules),
        trace_ids=tuple(dict.fromkeys(span.trace_id for span in spans)),
        markers=placed,
    )


def _metadata(evaluation: Evaluation) -> dict[str, str]:
    verdict = evaluation.verdict
    facts = {
        "run": verdict.trajectory_id,
        "judge": verdict.judge.name if verdict.judge.status == "ok" else OFFLINE,
        "steps": str(len(evaluation.trajectory.steps)),
        "violated": ", ".join(sorted({violation.rule for violation in verdict.violations})),
        "unchecked": ", ".join(sorted({entry.rule for entry in verdict.unchecked})),
    }
    # Langfuse gives back only so much of a value.
    return {name: attribute_text(fact if name == "run" else fact[:150]) for name, fact in facts.items() if fact}


def _rules(listed: object) -> set[str]:
    return set(str(listed).split(", ")) if listed else set()


def _named_spans(evaluation: Evaluation) -> list[Span]:
    run = evaluation.trajectory
    if not run.trace_id:
        return []
    steps: list[FailureStep | Step] = [*evaluation.verdict.failure_steps, *run.steps]
    places = [(run.trace_id, run.root_span_id), *((step.trace_id or run.trace_id, step.span_id) for step in steps)]
    return [Span(trace_id, span_id) for trace_id, span_id in dict.fromkeys(places) if span_id]


def _on_run(verdict: Verdict, trace_id: str) -> Iterator[Score]:
    def score(name: str, label: str | None, value: float | None = None, explanation: str | None = None) -> Score:
        return Score(name, trace_id, None, label, value, attribute_text(explanation or ""))

    cause = verdict.root_cause or verdict.reason
    # The outcome has no number. A backend would show that in place of the word, and average what was not evaluated.
    yield score(names.OUTCOME, verdict.outcome, None, cause)
    if verdict.failure_steps:
        yield score(names.ROOT_CAUSE, verdict.failure_steps[0].category, None, cause)
    if verdict.fix:
        yield score(names.FIX, "suggested", None, verdict.fix)
    for dimension, value in verdict.scores.items():
        if value is not None:
            yield score(names.SCORE_PREFIX + dimension, None, value)


def _explained(failures: Sequence[FailureStep]) -> str:
    """Explain the findings on one span, the highest ranked first."""
    others = (f"Also {failure.category}: {failure.explanation}" for failure in failures[1:])
    return attribute_text(" ".join((failures[0].explanation, *others)))
