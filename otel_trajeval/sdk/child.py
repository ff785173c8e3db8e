"""Reading and checking a trace takes milliseconds of CPU, so a child process does it, under a GIL of its own."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from otel_trajeval.errors import TrajevalError, describe
from otel_trajeval.evaluator import Evaluator
from otel_trajeval.ingest.runs import read_trace
from otel_trajeval.model import Evaluation, Trajectory
from otel_trajeval.pipeline import Case
from otel_trajeval.sdk.pacing import Pacer
from otel_trajeval.settings import Settings
from otel_trajeval.traces.span import Trace

# -I and -S keep out sitecustomize, by which opentelemetry-instrument would trace the child and give it a child too.
_FLAGS = ("-I", "-S", "-c", f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()")
PIPE_BYTES = 1 << 16
_BROKEN_PIPE = (OSError, EOFError, ValueError, pickle.UnpicklingError)


Prepared = Case | Evaluation
"""The child takes a run that needs no model all the way to its verdict."""


class ChildError(TrajevalError):
    """The child process could not be started, or has died."""


def prepare(trace: Trace, evaluator: Evaluator, settings: Settings) -> list[Case]:
    return [evaluator.prepare(trajectory) for trajectory in read_trace(trace, settings)]


class Child:
    """It ends when its input does, so it cannot outlive the application."""

    def __init__(self, settings: Settings, pacer: Pacer, on_store_error: Callable[[str], None]) -> None:
        # Under uWSGI or in a frozen application, sys.executable would start the application again.
        if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith(("python", "pypy")):
            raise ChildError("sys.executable is not Python")
        paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
        # An entry for the working directory is left out, since the application may have moved.
        command = [sys.executable, *_FLAGS, *filter(None, paths)]
        try:
            # In a session of its own, Ctrl-C cannot reach it, not even while it starts.
            self._process = subprocess.Popen(
                command, PIPE_BYTES, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except (OSError, RuntimeError) as error:
            raise ChildError(describe(error)) from None
        self._pacer, self._on_store_error = pacer, on_store_error
        if problem := self._ask(settings):
            self.close()
            raise ChildError(problem)

    def prepare(self, trace: Trace) -> list[Prepared]:
        answer, store_errors = self._ask((len(trace.spans), trace.logs, trace.close_reason), *trace.spans)
        for error in store_errors:
            self._on_store_error(error)
        if isinstance(answer, str):
            raise TrajevalError(answer)
        return list(answer)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                if pipe:
                    pipe.close()

    def _ask(self, *parts: object) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            for part in parts:
                self._pacer.pause()
                requests.write(pickle.dumps(part, pickle.HIGHEST_PROTOCOL))
            requests.flush()
            return _PacedUnpickler(answers, self._pacer).load()
        except _BROKEN_PIPE:
            self.close()
            raise ChildError(f"the child process ended with status {self._process.returncode}") from None


class _PacedUnpickler(pickle.Unpickler):
    def __init__(self, pipe: IO[bytes], pacer: Pacer) -> None:
        super().__init__(pipe)
        self._pacer = pacer

    def find_class(self, module: str, name: str) -> Any:
        self._pacer.pause()
        return super().find_class(module, name)


def serve() -> None:
    """The child's whole life."""
    # On Windows Ctrl-C reaches us all the same, and the application still needs us for its last verdicts.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not get into the answers
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        settings = pickle.load(requests)
        store_errors: list[str] = []
        try:
            evaluator = Evaluator(settings, on_store_error=store_errors.append)
        except TrajevalError as error:
            _reply(str(error), answers)
            return
        _reply(None, answers)
        while True:
            _reply((_answer(requests, evaluator, settings), store_errors), answers)
            store_errors.clear()


def _answer(requests: IO[bytes], evaluator: Evaluator, settings: Settings) -> list[Prepared] | str:
    count, logs, close_reason = pickle.load(requests)
    trace = Trace(tuple(pickle.load(requests) for _ in range(count)), logs, close_reason)
    try:
        return [case if case.prompt else _concluded(case, evaluator) for case in prepare(trace, evaluator, settings)]
    except Exception as error:
        return describe(error)


def _concluded(case: Case, evaluator: Evaluator) -> Evaluation:
    """Without the steps, which the application would unpickle for nothing: the verdict names the spans it blames."""
    run = case.trajectory
    outline = Trajectory(run.id, trace_id=run.trace_id, root_span_id=run.root_span_id, service=run.service)
    return Evaluation(outline, evaluator.conclude(case).verdict)


def _reply(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()
