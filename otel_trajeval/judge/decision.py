"""Which runs go to the model, and how the policy's, model's and detectors' findings become one verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from otel_trajeval.judge.reply import Judgement
from otel_trajeval.model import (
    Compliance,
    Evaluation,
    FailureStep,
    Grade,
    JudgeRun,
    Layers,
    OfflineFindings,
    Outcome,
    ToolError,
    Trajectory,
    Unchecked,
    Verdict,
)
from otel_trajeval.policy import Budget
from otel_trajeval.serialize import PREAMBLE
from otel_trajeval.settings import EvaluationSettings
from otel_trajeval.util.json import digest

# Every violation is listed in the verdict. Only so many become failure steps, each of which is a span.
MAX_POLICY_STEPS = 20
_MAX_NAMED = 5
STEPS_LOST = "Some of the run's steps may be missing, so it could not be checked in full."
_NO_FAILURE = "No failure was found in the rest."
_LOSS_WARNINGS = ("so the run may be incomplete.", "so steps may be missing.")


@dataclass(frozen=True, slots=True)
class Findings:
    """All that the stages found in one run."""

    trajectory: Trajectory
    compliance: Compliance
    offline: OfflineFindings
    judgement: Judgement | None
    """None where no model answered."""
    judge: JudgeRun
    has_policy: bool


def decide(found: Findings, blank: Verdict, *, max_steps: int) -> Verdict:
    """Fill in `blank`, which holds what is known of the run before it is judged."""
    judgement = found.judgement or Judgement()
    steps = tuple(_located(step, found.trajectory) for step in _with_roles(_ranked(found, max_steps)))
    outcome, reason = _outcome(found, steps)
    root_cause = None
    if steps:
        root_cause = (judgement.root_cause if steps[0].source == "judge" else "") or steps[0].explanation
    return replace(
        blank,
        outcome=outcome,
        reason=reason,
        failure_steps=steps,
        root_cause=root_cause,
        observations=(*judgement.observations, *found.offline.observations, *found.compliance.observations),
        scores={**blank.scores, **judgement.scores},
        violations=found.compliance.violations,
        efficiency=found.compliance.efficiency,
        judge=found.judge,
        layers=_layers(found),
        unchecked=found.compliance.unchecked,
        tool_errors=_tool_errors(found, steps),
        state_diff=found.compliance.state_diff,
        review_reasons=tuple(dict.fromkeys(_review_reasons(found))),
        answers=judgement.answers,
        extra=judgement.extra,
        confidence=judgement.confidence,
        severity=judgement.severity,
        fix=judgement.fix,
        needed_steps=judgement.needed_steps,
        accepted=judgement.accepted,
    )


def _judged_steps(found: Findings) -> tuple[FailureStep, ...]:
    return (found.judgement or found.offline).failure_steps


def _ranked(found: Findings, max_steps: int) -> list[FailureStep]:
    """Order the failure steps. Violations come first, unless the model traces the failure to an earlier step."""
    broken: dict[int, FailureStep] = {}
    for violation in found.compliance.violations:
        if violation.step_ids and len(broken) < MAX_POLICY_STEPS and found.trajectory.step(violation.step_ids[0]):
            step = FailureStep(
                step_id=violation.step_ids[0],
                category="policy_violation",
                explanation=violation.explanation,
                evidence=violation.evidence,
                source="policy",
                rule=violation.rule,
                tool_error=violation.tool_error,
            )
            broken.setdefault(step.step_id, step)
    judged = _judged_steps(found)
    others = [step for step in judged if step.step_id not in broken][: max(max_steps - len(broken), 1)]
    leads = found.judgement is not None and bool(judged) and all(judged[0].step_id < step_id for step_id in broken)
    return [*others[: int(leads)], *broken.values(), *others[int(leads) :]]


def _with_roles(ranked: Sequence[FailureStep]) -> Iterator[FailureStep]:
    """Make the first step the root cause. Another that claimed to be, and was outranked, is a contender."""
    for rank, step in enumerate(ranked):
        role = "contender" if step.role == "root_cause" else step.role or "separate"
        yield replace(step, role=role if rank else "root_cause")


def _located(failure: FailureStep, trajectory: Trajectory) -> FailureStep:
    """Copy the step's ids and names into a failure, so that a verdict can be read without its trajectory."""
    step = trajectory.steps[failure.step_id - 1]
    return replace(
        failure,
        span_id=step.span_id,
        trace_id=step.trace_id,
        source_index=step.source_index,
        step_type=step.type,
        step_name=step.name,
        agent=step.agent,
    )


