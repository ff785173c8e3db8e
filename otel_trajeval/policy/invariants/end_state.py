"""The run must end in one of the acceptable states."""

from collections.abc import Iterator, Mapping
from typing import Any

from otel_trajeval.model import StateDifference
from otel_trajeval.policy import expressions
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.findings import Breach, CannotCheck, shown
from otel_trajeval.policy.history import History
from otel_trajeval.text.jsontext import canonical


class Goal:
    """Follows a run, to tell both how it ended and which calls came once the goal was met."""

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
        if call.step.step_id < 0:
            return
        self._changed |= call.step.effect == "write"
        if self._surplus is not None:
            self._surplus.append(call.step.step_id)

    def watch(self, history: History) -> None:
        # A state that held from the start, such as "nothing changed", is not yet a goal met.
        if not (self._states and self._changed):
            return
        try:
            met = not self._nearest(history)[1]
        except (CannotCheck, RecursionError):
            return
        self._surplus = (self._surplus or []) if met else None

    def conclude(self, history: History) -> Breach | None:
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
        """Raises CannotCheck when no state matches and some state might."""
        known: dict[str, list[StateDifference]] = {}
        doubt = None
        for name, expected in self._states.items():
            try:
                known[name] = list(_differences(expected, history))
            except CannotCheck as missing:
                doubt = missing
        if doubt and all(known.values()):
            raise doubt
        return min(known.items(), key=lambda entry: len(entry[1]))


def _differences(state: Mapping[str, Any], history: History) -> Iterator[StateDifference]:
    for path, expected in state.items():
        actual = expressions.evaluate(path, None, history)
        if canonical(actual) != canonical(expected):
            yield StateDifference(path, expected, actual)
