"""Finishes the last verdicts when the process is ended by SIGTERM.

SIGTERM's default action runs no exit handler, so a handler of ours stands in for it: it finishes, and then takes that
action. The application must not be able to tell. It is told that SIGTERM has its default, so that it never chains to
ours. A handler of its own is called as before, and decides alone what happens.

uvicorn and others put the default back after their own clean-up, and raise the signal again. Python has no hook for
that, but it drops the handler that is replaced, and that is the moment at which we stand in again.
"""

import _thread
import faulthandler
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from types import FrameType, MethodType
from typing import Any, Protocol

from otel_trajeval.processor.threads import seconds_until, start_thread

SIGTERM_SECONDS = 5.0
"""Well within the 10 s after which Docker kills a container."""
MISSED_SECONDS = 1.0


class Finisher(Protocol):
    """An engine, as this module sees it."""

    def terminate(self, seconds: float) -> None:
        """Send the last verdicts within `seconds`, since the process is about to be killed."""

    def expect_exit(self, deadline: float, *, is_certain: bool) -> None:
        """Note that the application is handling SIGTERM itself, and may be killed soon after `deadline`."""


_finishers: dict[Finisher, int] = {}
"""Each with the id of its process."""
_stand_ins: set[int] = set()
"""The id of the stand-in that is installed, if one is."""
_handovers: list["_Handover"] = []
"""The handover that is waiting for the main thread, if one is."""
_callbacks: list[object] = []
"""Keeps alive the C functions that were given to the interpreter, which holds no reference to them."""
_wakeups: list["_Wakeup"] = []
"""This process's, if it has one."""


def finish_on_sigterm(finisher: Finisher) -> None:
    _finishers[finisher] = os.getpid()
    _watch()


def forget(finisher: Finisher) -> None:
    _finishers.pop(finisher, None)
    _step_aside()


def is_multiprocessing_worker() -> bool:
    return bool((multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process())


def repeat_missed_signal() -> None:
    """Send SIGTERM again if our handler has not run for it. Call this often, from a background thread."""
    if _wakeups and _wakeups[0].is_overdue() and _stand_ins and _own_finishers():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _own_finishers() -> list[Finisher]:
    return [finisher for finisher, pid in _finishers.copy().items() if pid == os.getpid()]


def _watch() -> None:
    """Stand in for the default action, or wrap the application's handler."""
    if not _own_finishers():
        return
    if not _is_main_thread():
        if not _handovers:
            with suppress(ImportError, AttributeError, OSError, RuntimeError):  # no ctypes, descriptor or thread
                _Handover().begin()
        return
    current = signal.getsignal(signal.SIGTERM)
    with suppress(ValueError, OSError):  # in a subinterpreter, or with no descriptor left
        if _is_fatal():
            if _wakeups:
                _wakeups[0].reset()
            elif is_multiprocessing_worker() and hasattr(signal, "pthread_kill"):
                _wakeups.append(_Wakeup())
            signal.signal(signal.SIGTERM, _StandIn())
        elif callable(current) and getattr(current, "__func__", None) is not _pass_on:
            # No frame holds a bound method while it runs, so it is dropped even if it is replaced from within.
            handler = MethodType(_pass_on, current)
            weakref.finalize(handler, _watch).atexit = False
            signal.signal(signal.SIGTERM, handler)


def _is_main_thread() -> bool:
    """Whether this thread may set a handler. Under gevent, `threading` takes a greenlet for another thread."""
    try:
        signal.signal(signal.SIGTERM, None)  # sets nothing, and checks the thread before the handler
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError) or threading.current_thread() is threading.main_thread()
    return True


def _step_aside() -> None:
    """Put the real default back if there is nothing to finish, since it needs no help from the main thread."""
    if _stand_ins and not _own_finishers() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_fatal() -> bool:
    """Whether SIGTERM would kill the process at once. It never kills process 1."""
    if os.getpid() == 1 or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return False
    # Python does not know of a native handler, such as uWSGI's.
    with suppress(ImportError, AttributeError):
        from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi

        return not PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))(signal.SIGTERM)
    return False


def _pass_on(handler: Callable[[int, FrameType | None], Any], number: int, frame: FrameType | None) -> Any:
    """Call the application's handler, and tell the engines that time is now short."""
    deadline = time.monotonic() + SIGTERM_SECONDS
    for finisher in _own_finishers():
        finisher.expect_exit(deadline, is_certain=False)
    try:
        return handler(number, frame)
    except (SystemExit, KeyboardInterrupt):
        for finisher in _own_finishers():
            finisher.expect_exit(deadline, is_certain=True)
        raise


