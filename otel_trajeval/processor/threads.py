"""What the processor's background threads share: a log, deadlines, and a way to let the application have the GIL.

Look up whatever blocks when it is used, as in `queue.SimpleQueue()`. gevent may patch it after our import, and these
threads are then greenlets, which would stop the whole application by waiting on the original.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from otel_trajeval.util.log import RateLimitedLog

TURN_SECONDS = 0.00002
"""How long a background thread keeps the GIL before it offers it to the application."""

T = TypeVar("T")


class Pacer:
    """Yields the GIL often. A thread that wakes otherwise waits 5 ms for a busy one to drop it."""

    def __init__(self) -> None:
        self.is_awaited = False
        """The application is blocked in a flush or shutdown, so there is nobody to yield to."""
        self.is_behind = False
        """The queue is filling, so yielding would cost spans."""
        self._turn_ends = 0.0

    def pause(self) -> None:
        """Yield the GIL if this thread's turn is over."""
        before = time.perf_counter()
        if before < self._turn_ends or self.is_awaited or self.is_behind:
            return
        time.sleep(1e-6)
        after = time.perf_counter()
        # A long pause means a busy application or machine. A longer turn then keeps us from starving.
        self._turn_ends = after + max(TURN_SECONDS, (after - before) / 3)

    def paced(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self.pause()
            yield item

    def clear(self, items: list[Any]) -> None:
        """Empty a list an item at a time, since freeing a whole trace at once would hold the GIL for long."""
        while items:
            self.pause()
            items.pop()


def new_log() -> RateLimitedLog:
    """Return a log for one processor, so that its counts are its own."""
    return RateLimitedLog("otel_trajeval.sdk", prefix="trajeval: ")


def seconds_until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """Start a daemon thread. Do it early: by the time that `atexit` shuts us down, Python may refuse new threads."""
    thread = threading.Thread(target=work, name=f"trajeval-{name}", daemon=True)
    thread.start()
    return thread
