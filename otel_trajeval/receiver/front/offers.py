"""A request, sorted into what the spool should do with it."""

import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from otel_trajeval.receiver.facts import is_assembled, may_hold_content
from otel_trajeval.receiver.spool import Offer
from otel_trajeval.receiver.spool.format import span_key
from otel_trajeval.traces.envelopes import TRACES, Signal

_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)


def has_valid_ids(span: Any) -> bool:
    trace_id, span_id = span.trace_id, span.span_id
    return len(trace_id) == 16 and len(span_id) == 8 and trace_id != _NO_TRACE and span_id != _NO_SPAN


def by_route(signal: Signal, request: Any, data: bytes) -> Iterator[tuple[Any, bytes, bool]]:
    """The request and whether a processor assembled it, or its two halves if a Collector batched both kinds."""
    resources = getattr(request, signal.resources)
    kinds = [is_assembled(resource) for resource in resources]
    if len(set(kinds)) < 2:
        yield request, data, any(kinds)
        return
    for assembled in (False, True):
        chosen = [resource for resource, kind in zip(resources, kinds, strict=True) if kind == assembled]
        half = signal.request(**{signal.resources: chosen})
        yield half, half.SerializeToString(), assembled


def offer_of(signal: Signal, request: Any, data: bytes, *, assembled: bool) -> Offer:
    items = [item for _, _, items in signal.walk(request) for item in items]
    if signal is TRACES:
        keys = [span_key(span) for span in items]
        trace_ids = dict.fromkeys([span.trace_id for span in items])
    else:
        keys = list(_log_keys(request))
        trace_ids = dict.fromkeys(record.trace_id for record in items if may_hold_content(record))
    # A processor's copy must not pass for the original, which may come this way too, and has to be forwarded.
    keys = [f"{key}+" for key in keys] if assembled else keys
    return Offer(signal, data, len(items), keys, [trace_id.hex() for trace_id in trace_ids])


def without(offer: Offer, request: Any, known: Collection[str]) -> Offer:
    """The offer less the items that are known, or that it repeats. They are taken out of `request` too."""
    keys = iter(offer.keys)
    kept: dict[str, str] = {}

    def is_new(item: Any) -> bool:
        key = next(keys)
        if key in known or key in kept:
            return False
        kept[key] = item.trace_id.hex()
        return True

    offer.signal.keep(request, is_new)
    remaining = set(kept.values())
    trace_ids = [trace_id for trace_id in offer.trace_ids if trace_id in remaining]
    return replace(offer, data=request.SerializeToString(), items=len(kept), keys=list(kept), trace_ids=trace_ids)


def _log_keys(request: Any) -> Iterator[str]:
    """A record has no id, so it is known by its time, source and content. Equal ones in a request are numbered."""
    counts: Counter[str] = Counter()
    for resource in request.resource_logs:
        source = blake2b(resource.resource.SerializeToString(), digest_size=12)
        for record in (record for scope in resource.scope_logs for record in scope.log_records):
            content = source.copy()
            content.update(record.SerializeToString())
            # With no time of its own, a line that is logged again could not be told from a retry.
            at = record.observed_time_unix_nano or record.time_unix_nano or time.time_ns()
            key = f"{at:x}.{content.hexdigest()}"
            counts[key] += 1
            yield f"{key}.{counts[key]}"
