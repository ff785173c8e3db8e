"""A bound on the bytes of the requests that are being taken at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from otel_trajeval.receiver.front.refusal import Refusal


class Budget:
    def __init__(self, size: int) -> None:
        self._left = size
        self._lock = threading.Lock()

    @contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Yields the function that takes bytes, or raises Refusal. All are given back at the end."""
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            with self._lock:
                if size > self._left:
                    raise Refusal("busy", "too many large requests are under way. Try again.")
                self._left -= size
                taken += size

        try:
            yield take
        finally:
            with self._lock:
                self._left += taken
                taken = 0
