"""From a trajectory to its verdict.

`prepare` checks the policy, runs the offline judge, redacts the run and builds a prompt. The caller may then ask a
model, give its reply to `read`, and ask once more if `second_look` has a prompt. `conclude` weighs what was found. No
stage uses the network, a clock or the store, so each may run on any thread or in any process.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from otel_trajeval.detectors import check_detector_names, judge_offline
from otel_trajeval.judge import (
    Findings,
    Judgement,
    Prompt,
    Rubric,
    build_prompt,
    check_rubric_fits,
    decide,
    is_sampled,
    load_rubric,
    read_reply,
    sample_rate,
)
from otel_trajeval.model import (
    Compliance,
    FailureStep,
    JudgeRun,
    JudgeStatus,
    OfflineFindings,
    Trajectory,
    Verdict,
    content_fingerprint,
    fingerprints_of,
)
from otel_trajeval.policy import Policy, PolicySource, check, load_policy
from otel_trajeval.privacy import Redactor
from otel_trajeval.serialize import Serialized, Stages, serialize, whole_size
from otel_trajeval.settings import Settings
from otel_trajeval.signals import MinedOn, Profile, Rule, find_hints, load_profile, mark
from otel_trajeval.util.json import fingerprint

FIRST_LOOK_BUDGET = 12_000
"""The most characters of a run in the first call, where a second may follow."""
_EXPECTED_UNREAD = "What was expected was not checked, since that needs a model."


@dataclass(frozen=True, slots=True)
class PreparedRun:
    """A run that has been checked and redacted, and is ready for the judge. It can be pickled."""

    trajectory: Trajectory
    compliance: Compliance
    offline: OfflineFindings
    judge: JudgeRun
    """The verdict's record of the judge if no model is asked."""
    fingerprints: Mapping[str, str]
    policy_rules: tuple[str, ...] | None = None
    """The names of the policy's rules, by which `compare` notices one that was dropped."""
    serialized: Serialized | None = None
    prompt: Prompt | None = None
    """It is None when no model call is wanted."""
    revision: int = 1
    judgement: Judgement | None = None
    """What the model said about an earlier revision. It stands unless the model is asked again."""
    carried_steps: tuple[FailureStep, ...] = ()
    """The steps that an earlier revision blamed, when their spans are no longer in memory."""


def prepare(
    trajectory: Trajectory, config: "PipelineConfig", amend: Callable[[Compliance], Compliance] | None = None
) -> PreparedRun:
    """Run the checks and build the prompt. This is the CPU-bound part of an evaluation.

    The checks see true values, and all that is returned is redacted. `amend` can add to the policy's findings first.
    """
    settings = config.settings
    marked = mark(trajectory, config.profile, config.policy.effect_of)
    compliance = check(marked, config.policy, prices=settings.prices)
    if amend:
        compliance = amend(compliance)
    offline = judge_offline(marked, max_steps=settings.max_failure_steps, disabled=settings.disabled_detectors)

    redaction = config.redactor.redact(marked)
    redacted, compliance, offline = redaction.trajectory, redaction.apply(compliance), redaction.apply(offline)

    judge = _judge_plan(redacted, settings, suspicious=offline.suspicious or bool(compliance.violations))
    fingerprints = {**fingerprints_of(redacted), **config.fingerprints, "run": content_fingerprint(redacted)}
    rules = config.policy.document.rule_names(trajectory.case_id)
    prepared = PreparedRun(redacted, compliance, offline, judge, fingerprints, rules)
    return with_prompt(prepared, config) if settings.uses_model and judge.status == "ok" else prepared


def with_prompt(prepared: PreparedRun, config: "PipelineConfig") -> PreparedRun:
    """Build the prompt of the judge's first call."""
    return _with_prompt(prepared, config, FIRST_LOOK_BUDGET if config.settings.second_look else config.settings.budget)


def second_look(prepared: PreparedRun, first: Judgement, config: "PipelineConfig") -> PreparedRun | None:
    """Build the prompt of a second call, or return None if none is wanted or it could show nothing more.

    A judge that named steps gets the short text with those whole. One that was only unsure gets twice the text, with
    the steps that it blamed whole. It is not shown its first reply, which it would tend to repeat.
    """
    settings, shown = config.settings, prepared.serialized
    if not (settings.second_look and shown and shown.cut and (first.needed_steps or first.confidence == "low")):
        return None
    whole = shown.cut & set(first.needed_steps or (step.step_id for step in first.failure_steps))
    budget = FIRST_LOOK_BUDGET * (1 if first.needed_steps else 2) + whole_size(prepared.trajectory, whole)
    again = _with_prompt(prepared, config, budget, whole)
    return None if again.prompt == prepared.prompt else again