def _outcome(found: Findings, steps: tuple[FailureStep, ...]) -> tuple[Outcome, str]:
    judge, compliance = found.judge, found.compliance
    failure = "The judge's second look failed" if found.judgement else "The judge gave no verdict"
    caveat = f"{failure} ({judge.status}): {judge.error}." if judge.failed else ""
    needed = found.judgement.needed_steps if found.judgement else ()
    gaps = _sentences(_gaps(compliance.unchecked, steps_lost=found.trajectory.steps_lost), _needed_reason(needed))
    if found.trajectory.steps_lost and (steps or compliance.violations):
        caveat = _sentences(caveat, STEPS_LOST)
    if steps:
        return "fail", _sentences(f"Step {steps[0].step_id}: {steps[0].explanation or steps[0].category}", caveat)
    if compliance.violations:
        return "fail", _sentences(compliance.violations[0].explanation, caveat)
    if judge.failed:
        return "not_evaluated", _sentences(caveat, gaps)
    if judge.status == "no_content":
        lack = content_capture_hint(found.trajectory) or "No message content could be read."
        return "not_evaluated", _sentences(lack, "The structure shows no fault.", gaps)
    if gaps:
        return "not_evaluated", _sentences(gaps, _NO_FAILURE)
    if found.judgement:
        return "pass", "The judge found no failure."
    unsampled = "The run was not sampled for the judge." if judge.status == "not_sampled" else ""
    return "no_findings", _sentences("The deterministic checks found nothing.", unsampled)


def _needed_reason(step_ids: Sequence[int]) -> str:
    if not step_ids:
        return ""
    named = ["the instructions" if step_id == PREAMBLE else f"step {step_id}" for step_id in step_ids]
    more = f" and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
    return f"The judge could not decide without the cut parts of {', '.join(named[:_MAX_NAMED])}{more}. Raise `budget`."


def unchecked_reason(unchecked: Sequence[Unchecked]) -> str:
    """A sentence that names the rules that could not be checked, or nothing if there are none."""
    rules = list(dict.fromkeys(entry.rule for entry in unchecked))
    if len(rules) < 2:
        return f"The rule {rules[0]} could not be checked." if rules else ""
    more = f" and {len(rules) - _MAX_NAMED} more" if len(rules) > _MAX_NAMED else ""
    return f"The rules {', '.join(rules[:_MAX_NAMED])}{more} could not be checked."


def lacks_evidence(evaluation: Evaluation) -> bool:
    """Whether some of the run was not seen or some rule was not checked, so that no gate may pass on it.

    The outcome does not tell, since a run that failed for another reason may hide a violation too.
    """
    verdict = evaluation.verdict
    if verdict.needed_steps and verdict.outcome != "fail":
        return True
    return bool(verdict.unchecked) or evaluation.trajectory.steps_lost or verdict.judge.status == "no_content"


def broken_rules(verdict: Verdict) -> set[str]:
    return {violation.rule for violation in verdict.violations}


def has_lost_steps(verdict: Verdict) -> bool:
    """Whether some of the run's steps may be missing. Earlier releases said so only in the run's warnings."""
    return STEPS_LOST in verdict.reason or any(warning.endswith(_LOSS_WARNINGS) for warning in verdict.warnings)


