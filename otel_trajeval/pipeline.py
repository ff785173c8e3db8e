"""Trajectory to verdict. Both halves are pure, and the one model call goes between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from otel_trajeval.judge.call import Prompt
from otel_trajeval.judge.decision import Findings, decide
from otel_trajeval.judge.offline import judge_offline
from otel_trajeval.judge.prompt import build_prompt
from otel_trajeval.judge.reply import Judgement, read_reply
from otel_trajeval.judge.sampling import is_sampled, sample_rate
from otel_trajeval.model import Compliance, JudgeRun, JudgeStatus, OfflineFindings, Trajectory, Verdict
from otel_trajeval.model.fingerprints import content_fingerprint, fingerprints_of
from otel_trajeval.policy import check
from otel_trajeval.serialize import Serialized, serialize
from otel_trajeval.signals.hints import find_hints
from otel_trajeval.signals.status import mark
from otel_trajeval.toolkit import Toolkit


@dataclass(frozen=True, slots=True)
class Case:
    """A run made ready for the judge. Nothing in it holds a true secret."""

    trajectory: Trajectory
    compliance: Compliance
    offline: OfflineFindings
    judge: JudgeRun
    """The record of the judge as it stands if no model is asked."""
    fingerprints: Mapping[str, str]
    serialized: Serialized | None = None
    prompt: Prompt | None = None
    """None when no model call is wanted."""


def prepare(trajectory: Trajectory, toolkit: Toolkit, earlier: Sequence[Verdict] = ()) -> Case:
    """`earlier` holds the verdicts on a stored run, oldest first."""
    settings = toolkit.settings
    marked = mark(trajectory, toolkit.profile, toolkit.policy.effect_of)
    compliance = check(marked, toolkit.policy, prices=settings.prices)
    alike = [verdict for verdict in earlier if verdict.fingerprints.get("policy") == toolkit.policy.fingerprint]
    if alike and trajectory.redactions:
        compliance = _with_breaches_of(alike[-1], compliance)
    offline = judge_offline(marked, max_steps=settings.max_failure_steps)

    redaction = toolkit.redactor.redact(marked)
    redacted, compliance, offline = redaction.trajectory, redaction.apply(compliance), redaction.apply(offline)

    judge = _plan(redacted, toolkit, suspicious=offline.suspicious or bool(compliance.violations))
    fingerprints = {**fingerprints_of(redacted), **toolkit.fingerprints, "run": content_fingerprint(redacted)}
    case = Case(redacted, compliance, offline, judge, fingerprints)
    return with_prompt(case, toolkit) if settings.uses_model and judge.status == "ok" else case


def with_prompt(case: Case, toolkit: Toolkit) -> Case:
    hints = find_hints(case.trajectory) if toolkit.stages.hints else ()
    quotes: dict[int, list[str]] = defaultdict(list)
    for violation in case.compliance.violations:
        for step_id in violation.step_ids[:1]:
            quotes[step_id].append(violation.evidence)
    settings = toolkit.settings
    serialized = serialize(case.trajectory, budget=settings.budget, stages=toolkit.stages, hints=hints, keep=quotes)
    prompt = build_prompt(
        serialized.text,
        toolkit.rubric,
        max_steps=settings.max_failure_steps,
        warnings=case.trajectory.warnings,
        compliance=case.compliance,
        hints=hints,
    )
    return replace(case, serialized=serialized, prompt=prompt)


def read(reply: str, case: Case, toolkit: Toolkit) -> Judgement:
    """Raises JudgeError when the reply is of no use."""
    assert case.serialized is not None
    max_steps = toolkit.settings.max_failure_steps
    return read_reply(reply, case.trajectory, case.serialized, toolkit.rubric, max_steps=max_steps)


def conclude(case: Case, toolkit: Toolkit, judgement: Judgement | None, judge: JudgeRun) -> Verdict:
    run = case.trajectory
    blank = Verdict(
        trajectory_id=run.id,
        outcome="not_evaluated",
        coverage=run.coverage,
        scores=dict.fromkeys(toolkit.rubric.dimensions),
        warnings=run.warnings,
        redactions=run.redactions or {},
        fingerprints=case.fingerprints,
        trace_id=run.trace_id,
        conversation_id=run.conversation_id,
        service=run.service,
        agent=run.agent,
        version=run.version,
        case_id=run.case_id,
        case_version=run.attributes.get("trajeval.case.version"),
        start_ns=run.start_ns,
    )
    judge = replace(judge, sample_rate=case.judge.sample_rate)
    found = Findings(run, case.compliance, case.offline, judgement, judge, toolkit.policy.is_given)
    return decide(found, blank, max_steps=toolkit.settings.max_failure_steps)


def _with_breaches_of(earlier: Verdict, compliance: Compliance) -> Compliance:
    """The earlier check saw the true values, so what it found stands though redaction now hides it."""
    known = {(found.rule, found.step_ids[:1]) for found in earlier.violations}
    new = (found for found in compliance.violations if (found.rule, found.step_ids[:1]) not in known)
    return replace(
        compliance, violations=(*earlier.violations, *new), state_diff=earlier.state_diff or compliance.state_diff
    )


def _plan(trajectory: Trajectory, toolkit: Toolkit, *, suspicious: bool) -> JudgeRun:
    """Whether the run is to be judged, and if not, why not."""
    settings = toolkit.settings
    rate = sample_rate(settings, suspicious=suspicious) if settings.uses_model else 1.0
    status: JudgeStatus = "ok"
    if trajectory.coverage == "structure_only" or not any(step.input or step.output for step in trajectory.steps):
        status = "no_content"
    elif not is_sampled(trajectory.id, rate):
        status = "not_sampled"
    return JudgeRun(settings.judge, status, sample_rate=rate)
