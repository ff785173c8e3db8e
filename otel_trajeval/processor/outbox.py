"""Batches, exports and retries spans on a thread of its own, so that a slow backend holds up nothing else."""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Protocol

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_trajeval.errors import TrajevalError, describe
from otel_trajeval.llm import untraced
from otel_trajeval.model import ASSEMBLED, LogRecord, Span
from otel_trajeval.otlp import (
    GRPC_PORT,
    LOGS,
    TRACES,
    Sender,
    SendError,
    from_readables,
    logs_to_proto,
    marker_to_readable,
    variable,
)
from otel_trajeval.processor.config import ProcessorConfig
from otel_trajeval.processor.spans import EmptySpan, Held, Item
from otel_trajeval.processor.threads import Pacer, seconds_until, start_thread
from otel_trajeval.settings import Settings
from otel_trajeval.util.log import RateLimitedLog

SEND_SECONDS = 10
"""The time limit of one export, as in the stock exporters."""


class Exporter(Protocol):
    """Where the processor's spans go."""

    is_unconfirmed: bool
    """It is only the default address and has never answered, so shutdown does not wait for it."""

    def send(self, items: Sequence[Held]) -> None: ...

    def close(self) -> None: ...


def _is_worth_retrying(error: BaseException) -> bool:
    """Whether a failure may be an outage. An SDK exporter does not say why it failed, so any of its failures may."""
    return error.cause in ("unavailable", "failed") if isinstance(error, SendError) else True


class SdkExporter:
    """The user's own `SpanExporter`."""

    def __init__(self, exporter: SpanExporter, pacer: Pacer) -> None:
        self._exporter = exporter
        self._pacer = pacer
        self.is_unconfirmed = False
        self.is_shared = False
        """Another processor uses the exporter too, and is the one to shut it down."""

    def send(self, items: Sequence[Held]) -> None:
        converted = (marker_to_readable(item) if isinstance(item, Span) else item for item in self._pacer.paced(items))
        spans = [item for item in converted if isinstance(item, ReadableSpan)]
        if self._exporter.export(spans) is SpanExportResult.FAILURE:
            raise TrajevalError(f"{type(self._exporter).__name__} reported a failure")

    def close(self) -> None:
        if not self.is_shared:
            self._exporter.shutdown()


class OtlpExporter:
    """The receiver where one is set, and otherwise wherever OTEL_EXPORTER_OTLP_* points."""

    def __init__(self, settings: Settings, pacer: Pacer) -> None:
        self._sender = Sender(settings.receiver, _for_receiver(settings))
        self._is_receiver = bool(settings.receiver)
        self.is_unconfirmed = not (settings.receiver or variable(TRACES, "ENDPOINT"))
        self._pacer = pacer
        # Left to the first export, the import could be under way at a fork, and the child would wait on it for ever.
        protocol = "grpc" if self._sender.destination(TRACES).protocol == "grpc" else "http"
        import_module(f"otel_trajeval.otlp.{protocol}")

    def send(self, items: Sequence[Held]) -> None:
        # Logs go first, since a root's arrival closes its trace.
        if logs := [item for item in items if isinstance(item, LogRecord)]:
            self._sender.send(LOGS, _assembled_logs(logs), timeout=SEND_SECONDS)
        readables = self._pacer.paced(item for item in items if isinstance(item, ReadableSpan))
        if spans := [*from_readables(readables), *(item for item in items if isinstance(item, Span))]:
            self._send_spans(self._pacer.paced(map(_as_assembled, spans) if self._is_receiver else spans))
            self.is_unconfirmed = False

    def close(self) -> None:
        self._sender.close()

    def _send_spans(self, spans: Iterable[Span]) -> None:
        try:
            self._sender.send_spans(spans, timeout=SEND_SECONDS)
        except SendError as error:
            if not (self.is_unconfirmed and error.retryable):
                raise
            raise TrajevalError(
                f"{error} That address is only the default. "
                "Give your exporter to TrajectoryProcessor, or set OTEL_EXPORTER_OTLP_ENDPOINT."
            ) from None