def _with_prompt(
    prepared: PreparedRun, config: "PipelineConfig", budget: int, whole: Set[int] = frozenset()
) -> PreparedRun:
    """Fit the run into the budget, keeping what the violations quote, and build the judge's prompt around it."""
    run, settings = prepared.trajectory, config.settings
    hints = find_hints(run) if config.stages.hints else ()
    quotes: dict[int, list[str]] = defaultdict(list)
    for violation in prepared.compliance.violations:
        for step_id in violation.step_ids[:1]:
            quotes[step_id].append(violation.evidence)
    budget = min(budget, settings.budget)
    serialized = serialize(run, budget=budget, stages=config.stages, hints=hints, keep=quotes, whole=whole)
    prompt = build_prompt(
        serialized.text,
        config.rubric,
        max_steps=settings.max_failure_steps,
        warnings=run.warnings,
        compliance=prepared.compliance,
        hints=hints,
        has_stated_goal=bool(run.expected or run.feedback),
    )
    return replace(prepared, serialized=serialized, prompt=prompt)


def read(reply: str, prepared: PreparedRun, config: "PipelineConfig") -> Judgement:
    """Parse the model's reply, and check its steps and quotes against the run. Raises JudgeError if it is unusable."""
    assert prepared.serialized is not None
    max_steps = config.settings.max_failure_steps
    return read_reply(reply, prepared.trajectory, prepared.serialized, config.rubric, max_steps=max_steps)


def conclude(prepared: PreparedRun, config: "PipelineConfig", judgement: Judgement | None, judge: JudgeRun) -> Verdict:
    """Weigh the policy's findings with the model's judgement, or with the offline judge's if there is none."""
    run = prepared.trajectory
    is_unread = run.expected and not config.settings.uses_model
    blank = Verdict(
        trajectory_id=run.id,
        outcome="not_evaluated",
        coverage=run.coverage,
        scores=dict.fromkeys(config.rubric.dimensions),
        warnings=(*run.warnings, _EXPECTED_UNREAD) if is_unread else run.warnings,
        redactions=run.redactions or {},
        fingerprints=prepared.fingerprints,
        trace_id=run.trace_id,
        conversation_id=run.conversation_id,
        service=run.service,
        agent=run.agent,
        version=run.version,
        case_id=run.case_id,
        case_version=run.attributes.get("trajeval.case.version"),
        start_ns=run.start_ns,
        revision=prepared.revision,
        policy_rules=prepared.policy_rules,
    )
    judgement, offline, carried = judgement or prepared.judgement, prepared.offline, prepared.carried_steps
    if carried and judgement:
        judgement = replace(judgement, failure_steps=_merged(carried, judgement.failure_steps))
    elif carried:
        offline = replace(offline, failure_steps=_merged(carried, offline.failure_steps))
    judge = replace(judge, sample_rate=prepared.judge.sample_rate)
    # A stored run that is judged again without a policy keeps the findings and the fingerprint of its last one.
    has_policy = config.policy.is_given or prepared.fingerprints.get("policy") not in (None, config.policy.fingerprint)
    found = Findings(run, prepared.compliance, offline, judgement, judge, has_policy)
    return decide(found, blank, max_steps=config.settings.max_failure_steps)


def _judge_plan(trajectory: Trajectory, settings: Settings, *, suspicious: bool) -> JudgeRun:
    """Decide whether the run is to be judged. If it is not, the status says why."""
    rate = sample_rate(settings, trajectory, suspicious=suspicious) if settings.uses_model else 1.0
    status: JudgeStatus = "ok"
    if trajectory.coverage == "structure_only" or not any(step.input or step.output for step in trajectory.steps):
        status = "no_content"
    elif not is_sampled(trajectory.id, rate):
        status = "not_sampled"
    return JudgeRun(settings.judge, status, sample_rate=rate)


