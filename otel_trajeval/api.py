"""The Python API: evaluate runs, and read verdicts back. It prints nothing and starts no process."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from otel_trajeval.errors import ConfigError, InputError, Loss
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.inputs import EVERY_RUN, read_runs, run_filter, with_labels_saved
from otel_trajeval.llm import FunctionModel, JudgeFunction, awaiting_on
from otel_trajeval.model import Evaluation, Trajectory, Verdict
from otel_trajeval.settings import Settings, load_settings
from otel_trajeval.sources import LoadedRun, OnProblem, OnWarning, RunFilter
from otel_trajeval.store import Entry, read_entries, with_trajectories

if TYPE_CHECKING:
    from otel_trajeval.reports.filters import When

logger = logging.getLogger(__name__)
logger.addHandler(logging.NullHandler())

PathLike = str | os.PathLike[str]


def _raise(error: InputError) -> NoReturn:
    raise error


class Evaluator:
    """Evaluates runs under settings that are loaded once. Threads and tasks may share it, and so its limits.

    Args:
        config: A settings file. By default it is `trajeval.yaml`, if there is one.
        judge: `"offline"`, a model such as `"anthropic:claude-sonnet-5-5"`, or your own function, sync or async. The
            function takes a prompt with `system`, `user` and `schema`, and returns the model's reply as text.
        on_problem: Takes each InputError in place of its being raised, so that the other runs are still evaluated.
        on_warning: Takes a line about each input that was left out and is no error. By default it is logged.
        **settings: Any setting in docs/configuration.md, such as `policy` or `store`.

    Raises:
        ConfigError: A setting, policy, rule profile or rubric is wrong, or the judge's key is missing.

    Example:
        with Evaluator(policy="policy.yaml") as evaluator:
            verdicts = [evaluator.evaluate(messages) for messages in conversations]
    """

    def __init__(
        self,
        config: PathLike | Settings | None = None,
        *,
        judge: str | JudgeFunction | None = None,
        on_problem: OnProblem = _raise,
        on_warning: OnWarning = logger.warning,
        **settings: Any,
    ) -> None:
        if not (isinstance(judge, str | None) or callable(judge)):
            raise ConfigError("judge takes a model's name or a function. To use a client, call it in a function.")
        model = FunctionModel(judge) if callable(judge) else None
        loaded = _load(config, {"judge": model.name if model else judge, **settings})
        # A cache that is not kept would only make the number of calls depend on the repeats in the input.
        self._settings = loaded if loaded.data_dir else loaded.model_copy(update={"judge_cache": False})
        self._on_problem, self._on_warning = on_problem, on_warning
        self._runs = RunEvaluator(self._settings, model=model, on_store_error=lambda line: on_problem(InputError(line)))
        self._is_closed = False

    def evaluate(self, run: object, *, expected: str | None = None) -> Verdict:
        """Return the verdict on one run. The arguments and errors are those of the function `evaluate`."""
        self._check_open()
        warnings: list[str] = []
        found = list(islice(read_runs(run, self._settings, _raise, warnings.append), 2))
        if not found:
            raise InputError("the input is empty, so there is no run to evaluate.")
        if len(found) > 1:
            raise InputError("the input holds more than one run. Use evaluate_many.")
        if not found[0].trajectory.steps_lost and (loss := next((w for w in warnings if isinstance(w, Loss)), None)):
            raise InputError(loss)
        trajectory = replace(found[0].trajectory, warnings=(*found[0].trajectory.warnings, *warnings))
        return _displayable(self._runs.evaluate(self._expecting(trajectory, expected), found[0].verdicts))

    async def aevaluate(self, run: object, *, expected: str | None = None) -> Verdict:
        """Return the verdict on one run, without blocking the event loop."""
        return await self._turns.run(partial(self.evaluate, run, expected=expected))

    def evaluate_many(
        self,
        runs: object,
        *,
        since: "When | None" = None,
        until: "When | None" = None,
        trace: str | Iterable[str] | None = None,
        write_back: bool = False,
    ) -> Iterator[Verdict]:
        """Yield the verdict on each run, in order. The arguments and errors are those of `evaluate_many`."""
        if not isinstance(write_back, bool):
            raise ConfigError(
                "write_back is True or False here. Each verdict goes to the backend that its run is from."
            )
        ids = [trace] if isinstance(trace, str) else list(trace) if isinstance(trace, Iterable) else None
        if trace is not None and not ids:
            raise ConfigError("trace names no trace. Give an id as a str, or a list of ids, or None for every run.")
        evaluated = self.evaluations(self._read_all(runs, run_filter(since, until, ids)))
        return (_displayable(evaluation) for _, evaluation in (self._written(evaluated) if write_back else evaluated))

    def read(self, runs: object, wanted: RunFilter = EVERY_RUN) -> Iterator[LoadedRun]:
        """Yield the runs in any input, unevaluated. With `evaluations`, it serves the command and the fixture."""
        return read_runs(runs, self._settings, self._on_problem, self._on_warning, wanted)

    def evaluations(self, runs: Iterable[LoadedRun]) -> Iterator[tuple[LoadedRun, Evaluation]]:
        """Yield each run that `read` gave, with its verdict and its redacted trajectory."""
        self._check_open()
        evaluated = self._runs.evaluate_each(runs, attrgetter("trajectory"), attrgetter("verdicts"))
        return with_labels_saved(evaluated, self._settings, self._on_problem)

    def close(self) -> None:
        """Close the store and the spend ledger. Leaving a `with` block does this."""
        self._is_closed = True
        self._runs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _turns(self) -> "_Turns":
        return _Turns(self._settings.judge_concurrency)

    def _read_all(self, runs: object, wanted: RunFilter) -> Iterator[LoadedRun]:
        """Yield the runs that can be read, and then report any that were lost, since no verdict may show those."""
        losses: list[str] = []

        def warn(line: str) -> None:
            (losses.append if isinstance(line, Loss) else self._on_warning)(line)

        yield from read_runs(runs, self._settings, self._on_problem, warn, wanted)
        if losses:
            self._on_problem(InputError("\n".join(losses)))

    def _written(self, evaluated: Iterable[tuple[LoadedRun, Evaluation]]) -> Iterator[tuple[LoadedRun, Evaluation]]:
        from otel_trajeval.backends.sink import WriteBackSink

        with closing(WriteBackSink(lambda line: self._on_problem(InputError(line)), self._on_warning)) as sink:
            for run, evaluation in evaluated:
                sink.write(run, evaluation)
                yield run, evaluation

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConfigError("this Evaluator is closed. Use it, and read its iterators, inside its `with` block.")

    def _expecting(self, run: Trajectory, expected: object) -> Trajectory:
        if expected is None:
            return run
        if not isinstance(expected, str):
            raise InputError(f"expected is of type {type(expected).__name__}. Say in a str what the run should do.")
        return replace(run, expected=expected)


def evaluate(run: object, *, expected: str | None = None, **settings: Any) -> Verdict:
    """Return the verdict on one run.

    A judge that fails does not raise. The verdict's `judge.status` then says why, and it does not pass.

    Args:
        run: A list of messages (dicts, or OpenAI's, Anthropic's or LangChain's objects), the OpenTelemetry SDK's
            finished spans, a parsed JSON document in any format that files may have, or a path.
        expected: What the run should have achieved, in words. A model judge is shown it.
        **settings: What `Evaluator` takes, such as `judge`, `policy` or `store`.

    Raises:
        InputError: The input cannot be read or does not hold exactly one run, or the store cannot be written.
        ConfigError: A setting, policy, rule profile or rubric is wrong, or the judge's key is missing.

    Example:
        verdict = evaluate(messages, policy="policy.yaml")
        assert verdict.outcome != "fail", verdict.root_cause
    """
    with Evaluator(**settings) as evaluator:
        return evaluator.evaluate(run, expected=expected)


async def aevaluate(run: object, *, expected: str | None = None, **settings: Any) -> Verdict:
    """Return the verdict on one run, without blocking the event loop. An async judge is awaited on that loop.

    The arguments and errors are those of `evaluate`. Up to 16 calls run at once. For another limit, share an
    `Evaluator`, which keeps to its `judge_concurrency`.

    Example:
        verdict = await aevaluate(messages, judge=my_async_function)
    """
    return await _SHARED_TURNS.run(partial(evaluate, run, expected=expected, **settings))


def evaluate_many(
    runs: object,
    *,
    since: "When | None" = None,
    until: "When | None" = None,
    trace: str | Iterable[str] | None = None,
    write_back: bool = False,
    **settings: Any,
) -> Iterator[Verdict]:
    """Yield the verdict on each run, in order. Runs are read as they are needed, and judged several at a time.

    Args:
        runs: Anything that `evaluate` takes, a folder, a store, a backend's address, or any iterable of these.
        since: Only runs that lasted until this time or later. It is written as for `read_verdicts`.
        until: Only runs that began before this time.
        trace: Only the runs with this trace id, or with one of these.
        write_back: Whether each verdict is written to the backend that its run is from.
        **settings: What `Evaluator` takes. Give `on_problem` to go on past an input that cannot be read.

    Raises:
        InputError: An input cannot be read, or a verdict cannot be written. It is raised during the iteration.
        ConfigError: A setting is wrong. It is raised by the call itself.

    Example:
        frame = pandas.DataFrame(verdict.to_dict() for verdict in evaluate_many("logs/"))
    """
    evaluator = Evaluator(**settings)
    try:
        found = evaluator.evaluate_many(runs, since=since, until=until, trace=trace, write_back=write_back)
    except ConfigError:
        evaluator.close()
        raise

    def verdicts() -> Iterator[Verdict]:
        with evaluator:
            yield from found

    return verdicts()


def read_verdicts(
    paths: PathLike | Iterable[PathLike],
    *,
    since: "When | None" = None,
    until: "When | None" = None,
    service: str | None = None,
    agent: str | None = None,
    version: str | None = None,
    category: str | None = None,
    judge: str | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> list[Verdict]:
    """Return the latest verdict on each run, as `trajeval report` chooses it.

    Args:
        paths: Stores, files of JSON verdict lines, or folders of either.
        since: Only runs from this time on: a datetime, a date, a timedelta, ISO text, or an age such as `"7d"`.
        until: Only runs before this time.
        service: Only this service's runs.
        agent: Only this agent's runs.
        version: Only the runs of this version of the agent.
        category: Only the runs whose root cause is in this category.
        judge: Only this judge's verdicts, where a run has several.
        config: A settings file. By default it is `trajeval.yaml`, if there is one.
        **settings: Any setting in docs/configuration.md, such as the key of an encrypted store.

    Raises:
        InputError: A path holds no verdicts, or cannot be read.
        ConfigError: A filter or a setting is wrong.

    Example:
        failed = [verdict for verdict in read_verdicts("store/", since="7d") if verdict.outcome == "fail"]
    """
    from otel_trajeval.reports import select
    from otel_trajeval.reports.filters import parse_filter

    names = {"service": service, "agent": agent, "version": version, "category": category, "judge": judge}
    wanted, loaded = parse_filter({"since": since, "until": until, **names}), _load(config, settings)
    try:
        places = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    except TypeError:
        raise InputError("read_verdicts takes a path, or a list of paths.") from None
    runs = select(read_entries(places, loaded, _raise), wanted)
    for run in runs:
        run.verdict.display_with(partial(_stored_view, run.entry, loaded))
    return [run.verdict for run in runs]


def _load(config: PathLike | Settings | None, given: dict[str, Any]) -> Settings:
    """Return the settings. The command passes those that it has already loaded."""
    if isinstance(config, Settings):
        return config
    if not isinstance(config, str | os.PathLike | None):
        raise ConfigError("config is the path of a settings file. Give the settings themselves as keywords.")
    if given.get("store") == "":
        raise ConfigError("store is empty. Give a folder, or None.")
    given = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
    return load_settings(None if config is None else os.fspath(config), **given)


class _Turns:
    """Bounds the evaluations that each event loop has under way. One that is cancelled while it waits never starts."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_loop: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def run(self, work: Callable[[], Verdict]) -> Verdict:
        for closed in [loop for loop in self._by_loop.copy() if loop.is_closed()]:
            self._by_loop.pop(closed, None)
        async with self._by_loop.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._limit)):
            return await _in_thread(work)