class NoExporter:
    """Drops the markers, where a backend gets each verdict in its own form."""

    is_unconfirmed = False

    def send(self, items: Sequence[Held]) -> None:
        pass

    def close(self) -> None:
        pass


def exporter_for(config: ProcessorConfig, pacer: Pacer) -> Exporter:
    settings = config.settings
    if config.exporter is not None:
        return SdkExporter(config.exporter, pacer)
    if settings.write_back and not (settings.receiver or config.owns_spans):
        return NoExporter()
    return OtlpExporter(settings, pacer)


def _as_assembled(span: Span) -> Span:
    """Flag a span as part of a whole trace, which the receiver need neither wait for nor forward."""
    return replace(span, origin=replace(span.origin, resource={**span.origin.resource, ASSEMBLED: True}))


def _assembled_logs(logs: Sequence[LogRecord]) -> bytes:
    """Encode log records with a flag that stops the receiver forwarding them, as the application exports them too."""
    request = logs_to_proto(logs)
    for resource_logs in request.resource_logs:
        resource_logs.resource.attributes.add(key=ASSEMBLED).value.bool_value = True
    return bytes(request.SerializeToString())


def _for_receiver(settings: Settings) -> Settings:
    """Choose gRPC for a receiver on its usual port, since OTEL_EXPORTER_OTLP_PROTOCOL is about the backend."""
    if settings.protocol is None and (settings.receiver or "").rstrip("/").endswith(f":{GRPC_PORT}"):
        return settings.model_copy(update={"protocol": "grpc"})
    return settings


MAX_BATCH_SPANS = 512
MAX_BATCH_BYTES = 3_000_000
"""Under the 4 MiB at which a gRPC server refuses the whole request."""
LINGER_SECONDS = 0.1
"""How long a span waits for others, since each request costs the application a millisecond or so."""
RETRY_SECONDS = 600.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 5.0
RETRY_SHARE = 0.4
"""The share of the buffer for batches that wait to be sent again. Past it the oldest are given up."""


@dataclass
class _Barrier:
    """A place in the queue that a flush or shutdown waits on."""

    close_by: float | None = None
    """For a shutdown, its deadline."""
    passed: threading.Event = field(default_factory=threading.Event)
    is_all_sent: bool = False


@dataclass(eq=False)
class _ExportBatch:
    items: list[Held] = field(default_factory=list)
    size: int = 0
    exported_size: int = 0
    """Larger than `size` where replayed history is held once."""
    failed_at: float = 0.0
    cause: str = ""


