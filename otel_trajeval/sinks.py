"""Where verdicts are sent once runs are diagnosed: the `Sink` protocol, and the sink for any OTLP backend."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from otel_trajeval.annotate import stamp_late, write_verdicts
from otel_trajeval.backends.index import TraceIndex
from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.model import Evaluation, Span
from otel_trajeval.otlp import Sender, SendError
from otel_trajeval.settings import Settings
from otel_trajeval.sources import LoadedRun
from otel_trajeval.store import oldest_kept_ns, state_dir

_TIMEOUT_SECONDS = 10


class Sink(Protocol):
    """Somewhere that verdicts are written to. `backends/sink.py` has the one for `--write-back`.

    A sink never prints, and does not raise when a write fails. It gives a line to the `on_problem` callback that it was
    made with, so that the other runs are still diagnosed.
    """

    def write(self, run: LoadedRun, evaluation: Evaluation) -> None:
        """Write the verdict on one run."""

    def close(self) -> bool:
        """Finish writing, and return whether the destination took everything that was sent."""


class OtlpSink:
    """Sends each run's trace, with its verdict written into it, to an OTLP backend. It stops at the first failure."""

    def __init__(self, url: str, settings: Settings, on_problem: Callable[[str], None]) -> None:
        if settings.delivery == "annotate" and settings.emit == "verdicts":
            raise ConfigError("annotate writes on the original spans, so it must send them. Drop --emit verdicts.")
        self._settings = settings
        self._on_problem = on_problem
        self._sender = Sender(url, settings)
        self._sent: set[tuple[str, str]] = set()
        self._without_spans = 0
        self._failed = False
        self._times: TraceIndex | None = None

    def write(self, run: LoadedRun, evaluation: Evaluation) -> None:
        if not run.spans:
            self._without_spans += 1
        elif not self._failed:
            originals, markers = write_verdicts([evaluation], run.spans, self._settings.delivery)
            sends_trace = self._settings.emit == "all"
            spans = [*originals, *markers] if sends_trace else self._stamped(markers)
            try:
                self._sender.send_spans(self._unsent(spans), timeout=_TIMEOUT_SECONDS)
            except SendError as error:
                self._failed = True
                self._on_problem(f"--export stopped at run {run.trajectory.id}: {error}")

    def close(self) -> bool:
        self._sender.close()
        if self._times:
            self._times.close()
        if count := self._without_spans:
            self._on_problem(f"--export left out {count} of the runs: chat logs and stored runs have no spans.")
        return not self._failed

    def _stamped(self, markers: list[Span]) -> list[Span]:
        """Give a late summary the time of its first export, since a backend shows a repeat at another time as new."""
        key, now_ns = (str(self._sender.destination()), *(marker.span_id for marker in markers)), time.time_ns()
        # Without a place to keep the time, the verdict is still worth sending.
        with suppress(InputError, OSError):
            if not self._times:
                self._times = TraceIndex((self._settings.data_dir or state_dir()) / "exported.sqlite")
                self._times.forget_below(oldest_kept_ns(self._settings.retention_days))
            now_ns = self._times.keep_first(key, now_ns)
        return stamp_late(markers, beside_trace=False, now_ns=now_ns)

    def _unsent(self, spans: list[Span]) -> list[Span]:
        """Leave out the spans that were sent with another run of the trace, since a repeated span breaks backends."""
        unsent = [span for span in spans if (span.trace_id, span.span_id) not in self._sent]
        self._sent.update((span.trace_id, span.span_id) for span in unsent)
        return unsent
