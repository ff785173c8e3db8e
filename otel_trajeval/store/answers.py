"""Keeps a model's answer on a run that was judged again without one, because the call failed or none was made."""

from dataclasses import replace

from otel_trajeval.judge import STEPS_LOST, has_lost_steps, restated
from otel_trajeval.model import Layers, Verdict


def has_answer(verdict: Verdict) -> bool:
    """Whether a model decided on the run. What a first look blamed counts even where the second failed."""
    if verdict.judge.name == "offline":
        return False
    is_decided = verdict.judge.status == "ok" and not verdict.needed_steps
    return is_decided or any(step.source == "judge" for step in verdict.failure_steps)


def with_answer(verdict: Verdict, answered: Verdict) -> Verdict:
    """Join what a verdict's policy found to an earlier answer on the same run, ranking the steps as `decide` does."""
    if _checks(verdict) == _checks(answered):
        return answered
    broken = {step.step_id: step for step in verdict.failure_steps if step.source == "policy"}
    judged = [step for step in answered.failure_steps if step.source == "judge"]
    if not judged and verdict.fingerprints.get("rules") != answered.fingerprints.get("rules"):
        # The model overruled the detectors only under the rule profile of that time.
        judged = [step for step in verdict.failure_steps if step.source == "offline"]
    leads = bool(judged) and all(judged[0].step_id < step_id for step_id in broken)
    steps = [*judged[:leads], *broken.values(), *(step for step in judged[leads:] if step.step_id not in broken)]
    for rank, step in enumerate(steps):
        if (step.role == "root_cause") != (rank == 0):
            steps[rank] = replace(step, role="contender" if rank else "root_cause")
    gap, root_cause = f" {STEPS_LOST}" * has_lost_steps(answered), None
    if steps:
        reason = f"Step {steps[0].step_id}: {steps[0].explanation}"
        is_same_root = leads and answered.failure_steps[:1] == (judged[0],)
        root_cause = answered.root_cause if is_same_root else steps[0].explanation
    elif verdict.violations:
        reason = verdict.violations[0].explanation
    elif answered.outcome == "fail":
        # A violation that is now gone took the place of whatever the model said of that step.
        return verdict
    else:
        reason = "The judge found no failure."
    new, old = verdict.layers, answered.layers
    outcome = old.outcome if new.outcome == "unknown" and not verdict.unchecked else new.outcome
    process = "fail" if judged else new.process if verdict.unchecked or verdict.violations else old.process
    joined = replace(
        answered,
        outcome="fail" if steps or verdict.violations else "not_evaluated" if gap else "pass",
        reason=reason + gap,
        root_cause=root_cause,
        failure_steps=tuple(steps),
        layers=Layers(outcome, process, new.safety, new.efficiency),
        review_reasons=tuple(dict.fromkeys((*answered.review_reasons, *verdict.review_reasons))),
        tool_errors=tuple(dict.fromkeys((*verdict.tool_errors, *answered.tool_errors))),
        violations=verdict.violations,
        unchecked=verdict.unchecked,
        state_diff=verdict.state_diff,
        efficiency=verdict.efficiency,
        policy_rules=verdict.policy_rules,
        fingerprints={**answered.fingerprints, **verdict.fingerprints},
    )
    return restated(joined)


def _checks(verdict: Verdict) -> object:
    return verdict.fingerprints.get("policy"), verdict.fingerprints.get("rules"), verdict.violations, verdict.unchecked
