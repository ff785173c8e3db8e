"""Evaluates a run that already has a verdict.

That happens when spans come after their trace has closed (`prepare_trace`), and when a stored run is judged again
(`prepare_again`). Readers take only a run's highest revision, so a new verdict must repeat whatever an earlier one
found and that cannot be checked now.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

from otel_trajeval import pipeline
from otel_trajeval.ingest import outline, read_trace, records_in, selected
from otel_trajeval.judge import Judgement
from otel_trajeval.model import (
    APPROVAL,
    PARENT_IS_REMOTE,
    STATE,
    Compliance,
    FailureStep,
    Step,
    StepType,
    Trace,
    Trajectory,
    Unchecked,
    Verdict,
    content_fingerprint,
    field_of,
)
from otel_trajeval.pipeline import PipelineConfig, PipelineConfigs, PreparedRun
from otel_trajeval.policy import Policy, matches
from otel_trajeval.settings import ReadingSettings

MAX_JUDGE_CALLS = 2
"""The limit for one run, over all its revisions."""


@dataclass(frozen=True, slots=True)
class LatestVerdict:
    """A run's latest verdict, with the totals of all its revisions."""

    verdict: Verdict
    judge_calls: int = 0
    end_ns: int = 0
    """The latest time that any revision covers."""


@dataclass(frozen=True, slots=True)
class Earlier:
    """What is known about the part of a trace that closed before."""

    runs: tuple[LatestVerdict, ...] = ()
    spans: tuple[bytes, ...] = ()
    """The earlier spans, as `live.pack` made them."""
    is_whole: bool = False
    """No earlier span is missing from `spans`."""
    failures_only: bool = False
    """Only a new violation is worth a verdict, because the earlier one is forgotten or the trace was sent again."""


class ReadTrace(NamedTuple):
    """A closed trace, with the runs that were read in it."""

    trace: Trace
    runs: list[Trajectory]


def read_closed(trace: Trace, settings: ReadingSettings) -> ReadTrace:
    """Read a closed trace. It includes the earlier spans that are in memory, as `live.joined` returns it."""
    whole = _with_remote_parents(trace) if trace.close_reason == "after_root" else trace
    return ReadTrace(trace, read_trace(whole, settings))


def prepare_trace(
    read: ReadTrace, earlier: Earlier | None, configs: PipelineConfigs, prepare: Callable[[Trajectory], PreparedRun]
) -> list[PreparedRun]:
    """Prepare each run of a closed trace that needs a verdict: its first, or a revision. `prepare` checks one run."""
    settings, (trace, runs) = configs.of(None).settings, read
    is_running = trace.close_reason == "still_running"
    if earlier is None and not is_running:
        return list(map(prepare, runs))
    earlier = earlier or Earlier(is_whole=True)
    if not (runs or earlier.is_whole):
        runs = _records_alone(trace, earlier)
    if is_running or not earlier.is_whole:
        runs = list(map(_with_steps_lost, runs))
    selector = settings.root_selector
    roots = {part[0].span.span_id for part in selected(outline(trace.spans), selector)} if selector else set()
    wanted = []
    for run, last in _paired(runs, earlier, roots, by_conversation=settings.group_by == "conversation"):
        prepared = prepare(run if earlier.is_whole or not last else _labelled_as(last.verdict, run))
        if is_running or earlier.failures_only:
            if not _has_new_violation(prepared, last):
                continue
            if prepared.prompt:
                prepared = replace(prepared, prompt=None, judge=replace(prepared.judge, status="not_sampled"))
        if last is None:
            # A forgotten verdict had revision 1 at least.
            wanted.append(replace(prepared, revision=2) if earlier.failures_only else prepared)
        elif revised := _revised(prepared, configs.of(prepared.trajectory.service), last, is_whole=earlier.is_whole):
            wanted.append(revised)
    return wanted


def prepare_again(trajectory: Trajectory, config: PipelineConfig, verdicts: Sequence[Verdict]) -> PreparedRun:
    """Prepare a run that may have stored verdicts, given oldest first.

    With no policy, what the last policy found stands. With the same policy, its violations stand if the stored run
    lacks values or steps that the earlier check saw.
    """
    policy = config.policy.fingerprint
    same = [verdict for verdict in verdicts if verdict.fingerprints.get("policy", policy) == policy]
    others = [verdict for verdict in verdicts if verdict.fingerprints.get("policy", policy) != policy]
    if others and not config.policy.is_given:
        prepared = pipeline.prepare(trajectory, config, partial(_with_checks_of, others[-1]))
        fingerprints = {**prepared.fingerprints, "policy": others[-1].fingerprints["policy"]}
        return replace(prepared, fingerprints=fingerprints, policy_rules=others[-1].policy_rules)
    if same and (trajectory.redactions or trajectory.steps_lost):
        return pipeline.prepare(trajectory, config, partial(_with_violations_of, same[-1]))
    return pipeline.prepare(trajectory, config)


