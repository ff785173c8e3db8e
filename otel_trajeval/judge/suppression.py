"""Keeping the judge's own call out of the traces that it judges."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context, trace

JUDGING = context.create_key("trajeval.judging")
_UNSAMPLED = trace.NonRecordingSpan(trace.SpanContext(trace_id=1, span_id=1, is_remote=False))


@contextmanager
def untraced() -> Iterator[None]:
    """Set an unsampled parent, OpenTelemetry's suppression key and a key of our own.

    No one of them is enough: some instrumentors ignore the suppression key, and `always_on` ignores the parent.
    """
    quiet = trace.set_span_in_context(_UNSAMPLED, context.Context())
    quiet = context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True, quiet)
    token = context.attach(context.set_value(JUDGING, True, quiet))
    try:
        yield
    finally:
        context.detach(token)


def is_judging(parent: context.Context | None = None) -> bool:
    """Whether a span that starts now, under `parent`, belongs to a judge's call."""
    return bool(context.get_value(JUDGING) or (parent and context.get_value(JUDGING, parent)))
