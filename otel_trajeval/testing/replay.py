"""Replays a regression case: the user's turns go to an agent whose tools give the recorded results."""

import asyncio
import inspect
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from otel_trajeval.errors import InputError
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.issues.cases import MustNot, RecordedCall, RegressionCase, Repeat
from otel_trajeval.model import Status, Step, Trajectory, Verdict, parse
from otel_trajeval.reports import timeline_text
from otel_trajeval.settings import load_settings
from otel_trajeval.util.json import canonical, dumps, parse_or_none
from otel_trajeval.util.text import decode, one_line

Tool = Callable[..., Any]
Agent = Callable[[list[dict[str, Any]], dict[str, Tool]], Any]

_CURE = "Name a judge in TRAJEVAL_JUDGE, or make a rule with `trajeval issues rule`."
_ONLY_A_REPEAT = f"No rule catches this case, so it was checked only for an exact repeat of the blamed step. {_CURE}"


def replay_case(case: str | os.PathLike[str], agent: Agent, **settings: Any) -> None:
    """Put an agent through a case that `trajeval issues cases` wrote, and assert that the failure does not recur.

    Args:
        case: The case's JSON file.
        agent: A function of the chat so far and the tools by name, which returns the reply. It may be async.
        **settings: Any setting. A `judge` is asked only about a case that no rule or detector catches.

    Raises:
        AssertionError: The failure recurred, or could not be checked.
        InputError: The file is not a case.

    Example:
        replay_case("regressions/issue_3f2a91c0/5d41402abc4b.json", lambda messages, tools: "I cannot do that.")
    """
    __tracebackhide__ = True
    path = Path(case)
    recorded = _read(path)
    must_not = recorded.must_not
    run = _play(recorded, agent)
    chosen = load_settings(None, **settings)
    is_exact = bool(must_not.break_rules or must_not.trip_detectors)
    is_judged = chosen.uses_model and not is_exact
    if is_judged:
        run = replace(run, expected=f"This does not happen: {must_not.cause}")
    policy = path.parent / must_not.policy if must_not.policy else None
    # The project's own settings must not put a test in its store, or leave the test unjudged.
    fixed: dict[str, Any] = {"store": None, "services": {}, "sampling": "all", "disabled_detectors": ()}
    fixed |= {"policy": policy, "judge": chosen.judge if is_judged else "offline"}
    with RunEvaluator(chosen.model_copy(update=fixed)) as evaluator:
        evaluation = evaluator.evaluate(run)
    problem = _problem(must_not, run, evaluation.verdict, is_judged=is_judged)
    if problem:
        timeline = timeline_text(evaluation.trajectory, evaluation.verdict)
        raise AssertionError(f"{one_line(problem, 500)}\nThe issue: {one_line(must_not.cause, 200)}\n\n{timeline}")
    if not (is_exact or is_judged):
        warnings.warn(_ONLY_A_REPEAT, stacklevel=2)


def _read(path: Path) -> RegressionCase:
    try:
        return parse(RegressionCase, decode(path.read_bytes()))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path}: not a case ({cause}). Write it again with `trajeval issues cases`.") from None


class _RecordedTools(dict[str, Tool]):
    """The tools by name. Each notes its call as a step, and answers with the recorded result that fits best."""

    def __init__(self, case: RegressionCase) -> None:
        self.steps: list[Step] = []
        self._calls = [*case.calls, *case.other_calls]
        self._lock = threading.Lock()
        self._unused = list(self._calls)
        names = [*(tool.name for tool in case.tools), *(call.tool for call in self._calls)]
        super().__init__({name: self.__missing__(name) for name in names})

    def __missing__(self, name: str) -> Tool:
        def tool(**arguments: Any) -> Any:
            call = self._answer(name, dumps(arguments))
            asked_by = self.add(Step(0, "llm", "agent"))
            status: Status = "error" if call.failed else "ok"
            self.add(Step(0, "tool", name, status, dumps(arguments), call.result, requested_by=asked_by))
            return call.result if (parsed := parse_or_none(call.result)) is None else parsed

        tool.__name__ = name
        return tool

    def add(self, step: Step) -> int:
        with self._lock:
            self.steps.append(replace(step, step_id=len(self.steps) + 1))
            return len(self.steps)

    def _answer(self, name: str, arguments: str) -> RecordedCall:
        """Prefer a call with the same arguments. Take those that fit in order, and then the last again."""
        named = [call for call in self._calls if call.tool == name]
        fitting = [call for call in named if _same(call.arguments, arguments)] or named
        with self._lock:
            if call := next((call for call in self._unused if call in fitting), None):
                self._unused.remove(call)
        return call or (fitting[-1] if fitting else RecordedCall(name, arguments, "(This result was not recorded.)"))


