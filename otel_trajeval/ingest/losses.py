"""What the telemetry lost, in words for the user and the judge."""

from collections.abc import Iterator, Sequence

from otel_trajeval.model import Step

_MOST_LISTED = 8


def unanswered_warnings(steps: Sequence[Step]) -> Iterator[str]:
    if missing := [step for step in steps if step.type == "tool" and step.output_lost and not step.output]:
        yield f"No result was recorded for {_listed(missing)}."


def _listed(steps: Sequence[Step]) -> str:
    ids = ", ".join(str(step.step_id) for step in steps[:_MOST_LISTED])
    more = f" and {len(steps) - _MOST_LISTED} more" if len(steps) > _MOST_LISTED else ""
    return f"step{'s' * (len(steps) > 1)} {ids}{more}"
