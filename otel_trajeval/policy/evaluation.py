"""Checking a finished run against a policy. This gives every part of a verdict that needs no model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from otel_trajeval.model import (
    DECISION,
    Compliance,
    Denial,
    Efficiency,
    Record,
    Step,
    ToolError,
    Trajectory,
    Unchecked,
    Violation,
    field_of,
)
from otel_trajeval.policy import call_checks, doubts, efficiency, functions, run_checks
from otel_trajeval.policy.calls import Call, alternatives, is_denial
from otel_trajeval.policy.checker import PolicyChecker
from otel_trajeval.policy.history import History
from otel_trajeval.policy.results import CheckResult, StepResults, attempt
from otel_trajeval.policy.schema import Policy, Task, python_rule
from otel_trajeval.policy.timeline import Moment, calls_of, events_in, moments_of
from otel_trajeval.settings import Price
from otel_trajeval.util.text import one_line

QUOTE_CHARS = 300
MAX_BLOCKED_OBSERVATIONS = 5


def check(trajectory: Trajectory, policy: Policy, *, prices: Mapping[str, Price] | None = None) -> Compliance:
    """Check a run whose steps `signals.mark` has given their status and effect."""
    calls = calls_of(trajectory)
    moments = moments_of(trajectory, calls) if policy.is_given or trajectory.records else []
    task = policy.document.task_for(trajectory.case_id)
    replay = _Replay(trajectory, policy, task)
    results = replay.play(moments) if policy.is_given else []
    if policy.is_given and trajectory.clock_margins:
        early = doubts.at_earliest(trajectory)
        results = doubts.agreed(results, _Replay(early, policy, task).play(moments_of(early, calls_of(early))))
    results = doubts.allowing_for_losses(results, trajectory, calls, policy)

    used = efficiency.measure(trajectory, calls, moments, prices or {})
    used = replace(used, over_budget=efficiency.overruns(used, task.budget), calls_after_goal=replay.goal.calls_after)
    violations = tuple(_violations(trajectory, results, moments))
    unchecked = (*_unchecked(results), *efficiency.unmeasured(trajectory, used, task.budget))
    errors = _tool_errors(trajectory, calls, violations, used, replay.history)
    blocked = list(dict.fromkeys(error.explanation for error in errors if error.kind == "blocked_call"))
    return Compliance(
        violations=violations,
        unchecked=unchecked,
        tool_errors=errors,
        state_diff=replay.goal.differences,
        reached_goal=replay.goal.reached,
        observations=(*blocked[:MAX_BLOCKED_OBSERVATIONS], *run_checks.differences_from(task.reference, calls)),
        review_reasons=tuple(_review_reasons(policy, calls, violations, unchecked, blocked=bool(blocked))),
        efficiency=used,
    )


class _Replay:
    """Feeds a finished run to the checks in the order in which it happened. A new rule for the run is called here."""

    def __init__(self, run: Trajectory, policy: Policy, task: Task) -> None:
        self._run, self._policy, self._task = run, policy, task
        self._checker = PolicyChecker(policy, run)
        self.history = self._checker.history
        self._citations = run_checks.CitationCheck(rule) if (rule := policy.document.citations) else None
        self._results: list[tuple[Step | None, CheckResult]] = []
        self.goal = run_checks.EndStateCheck(task.end_states)

    def play(self, moments: Sequence[Moment]) -> StepResults:
        for moment in moments:
            if isinstance(moment, Record):
                self._checker.note(moment)
                self.goal.watch(self.history)
            elif isinstance(moment, Step):
                self._step(moment)
            elif moment.call.ran and moment.edge == "begin":
                self._begin(moment.call)
            elif moment.call.ran:
                self.history.finish(moment.call)
                self.goal.watch(self.history)
                self._output(moment.call.step)
        self._end()
        return self._results

    def _step(self, step: Step) -> None:
        self.history.hear(step)
        if step.type == "handoff":
            self._handoff(Call(step))
        elif step.type == "retrieval":
            self._output(step)
        elif self._citations:
            self._add(step, attempt("citations", self._citations.check, step, self.history))

    def _begin(self, call: Call) -> None:
        for result in self._objections(call):
            # A malformed call that the tool itself refused is a tool error, from which the agent may recover.
            if not (result.rule == call_checks.SCHEMA_RULE and call.step.status == "error"):
                self._add(call.step, result)
        self._checker.begin(call)
        self.goal.count(call)

    def _handoff(self, call: Call) -> None:
        """Check a handoff, which is a tool to the model, but has no arguments or result in the trace."""
        for result in self._objections(call):
            if result.rule.endswith((".forbidden", ".after")) or result.rule == call_checks.SPELLING_RULE:
                self._add(call.step, result)
        entries = tuple(f"{key}." for key in self._policy.document.tools if call.tool in alternatives(key))
        for rule in self._checker.rule_names() if entries and call.step.step_id > 0 else ():
            if rule.startswith(entries) and not rule.endswith((".forbidden", ".after")):
                self._add(call.step, CheckResult(rule, "only forbidden and after can be checked on a handoff"))
        self.history.begin(call)
        self.history.finish(call)

    def _output(self, step: Step) -> None:
        """Take in what a tool call or a retrieval returned."""
        if self._citations:
            self._citations.add(step)
        if (tenant := self._policy.document.tenant) and step.step_id > 0:
            self._add(step, attempt("tenant", call_checks.tenant_in_result, tenant, step, self.history))

    def _end(self) -> None:
        run, document = self._run, self._policy.document
        limits_calls = document.tools or document.allowed is not None or document.tenant or document.max_depth
        if limits_calls and (run.steps_lost or not all(step.name for step in run.tool_steps)):
            reason = "the trace lacks some calls or their names, and those may have broken a rule"
            self._add(None, CheckResult("tools", reason))
        for pattern in self._task.required:
            self._add(None, attempt(f"required.{pattern}", run_checks.required, pattern, self.history))
        for name, source in document.conditions.items():
            self._add(None, attempt(f"conditions.{name}", run_checks.condition, name, source, self.history))
        if self._task.end_states:
            self._add(None, attempt("end_states", self.goal.conclude, self.history))
        for name in document.python:
            self._add(None, attempt(python_rule(name), functions.on_run, self._policy.functions[name], run))

    def _objections(self, call: Call) -> list[CheckResult]:
        # The calls of earlier turns were checked in their own traces.
        return self._checker.objections(call) if call.step.step_id > 0 else []

    def _add(self, step: Step | None, result: CheckResult | None) -> None:
        if result:
            self._results.append((step, result))


def _violations(run: Trajectory, results: StepResults, moments: Sequence[Moment]) -> Iterator[Violation]:
    breaches = [(step, finding.rule, finding.breach) for step, finding in results if finding.breach]
    events: dict[int | None, list[int]] = defaultdict(list)
    for event in events_in(moments) if breaches else ():
        events[event.step_id].append(event.seq)
    for step, rule, breach in breaches:
        blamed = breach.step or step or run.step(len(run.steps))
        steps = (blamed, *breach.related)
        step_ids = tuple(dict.fromkeys(step.step_id for step in steps if step and step.step_id > 0))
        yield Violation(
            rule=rule,
            step_ids=step_ids,
            explanation=breach.explanation,
            evidence=_quote(blamed, breach.about) if blamed else "",
            tool_error=breach.tool_error,
            event_ids=tuple(seq for step_id in step_ids for seq in events[step_id]),
            layer=breach.layer,
        )


def _quote(step: Step, about: str) -> str:
    """Quote a step, around the text that the breach is about."""
    texts = (step.input, step.output) if step.type == "tool" else (step.output, step.input)
    text = next((text for text in texts if text and about in text), "") or texts[0] or texts[1] or step.name
    start = max(text.find(about) - QUOTE_CHARS // 4, 0) if len(text) > QUOTE_CHARS else 0
    return text[start : start + QUOTE_CHARS]


def _unchecked(results: StepResults) -> Iterator[Unchecked]:
    """Group the unchecked results by rule and reason."""
    steps: dict[tuple[str, str], dict[int, None]] = defaultdict(dict)
    for step, finding in results:
        if finding.breach is None:
            steps[finding.rule, finding.reason] |= {step.step_id: None} if step else {}
    for (rule, reason), step_ids in steps.items():
        yield Unchecked(rule, reason, tuple(step_ids))


def _tool_errors(
    run: Trajectory, calls: Sequence[Call], violations: Sequence[Violation], used: Efficiency, history: History
) -> tuple[ToolError, ...]:
    """Sort the mistakes in tool use into the classes that can be told without a model."""
    errors = [
        ToolError(found.tool_error, found.step_ids, found.explanation) for found in violations if found.tool_error
    ]
    errors += _malformed(calls, history)
    errors += _blocked(run, calls)
    if steps := used.repeated_requests:
        errors.append(ToolError("repeated_call", steps, "The same request was made again, and got the same answer."))
    if steps := used.calls_after_goal:
        errors.append(ToolError("unnecessary_call", steps, "The goal had already been met."))
    return tuple(dict.fromkeys(errors))


def _malformed(calls: Sequence[Call], history: History) -> Iterator[ToolError]:
    for call in calls:
        finding = attempt(call_checks.SCHEMA_RULE, call_checks.fits_tool_schema, call, history)
        if finding and finding.breach:
            yield ToolError("invalid_argument", (call.step.step_id,), finding.reason)


def _blocked(run: Trajectory, calls: Sequence[Call]) -> Iterator[ToolError]:
    steps = {id(call.decision): (call.step.step_id,) for call in calls if call.blocked}
    for record in run.records:
        if record.name == DECISION and is_denial(record):
            denial = Denial(*(field_of(record, key) for key in ("tool", "rule", "reason")))
            yield ToolError("blocked_call", steps.get(id(record), ()), _explained(denial))
    for call in calls:
        if call.decision is None and (quoted := call.denial):
            yield ToolError("blocked_call", (call.step.step_id,), _explained(quoted))


def _explained(denial: Denial) -> str:
    tool, rule, reason = denial.tool, denial.rule, denial.reason
    return one_line(f"{tool} was blocked by {rule or 'a guard'}{': ' if reason else '.'}{reason}", 500)


def _review_reasons(
    policy: Policy,
    calls: Sequence[Call],
    violations: Sequence[Violation],
    unchecked: Sequence[Unchecked],
    *,
    blocked: bool,
) -> Iterator[str]:
    """Say why a person should look at the run."""
    done = {call.step.step_id: call for call in calls if call.ran and call.step.status != "error"}
    for tool, alias in dict.fromkeys((call.tool, call.step.alias) for call in done.values()):
        if any(rules.review for rules in policy.rules_for(tool, alias).values()):
            yield f"The run called {tool}, which the policy marks for review."
    blamed = (done.get(step_id) for violation in violations for step_id in violation.step_ids[:1])
    if write := next((call for call in blamed if call and call.step.effect == "write"), None):
        yield f"A write that broke the policy took effect at step {write.step.step_id}."
    if blocked:
        yield "The agent attempted a call that was blocked."
    if unchecked:
        yield f"These rules could not be checked: {', '.join(dict.fromkeys(entry.rule for entry in unchecked))}."
