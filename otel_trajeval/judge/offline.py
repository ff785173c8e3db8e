"""The judge that needs no model."""

from otel_trajeval.model import FailureStep, OfflineFindings, Trajectory
from otel_trajeval.signals.sources import leaves, with_sources
from otel_trajeval.text.jsontext import parse_or_none


def judge_offline(marked: Trajectory, *, max_steps: int) -> OfflineFindings:
    failures = [
        FailureStep(
            step.step_id, "invented_information", f"{key} = {value} has no source.", step.input[:200], "offline"
        )
        for step, sources in with_sources(marked)
        if step.effect == "write" and sources.complete
        for key, value in leaves(parse_or_none(step.input))
        if isinstance(value, int | float) and not sources.has(value)
    ]
    return OfflineFindings(tuple(failures[:max_steps]), (), any(step.status != "ok" for step in marked.steps))