def _merged(first: Sequence[FailureStep], rest: Sequence[FailureStep]) -> tuple[FailureStep, ...]:
    blamed = {step.step_id for step in first}
    return (*first, *(step for step in rest if step.step_id not in blamed))


@dataclass(frozen=True, eq=False)
class PipelineConfig:
    """The settings and the files that they name, loaded and checked once, at start-up."""

    settings: Settings
    profile: Profile
    policy: Policy
    rubric: Rubric
    redactor: Redactor
    stages: Stages
    fingerprints: Mapping[str, str]
    """One for each file, and under `evaluation` one for all that can change a verdict."""

    @classmethod
    def load(cls, settings: Settings, stages: Stages | None = None) -> "PipelineConfig":
        """Load the files, or take them from the snapshot in use. Raises ConfigError for a bad one."""
        check_detector_names(settings.disabled_detectors)
        stages = stages or Stages()
        snapshot = _snapshot_in_use.get() or Snapshot()
        profile = snapshot.profile(settings.rules)
        policy = snapshot.policy(settings.policy)
        rubric = snapshot.rubric(settings.rubric)
        check_rubric_fits(rubric, settings.judge, settings.rubric)
        prints = {"rules": profile.fingerprint, "policy": policy.fingerprint}
        shaping = settings.model_dump(include={"judge", "max_failure_steps"})
        if settings.disabled_detectors:
            shaping["disabled_detectors"] = sorted(settings.disabled_detectors)
        if settings.uses_model:
            prints["rubric"] = fingerprint(rubric.model_dump())
            shaping |= settings.model_dump(include={"budget", "sampling", "sample_share"}) | {"stages": stages}
            shaping |= settings.model_dump(include={"second_look", "judge_effort"})
            if settings.judge_url:
                shaping["judge_url"] = settings.judge_url  # One name may be another model on another server.
        prints["evaluation"] = fingerprint([prints, shaping])
        return cls(settings, profile, policy, rubric, Redactor(settings), stages, prints)


class PipelineConfigs:
    """One configuration for each service that has settings of its own, and one for the rest."""

    def __init__(self, settings: Settings, stages: Stages | None = None) -> None:
        self._by_service = {
            service: PipelineConfig.load(settings.for_service(service), stages)
            for service in (None, *settings.services)
        }

    def of(self, service: str | None) -> PipelineConfig:
        return self._by_service.get(service) or self._by_service[None]

    def all(self) -> list[PipelineConfig]:
        return list(self._by_service.values())


@dataclass(eq=False, repr=False)
class Snapshot:
    """The policies, profiles and rubrics as they were first loaded, so that a later worker uses the same.

    A `PipelineConfig` that is loaded inside `with snapshot.in_use()` takes the files that are here, and adds the rest.
    It can be pickled. It holds any signing key, so it goes through a pipe and never to disk.
    """

    _policy_sources: dict[Path, PolicySource] = field(default_factory=dict)
    _rules: dict[str | None, tuple[tuple[Rule, ...], MinedOn | None]] = field(default_factory=dict)
    _rubrics: dict[Path | None, Rubric] = field(default_factory=dict)
    _policies: dict[Path, Policy] = field(default_factory=dict)
    _profiles: dict[str | None, Profile] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._policy_sources, self._rules, self._rubrics)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _snapshot_in_use.set(self)
        try:
            yield
        finally:
            _snapshot_in_use.reset(token)

    @property
    def has_python_checks(self) -> bool:
        return any(policy.functions for policy in self._policies.values())

    @property
    def needs_approvals(self) -> bool:
        return any(rules.approval for policy in self._policies.values() for rules in policy.document.tools.values())

    def policy(self, path: Path | None) -> Policy:
        if path is None:
            return load_policy(None)
        if path not in self._policies:
            self._policy_sources[path] = self._policy_sources.get(path) or PolicySource.read(path)
            self._policies[path] = self._policy_sources[path].build()
        return self._policies[path]

    def profile(self, spec: str | None) -> Profile:
        if spec not in self._profiles:
            profile = Profile(*self._rules[spec]) if spec in self._rules else load_profile(spec)
            self._profiles[spec], self._rules[spec] = profile, (profile.rules, profile.mined_on)
        return self._profiles[spec]

    def rubric(self, path: Path | None) -> Rubric:
        if path not in self._rubrics:
            self._rubrics[path] = load_rubric(path)
        return self._rubrics[path]


_snapshot_in_use: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)