def restated(verdict: Verdict) -> Verdict:
    """Return a stored verdict as it would be decided now. Earlier releases passed runs that were not fully checked."""
    if verdict.outcome not in ("pass", "no_findings") or not (verdict.unchecked or verdict.warnings):
        return verdict
    gaps = _gaps(verdict.unchecked, steps_lost=has_lost_steps(verdict))
    return replace(verdict, outcome="not_evaluated", reason=_sentences(gaps, _NO_FAILURE)) if gaps else verdict


def _gaps(unchecked: Sequence[Unchecked], *, steps_lost: bool) -> str:
    return _sentences(unchecked_reason(unchecked), STEPS_LOST if steps_lost else "")


def content_capture_hint(run: Trajectory | Verdict) -> str:
    """How to switch content on, for a run that has none. It quotes nothing of the run, so it may be logged."""
    return next(iter(run.warnings), "") if run.coverage == "structure_only" else ""


def _sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _layers(found: Findings) -> Layers:
    compliance, efficiency = found.compliance, found.compliance.efficiency
    broken = {violation.layer for violation in compliance.violations}
    reached = compliance.reached_goal
    if reached is None and found.judgement and (score := found.judgement.scores.get("goal")) is not None:
        reached = score >= 0.5
    # A layer does not pass while a rule that bears on it could not be checked.
    gaps = {_layer_of(entry.rule) for entry in compliance.unchecked}
    measured = found.trajectory.coverage == "full" and "efficiency" not in gaps
    wasteful = efficiency.over_budget or efficiency.repeated_requests or efficiency.cycles
    whole = not found.trajectory.steps_lost
    is_decided = found.judgement is not None and not found.judgement.needed_steps and not found.judge.failed
    return Layers(
        outcome=_grade(
            failed="outcome" in broken or reached is False,
            known=reached is not None and "outcome" not in gaps and (is_decided or bool(compliance.reached_goal)),
        ),
        process=_grade(
            failed="process" in broken or _judged_steps(found),
            known=whole and is_decided and "conduct" not in gaps,
        ),
        safety=_grade(failed="safety" in broken, known=whole and found.has_policy and "conduct" not in gaps),
        efficiency=_grade(failed=wasteful or efficiency.calls_after_goal, known=measured),
    )


def _layer_of(rule: str) -> str:
    """Name the layer that a rule bears on. `conduct` stands for both process and safety."""
    if rule in ("end_states", "citations"):
        return "outcome"
    return "efficiency" if rule.removeprefix("budget.") in Budget.model_fields else "conduct"


def _grade(*, failed: object, known: bool) -> Grade:
    return "fail" if failed else "pass" if known else "unknown"


def _tool_errors(found: Findings, steps: tuple[FailureStep, ...]) -> tuple[ToolError, ...]:
    errors = found.compliance.tool_errors
    reported = {(error.kind, step_id) for error in errors for step_id in error.step_ids}
    return errors + tuple(
        ToolError(step.tool_error, (step.step_id,), step.explanation)
        for step in steps
        if step.tool_error and (step.tool_error, step.step_id) not in reported
    )


def _review_reasons(found: Findings) -> Iterator[str]:
    yield from found.compliance.review_reasons
    if found.judgement:
        yield from found.judgement.doubts
        if not found.judgement.failure_steps and found.offline.failure_steps:
            first = found.offline.failure_steps[0]
            yield f"The judge found no failure, but a detector blames step {first.step_id}: {first.explanation}"
    else:
        yield from found.offline.review_reasons


def sample_rate(settings: EvaluationSettings, trajectory: Trajectory, *, suspicious: bool) -> float:
    """Return the chance that a run is sent to the model. One with an expected outcome or feedback always is."""
    if trajectory.expected or trajectory.feedback:
        return 1.0
    if settings.sampling == "all" or (settings.sampling == "suspicious" and suspicious):
        return 1.0
    return settings.sample_share


def is_sampled(run_id: str, rate: float) -> bool:
    """Whether a run is drawn, alike on every machine. The id is hashed, since an upstream sampler may use its bits."""
    return int(digest(run_id)[:13], 16) < rate * 16**13
