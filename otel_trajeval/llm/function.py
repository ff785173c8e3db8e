"""A judge that is the user's own function, sync or async."""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from copy import deepcopy

from otel_trajeval.judge import Completion, JudgeError, Prompt
from otel_trajeval.util.text import one_line

JudgeFunction = Callable[[Prompt], str | Awaitable[str]]

_callers_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("trajeval.loop", default=None)
_background_loops: dict[int, asyncio.AbstractEventLoop] = {}
_ONE_LOOP = " (an async client works on one event loop only, so if you await it elsewhere, use only aevaluate)"


class FunctionModel:
    """Calls a function in place of a provider.

    Its replies are never cached, because nothing tells whether two functions, or two calls of one, behave alike.

    Example:
        model = FunctionModel(my_function)
        settings = load_settings(judge=model.name)
        client = JudgeClient(settings, JudgeLimits(settings), model)
    """

    address = None
    is_local = True

    def __init__(self, function: JudgeFunction) -> None:
        self._function = function
        self.name = f"function:{getattr(function, '__name__', type(function).__name__)}"
        """The value for the `judge` setting, and the judge's name in verdicts."""

    def check(self) -> None:
        """Do nothing, since a function needs no key."""

    def load(self) -> None:
        """Do nothing, since there is no SDK to import."""

    def ask(self, prompt: Prompt, *, deadline: float) -> Completion:
        """Call the function on a thread of its own, so that one that hangs cannot outlast the deadline."""
        call: Future[object] = Future()
        arguments = self._call, deepcopy(prompt), call
        threading.Thread(target=copy_context().run, args=arguments, name="trajeval-judge", daemon=True).start()
        reply = _result(call, deadline)
        if inspect.isawaitable(reply):
            task = asyncio.run_coroutine_threadsafe(_awaited(reply), _callers_loop.get() or _background_loop())
            try:
                reply = _result(task, deadline)
            except JudgeError as error:
                # Each library fails in its own way on the wrong loop, or hangs, so the cause cannot be told.
                advice = _ONE_LOOP if os.getpid() in _background_loops else ""
                raise JudgeError(error.status, f"{error}{advice}", bill=None, outage=error.outage) from None
            finally:
                task.cancel()
        if not isinstance(reply, str):
            problem = f"the judge function returned {type(reply).__name__}. Return the model's reply as a str"
            raise JudgeError("invalid_reply", problem, bill=None)
        return Completion(reply, bill=None)

    def _call(self, prompt: Prompt, call: Future[object]) -> None:
        try:
            call.set_result(self._function(prompt))
        except BaseException as error:
            call.set_exception(_failure(error))


@contextmanager
def awaiting_on(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Await async judge functions on `loop`, to which the caller's async clients may be bound.

    The evaluation must run on another thread with this context, as `asyncio.to_thread` arranges.
    """
    token = _callers_loop.set(loop)
    try:
        yield
    finally:
        _callers_loop.reset(token)


async def _awaited(reply: Awaitable[object]) -> object:
    """Await the reply. Even SystemExit becomes a judge error, since it would otherwise stop the loop."""
    try:
        return await reply
    except BaseException as error:
        raise _failure(error) from None


def _result(future: Future[object], deadline: float) -> object:
    try:
        return future.result(deadline - time.monotonic())
    except TimeoutError:
        raise JudgeError("timeout", "no answer within judge_timeout_seconds", bill=None, outage=True) from None


def _failure(error: BaseException) -> JudgeError:
    problem = one_line(f"the judge function raised {type(error).__name__}: {error}", 300)
    return JudgeError("api_error", problem, bill=None)


def _background_loop() -> asyncio.AbstractEventLoop:
    """Return this process's loop for callers that have none. It lasts, because async clients bind to one loop."""
    new = asyncio.new_event_loop()
    loop = _background_loops.setdefault(os.getpid(), new)
    if loop is new:
        threading.Thread(target=loop.run_forever, name="trajeval-judge-loop", daemon=True).start()
    else:
        new.close()
    return loop
