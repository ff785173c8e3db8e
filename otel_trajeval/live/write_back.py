"""Writes live verdicts to a backend in its own form. The trace may not be there yet, so each is retried for a while."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from otel_trajeval.backends import BackendError, NotFound, WriteBack, open_backend
from otel_trajeval.errors import ConfigError, describe
from otel_trajeval.llm import untraced
from otel_trajeval.settings import Settings
from otel_trajeval.util.background import BackgroundDelivery, retry_time
from otel_trajeval.util.log import RateLimitedLog

RETRY_SECONDS = 600.0
"""How long a verdict waits for its trace, or for a backend that is down."""
MAX_BYTES = 32 << 20
"""The memory for verdicts that wait to be written."""
MAX_BATCH = 50
_SCORE_BYTES = 400
_LOST = "a verdict was not written back"


@dataclass(eq=False)
class _Unwritten:
    verdict: WriteBack
    size: int
    queued_at: float = field(default_factory=time.monotonic)
    misses: int = 0
    """How often it has been tried alone, in vain."""
    missed_at: float = 0.0
    goes_alone: bool = False


class WriteBackQueue(BackgroundDelivery):
    """Holds the latest verdict on each run until the backend has it. A missing trace holds up no other.

    Raises:
        ConfigError: `settings.write_back` is not a backend that can be written to.
    """

    destination = "backend"

    def __init__(self, settings: Settings, log: RateLimitedLog, environment: Mapping[str, str] = os.environ) -> None:
        super().__init__(log)
        address = settings.write_back or ""
        if address.strip().lower().startswith("jaeger+"):
            raise ConfigError("write_back: Jaeger shows verdicts as markers, which are sent by OTLP. Remove it.")
        try:
            self._backend = open_backend(address, settings, retries=False, environment=environment)
        except ConfigError as error:
            raise ConfigError(f"write_back: {error}") from None
        self._backend.check_writable()
        self.title = self._backend.title
        self.send_traces: Callable[[], object] = lambda: None
        """Called during a flush when a trace is missing, since the application may still be holding it."""
        self._unwritten: dict[str, _Unwritten] = {}  # by run, oldest first
        self._bytes = self._outages = 0
        self._failed_at = self._not_before = 0.0
        self._cause = "the backend had not answered"

    @property
    def waiting(self) -> int:
        return len(self._unwritten)

    def add(self, verdict: WriteBack) -> None:
        """Queue a verdict, in place of any on the same run. Past `MAX_BYTES`, the oldest are given up."""
        size = sum(_SCORE_BYTES + len(score.explanation.encode()) for score in verdict.scores)
        dropped = 0
        with self._lock:
            self._remove(verdict.run_id)
            self._unwritten[verdict.run_id] = _Unwritten(replace(verdict, markers=()), size)
            self._bytes += size
            while self._bytes > MAX_BYTES:
                dropped += self._remove(next(iter(self._unwritten)))
        self._lose(_LOST, dropped, f"too many were waiting. Last, {self._cause}")
        self._wake.set()

    def _deliver(self) -> float | None:
        with self._lock:
            waiting = list(self._unwritten.values())
        now = time.monotonic()
        if expired := [item for item in waiting if now - item.queued_at > RETRY_SECONDS]:
            self._lose(_LOST, self._settle(expired), self._cause)
            return 0
        if not waiting:
            return None
        if (left := max(self._not_before, self._failed_at + self._pause(self._outages)) - now) > 0:
            return left
        due = [item for item in waiting if item.missed_at + self._pause(item.misses) <= now]
        together = [item for item in due if not item.goes_alone][:MAX_BATCH]
        alone = sorted((item for item in due if item.goes_alone), key=lambda item: item.missed_at)[:MAX_BATCH]
        with untraced():
            for batch in filter(None, [together, *([item] for item in alone)]):
                if self._is_closed or not self._write(batch):
                    break
            if self._flushes and any(item.missed_at >= now for item in due):
                self.send_traces()
        return min(item.missed_at + self._pause(item.misses) for item in waiting) - time.monotonic()

    def _write(self, batch: Sequence[_Unwritten]) -> bool:
        """Make one attempt. Return False if the backend as a whole should be left alone for a while."""
        try:
            self._backend.write([item.verdict for item in batch])
        except Exception as error:  # An answer of an odd shape may raise anything.
            self._cause = describe(error)
            if isinstance(error, BackendError) and error.is_transient:
                self._log.count("a write-back failed, and will be tried again", cause=self._cause)
                self._outages += 1
                self._failed_at, self._not_before = time.monotonic(), retry_time(error.retry_after)
            # The error does not say which verdict it is about, if any.
            for item in batch:
                item.goes_alone = True
            if len(batch) == 1:
                self._note_failure(batch[0], error)
            return not (isinstance(error, BackendError) and error.is_transient)
        self._settle(batch)
        self._outages = 0
        self.sent += len(batch)
        return True

    def _note_failure(self, item: _Unwritten, error: Exception) -> None:
        if isinstance(error, NotFound):
            self._cause = f"its trace was not found. Check that the spans go to this project too. {error}"
        if isinstance(error, NotFound) or (isinstance(error, BackendError) and error.is_transient):
            item.misses, item.missed_at = item.misses + 1, time.monotonic()
        else:
            self._lose(_LOST, self._settle([item]), self._cause)

    def _settle(self, items: Sequence[_Unwritten]) -> int:
        """Forget the items that no revision has replaced meanwhile, and return how many those are."""
        with self._lock:
            current = [item for item in items if self._unwritten.get(item.verdict.run_id) is item]
            return sum(self._remove(item.verdict.run_id) for item in current)

    def _remove(self, run_id: str) -> bool:
        if item := self._unwritten.pop(run_id, None):
            self._bytes -= item.size
        return item is not None

    def _give_up_all(self) -> None:
        with self._lock:
            waiting = list(self._unwritten.values())
        self._lose("a verdict was not written back by shutdown", self._settle(waiting), self._cause)
        self._backend.close()