def _with_checks_of(earlier: Verdict, compliance: Compliance) -> Compliance:
    """Add all that an earlier policy found."""
    used = earlier.efficiency
    kinds = {violation.tool_error for violation in earlier.violations}
    tool_errors = (error for error in earlier.tool_errors if error.kind in kinds)
    return replace(
        compliance,
        violations=earlier.violations,
        unchecked=earlier.unchecked,
        tool_errors=tuple(dict.fromkeys((*compliance.tool_errors, *tool_errors))),
        state_diff=earlier.state_diff,
        review_reasons=tuple(dict.fromkeys((*earlier.review_reasons, *compliance.review_reasons))),
        efficiency=replace(compliance.efficiency, over_budget=used.over_budget, calls_after_goal=used.calls_after_goal),
    )


def _with_violations_of(earlier: Verdict, compliance: Compliance) -> Compliance:
    known = {(found.rule, found.step_ids[:1]) for found in earlier.violations}
    new = (found for found in compliance.violations if (found.rule, found.step_ids[:1]) not in known)
    return replace(
        compliance, violations=(*earlier.violations, *new), state_diff=earlier.state_diff or compliance.state_diff
    )


def _with_remote_parents(trace: Trace) -> Trace:
    """Mark absent parents as remote. They are known to be no agent's spans, so they must not be read as lost."""
    present = {None, *(span.span_id for span in trace.spans)}
    spans = (s if s.parent_id in present else replace(s, flags=s.flags | PARENT_IS_REMOTE) for s in trace.spans)
    return replace(trace, spans=tuple(spans))


def _records_alone(trace: Trace, earlier: Earlier) -> list[Trajectory]:
    """Make a run of late spans that show no agent, if they carry an approval, a cancellation or a state."""
    if not (earlier.runs and (records := records_in(trace.spans))):
        return []
    first = records[0]
    return [Trajectory(first.trace_id or "", records=records, trace_id=first.trace_id, start_ns=first.time_ns)]


def _with_steps_lost(run: Trajectory) -> Trajectory:
    coverage = "partial" if run.coverage == "full" else run.coverage
    warning = "The run's other spans were not at hand, so steps are missing."
    return replace(run, steps_lost=True, coverage=coverage, warnings=(*run.warnings, warning))


def _labelled_as(verdict: Verdict, late: Trajectory) -> Trajectory:
    """Give late spans the service, agent and case that the run's root stated, since reports group runs by them."""
    case = {"trajeval.case.version": verdict.case_version} if verdict.case_version else {}
    return replace(
        late,
        service=verdict.service or late.service,
        agent=verdict.agent or late.agent,
        version=verdict.version or late.version,
        case_id=verdict.case_id or late.case_id,
        conversation_id=verdict.conversation_id or late.conversation_id,
        start_ns=min(filter(None, (verdict.start_ns, late.start_ns)), default=late.start_ns),
        attributes={**case, **late.attributes},
    )


def _paired(
    runs: Sequence[Trajectory], earlier: Earlier, selected_roots: Collection[str], *, by_conversation: bool
) -> Iterator[tuple[Trajectory, LatestVerdict | None]]:
    """Pair each run with the verdict that it revises, and give it that verdict's id. A new run gets an unused id.

    `selected_roots` are the spans that `root_selector` matches.
    """
    left = {last.verdict.trajectory_id: last for last in earlier.runs}
    taken = set(left)
    # With the earlier spans in memory, a run's id changes only when runs have been split or joined.
    same = {run.id: left.pop(run.id) for run in runs if earlier.is_whole and run.id in left}
    others = [run for run in runs if run.id not in same]
    yield from ((run, same[run.id]) for run in runs if run.id in same)
    for run in others:
        is_selected = run.root_span_id in selected_roots
        last = _nearest(run, left.values(), starts_here=is_selected, in_any_trace=by_conversation)
        if last:
            yield replace(run, id=last.verdict.trajectory_id), left.pop(last.verdict.trajectory_id)
        elif run.id in taken or earlier.failures_only:
            yield replace(run, id=f"{run.trace_id}-{run.root_span_id}"), None
        else:
            yield run, None
    # What was read as a run of its own has turned out to be part of another, so its verdict may no longer be true.
    for last in left.values() if earlier.is_whole else ():
        if last.verdict.outcome in ("fail", "not_evaluated"):
            for run in [run for run in runs if _nearest(run, [last], starts_here=True)][-1:]:
                yield replace(run, id=last.verdict.trajectory_id), last


