"""What both protocols do with a request: check it, drop what was taken before, and have the rest on disk."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from otel_trajeval.receiver.complaints import complain
from otel_trajeval.receiver.front import offers
from otel_trajeval.receiver.front.access import Access
from otel_trajeval.receiver.front.budget import Budget
from otel_trajeval.receiver.front.decoding import parse
from otel_trajeval.receiver.front.refusal import Refusal
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.receiver.spool import Offer, Spool, SpoolError
from otel_trajeval.settings import Settings
from otel_trajeval.traces.envelopes import TRACES, Signal

INSTANCE_HEADER = "trajeval-instance"
"""Names the receiver that forwarded a request, so that it knows its own."""
MAX_ITEMS = 500_000


class Intake:
    def __init__(self, settings: Settings, spool: Spool, access: Access, metrics: Metrics, instance: str) -> None:
        self.access, self.metrics = access, metrics
        self.max_bytes = settings.max_request_bytes
        # Room for the largest request, both compressed and not.
        self.budget = Budget(max(2 * self.max_bytes, 16 << 20))
        self._spool, self._instance = spool, instance
        self._forwards = settings.forward is not None and settings.emit == "all"
        self._holds = settings.delivery == "annotate"

    def admit(self, headers: Mapping[str, Any]) -> None:
        """What can be refused before the body is read. Raises Refusal."""
        self.access.check(headers.get("authorization", ""))
        if headers.get(INSTANCE_HEADER) == self._instance:
            self.metrics.loops.inc()
            raise Refusal("loop", "--forward leads back to this receiver. Spans are kept. Point it at your backend.")

    def take(self, signal: Signal, data: bytes) -> Any:
        """The response, once the request is on disk. Raises Refusal."""
        try:
            return self._take(signal, data)
        except SpoolError as error:
            raise Refusal("spool", f"{error}. Check the backend, the disk and max_spool_bytes.") from None

    def note(self, refusal: Refusal) -> None:
        self.metrics.refused.labels(refusal.reason).inc()
        # What is wrong with a body is for its sender alone, since it may name the body's keys.
        detail = "it is malformed. Its sender was told how." if refusal.reason == "malformed" else refusal
        complain(f"refused a request: {detail}", kind=f"refused {refusal.reason}")

    def _take(self, signal: Signal, data: bytes) -> Any:
        request, data = parse(signal, data)
        count = signal.count(request)
        if count > MAX_ITEMS:
            raise Refusal("too_large", f"the request is too large: over {MAX_ITEMS:,} items. Send smaller batches.")
        if signal is TRACES:
            signal.keep(request, offers.has_valid_ids)
        if invalid := count - signal.count(request):
            data = request.SerializeToString()
        for half, half_data, assembled in offers.by_route(signal, request, data):
            offer = offers.offer_of(signal, half, half_data, assembled=assembled)
            forward, hold = self._forwards and not assembled, self._holds and signal is TRACES
            self._store(replace(offer, forward=forward, hold=hold), half)
        return self._partial_success(invalid) if invalid else signal.response()

    def _store(self, offer: Offer, request: Any) -> None:
        offered = offer.items
        if len(set(offer.keys)) < offered:
            offer = offers.without(offer, request, ())
        while offer.items and (offer.forward or offer.trace_ids) and (known := self._spool.add(offer)):
            if self._forwards and any(known.values()):
                self._note_loop()
            offer = offers.without(offer, request, known)
        self.metrics.received.labels(offer.signal.name).inc(offered)
        self.metrics.duplicates.labels(offer.signal.name).inc(offered - offer.items)

    def _partial_success(self, invalid: int) -> Any:
        message = "a span needs a trace id of 16 bytes and a span id of 8, neither all zeros"
        self.metrics.invalid_spans.inc(invalid)
        complain(f"rejected some spans: {message}.")
        return TRACES.response(partial_success={"rejected_spans": invalid, "error_message": message})

    def _note_loop(self) -> None:
        self.metrics.loops.inc()
        complain(
            "our own verdicts came back, so --forward leads to this receiver itself through a loop. Nothing goes "
            "round twice. Point --forward at your backend, or add --emit verdicts if it has the spans already."
        )
