"""Each step's status, from the rule profile beside what its span recorded."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from otel_trajeval.model import Effect, RuleMatch, Status, Step, Trajectory
from otel_trajeval.signals.effects import tool_effect
from otel_trajeval.signals.profile import Profile
from otel_trajeval.text.safe import clip

RECORDED = "span_status"
"""The name of the match that stands for the telemetry's own status."""
SEVERITY: dict[Status, int] = {"ok": 0, "warning": 1, "error": 2}


def mark(
    trajectory: Trajectory, profile: Profile, effect_of: Callable[[str], Effect | None] = lambda _: None
) -> Trajectory:
    """Set `status`, `matches` and `effect`. Earlier marks are replaced, so a stored run can meet a new profile."""
    definitions = {tool.name: tool for tool in trajectory.tools}

    @cache
    def effect(name: str) -> Effect:
        return effect_of(name) or tool_effect(name, definitions.get(name))

    def marked(step: Step) -> Step:
        status, matches = _judged(step, profile)
        step_effect = effect(step.name) if step.type == "tool" else None
        if (status, matches, step_effect) == (step.status, step.matches, step.effect):
            return step
        return replace(step, status=status, matches=matches, effect=step_effect)

    return replace(
        trajectory,
        steps=tuple(map(marked, trajectory.steps)),
        earlier_steps=tuple(map(marked, trajectory.earlier_steps)),
    )


def _judged(step: Step, profile: Profile) -> tuple[Status, tuple[RuleMatch, ...]]:
    matches = () if step.paused else profile.match(step.output, step.type, step.name)
    if step.error and not (matches or step.paused):
        matches = profile.match(step.error, "tool", step.name)
    status = matches[0].status if matches else "ok"
    recorded = _recorded_status(step)
    if recorded == "ok":
        return status, matches
    own = RuleMatch(RECORDED, recorded, quote=clip((step.error or "").strip().partition("\n")[0], 240).rstrip("…"))
    return max(status, recorded, key=SEVERITY.__getitem__), (*matches, own)


def _recorded_status(step: Step) -> Status:
    """The status that the telemetry gave. Once a step has been marked, its matches hold that."""
    if not step.matches:
        return step.status
    return next((match.status for match in step.matches if match.rule == RECORDED), "ok")
