"""Reads the runs in whatever a user names: files, stores, backends' addresses and objects in memory."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from otel_trajeval.annotate import is_marker
from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.model import Evaluation
from otel_trajeval.settings import Settings
from otel_trajeval.sources import SOURCES, LoadedRun, Objects, OnProblem, OnWarning, RunFilter, Source, is_backend
from otel_trajeval.sources.locations import Kinds
from otel_trajeval.sources.turns import with_unknown_approval
from otel_trajeval.store import ConversationLog
from otel_trajeval.util.text import counted

if TYPE_CHECKING:
    from otel_trajeval.reports.filters import When

EVERY_RUN = RunFilter()


def run_filter(
    since: "When | None", until: "When | None", traces: str | Iterable[str] | None, *, prefix: str = ""
) -> RunFilter:
    """Return the filter that a user wrote. A message puts `prefix` before a name. Raises ConfigError."""
    ids = tuple(str(each).strip() for each in ([traces] if isinstance(traces, str) else traces or ()))
    if traces == "" or not all(ids):
        raise ConfigError(f"{prefix}trace is empty. Give a trace's id.")
    if since is None and until is None:
        return RunFilter(trace_ids=ids)
    from otel_trajeval.reports.filters import parse_time

    since_ns = None if since is None else parse_time(f"{prefix}since", since)
    until_ns = None if until is None else parse_time(f"{prefix}until", until)
    if since_ns is not None and until_ns is not None and since_ns >= until_ns:
        raise ConfigError(f"{prefix}since {since} is not before {prefix}until {until}, so no run lies between them.")
    return RunFilter(since_ns, until_ns, ids)


def read_runs(
    value: object, settings: Settings, on_problem: OnProblem, on_warning: OnWarning, wanted: RunFilter = EVERY_RUN
) -> Iterator[LoadedRun]:
    """Yield the wanted runs in one input or in any iterable of inputs. The callbacks are those of `Source.runs`."""
    sources: Kinds = {partial(_backend_runs, wanted): _is_address, **SOURCES}
    unmatched, timeless, others, kept = dict.fromkeys(wanted.trace_ids), 0, 0, 0
    runs = Objects(value, settings, sources).runs(on_problem, on_warning)
    for run in _with_approvals(runs, settings) if settings.has_policy and wanted != EVERY_RUN else runs:
        named, (start_ns, end_ns) = wanted.ids_of(run.trajectory), _times(run)
        for each in named:
            unmatched.pop(each, None)
        is_named = bool(named) or not wanted.trace_ids
        is_in_range = not wanted.has_range if start_ns is None else wanted.overlaps(start_ns, end_ns or start_ns)
        if is_named and is_in_range:
            kept += 1
            yield run
        elif is_named:
            timeless += start_ns is None
            others += start_ns is not None
    if timeless:
        on_warning(f"skipped {counted(timeless, 'run')} with no time, since a time range was given.")
    if others and not kept:
        on_warning(f"the time range leaves out every run: {others} in all.")
    if unmatched:
        on_problem(InputError(f"no finished run has the id {', '.join(unmatched)}. Check the id and the source."))


def with_labels_saved(
    evaluated: Iterator[tuple[LoadedRun, Evaluation]], settings: Settings, on_problem: OnProblem
) -> Iterator[tuple[LoadedRun, Evaluation]]:
    """Pass the evaluations on, and put in the store each label that people gave a run in its backend."""
    if not settings.store:
        return evaluated
    from otel_trajeval.backends.ratings import saving_labels

    return saving_labels(evaluated, settings, on_problem)


def _with_approvals(runs: Iterable[LoadedRun], settings: Settings) -> Iterator[LoadedRun]:
    """Give each run the approvals and uses of earlier ones, which the evaluator will not see if they are left out."""
    whole: dict[str, bool] = {}
    with closing(ConversationLog(settings)) as log:
        for run in runs:
            turn = run.trajectory
            if turn.redactions is not None:
                yield run
                continue
            if turn.conversation_id and not whole.setdefault(turn.conversation_id, not turn.earlier_steps):
                turn = with_unknown_approval(turn)
            yield replace(run, trajectory=log.join(turn))


def _is_address(location: str) -> bool:
    """A bare URL counts too, so that the error says how to write it."""
    return is_backend(location) or location.startswith(("http://", "https://"))


def _times(run: LoadedRun) -> tuple[int | None, int | None]:
    """Return when a run began and ended. Its spans may reach further than its steps do."""
    if spans := [span for span in run.spans if not is_marker(span)]:
        return min(span.start_ns for span in spans), max(span.end_ns for span in spans)
    return run.trajectory.start_ns, run.trajectory.end_ns


def _backend_runs(wanted: RunFilter, locations: Iterable[str], settings: Settings) -> Source:
    from otel_trajeval.backends.source import BackendRuns

    return BackendRuns(list(locations), settings, wanted)