def _finish_and_die(restore_default: Callable[[], object]) -> None:
    try:
        time.sleep(0)
    except AssertionError:  # The signal came in gevent's event loop, which may not wait. A greenlet may.
        _thread.start_new_thread(_finish_and_die, (restore_default,))
        return
    finishers = _own_finishers()
    _finishers.clear()
    restore_default()
    try:
        # On threads, since the code that was interrupted may hold a lock that they need.
        deadline = time.monotonic() + SIGTERM_SECONDS + 0.5
        threads = [start_thread("terminate", partial(each.terminate, SIGTERM_SECONDS)) for each in finishers]
        for thread in threads:
            thread.join(seconds_until(deadline))
    finally:
        signal.raise_signal(signal.SIGTERM)


class _StandIn(int):
    """Our handler. It equals SIG_DFL, so `signal.getsignal` and `signal.signal` report it as that."""

    def __init__(self) -> None:
        _stand_ins.add(id(self))

    def __int__(self) -> int:
        raise TypeError  # or `signal.signal` would set the real default

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _finish_and_die(partial(signal.signal, number, signal.SIG_DFL))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _stand_ins.discard(id(self))
            _watch()


class _Wakeup:
    """Learns of SIGTERM without the main thread, through Python's wakeup descriptor if nothing else has taken it.

    A signal that comes just as the main thread blocks does not wake it, so no handler runs. A `multiprocessing` pool
    would then wait for that worker for ever. The pipe is never closed, since an event loop may put it back later.
    """

    def __init__(self) -> None:
        self._reading, self._writing = os.pipe()
        self._due = inf
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        if (other := signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)

    def is_overdue(self) -> bool:
        with suppress(OSError):
            if signal.SIGTERM in os.read(self._reading, 1 << 16):
                self._due = time.monotonic() + MISSED_SECONDS
        return time.monotonic() > self._due

    def reset(self) -> None:
        """Forget the signals so far, which were for the application's handler."""
        self.is_overdue()
        self._due = inf

    def stop(self) -> None:
        if (other := signal.set_wakeup_fd(-1)) != self._writing:
            signal.set_wakeup_fd(other)


class _Handover:
    """Has the main thread call `_watch`, since no other thread may set a handler.

    The main thread does so as soon as it runs any Python code, but it may be blocked for good, as in `Thread.join`.
    Until then `faulthandler`, which any thread may use, catches the signal and writes to a pipe that we read.
    """

    def __init__(self) -> None:
        from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi

        self._callback = PYFUNCTYPE(c_int, c_void_p)(self._on_main_thread)
        self._add_pending_call = PYFUNCTYPE(c_int, c_void_p, c_void_p)(("Py_AddPendingCall", pythonapi))
        self._pipe: list[int] = []
        self._reader: threading.Thread | None = None

    def begin(self) -> None:
        _callbacks.append(self._callback)
        if _is_fatal() and hasattr(faulthandler, "register"):
            reading, writing = os.pipe()
            self._reader = start_thread("sigterm", partial(self._wait_for_signal, reading))
            self._pipe.append(writing)
            faulthandler.register(signal.SIGTERM, writing, all_threads=False)
        _handovers.append(self)
        self._add_pending_call(self._callback, None)

    def stop_catching(self) -> None:
        with suppress(IndexError):
            writing = self._pipe.pop()
            faulthandler.unregister(signal.SIGTERM)
            os.close(writing)

    def _wait_for_signal(self, reading: int) -> None:
        # The pipe stays open meanwhile, or the rest of what `faulthandler` writes would raise SIGPIPE.
        if os.read(reading, 1):
            _finish_and_die(self.stop_catching)
        os.close(reading)

    def _on_main_thread(self, _: object) -> int:
        self.stop_catching()
        _handovers.clear()
        _watch()
        if self._reader:
            # If the signal has come, the application must not go on as if it had not.
            self._reader.join(SIGTERM_SECONDS + 1)
        return 0


def _after_fork() -> None:
    for handover in _handovers:
        handover.stop_catching()  # or the child's signal would end its parent
    _handovers.clear()
    if _wakeups:
        with suppress(ValueError, OSError):
            _wakeups.pop().stop()  # for the same reason
    _step_aside()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
