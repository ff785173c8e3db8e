"""Time on background threads: deadlines, and letting the application have the GIL."""

import threading
import time
from collections.abc import Callable

TURN_SECONDS = 0.0002
BUSY_SECONDS = 0.003
BUSY_TURN_SECONDS = 0.05


class Pacer:
    """A thread that wakes must wait 5 ms for a busy one to drop the GIL, unless that one drops it sooner."""

    def __init__(self) -> None:
        self._turn_ends = 0.0

    def pause(self) -> None:
        before = time.perf_counter()
        if before < self._turn_ends:
            return
        time.sleep(1e-6)
        after = time.perf_counter()
        # A slow return means that the application is computing, not waiting. Yielding to it would only starve us.
        self._turn_ends = after + (BUSY_TURN_SECONDS if after - before > BUSY_SECONDS else TURN_SECONDS)


def seconds_until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A daemon, started early: by the time that `atexit` shuts us down, Python may refuse new threads."""
    thread = threading.Thread(target=work, name=f"trajeval-{name}", daemon=True)
    thread.start()
    return thread
