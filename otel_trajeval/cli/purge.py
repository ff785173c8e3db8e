"""`trajeval purge`: deletes runs from the stores and the data folder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import complain, console
from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.util.text import counted


def purge(
    context: Context,
    stores: Annotated[
        list[Path] | None, Argument(metavar="STORE", help="The stores.  [default: the store setting]")
    ] = None,
    older_than: Annotated[
        str | None, Option(metavar="TIME", help="Delete what was stored before an age such as 7d, or a date.")
    ] = None,
    trace: Annotated[
        list[str] | None, Option(metavar="ID", help="Delete the trace or run with this id. May be repeated.")
    ] = None,
    data_dir: options.DataDir = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Delete stored runs for good, by age or by trace."""
    from otel_trajeval.issues.erasure import purge_store, spellings
    from otel_trajeval.receiver import spool
    from otel_trajeval.reports.filters import parse_time
    from otel_trajeval.store import approvals as conversations
    from otel_trajeval.store import replies as cache
    from otel_trajeval.store import state_dir

    settings = options.settings_from(context.params)
    stores = stores or ([settings.store] if settings.store else [])
    if not (stores or settings.data_dir):
        raise ConfigError("there is nothing to purge. Name a store, or give --data-dir.")
    if older_than is None and not trace:
        raise ConfigError("say what to delete, with --older-than 7d or --trace ID.")
    if settings.data_dir and not settings.data_dir.is_dir():
        raise InputError(f"{settings.data_dir}: no such folder. Check --data-dir.")
    before_ns = 0 if older_than is None else parse_time("--older-than", older_than)
    unmatched = set(trace or ())
    for store in stores:
        deleted, found, problem = purge_store(store, settings, before_ns=before_ns, trace_ids=trace or ())
        unmatched -= found
        console().print(f"{store}: deleted {counted(deleted, 'verdict')}, with their evidence and labels.")
        if problem:
            complain(f"{store}: issues and other verdicts could not be read, and may quote what was purged. {problem}")
    if stores and unmatched:
        complain(f"no stored run has the id {', '.join(sorted(unmatched))}. Check it, unless the run has expired.")
    trace_ids = {run_id for name in trace or () for run_id, _ in spellings(name)}
    if folder := settings.data_dir:
        replies = cache.purge(folder, before_ns=before_ns, trace_ids=trace_ids)
        records = conversations.purge(folder, before_ns=before_ns, trace_ids=trace_ids)
        spooled = spool.purge(folder, before_ns=before_ns, trace_ids=trace_ids)
        if spooled:
            console().print(f"{folder}: deleted {counted(spooled, 'verdict')} from the receiver's spool.")
        console().print(
            f"{folder}: deleted {counted(replies, 'cached answer')} and {counted(records, 'approval record')}."
        )
    elif trace_ids:
        # A follower's replies quote their runs. The default folder serves every project, so it is not purged by age.
        cache.purge(state_dir(), trace_ids=trace_ids)
