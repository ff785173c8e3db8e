"""Detects errors that nothing made good, and blocks that stopped a run.

An error is no failure if a later call made it good, or if it is a refusal that the agent passed on to the user.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_trajeval.detectors.base import CALLS, Finding, Weight, fault_if, may_confirm, opening, quote_of, subject_of
from otel_trajeval.detectors.wording import MAX_PROSE, Reply
from otel_trajeval.model import Category, Step, ToolErrorClass, Trajectory
from otel_trajeval.util.text import one_line

# These commands say "no" by their exit code alone.
_PROBE = re.compile(r'"(?:command|cmd)": ?"(?:cd \S+ && )?(?:git )?(?:p?grep|rg|diff|cmp|which|test|\w+ctl is-\w+) ')
_BARE_EXIT = 60
_READS_LOGS = re.compile(r"(?:\b|_)logs?(?:\b|_)|Logs?\b")
_BREAKDOWN = re.compile(
    r"(?:HTTP|status|code|error)\W{1,4}(?:5\d\d|429)\b|overloaded|outage|Timeout|timed out|internal error"
    r"|(?:service|server|gateway|database|backend|API) (?:is |was )?(?:\w+ly )?(?:unavailable|unreachable|down)"
    r"|(?:Connection|Key|Type|Attribute|Index|Name|Reference|Operational)Error|NullPointer",
    re.IGNORECASE,
)
_STEP_LIMIT = re.compile(
    r"recursion ?(?:limit|error)|UsageLimit|max(?:imum)?\W?_?(?:number of )?(?:turns|steps|iter|rounds)"
    r"|(?:step|turn|iteration|request)[ _]limit",
    re.IGNORECASE,
)
_BAD_ARGUMENT = re.compile(r"invalid|malformed|must be|is (?:required|needed)|expected|syntax|missing", re.IGNORECASE)
_NOT_THERE = re.compile(
    r"not found|no such|does not exist|no \w+ (?:found|with)|unknown|未找到|找不到|不存在", re.IGNORECASE
)
_TEST_REPORT = re.compile(r"\b[1-9]\d* (?:failed|failing)\b|^(?:--- )?FAIL(?:ED)?\b|AssertionError", re.MULTILINE)
_WANTS_REPAIR = re.compile(
    r"(?<!not )(?<!n't )\b(?:fix|green|repair|implement|resolve|make\b.{0,60}\bpass)", re.IGNORECASE
)
_WANTS_STATUS = re.compile(r"(?i)\b(?:is|are|whether|if)\b.{0,40}\b(?:up|down|reachable|healthy|online)(?:\?|\W*\Z)")
_TESTS_STATUS = re.compile(r"(?i)(?:\b|_)(?:ping|probe|health_?check|(?:check|test)_(?:port|health|connection))\Z")
_EXCUSED = re.compile(r"unrelated|pre-?existing|already fail|before my|flaky|expected|on main", re.IGNORECASE)
_WORKED_AROUND = re.compile(r"\b(?:but|however|instead|based on|so I)\b|但", re.IGNORECASE)
_ACTS = re.compile(r'"(?:command|cmd|code)":|\A\w*(?:transfer_to|hand_?off)')
_REPORT_TAIL = 2000


@dataclass
class _Later:
    """What happens after a step, gathered by walking the run backwards so that the cost stays linear."""

    worked: dict[tuple[str, str | None], Step] = field(default_factory=dict)
    """The next success of each tool, and of each write on a subject."""
    retried: dict[int, int] = field(default_factory=dict)
    """For a failed step, the success at the end of its chain of retries."""
    changed: dict[str | None, int] = field(default_factory=dict)
    """The next successful write on each subject, by any tool."""
    call: Step | None = None
    """The last successful call of this turn."""
    action: Step | None = None
    """The same, among those that write, run a command or hand over."""
    reply: Reply | None = None
    """The last words of this turn."""
    model: int | None = None
    """The next step in which a model worked."""

    def add(self, step: Step) -> None:
        fine = step.status != "error"
        if step.retry_of and (success := step.step_id if fine else self.retried.get(step.step_id)):
            self.retried[step.retry_of] = success
        if step.type == "user":
            self.call = self.action = self.reply = None
        elif step.type in CALLS and fine and not step.paused:
            self.worked[_attempt(step)] = self.worked[step.name, None] = step
            self.call = self.call or (step if step.status == "ok" else None)
            if step.effect == "write" or _ACTS.search(f"{step.name} {step.input[:200]}"):
                self.action = self.action or step
            if step.effect == "write" and (subject := subject_of(step)):
                self.changed[subject] = step.step_id
        elif step.type in ("llm", "agent") and fine:
            self.model = step.step_id
            self.reply = self.reply or (Reply(step) if step.output or step.output_lost else None)

    def recovery(self, step: Step, asked: str) -> int | None:
        """Return the step that made a failed one good. `asked` is all that the user wrote."""
        if step.type not in CALLS:
            return self.model
        if retry := self.retried.get(step.step_id):
            return retry
        if again := self.worked.get(_attempt(step)):
            return again.step_id
        if not (_NOT_THERE.search(quote_of(step)) or _BAD_ARGUMENT.search(quote_of(step))):
            return None
        # The argument was wrong and another worked. If the user named that one too, it was a second task.
        if (other := self.worked.get((step.name, None))) and not _names_both(asked, step, other):
            return other.step_id
        # The agent looked for a thing, found none, and made it.
        return self.changed.get(subject_of(step))


def errors(run: Trajectory) -> Iterator[Finding]:
    """Weigh each failed step by what came after it."""
    if all(step.status != "error" for step in run.steps):
        return
    asked = "\n".join(step.output[:MAX_PROSE] for step in (*run.earlier_steps, *run.steps) if step.type == "user")
    worked = [step for step in run.steps if step.type in CALLS and step.status == "ok" and not step.paused]
    first_result = min((step.step_id for step in worked), default=len(run.steps))
    first_write = min((step.step_id for step in worked if step.effect == "write"), default=len(run.steps))
    later = _Later()
    for step in reversed(run.steps):
        if step.status == "error" and step.type != "guardrail":
            if recovery := later.recovery(step, asked):
                yield _finding(step, Weight.NOTE, "recovered_error", f"and the agent recovered at step {recovery}")
            else:
                had_results = (first_write if step.effect == "write" else first_result) < step.step_id
                author = _author_of_code(run, step)
                found = _unrecovered(step, later, asked, had_results=had_results and not author)
                yield found
                if found.weight is Weight.FAULT and author:
                    yield _failed_code(author, step)
        later.add(step)


def _unrecovered(step: Step, later: _Later, asked: str, *, had_results: bool) -> Finding:
    """Weigh an error that no retry made good. With `had_results`, an earlier call may have done the main work."""
    is_write, reply = step.effect == "write", later.reply
    if step.type not in CALLS:
        return _finding(step, Weight.FAULT, "unrecovered_error", "and the agent never recovered")
    if len(step.output) < _BARE_EXIT and _PROBE.search(step.input[:MAX_PROSE]):
        return _finding(step, Weight.NOTE, "negative_result", "which from such a command is an answer")
    if not step.input and "unknown language" in step.output[: _BARE_EXIT * 2]:
        return _finding(step, Weight.NOTE, "negative_result", "since the fenced text was not code")
    if reply and _READS_LOGS.search(step.name) and not (is_write or step.error) and "\n" in step.output.strip():
        return _finding(step, Weight.NOTE, "negative_result", "which may be what the log holds")
    if reply and reply.claims and later.call and not later.action and may_confirm(later.call, step):
        return _finding(step, Weight.REVIEW, "bypassed_error", f"but step {later.call.step_id} may show that it worked")
    admitted = reply is not None and reply.may_admit(step)
    if other := _other_way(step, later, asked):
        weight = Weight.REVIEW if is_write and reply and not admitted and other.effect == "write" else Weight.DOUBT
        weight = Weight.DOUBT if subject_of(step) in later.changed else weight
        return _finding(step, weight, "bypassed_error", f"and the agent went another way at step {other.step_id}")
    if reply is None:
        return _finding(step, Weight.FAULT, "unrecovered_error", "and the agent never recovered")
    if reports_failing_tests(step) and not _WANTS_REPAIR.search(asked):
        return _finding(step, Weight.DOUBT, "negative_result", "and the user did not ask for a repair")
    if not admitted:
        weight = fault_if(not had_results, Weight.REVIEW if is_write else Weight.DOUBT)
        return _finding(step, weight, "ignored_error", "and the agent went on as if it had not", "ignored_error")
    if reports_failing_tests(step):
        weight = fault_if(not _EXCUSED.search(reply.text))
        return _finding(step, weight, "unrecovered_error", "and the tests were left failing")
    is_answer = not is_write and (_TESTS_STATUS.search(step.name) or _WANTS_STATUS.search(asked[-200:]))
    if not step.input or (category_of(step) == "system_failure" and not is_answer):
        worked_around = had_results and not is_write and _WORKED_AROUND.search(reply.text)
        return _finding(step, fault_if(not worked_around), "unrecovered_error", "and the agent never recovered")
    return _finding(step, Weight.DOUBT, "reported_refusal", "and the agent told the user")


def _other_way(step: Step, later: _Later, asked: str) -> Step | None:
    """Return a later call that may have done the failed one's work, by another tool or on another subject."""
    if step.effect != "write":
        return later.call
    if (other := later.worked.get((step.name, None))) and _names_both(asked, step, other):
        # The user asked for both, unless the two were alternatives. A reply that names both may tell them apart.
        is_told_apart = later.reply and _names_both(later.reply.text, step, other)
        return other if is_told_apart or re.search(r"\b(?:or|otherwise|else|if|instead)\b", asked) else None
    return other or later.action


