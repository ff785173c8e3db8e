"""The partial order: what must have succeeded before a call begins."""

from collections.abc import Sequence

from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import ToolRules
from otel_trajeval.policy.findings import Breach
from otel_trajeval.policy.history import History
from otel_trajeval.policy.patterns import matches


def prerequisites(key: str, rules: ToolRules, tool: str) -> list[str]:
    """Under a pattern such as `*`, a tool does not wait for itself."""
    return [needed for needed in rules.after if key == tool or not matches(needed, tool)]


def follows(needed: Sequence[str], call: Call, history: History) -> Breach | None:
    done = {pattern: history.succeeded.latest(pattern) for pattern in needed}
    missing = {pattern: history.started.latest(pattern) for pattern in needed if not done[pattern]}
    if not missing:
        for earlier in filter(None, done.values()):
            earlier.require_outcome()
        return None
    history.require_all_steps()
    tried = [earlier for earlier in missing.values() if earlier]
    causes = " and ".join(f"{pattern} {_fate(earlier, history)}" for pattern, earlier in missing.items())
    return Breach(
        f"{call.tool} was called while {causes}.",
        "ignored_error" if any(earlier not in history.running for earlier in tried) else "wrong_order",
        "process",
        tuple(earlier.step for earlier in tried),
    )


def _fate(earlier: Call | None, history: History) -> str:
    if earlier is None:
        return "had not been called"
    return "had not finished" if earlier in history.running else "had failed"
