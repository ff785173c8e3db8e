"""Checks that users write in Python: importing them, running them under a time limit, and reading their answers.

A check runs on a thread of its own, since one that hangs could not be interrupted on the caller's.
"""

import importlib
import importlib.util
import os
import queue
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import lru_cache, partial, wraps
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from otel_trajeval.model import Trajectory
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.history import History
from otel_trajeval.policy.results import Breach, CannotCheck
from otel_trajeval.util.json import digest
from otel_trajeval.util.text import one_line

LIMIT_SECONDS = 5.0
SHORTEST_LIMIT_SECONDS = 0.25
SUSPECT_SECONDS = 60
MAX_STUCK_THREADS = 64


def on_call(function: Callable[..., Any], call: Call, history: History) -> Breach | None:
    """Run a check that is listed under a tool."""
    return _ask(function, call, history, redacted=history.redacted)


def on_run(function: Callable[..., Any], run: Trajectory) -> Breach | None:
    """Run a check of the finished trajectory."""
    return _ask(function, run, redacted=bool(run.redactions))


def _ask(function: Callable[..., Any], *evidence: Any, redacted: bool) -> Breach | None:
    """Read a check's answer. None or True holds, False or a sentence is a breach, and all else is unchecked."""
    if redacted:
        raise CannotCheck("values that it may need were redacted")
    try:
        answer = function(*evidence)
    except CannotCheck:
        raise
    except (Exception, SystemExit) as error:
        raise CannotCheck(f"it raised {type(error).__name__}") from error
    if answer is None or answer is True:
        return None
    if answer is False or (answer and isinstance(answer, str)):
        return Breach(one_line(answer or f"The check {getattr(function, '__name__', '')} failed.", 500))
    raise CannotCheck("it returned something other than None, a bool or a sentence")


@dataclass
class CheckModules:
    """Imports the modules that hold a policy's checks, and keeps their source.

    A worker process that is sent this imports the same code, even if the files have been edited since.
    """

    sources: dict[str, bytes] = field(default_factory=dict)
    """By the path of the file."""
    paths: dict[str, str] = field(default_factory=dict)
    """By the name of the module."""

    def module(self, home: str, folder: Path) -> ModuleType:
        """Import `home`, which is the name of a module or the path of a file from `folder`."""
        before = set(sys.modules)
        module = self._run_file((folder / home).absolute()) if home.endswith(".py") else importlib.import_module(home)
        installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        for name in {home, *(set(sys.modules) - before)}:
            loader = getattr(sys.modules.get(name), "__loader__", None)
            is_own = isinstance(loader, SourceFileLoader) and (name == home or not loader.path.startswith(installed))
            if loader and is_own and name.partition(".")[0] != "otel_trajeval":
                with suppress(OSError):
                    self._source(loader.path)
                    self.paths[name] = loader.path
        return module

    def text_of(self, module: ModuleType) -> str:
        with suppress(OSError, AttributeError):
            source = self._source(module.__file__ or "")
            return source.decode(errors="replace").replace("\r\n", "\n")
        return module.__name__

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Makes this a finder for `sys.meta_path`, which serves the kept sources."""
        return self._spec(name, self.paths[name]) if name in self.paths else None

    def _source(self, path: str) -> bytes:
        if path not in self.sources:
            self.sources[path] = Path(path).read_bytes()
        return self.sources[path]

    def _spec(self, name: str, path: str) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, path, loader=_KeptSource(name, path, self._source(path)))

    def _run_file(self, path: Path) -> ModuleType:
        self._source(str(path))
        if imported := _imported(path, len(sys.modules)):
            self.sources.setdefault(imported.__file__ or "", self.sources[str(path)])
            return imported
        spec = self._spec(f"trajeval_checks_{digest(str(path.resolve()))[:12]}", str(path))
        assert spec is not None and spec.loader is not None
        # Dataclasses look their module up while it runs.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def resolve_late(module: ModuleType, attribute: str) -> Callable[..., Any]:
    """Return a check from a file, looked up afresh on each call.

    If the application imports that file later, its copy is the one that holds the application's state.
    """
    own: Callable[..., Any] = getattr(module, attribute)
    path = Path(module.__file__ or "")

    @wraps(own)
    def check(*evidence: Any) -> Any:
        return getattr(_imported(path, len(sys.modules)), attribute, own)(*evidence)

    return check


@lru_cache(maxsize=64)
def _imported(path: Path, module_count: int) -> ModuleType | None:
    """Find the application's own module for a file. `module_count` only renews the cache after an import."""
    endings = (path.parent.name if path.stem == "__init__" else path.stem, "__main__")
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__file__", None) if name.endswith(endings) else None
        if file and not name.startswith("trajeval_checks_") and Path(file).resolve() == path.resolve():
            return module
    return None


