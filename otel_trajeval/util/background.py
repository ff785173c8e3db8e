"""A background thread that delivers items to another service, so that the caller never waits."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable

from otel_trajeval.util.log import RateLimitedLog

LONGEST_PAUSE_SECONDS = 30.0
HURRIED_PAUSE_SECONDS = 0.5
LONGEST_RETRY_AFTER_SECONDS = 900.0
CLOSING_SECONDS = 15.0
LINGER_SECONDS = 0.2
"""How long an item waits for others, so that heavy traffic does not wake the thread for each."""
_POLL_SECONDS = 0.02


class BackgroundDelivery(ABC):
    """Holds what waits in memory. A subclass says how it is delivered, and what is lost if it never is."""

    destination: str
    """Names the thread, and labels the metric."""

    def __init__(self, log: RateLimitedLog) -> None:
        self.sent = self.lost = 0
        self._log = log
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._flushes: list[float] = []
        self._is_closed = False

    @property
    @abstractmethod
    def waiting(self) -> int:
        """How many items are neither delivered nor given up."""

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"trajeval-{self.destination}", daemon=True).start()

    def flush(self, deadline: float) -> bool:
        """Retry sooner, and wait until nothing is left. Return False if time ran out, or something was lost."""
        lost = self.lost
        self._flushes.append(deadline)
        self._wake.set()
        try:
            while self.waiting and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            self._flushes.remove(deadline)
        return not self.waiting and self.lost == lost

    def close(self, deadline: float) -> None:
        """Keep trying until the deadline, and then count and log what is left."""
        try:
            self.flush(deadline)
        finally:
            self._is_closed = True
            self._wake.set()
            self._give_up_all()

    @abstractmethod
    def _deliver(self) -> float | None:
        """Deliver some of what is due. Return the seconds until more is, or None if nothing waits."""

    @abstractmethod
    def _give_up_all(self) -> None: ...

    def _pause(self, failures: int) -> float:
        """Return how long to wait after so many failures in a row."""
        longest = HURRIED_PAUSE_SECONDS if self._flushes else LONGEST_PAUSE_SECONDS
        return min(0.25 * 2.0 ** min(failures, 10), longest) if failures else 0

    def _lose(self, event: str, count: int, cause: str) -> None:
        with self._lock:
            self.lost += count
        if count:
            self._log.count(event, times=count, cause=cause)

    def _run(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            pause: float | None = LONGEST_PAUSE_SECONDS
            with self._log.catching(f"the {self.destination} thread met an error"):
                pause = self._deliver()
            if not self._is_closed and (pause is None or pause > 0):
                self._wake.wait(pause)
                time.sleep(0 if self._flushes else LINGER_SECONDS)


def close_all(deliveries: Iterable[BackgroundDelivery], deadline: float) -> None:
    """Close each by the deadline, or sooner, so that a service that is down does not use up the time to exit."""
    deadline = min(deadline, time.monotonic() + CLOSING_SECONDS)
    for delivery in deliveries:
        delivery.close(deadline)


def retry_time(retry_after: float | None) -> float:
    """Return the time before which a server that sent `Retry-After` is left alone."""
    return time.monotonic() + min(retry_after or 0, LONGEST_RETRY_AFTER_SECONDS)
