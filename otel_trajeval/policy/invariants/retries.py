"""An effect that is not idempotent is repeated only under the same key."""

from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import ToolRules
from otel_trajeval.policy.findings import Breach, CannotCheck
from otel_trajeval.policy.history import History
from otel_trajeval.text.jsontext import canonical


class Attempts:
    """The last call that asked for each effect."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, str | None, str], Call] = {}
        self._tools: set[str] = set()
        self._unreadable: set[str] = set()

    def add(self, rules: ToolRules, call: Call) -> None:
        if not rules.repeats_are_unsafe:
            return
        self._tools.add(call.tool)
        try:
            self._last[_effect(rules, call)] = call
        except (CannotCheck, RecursionError):
            self._unreadable.add(call.tool)

    def not_repeated(self, rules: ToolRules, call: Call, history: History) -> Breach | None:
        earlier = self._last.get(_effect(rules, call)) if call.tool in self._tools else None
        if earlier is None:
            if call.tool in self._unreadable:
                raise CannotCheck(f"the arguments of an earlier {call.tool} cannot be read")
            if not (rules.idempotency_key and call.readable and call.arguments.get(rules.idempotency_key)):
                history.require_all_steps()
            return None
        key, earlier_key = (each.arguments.get(rules.idempotency_key or "") for each in (call, earlier))
        # A new key after a success asks for a second effect on purpose. After a failure it may double the first.
        settled = earlier not in history.running and earlier.step.status != "error"
        if key and earlier_key and (key == earlier_key or settled):
            return None
        explanation = f"{call.tool} is not idempotent, and was repeated without the same idempotency key."
        return Breach(explanation, "repeated_call", related=(earlier.step,))


def _effect(rules: ToolRules, call: Call) -> tuple[str, str | None, str]:
    rest = {name: value for name, value in call.arguments.items() if name != rules.idempotency_key}
    return call.tool, rules.idempotency_key, canonical(rest)
