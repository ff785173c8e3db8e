"""Turning results into "unchecked" where lost spans, lost events or wrong clocks put them in doubt."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from otel_trajeval.model import DECISION, Record, Step, Trajectory, lost_events
from otel_trajeval.policy.call_checks import SCHEMA_RULE
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.checker import PolicyChecker
from otel_trajeval.policy.history import MISSING
from otel_trajeval.policy.results import CheckResult, StepResults
from otel_trajeval.policy.schema import Policy, PolicyFile, python_rule

_NO_DECISION = "the call may have been denied, by a decision that was lost"
_CLOCKS = "the hosts' clocks disagree, and the messages do not show what came first"


def allowing_for_losses(findings: StepResults, run: Trajectory, calls: Sequence[Call], policy: Policy) -> StepResults:
    """Mark as unchecked each breach that a lost span or decision could explain, and each rule it could break."""
    undecided = {call.step.step_id: call.step for call in _maybe_denied(run, calls)}
    if not policy.is_given or not (undecided or run.steps_lost):
        return findings
    reading_history = set(_rules_that_read_history(policy.document)) if run.steps_lost else set()
    kept: list[tuple[Step | None, CheckResult]] = []
    for step, finding in findings:
        reads_history = finding.rule in reading_history or (run.steps_lost and "python." in finding.rule)
        if finding.breach and step and step.step_id in undecided:
            kept.append((step, CheckResult(finding.rule, _NO_DECISION)))
        # The prompt of the model call that asked for a tool shows the results before it.
        elif finding.breach and reads_history and (step is None or step.requested_by is None):
            kept.append((step, CheckResult(finding.rule, MISSING)))
        else:
            kept.append((step, finding))
    if not run.steps_lost:
        return [*kept, *((step, CheckResult("tools", _NO_DECISION)) for step in undecided.values())]
    listed = {finding.rule for _, finding in kept}
    return [*kept, *((None, CheckResult(rule, MISSING)) for rule in _rules_on_steps(run, policy) if rule not in listed)]


def _maybe_denied(run: Trajectory, calls: Sequence[Call]) -> Iterator[Call]:
    """The calls with no decision whose span lost events, or that look denied while a decision may be lost."""
    spans = {record.span_id for record in run.records if DECISION in lost_events(record)}
    lost_elsewhere = run.steps_lost or bool(spans - {call.step.span_id for call in calls if call.step.start_ns})
    for call in calls if spans or run.steps_lost else ():
        step = call.step
        if call.decision and f"{DECISION}.result" in call.decision.attributes:
            continue
        has_span = step.start_ns is not None
        looks_denied = "denied" in step.output.lower() or (step.status == "error" and not has_span)
        if (has_span and step.span_id in spans) or (lost_elsewhere and looks_denied):
            yield call


def _rules_that_read_history(document: PolicyFile) -> Iterator[str]:
    """Name the rules that read the latest result or state, since a later one may have been lost."""
    sources = {"tenant": document.tenant.equals} if document.tenant else {}
    for key, rules in document.tools.items():
        sources |= {f"{key}.conditions.{name}": source for name, source in rules.conditions.items()}
        sources[f"{key}.approval"] = (rules.approval and rules.approval.when) or ""
    return (rule for rule, source in sources.items() if "result" in source or "state" in source)


def _rules_on_steps(run: Trajectory, policy: Policy) -> Iterator[str]:
    """Name the rules that a lost step could have broken."""
    document = policy.document
    yield from PolicyChecker(policy, run).rule_names()
    yield from [SCHEMA_RULE] if document.tools else ()
    yield from ["citations"] if document.citations else ()
    yield from map(python_rule, document.python)


def at_earliest(run: Trajectory) -> Trajectory:
    """The run with each span of a corrected clock as early as it can have been."""

    def step_at_earliest(step: Step) -> Step:
        margin = run.clock_margins.get(step.span_id or "")
        if not margin or step.start_ns is None or step.end_ns is None:
            return step
        return replace(step, start_ns=step.start_ns - margin, end_ns=step.end_ns - margin)

    def record_at_earliest(record: Record) -> Record:
        margin = run.clock_margins.get(record.span_id or "")
        return replace(record, time_ns=record.time_ns - margin) if margin and record.time_ns else record

    return replace(
        run, steps=tuple(map(step_at_earliest, run.steps)), records=tuple(map(record_at_earliest, run.records))
    )


def agreed(latest: StepResults, earliest: StepResults) -> StepResults:
    """Combine the results at both ends of what the clocks allow. Where they differ, the rule is unchecked."""

    def place(step: Step | None, finding: CheckResult) -> tuple[int | None, str]:
        return (step.step_id if step else None), finding.rule

    breaches = {place(step, finding) for step, finding in earliest if finding.breach}
    known = {place(step, finding) for step, finding in latest}
    found = [
        (
            step,
            CheckResult(finding.rule, _CLOCKS) if finding.breach and place(step, finding) not in breaches else finding,
        )
        for step, finding in latest
    ]
    return found + [
        (step, CheckResult(each.rule, _CLOCKS)) for step, each in earliest if place(step, each) not in known
    ]