def _nearest(
    run: Trajectory, candidates: Collection[LatestVerdict], *, starts_here: bool, in_any_trace: bool = False
) -> LatestVerdict | None:
    """Find the verdict in the run's traces that began nearest to it. With `starts_here`, it must begin within it."""
    trace_ids, start = {run.trace_id, *(step.trace_id for step in run.steps)}, run.start_ns or 0
    found = [
        last
        for last in candidates
        if (in_any_trace or last.verdict.trace_id in trace_ids)
        and (not starts_here or start <= (last.verdict.start_ns or 0) <= (run.end_ns or 0))
    ]
    return min(found, key=lambda last: abs((last.verdict.start_ns or 0) - start), default=None)


def _has_new_violation(prepared: PreparedRun, last: LatestVerdict | None) -> bool:
    known = Counter(violation.rule for violation in (last.verdict.violations if last else ()))
    return bool(Counter(violation.rule for violation in prepared.compliance.violations) - known)


def _revised(
    prepared: PreparedRun, config: PipelineConfig, last: LatestVerdict, *, is_whole: bool
) -> PreparedRun | None:
    """Make the run the next revision of a verdict, or return None if that verdict still holds.

    The model is asked again only about a run that has grown. `is_whole` says that the earlier spans are in the run.
    """
    before, run = last.verdict, prepared.trajectory
    has_grown = prepared.fingerprints["run"] != before.fingerprints.get("run")
    is_unread = has_grown or before.judge.status == "not_sampled"
    asks = prepared.prompt is not None and is_unread and last.judge_calls < MAX_JUDGE_CALLS
    prepared = replace(prepared, revision=before.revision + 1)
    if not is_whole:
        prepared = _with_findings_of(last, prepared, config.policy)
    if prepared.prompt is not None and not asks:
        prepared = _with_judgement_of(before, prepared, has_grown=has_grown)
    if prepared.trajectory is not run:
        # The store names a run by what it holds, and steps have been added.
        fingerprints = {**prepared.fingerprints, "run": content_fingerprint(prepared.trajectory)}
        prepared = replace(prepared, fingerprints=fingerprints)
    if asks:
        return prepared
    now = pipeline.conclude(prepared, config, None, prepared.judge)
    is_same = _result(now) == _result(before) and (now.coverage == before.coverage or not is_whole)
    return None if is_same else prepared


def _result(verdict: Verdict) -> object:
    """Pick what must differ for a revision to be worth sending. Late spans renumber steps, so step ids are left out."""
    return (
        verdict.outcome,
        sorted(violation.rule for violation in verdict.violations),
        {entry.rule for entry in verdict.unchecked},
        {(step.category, step.span_id) for step in verdict.failure_steps},
    )


def _with_judgement_of(before: Verdict, prepared: PreparedRun, *, has_grown: bool) -> PreparedRun:
    """Use the model's earlier answer in place of a new call."""
    judge = replace(before.judge, calls=0, input_tokens=0, output_tokens=0, cost_usd=0.0)
    prepared = replace(prepared, judge=judge, prompt=None, serialized=None)
    # What a first look found stands even where the second failed.
    blamed = [step for step in before.failure_steps if step.source == "judge"]
    if judge.status != "ok" and not blamed:
        return prepared
    run, steps = _renumbered(blamed, prepared.trajectory)
    judgement = Judgement(
        failure_steps=steps,
        root_cause=(before.root_cause or "") if steps and before.failure_steps[0].source == "judge" else "",
        scores=before.scores,
        answers=tuple(replace(answer, step_ids=()) for answer in before.answers),
        extra=before.extra,
        confidence=before.confidence,
        severity=before.severity,
        fix=before.fix,
        needed_steps=before.needed_steps,
        accepted=before.accepted,
        doubts=("The judge read this run before its last spans came.",) if has_grown else (),
    )
    return replace(prepared, trajectory=run, judge=replace(judge, cached=True), judgement=judgement)