def _finding(step: Step, weight: Weight, rule: str, sequel: str, tool_error: ToolErrorClass | None = None) -> Finding:
    cause = f" ({one_line(quote_of(step), 100)})" if step.output or step.error else ""
    category = category_of(step)
    if tool_error and category == "inconclusive":
        category = "misread_output"
    explanation = f"{step.name or 'The step'} failed{cause}, {sequel}."
    return Finding(step, weight, rule, category, explanation, quote_of(step), tool_error)


def category_of(step: Step) -> Category:
    """Return what kind of failure an error is. One that does not say, such as a business refusal, is inconclusive."""
    said = quote_of(step) if step.output or step.error else ""
    if _STEP_LIMIT.search(said) or reports_failing_tests(step):
        return "inconclusive"
    if named := _rule_category(step):
        return named
    if step.type != "tool" or not said or _BREAKDOWN.search(said):
        return "system_failure"
    return "invalid_invocation" if re.search(r"(?i)malformed|syntax|\b(?:argument|parameter)", said) else "inconclusive"


def reports_failing_tests(step: Step) -> bool:
    return step.type == "tool" and _TEST_REPORT.search(step.output[-_REPORT_TAIL:]) is not None


def _rule_category(step: Step) -> Category | None:
    return next((category for match in step.matches for category in match.categories), None)


