"""The offline judge: runs every detector on a marked trajectory, then ranks the findings. It needs no model.

No detector blames a reply for being followed by a repeated instruction, for lacking the instruction's words or for
saying little that is new, since such replies are hardly nearer to labelled steps than others are. Nor does one blame a
skipped confirmation, or a refused write that another write made good, since successful runs often have both.
"""

from collections.abc import Collection, Iterable, Sequence

from otel_trajeval.detectors.base import Finding, Weight
from otel_trajeval.detectors.claims import false_claims, misreported_writes, objections
from otel_trajeval.detectors.endings import bad_endings
from otel_trajeval.detectors.errors import blocks, crashes, errors
from otel_trajeval.detectors.invention import made_up_data, unsourced_arguments, unsourced_figures
from otel_trajeval.detectors.repetition import echoes, loops, repeated_instructions, repeated_writes, stalls
from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.model import FailureStep, OfflineFindings, Trajectory

# Where two blame one step equally, the first here explains it.
DETECTORS = (
    unsourced_arguments,
    errors,
    crashes,
    blocks,
    false_claims,
    misreported_writes,
    unsourced_figures,
    made_up_data,
    objections,
    repeated_writes,
    loops,
    echoes,
    repeated_instructions,
    stalls,
    bad_endings,
)

NAMES = (
    *("crash", "unrecovered_error", "ignored_error", "failed_code", "blocked"),
    *("recovered_error", "bypassed_error", "reported_refusal", "negative_result"),
    *("empty_answer", "gave_up", "left_undone"),
    *("false_claim", "wrong_target", "misreported_amount", "user_objection"),
    *("unsourced_argument", "unsourced_figure", "made_up_data"),
    *("loop", "repeated_write", "stall", "echo", "repeated_instruction"),
)
"""The names that findings carry as their `rule`, and that `disabled_detectors` takes."""

MAX_OBSERVATIONS = 10
MAX_REVIEW_REASONS = 2
STRETCH = 8
"""Like findings within so many steps of each other count as one failure."""


def check_detector_names(names: Iterable[str]) -> None:
    """Raise ConfigError for a name that no detector has, since a misspelt one would silently stay on."""
    for name in names:
        if name not in NAMES:
            raise ConfigError(f"disabled_detectors: there is no detector named {name!r}. {did_you_mean(name, NAMES)}")


def judge_offline(marked: Trajectory, *, max_steps: int, disabled: Collection[str] = ()) -> OfflineFindings:
    """Run the detectors that are not disabled, and blame at most `max_steps` steps."""
    findings = _one_per_step(found for detect in DETECTORS for found in detect(marked) if found.rule not in disabled)
    blamed = _ranked(findings, max_steps)
    named = {finding.step.step_id for finding in blamed}
    others = [finding for finding in findings if finding.step.step_id not in named]
    to_review = [] if blamed else [found for found in others if found.weight is Weight.REVIEW][:MAX_REVIEW_REASONS]
    return OfflineFindings(
        failure_steps=tuple(map(_failure_step, blamed)),
        observations=_described([found for found in others if found not in to_review][:MAX_OBSERVATIONS]),
        suspicious=any(finding.weight > Weight.NOTE for finding in findings),
        review_reasons=_described(to_review),
    )


def _described(findings: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(f"Step {finding.step.step_id}: {finding.explanation}" for finding in findings)


def _one_per_step(findings: Iterable[Finding]) -> list[Finding]:
    """Keep the weightiest finding on each step, in the order of the run."""
    best: dict[int, Finding] = {}
    for finding in findings:
        if finding.weight > best.setdefault(finding.step.step_id, finding).weight:
            best[finding.step.step_id] = finding
    return [best[step_id] for step_id in sorted(best)]


def _ranked(findings: Sequence[Finding], max_steps: int) -> list[Finding]:
    """Choose the steps to blame: the first cause, then the last fault, which ended the run, then the rest."""
    faults = [finding for finding in findings if finding.weight is Weight.FAULT]
    if not faults:
        return []
    signs = [finding for finding in findings if finding.may_be_cause and finding.weight < Weight.FAULT]
    # A block or made-up data may explain a later loop or wrong answer. A wrong write is its own cause.
    first = faults[0]
    root = signs[0] if signs and signs[0].step.step_id < first.step.step_id and first.step.effect != "write" else first
    chosen = [root]
    for finding in (faults[-1], *faults, *signs):
        if len(chosen) < max_steps and not any(_same_stretch(finding, other) for other in chosen):
            chosen.append(finding)
    return [root, *sorted(chosen[1:], key=lambda finding: finding.step.step_id)]


def _same_stretch(one: Finding, other: Finding) -> bool:
    """Tell whether two findings are one failure that went on, for which one step is enough."""
    alike = one.category == other.category and one.step.name == other.step.name
    return alike and abs(one.step.step_id - other.step.step_id) <= STRETCH


def _failure_step(finding: Finding) -> FailureStep:
    return FailureStep(
        step_id=finding.step.step_id,
        category=finding.category,
        explanation=finding.explanation,
        evidence=finding.evidence,
        source="offline",
        rule=finding.rule,
        tool_error=finding.tool_error,
    )
