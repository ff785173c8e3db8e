"""Stop calling a provider that is down, and find out cheaply when it is back."""

import threading
import time
from collections.abc import Callable

from otel_trajeval.judge.call import JudgeError


class Breaker:
    def __init__(self, failures: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._threshold = failures
        self._pause = seconds
        self._clock = clock
        self._lock = threading.Lock()
        self._failures = 0
        self._last_error = ""
        self._next_try = 0.0

    def admit(self) -> None:
        """Raise while the circuit is open. After each pause one caller gets through, to test the provider."""
        with self._lock:
            if self._failures < self._threshold:
                return
            if self._clock() < self._next_try:
                raise JudgeError("circuit_open", f"not called, after {self._failures} failures ({self._last_error})")
            self._next_try = self._clock() + self._pause

    def record(self, error: JudgeError | None) -> None:
        with self._lock:
            if error and error.outage:
                self._failures += 1
                self._last_error = str(error)
                self._next_try = self._clock() + self._pause
            else:
                self._failures = 0
