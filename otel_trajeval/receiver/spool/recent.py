"""The newest batches, kept as they came, since the gatherer and the forwarder are each about to read them."""

import threading
from collections import OrderedDict

from otel_trajeval.receiver.spool.format import Batch

MAX_BYTES = 12 << 20
ENTRY_BYTES = 300


class Recent:
    def __init__(self) -> None:
        self._batches: OrderedDict[int, Batch] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, batch_id: int) -> Batch | None:
        return self._batches.get(batch_id)

    def add(self, batch_id: int, batch: Batch) -> None:
        with self._lock:
            self._batches[batch_id] = batch
            self._bytes += len(batch.data) + ENTRY_BYTES
            while self._bytes > MAX_BYTES:
                self._bytes -= len(self._batches.popitem(last=False)[1].data) + ENTRY_BYTES

    def clear(self) -> None:
        with self._lock:
            self._batches.clear()
            self._bytes = 0
