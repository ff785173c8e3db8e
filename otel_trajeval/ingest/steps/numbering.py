"""Drafts become Steps."""

from collections.abc import Sequence

from otel_trajeval.ingest.steps.drafts import Draft
from otel_trajeval.ingest.steps.retries import retried_positions
from otel_trajeval.model.trajectory import Step


def numbered(drafts: Sequence[Draft], first: int = 1) -> tuple[Step, ...]:
    ids: dict[Draft | None, int] = {draft: number for number, draft in enumerate(drafts, first)}
    retried = {position: first + earlier for position, earlier in retried_positions(drafts)}
    return tuple(
        Step(
            step_id=ids[draft],
            type=draft.type,
            name=draft.name,
            status="error" if draft.failed else "ok",
            input=draft.input,
            output=draft.output,
            span_id=draft.span_id,
            retry_of=retried.get(position),
            source_index=draft.source_index,
            trace_id=draft.trace_id,
            agent=draft.agent,
            recipient=draft.recipient,
            requested_by=ids.get(draft.requester),
            call_id=draft.call_id,
            error=draft.error,
            input_lost=draft.input_lost,
            output_lost=draft.output_lost,
            paused=draft.paused,
            depth=draft.depth,
            start_ns=draft.start_ns,
            end_ns=draft.end_ns,
            usage=draft.usage,
        )
        for position, draft in enumerate(drafts)
    )