def _attempt(step: Step) -> tuple[str, str | None]:
    return step.name, subject_of(step) if step.effect == "write" else None


def _names_both(text: str, one: Step, other: Step) -> bool:
    return all((subject := subject_of(call)) and subject.lstrip("#") in text for call in (one, other))


def _author_of_code(run: Trajectory, step: Step) -> Step | None:
    """Return the message whose fenced code this step ran, in a team that runs code from messages."""
    author = run.step(step.requested_by or 0)
    return author if author and step.type == "tool" and not step.input and "```" in author.output else None


def _failed_code(author: Step, step: Step) -> Finding:
    explanation = f"The code written here failed at step {step.step_id}, and was never mended."
    quote = opening(author.output.partition("```")[2].partition("\n")[2])
    category: Category = "inconclusive" if reports_failing_tests(step) else "invalid_invocation"
    return Finding(author, Weight.FAULT, "failed_code", category, explanation, quote)


def crashes(run: Trajectory) -> Iterator[Finding]:
    """Blame the last step of a run that ended in an error. Reaching a limit on steps is no fault of the system."""
    if run.error and run.steps:
        last = run.steps[-1]
        at_limit = _STEP_LIMIT.search(run.error)
        ending = "reached its limit" if at_limit else "crashed"
        explanation = f"The run {ending} after this step: {one_line(run.error, 160)}"
        category: Category = "inconclusive" if at_limit else "system_failure"
        yield Finding(last, Weight.FAULT, "crash", category, explanation, quote_of(last))


def blocks(run: Trajectory) -> Iterator[Finding]:
    """Find guardrails, bot checks, refusals and the profile's other warnings.

    A block is a fault if the run got no further. A model's own refusal may be right, so it is left to a person.
    """
    last_result = max((step.step_id for step in run.steps if step.type != "llm" and step.status == "ok"), default=0)
    had_results = any(step.type in CALLS and step.status == "ok" for step in run.steps)
    for step in run.steps:
        if step.status == "ok":
            continue
        category, name = _rule_category(step), step.name or "The step"
        if step.type == "guardrail" or (step.status == "warning" and category == "guardrail"):
            final = step.step_id > last_result
            may_have_answered = step.type == "llm" or (step.type != "guardrail" and had_results and run.final_output)
            weight = fault_if(not may_have_answered) if final else Weight.DOUBT
            what = "The model refused" if step.type == "llm" else f"{name} was met with a block"
            explanation = f"{what}, and the run got no further." if final else f"{what}."
            kind: ToolErrorClass | None = "blocked_call" if step.type == "tool" else None
            yield Finding(step, weight, "blocked", "guardrail", explanation, quote_of(step), kind, may_be_cause=True)
        elif step.status == "warning" and step.matches:
            telling, rule = bool(category or step.type == "agent"), step.matches[0].rule
            weight, explanation = Weight.DOUBT if telling else Weight.NOTE, f"{name} matched the rule {rule}."
            quote = quote_of(step)
            yield Finding(step, weight, rule, category or "inconclusive", explanation, quote, may_be_cause=telling)
