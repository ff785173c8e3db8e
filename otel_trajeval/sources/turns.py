"""How far before a range a backend is read for approvals, and the doubt about conversations that began earlier."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from otel_trajeval.model import APPROVAL, Record, Trajectory
from otel_trajeval.settings import Settings
from otel_trajeval.sources.files import LoadedRun
from otel_trajeval.sources.locations import RunFilter

Run = TypeVar("Run", bound=LoadedRun)

_PAUSE_NS = 3600 * 10**9
"""Four times as long as an approval lasts by default."""


def looking_back(wanted: RunFilter, settings: Settings) -> RunFilter:
    """Begin a backend's range earlier, to read the turns before it, and to see the pause before the first of those."""
    if settings.has_policy and wanted.since_ns:
        return replace(wanted, since_ns=max(wanted.since_ns - 2 * _PAUSE_NS, 0))
    return wanted


def in_doubt(run: Run, read: RunFilter, settings: Settings, is_whole: Callable[[str, bool], bool]) -> Run:
    """Leave the need for an approval unchecked, unless the run's conversation is read from its first turn.

    Args:
        run: Each of a backend's runs in order, with those before the range.
        read: What is read of the backend.
        settings: The settings.
        is_whole: Like `dict.setdefault`, it keeps the first answer that it is given for a conversation.
    """
    turn = run.trajectory
    if not (turn.conversation_id and settings.has_policy) or settings.group_by == "conversation":
        return run
    is_first = not read.since_ns or (not turn.earlier_steps and (turn.start_ns or 0) >= read.since_ns + _PAUSE_NS)
    if is_whole(turn.conversation_id, is_first and not read.trace_ids):
        return run
    return replace(run, trajectory=with_unknown_approval(turn))


def with_unknown_approval(turn: Trajectory) -> Trajectory:
    """Add an approval with no fields, which stands for any that an unread turn may hold."""
    return replace(turn, records=(Record(APPROVAL, {}), *turn.records))