class _KeptSource(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


class TimeLimited:
    """Calls a function with the caller's context variables, and raises CannotCheck if it does not return in time.

    For a minute after it has used up the limit, it gets only a few times as long as it lately took to answer.
    Many runs that hang it then do not each cost the whole limit, and the runs that do not are still checked.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = getattr(function, "__name__", "")
        self._function = function
        self._usual_seconds = self._suspect_until = 0.0
        self._stuck: list[threading.Thread] = []

    def __call__(self, *evidence: Any) -> Any:
        self._stuck = [thread for thread in self._stuck if thread.is_alive()]
        if len(self._stuck) >= MAX_STUCK_THREADS:
            raise CannotCheck(f"{MAX_STUCK_THREADS} earlier calls of it have not returned")
        try:
            worker = _CheckThread.take()
        except RuntimeError:  # Python starts no thread while it exits
            return self._function(*evidence)
        began, limit = time.monotonic(), LIMIT_SECONDS
        if is_suspect := began < self._suspect_until:
            limit = min(limit, max(SHORTEST_LIMIT_SECONDS, 4 * self._usual_seconds))
        if answer := worker.run(partial(copy_context().run, self._function, *evidence), limit):
            self._usual_seconds = max(time.monotonic() - began, 0.9 * self._usual_seconds)
            return answer.result()
        self._stuck.append(worker.thread)
        if not is_suspect:
            self._suspect_until = time.monotonic() + SUSPECT_SECONDS
        raise CannotCheck("it did not return in time")


class _Abandoned(BaseException):
    """Raised inside a check whose time is up."""


class _CheckThread:
    """A thread that is used again, so that a check's per-thread connections are too."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name="trajeval-check", daemon=True)
        self.thread.start()

    @staticmethod
    def take() -> "_CheckThread":
        with suppress(KeyError, IndexError):
            return _idle[os.getpid()].pop()
        return _CheckThread()

    def run(self, task: Callable[[], Any], seconds: float) -> Future[Any] | None:
        """Return the finished task, or None if the time ran out. The thread is then not used again."""
        answer: Future[Any] = Future()
        self._tasks.put((task, answer))
        is_done = False
        try:
            is_done = bool(wait([answer], seconds).done)
        finally:
            if is_done:
                _idle.setdefault(os.getpid(), []).append(self)
            else:
                self._abandon()
        return answer if is_done else None

    def _abandon(self) -> None:
        """Stop the check: at once if it is busy, and as soon as it wakes if it is blocked."""
        with suppress(ImportError, AttributeError):  # only CPython can
            from ctypes import c_ulong, py_object, pythonapi

            pythonapi.PyThreadState_SetAsyncExc(c_ulong(self.thread.ident or 0), py_object(_Abandoned))
        self._tasks.put(None)

    def _work(self) -> None:
        with suppress(_Abandoned):
            while work := self._tasks.get():
                _answer(*work)
                del work  # or the run would be kept alive while we wait for the next


def _answer(task: Callable[[], Any], answer: Future[Any]) -> None:
    try:
        value = task()
    except BaseException as error:  # it is raised again on the caller's thread
        answer.set_exception(error)
    else:
        answer.set_result(value)


_idle: dict[int, list[_CheckThread]] = {}
"""By process id, since threads do not survive a fork."""