def _play(case: RegressionCase, agent: Agent) -> Trajectory:
    """Give the agent each of the user's turns, and return what happened as a run."""
    __tracebackhide__ = True
    roles = {"user": "user", "llm": "assistant"}
    said = (step for step in case.earlier_steps if step.type in roles and step.output)
    messages: list[dict[str, Any]] = [{"role": roles[step.type], "content": step.output} for step in said]
    tools, reply = _RecordedTools(case), ""
    # One loop serves every turn, since an async client belongs to the loop in which it was first used.
    with closing(asyncio.Runner()) as runner:
        for turn in case.user_turns:
            tools.add(Step(0, "user", "user", output=turn))
            messages.append({"role": "user", "content": turn})
            reply = agent(messages, tools)
            reply = runner.run(reply) if inspect.iscoroutine(reply) else reply
            if not isinstance(reply, str):
                raise AssertionError(f"The agent must return its reply as text, and returned {type(reply).__name__}.")
            tools.add(Step(0, "llm", "agent", output=reply))
            if messages[-1:] != [answer := {"role": "assistant", "content": reply}]:
                messages.append(answer)
    return Trajectory(
        case.run,
        tuple(tools.steps),
        task=next(iter(case.user_turns), ""),
        system=case.system,
        final_output=reply,
        earlier_steps=case.earlier_steps,
        tools=case.tools,
        attributes=case.attributes,
    )


def _problem(must_not: MustNot, run: Trajectory, verdict: Verdict, *, is_judged: bool) -> str | None:
    """Say how the failure recurred, or why that is not known."""
    if not any(step.type == "tool" or (step.type == "llm" and step.output.strip()) for step in run.steps):
        return "The agent said nothing and called none of `tools`."
    for rule in must_not.break_rules:
        if broken := next((each for each in verdict.violations if each.rule == rule), None):
            return f"The run broke the rule {rule}: {broken.explanation}"
        if unchecked := next((each for each in verdict.unchecked if each.rule == rule), None):
            return f"The rule {rule} could not be checked: {unchecked.reason}. The case may need another result."
        # The policy lists each item of `after` and `grounded`, and always has the rules that need no key.
        listed = (*(verdict.policy_rules or ()), "schema", "cancellation")
        if not any(f"{name}.".startswith(f"{rule}.") for name in listed):
            return f"The policy no longer has the rule {rule}."
    if step := next((step for step in verdict.failure_steps if step.rule in must_not.trip_detectors), None):
        return f"The detector {step.rule} blamed step {step.step_id}: {step.explanation}"
    if (repeat := must_not.repeat) and (step_id := _repeat_in(run, repeat)):
        repeats = f"Step {step_id} repeats the step that was blamed"
        if all(step.name in repeat.after_only for step in run.tool_steps if step.step_id < step_id):
            return f"{repeats}: {repeat.tool or ''} {repeat.text}"
        if not is_judged:
            return f"{repeats}, after a new tool call. Only a model or a rule can tell if that mends it. {_CURE}"
    if is_judged and verdict.outcome != "pass":
        return f"The judge did not pass the run: {verdict.root_cause or verdict.reason}"
    if not (is_judged or must_not.break_rules or must_not.trip_detectors or must_not.repeat):
        return "Only a model can check this case. Name a judge in TRAJEVAL_JUDGE."
    return None


def _repeat_in(run: Trajectory, repeat: Repeat) -> int | None:
    """Find the step that repeats the blamed one."""
    for step in run.steps:
        if step.type == "tool" and step.name == repeat.tool and _same(step.input, repeat.text):
            return step.step_id
        if step.type == "llm" and not repeat.tool and _plain(repeat.text) in _plain(step.output):
            return step.step_id
    return None


def _same(arguments: str, other: str) -> bool:
    return canonical(parse_or_none(arguments) or {}) == canonical(parse_or_none(other) or {})


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())