class Outbox:
    """The export queue. A batch that fails is set aside and retried, so that it holds back no other."""

    def __init__(self, exporter: Exporter, pacer: Pacer, log: RateLimitedLog, config: ProcessorConfig) -> None:
        self.held_bytes = 0
        self.losses = 0
        self._exporter = exporter
        self._pacer = pacer
        self._log = log
        self._contents = "spans" if config.owns_spans else "verdicts"
        self._max_failed_bytes = config.settings.max_buffer_bytes * RETRY_SHARE
        self._queue: queue.SimpleQueue[Item | _Barrier] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._batch = _ExportBatch()
        self._failed: deque[_ExportBatch] = deque()
        self._pause, self._retry_at = FIRST_PAUSE_SECONDS, 0.0
        self._is_flushing = threading.Event()
        self._closing: _Barrier | None = None

    def start(self) -> None:
        start_thread("export", self._run)

    def put(self, items: Sequence[Item]) -> None:
        items = [item for item in items if not isinstance(item[0], EmptySpan)]
        with self._lock:
            self.held_bytes += sum(size for _, size in items)
        for item in items:
            self._queue.put(item)

    def flush(self, deadline: float) -> bool:
        """Wait until all that was put before has been tried. False if any of it is still to be sent."""
        return self._wait_for(self._closing or _Barrier(), deadline)  # no barrier is passed after the closing one

    def close(self, deadline: float) -> None:
        """Keep trying until the deadline, and then close the exporter."""
        self._closing = _Barrier(close_by=deadline)
        if not self._wait_for(self._closing, deadline) and self.held_bytes:
            self._log.count(
                f"the last export did not finish within shutdown_seconds, and its {self._contents} are lost"
            )

    def _wait_for(self, barrier: _Barrier, deadline: float) -> bool:
        self._queue.put(barrier)
        self._is_flushing.set()
        return barrier.passed.wait(seconds_until(deadline)) and barrier.is_all_sent

    def _run(self) -> None:
        while self._handle(self._next()):
            self._pacer.pause()
            if self._queue.empty():
                self._send_batch()
            if self._failed and time.monotonic() >= self._retry_at:
                self._retry()

    def _next(self) -> Item | _Barrier | None:
        """Return the next entry, or None when it is time to retry. The first of a batch waits for more to come."""
        self._is_flushing.clear()
        was_idle = self._queue.empty() and not self._batch.items
        try:
            entry = self._queue.get(timeout=seconds_until(self._retry_at) if self._failed else None)
        except queue.Empty:
            return None
        if was_idle and not self._pacer.is_behind:
            self._is_flushing.wait(LINGER_SECONDS)
        return entry

    def _handle(self, entry: Item | _Barrier | None) -> bool:
        """Add an item to the batch, or pass a barrier. Return False once the outbox has closed."""
        if isinstance(entry, _Barrier):
            self._pass(entry)
            return entry.close_by is None
        if entry:
            item, size = entry
            exported_size = getattr(item, "exported_size", size)
            if len(self._batch.items) == MAX_BATCH_SPANS or self._batch.exported_size + exported_size > MAX_BATCH_BYTES:
                self._send_batch()
            self._batch.items.append(item)
            self._batch.size += size
            self._batch.exported_size += exported_size
        return True

    def _send_batch(self) -> bool:
        batch, self._batch = self._batch, _ExportBatch()
        return not batch.items or self._send(batch)

    def _retry(self) -> None:
        while self._failed and self._send(self._failed.popleft()):
            pass

    def _send(self, batch: _ExportBatch) -> bool:
        """Export a batch. Return False if it was set aside to be retried."""
        self._pacer.pause()
        try:
            with untraced():
                self._exporter.send(batch.items)
        except BaseException as error:  # an exporter's SystemExit must not end the thread either
            batch.cause = describe(error)
            if _is_worth_retrying(error):
                self._set_aside(batch)
                return False
            self._give_up(batch)
        else:
            self._pause = FIRST_PAUSE_SECONDS
            self._free(batch)
        return True

    def _set_aside(self, batch: _ExportBatch) -> None:
        self._log.count("an export failed, and will be tried again", cause=batch.cause)
        now = time.monotonic()
        batch.failed_at = batch.failed_at or now
        self._failed.append(batch)
        self._retry_at, self._pause = now + self._pause, min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        excess = sum(failed.size for failed in self._failed) - self._max_failed_bytes
        for oldest in sorted(self._failed, key=lambda failed: failed.failed_at):
            if excess <= 0 and now - oldest.failed_at < RETRY_SECONDS:
                break
            excess -= oldest.size
            self._failed.remove(oldest)
            self._give_up(oldest)

    def _give_up(self, batch: _ExportBatch) -> None:
        self.losses += 1
        self._log.count(f"an export failed, and its {self._contents} are lost", cause=batch.cause)
        self._free(batch)

    def _free(self, batch: _ExportBatch) -> None:
        with self._lock:
            self.held_bytes -= batch.size
        self._pacer.clear(batch.items)

    def _pass(self, barrier: _Barrier) -> None:
        if self._send_batch():
            self._retry()
        if barrier.close_by is not None:
            self._retry_until(barrier.close_by - FIRST_PAUSE_SECONDS)
            with self._log.catching("the exporter did not shut down"), untraced():
                self._exporter.close()
        barrier.is_all_sent = not self._failed
        barrier.passed.set()

    def _retry_until(self, deadline: float) -> None:
        while self._failed and not self._exporter.is_unconfirmed and (left := seconds_until(deadline)):
            time.sleep(min(seconds_until(self._retry_at), left))
            self._retry()
        while self._failed:
            self._give_up(self._failed.popleft())
