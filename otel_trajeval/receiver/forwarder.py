"""Empties one signal's outbox into the backend. Each signal has its own, so that logs cannot hold up traces."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otel_trajeval.receiver.complaints import complain
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.receiver.notes import merge_notes
from otel_trajeval.receiver.spool import Aside, Letter, Offer, Spool, Unreadable
from otel_trajeval.traces.envelopes import LOGS, Signal
from otel_trajeval.traces.sender import Sender, SendError

TICK_SECONDS = 0.1
LETTERS_AT_A_TIME = 1000
ATTEMPTS_WHILE_DRAINING = 3
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 1.0, 30.0
"""How long the requests on which the backend failed stay aside."""


@dataclass(frozen=True)
class Parcel:
    """What is due of one batch, as a request."""

    letters: Sequence[Letter]
    data: bytes
    items: int


class Forwarder:
    def __init__(self, signal: Signal, sender: Sender, spool: Spool, metrics: Metrics) -> None:
        self._signal, self._sender, self._spool, self._metrics = signal, sender, spool, metrics
        self._draining = threading.Event()
        self._attempts_left = ATTEMPTS_WHILE_DRAINING
        self._rest = FIRST_REST_SECONDS
        self._rested_at = time.monotonic()
        metrics.queue_age.labels(signal.name).set_function(lambda: spool.reader.outbox_age(signal))

    def run(self) -> None:
        """Once told to drain, it ends when the outbox is empty or the backend is down."""
        self._spool.offer_again(self._signal, Aside.REFUSED)
        last = False
        while not last:
            last = self._draining.wait(TICK_SECONDS)
            try:
                self._send_all()
                if last or time.monotonic() >= self._rested_at:
                    self._send_failed()
            except SendError:
                return

    def drain(self) -> None:
        self._draining.set()

    def _send_all(self) -> None:
        while self._send_some():
            pass

    def _send_failed(self) -> None:
        """A backend may answer 500 to one request for ever, or to all of them for minutes. Neither may cost others."""
        if self._spool.offer_again(self._signal, Aside.FAILED):
            self._send_all()
            self._rest = min(2 * self._rest, LONGEST_REST_SECONDS)
        else:
            self._rest = FIRST_REST_SECONDS
        self._rested_at = time.monotonic() + self._rest

    def _send_some(self) -> bool:
        """Returns whether there may be more. Small batches travel together, or each would cost a round trip."""
        letters = self._spool.reader.letters(self._signal, LETTERS_AT_A_TIME)
        load: list[Parcel] = []
        size = 0
        for parcel in self._parcels(letters):
            if load and size + len(parcel.data) > self._sender.request_bytes:
                self._send(load)
                load, size = [], 0
            load.append(parcel)
            size += len(parcel.data)
        if load:
            self._send(load)
        return len(letters) == LETTERS_AT_A_TIME

    def _parcels(self, letters: Sequence[Letter]) -> Iterator[Parcel]:
        by_batch: defaultdict[int, list[Letter]] = defaultdict(list)
        for letter in letters:
            by_batch[letter.batch_id].append(letter)
        for batch_id, its_letters in by_batch.items():
            try:
                yield self._parcel(batch_id, its_letters)
            except Unreadable:
                complain(f"{self._spool.path}: a spooled request is damaged, and was dropped. Check the disk.")
                self._metrics.damaged.inc()
                self._spool.sent(its_letters)

    def _parcel(self, batch_id: int, letters: Sequence[Letter]) -> Parcel:
        batch = self._spool.reader.batch(batch_id)
        trace_ids = {letter.trace_id for letter in letters}
        if None in trace_ids:
            return Parcel(letters, batch.data, batch.items)
        request = batch.parse()
        self._signal.keep(request, lambda span: span.trace_id.hex() in trace_ids)
        merge_notes(request, (self._spool.reader.unpack(letter.notes) for letter in letters if letter.notes))
        return Parcel(letters, request.SerializeToString(), self._signal.count(request))

    def _send(self, load: Sequence[Parcel]) -> None:
        signal, data = self._signal, b"".join(parcel.data for parcel in load)
        letters, items = [letter for parcel in load for letter in parcel.letters], sum(parcel.items for parcel in load)
        try:
            receipt = self._sender.deliver(signal, data, self._wait)
        except SendError as error:
            if not self._takes_no_logs(error):
                raise
            complain(f"{self._sender.destination(signal)} takes no logs, so they are evaluated and not forwarded.")
            self._metrics.dropped.labels(signal.name, "unsupported").inc(items)
            self._spool.sent(letters)
            return
        none_taken = [piece for piece, _ in receipt.refused] == [data]
        if none_taken and len(load) > 1:
            # One sender's bad request must not take the others with it.
            for parcel in load:
                self._send([parcel])
            return
        untaken = [self._note_untaken(piece, error) for piece, error in receipt.refused]
        if none_taken and letters[0].trace_id is None:
            self._spool.set_aside(letters[0], untaken[0][1])
        else:
            self._spool.sent(letters, untaken)
        self._count(items - sum(offer.items for offer, _ in untaken), receipt.rejected)

    def _wait(self, error: SendError, pause: float) -> bool:
        """A wrong key, path or certificate is waited out like an outage: it can be mended, and lost spans cannot."""
        self._metrics.forward_failures.labels(self._signal.name, error.cause).inc()
        if self._takes_no_logs(error):
            return False
        complain(f"cannot forward {self._signal.name}, which wait in the spool: {error}")
        if self._draining.is_set():
            self._attempts_left -= 1
            time.sleep(min(pause, 1))
        else:
            self._draining.wait(pause)
        return self._attempts_left > 0

    def _takes_no_logs(self, error: SendError) -> bool:
        return self._signal is LOGS and error.cause == "unsupported"

    def _note_untaken(self, piece: bytes, error: SendError) -> tuple[Offer, Aside]:
        signal = self._signal
        offer = Offer(signal, piece, signal.count(signal.request.FromString(piece)))
        self._metrics.forward_failures.labels(signal.name, error.cause).inc()
        self._metrics.set_aside.labels(signal.name).inc(offer.items)
        if error.cause == "failed":
            complain(f"the backend failed on some {signal.name}, which will be offered again: {error}")
            return offer, Aside.FAILED
        complain(f"the backend refused some {signal.name}, which are set aside until the next start: {error}")
        return offer, Aside.REFUSED

    def _count(self, sent: int, rejected: int) -> None:
        name, rejected = self._signal.name, min(max(rejected, 0), sent)
        self._metrics.forwarded.labels(name).inc(sent - rejected)
        if rejected:
            self._metrics.dropped.labels(name, "rejected").inc(rejected)
            complain(f"the backend rejected part of a request of {name}. Its own log should say why.")
