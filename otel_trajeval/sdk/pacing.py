"""Time on background threads: deadlines, and letting the application have the GIL."""

import threading
import time
from collections.abc import Callable

TURN_SECONDS = 0.0001
BUSY_SECONDS = 0.004
BUSY_TURN_SECONDS = 0.02


class Pacer:
    """A thread that wakes must wait 5 ms for a busy one to drop the GIL, unless that one drops it sooner."""

    def __init__(self) -> None:
        self._turn_ends = 0.0

    def pause(self) -> None:
        if time.perf_counter() < self._turn_ends:
            return
        before = time.process_time()
        time.sleep(1e-6)
        # An application that used the pause to the full is computing, not waking. Yielding to it would starve us.
        is_busy = time.process_time() - before > BUSY_SECONDS
        self._turn_ends = time.perf_counter() + (BUSY_TURN_SECONDS if is_busy else TURN_SECONDS)


def seconds_until(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """A daemon, started early: by the time that `atexit` shuts us down, Python may refuse new threads."""
    thread = threading.Thread(target=work, name=f"trajeval-{name}", daemon=True)
    thread.start()
    return thread
