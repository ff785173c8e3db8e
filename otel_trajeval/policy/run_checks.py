"""The rules that apply to a run as a whole: citations, end states, required calls, conditions and the reference."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from otel_trajeval.model import StateDifference, Step
from otel_trajeval.policy import expressions
from otel_trajeval.policy.calls import Call, matches
from otel_trajeval.policy.history import History
from otel_trajeval.policy.results import Breach, CannotCheck, shown
from otel_trajeval.policy.schema import Citations, ReferenceCall
from otel_trajeval.util.json import canonical, leaves, parse_or_none
from otel_trajeval.util.regex import compile_regex
from otel_trajeval.util.text import well_formed

_TOKEN = re.compile(r"""[^\s"'<>()\[\]{},;\\]+""")
_TRAILING = ".,;:!?/*`"


class CitationCheck:
    """Checks that whatever the agent cites was retrieved before.

    A source can be cited by any word of its text, or by any of its JSON values whole.
    """

    def __init__(self, rule: Citations) -> None:
        self._rule = rule
        self._names: set[str] = set()
        self._lost = False

    def add(self, step: Step) -> None:
        """Take in a step, if it is a source."""
        is_source = step.type == "tool" and any(matches(pattern, step.name) for pattern in self._rule.sources)
        if (is_source or step.type == "retrieval") and step.status != "error":
            self._lost |= step.output_lost
            parsed = parse_or_none(step.output)
            for key, leaf in leaves(step.output if parsed is None else parsed):
                text = str(leaf)
                self._names.update(name.rstrip(_TRAILING) for name in (key, text, *_TOKEN.findall(text)))

    def check(self, step: Step, history: History) -> Breach | None:
        """Check all that one step cites."""
        if step.type != "llm" or step.step_id < 0:
            return None
        for match in compile_regex(self._rule.pattern).finditer(well_formed(step.output)):
            cited = next(filter(None, match.groups() or [match.group()]), None)
            if cited and cited.rstrip(_TRAILING) not in self._names:
                if self._lost:
                    raise CannotCheck("a retrieved source was not captured whole")
                history.require_true(cited)
                history.require_all_steps()
                return Breach(f"{shown(cited)} is cited, and was never retrieved.", layer="outcome", about=cited)
        if step.output_lost:
            raise CannotCheck("the agent's words were not captured whole")
        return None


class EndStateCheck:
    """Checks that a run ends in an acceptable state, and finds the calls made once that goal was met."""

    def __init__(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        self._states = states
        self._changed = False
        self._surplus: list[int] | None = None
        """The calls made since the goal was met. None while it is not."""
        self.reached: bool | None = None
        self.differences: tuple[StateDifference, ...] = ()

    @property
    def calls_after(self) -> tuple[int, ...]:
        return tuple(self._surplus or ()) if self.reached else ()

    def count(self, call: Call) -> None:
        """Take in a call as it begins."""
        if call.step.step_id < 0:
            return
        self._changed |= call.step.effect == "write"
        if self._surplus is not None:
            self._surplus.append(call.step.step_id)

    def watch(self, history: History) -> None:
        """See whether the goal is met now."""
        # A state that held from the start, such as "nothing changed", is not yet a goal met.
        if not (self._states and self._changed):
            return
        try:
            met = not self._nearest(history)[1]
        except (CannotCheck, RecursionError):
            return
        self._surplus = (self._surplus or []) if met else None

    def conclude(self, history: History) -> Breach | None:
        """Check the state at the end of the run."""
        history.require_all_steps()
        name, differences = self._nearest(history)
        self.reached, self.differences = not differences, tuple(differences)
        if not differences:
            return None
        first = differences[0]
        return Breach(
            f"The run ended in no acceptable state. The nearest is {name}, where {first.path} "
            f"should be {shown(first.expected)} and is {shown(first.actual)}.",
            layer="outcome",
        )

    def _nearest(self, history: History) -> tuple[str, list[StateDifference]]:
        """Find the state with the fewest differences. Raises CannotCheck if none matches and some might."""
        known: dict[str, list[StateDifference]] = {}
        doubt = None
        for name, expected in self._states.items():
            try:
                known[name] = _differences(expected, history)
            except CannotCheck as missing:
                doubt = missing
        if doubt and all(known.values()):
            raise doubt
        return min(known.items(), key=lambda entry: len(entry[1]))


def _differences(state: Mapping[str, Any], history: History) -> list[StateDifference]:
    """Compare the run with one end state. Raises CannotCheck if some value is unknown and no other differs."""
    found, doubt = [], None
    for path, expected in state.items():
        try:
            actual = expressions.evaluate(path, history, may_be_absent=expected is None)
        except CannotCheck as missing:
            doubt = missing
            continue
        if canonical(actual) != canonical(expected):
            found.append(StateDifference(path, expected, actual))
    if doubt and not found:
        raise doubt
    return found


def required(pattern: str, history: History) -> Breach | None:
    """Check that a tool succeeded before the run ended."""
    if history.called(pattern):
        return None
    return Breach(f"The run ended with no successful call of {pattern}.", "missing_call", "process")


def condition(name: str, source: str, history: History) -> Breach | None:
    """Check that an expression is true when the run ends."""
    history.require_all_steps()
    objection = expressions.objection(source, None, history)
    return Breach(f"The run's ending breaks {name}: {objection}.", layer="process") if objection else None


def differences_from(reference: Sequence[ReferenceCall], calls: Sequence[Call]) -> Iterator[str]:
    """Describe how a run differs from one good route. These are observations, and fail nothing."""
    if not reference:
        return
    unmatched = dict.fromkeys(call for call in calls if call.step.status != "error" and call.ran)
    matched: list[Call] = []
    for expected in reference:
        if call := next((call for call in unmatched if _same(expected, call)), None):
            del unmatched[call]
            matched.append(call)
        else:
            given = f" with {shown(expected.arguments)}" if expected.arguments else ""
            yield f"The reference calls {expected.tool}{given}, and the trace shows no such call."
    if unmatched:
        yield f"Calls that are not in the reference: {len(unmatched)}, from step {next(iter(unmatched)).step.step_id}."
    for first, second in pairwise(matched):
        if first.step.step_id > second.step.step_id:
            yield f"The reference calls {first.tool} before {second.tool}, and this run called it after."


def _same(expected: ReferenceCall, call: Call) -> bool:
    return call.is_named(expected.tool) and all(
        call.readable and canonical(call.arguments.get(name)) == canonical(value)
        for name, value in expected.arguments.items()
    )