def _with_findings_of(last: LatestVerdict, prepared: PreparedRun, policy: Policy) -> PreparedRun:
    """Carry over what was found in the spans that are gone. A violation that the late ones may explain is unchecked."""
    before, run, compliance = last.verdict, prepared.trajectory, prepared.compliance
    found_again = {(found.rule, found.evidence) for found in compliance.violations}
    in_doubt = {entry.rule for entry in compliance.unchecked}
    blamed = {failure.step_id: failure for failure in before.failure_steps}
    violations = []
    unchecked = [replace(entry, step_ids=()) for entry in before.unchecked if entry.rule not in in_doubt]
    for violation in before.violations:
        # A required call that the late spans show is no longer missing.
        is_mended = violation.rule.startswith("required.") and violation.rule not in in_doubt
        if is_mended or (violation.rule, violation.evidence) in found_again:
            continue
        if _may_be_explained(violation.rule, prepared.trajectory, policy, before_ns=last.end_ns):
            unchecked.append(Unchecked(violation.rule, "what it depends on came late, and the rest of the run is gone"))
            continue
        run, steps = _renumbered([blamed[each] for each in violation.step_ids[:1] if each in blamed], run)
        violations.append(replace(violation, step_ids=tuple(step.step_id for step in steps), event_ids=()))
    run, steps = _renumbered([step for step in before.failure_steps if step.source != "policy"], run)
    compliance = replace(
        compliance,
        violations=(*violations, *compliance.violations),
        unchecked=(*compliance.unchecked, *unchecked),
        state_diff=compliance.state_diff or before.state_diff,
    )
    return replace(prepared, trajectory=run, compliance=compliance, carried_steps=steps)


def _may_be_explained(rule: str, late: Trajectory, policy: Policy, *, before_ns: int) -> bool:
    """Whether the late spans hold something that the rule reads, such as a lookup, and that may have come in time.

    A rule that reads only the call itself, such as `forbidden` or `arguments`, stays broken whatever comes.
    """
    steps = [step for step in late.steps if (step.end_ns or before_ns) < before_ns]
    done = [step.name for step in steps if step.type == "tool" and step.status != "error"]
    records = [record for record in late.records if (record.time_ns or 0) < before_ns]
    has_state = any(record.name == STATE for record in records)

    def reads_them(expression: str | None) -> bool:
        reads_calls = bool(done) and any(name in (expression or "") for name in ("result", "called"))
        return reads_calls or (has_state and "state" in (expression or ""))

    for pattern, rules in policy.document.tools.items():
        if not rule.startswith(f"{pattern}."):
            continue
        kind, _, name = rule.removeprefix(f"{pattern}.").partition(".")
        if kind == "after":
            return any(matches(needed, tool) for needed in rules.after for tool in done)
        if kind == "conditions":
            return reads_them(rules.conditions.get(name))
        if kind == "approval" and rules.approval:
            approved = (field_of(record, "tool") for record in records if record.name == APPROVAL)
            return any(not tool or matches(pattern, tool) for tool in approved) or reads_them(rules.approval.when)
        if kind in ("grounded", "confirmation", "python"):
            return bool(steps) or has_state
    if rule == "end_states" or rule.startswith(("python.", "conditions.")):
        # These read the finished run, so nothing comes too late for them.
        return bool(late.steps or late.records)
    return rule == "citations" and bool(steps)


def _renumbered(failures: Sequence[FailureStep], run: Trajectory) -> tuple[Trajectory, tuple[FailureStep, ...]]:
    """Give steps that were blamed before the ids that they have now. One that is gone is added to the run."""
    found = []
    for failure in failures:
        identity = failure.span_id, failure.step_type, failure.step_name
        alike = [step for step in run.steps if (step.span_id, step.type, step.name) == identity]
        if alike:
            step = next((step for step in alike if failure.evidence in step.input + step.output), alike[0])
        else:
            step = _step_from_quote(failure, len(run.steps) + 1)
            warning = f"Step {step.step_id} happened earlier, and only the quote from an earlier verdict is left of it."
            run = replace(run, steps=(*run.steps, step), warnings=(*run.warnings, warning))
        found.append(replace(failure, step_id=step.step_id))
    return run, tuple(found)


def _step_from_quote(failure: FailureStep, step_id: int) -> Step:
    is_tool = failure.step_type == "tool"
    return Step(
        step_id=step_id,
        type=cast(StepType, failure.step_type or "llm"),
        name=failure.step_name or "",
        input=failure.evidence if is_tool else "",
        output="" if is_tool else failure.evidence,
        span_id=failure.span_id,
        trace_id=failure.trace_id,
        agent=failure.agent,
        input_lost=True,
        output_lost=True,
    )