_SHARED_TURNS = _Turns(16)


async def _in_thread(work: Callable[[], Verdict]) -> Verdict:
    """Do the work on a thread of its own, with any async judge awaited on the running loop.

    The loop's executor would not do. Once evaluations filled it, a judge that needs it, if only to look up a host
    name, would wait for them while they waited for the judge.
    """
    result: Future[Verdict] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    with awaiting_on(asyncio.get_running_loop()):
        threading.Thread(target=copy_context().run, args=(run,), name="trajeval-evaluate", daemon=True).start()
    return await asyncio.wrap_future(result)


def _displayable(evaluation: Evaluation) -> Verdict:
    # The view gets a copy, because a verdict that referred to itself would hold its run until a garbage collection.
    evaluation.verdict.display_with(partial(_view, evaluation.trajectory, replace(evaluation.verdict)))
    return evaluation.verdict


def _view(trajectory: Trajectory, verdict: Verdict) -> dict[str, str]:
    from otel_trajeval.reports.timeline import timeline_html, timeline_text

    return {"text/html": timeline_html(trajectory, verdict), "text/plain": timeline_text(trajectory, verdict)}


def _stored_view(entry: Entry, settings: Settings) -> dict[str, str]:
    """Read the run only when it is shown. A JSON line has no run, and so no view."""
    [(_, trajectory)] = with_trajectories([entry], settings)
    return _view(trajectory, entry.verdict) if trajectory else {}
