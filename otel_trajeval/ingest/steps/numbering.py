"""Drafts become Steps."""

from collections.abc import Sequence

from otel_trajeval.ingest.steps.drafts import Draft
from otel_trajeval.ingest.steps.retries import retried_positions
from otel_trajeval.model.trajectory import Step


def numbered(drafts: Sequence[Draft], first: int = 1) -> tuple[Step, ...]:
    ids: dict[Draft | None, int] = {draft: number for number, draft in enumerate(drafts, first)}
    retried = {position: first + earlier for position, earlier in retried_positions(drafts)}
    return tuple(
        _step(draft, ids[draft], retried.get(position), ids.get(draft.requester))
        for position, draft in enumerate(drafts)
    )


def _step(draft: Draft, step_id: int, retry_of: int | None, requested_by: int | None) -> Step:
    # In the order of Step's fields, since this many keywords are slow to pass.
    return Step(
        step_id,
        draft.type,
        draft.name,
        "error" if draft.failed else "ok",
        draft.input,
        draft.output,
        draft.span_id,
        retry_of,
        draft.source_index,
        draft.trace_id,
        draft.agent,
        draft.recipient,
        requested_by,
        draft.call_id,
        draft.error,
        draft.input_lost,
        draft.output_lost,
        draft.paused,
        draft.depth,
        draft.start_ns,
        draft.end_ns,
        draft.usage,
    )
