"""Keeps a call from being blamed for lacking an approval that may be in a turn which a filter left out."""

from collections.abc import Callable
from dataclasses import replace

from otel_trajeval.model import APPROVAL, Record
from otel_trajeval.settings import Settings
from otel_trajeval.sources.files import LoadedRun
from otel_trajeval.sources.locations import RunFilter

_LOOK_BACK_NS = 3600 * 10**9
"""Four times as long as an approval lasts by default."""


def looking_back(wanted: RunFilter, settings: Settings) -> RunFilter:
    """Begin a backend's range earlier, to see which conversations were under way. A turn need not show that itself."""
    if settings.has_policy and wanted.since_ns:
        return replace(wanted, since_ns=max(wanted.since_ns - _LOOK_BACK_NS, 0))
    return wanted


def in_doubt(run: LoadedRun, is_whole: Callable[[str, bool], bool], *, may_begin: bool) -> LoadedRun:
    """Leave the need for an approval unchecked, unless the run's conversation is read from its first turn.

    Args:
        run: Each run in order, with those that are left out.
        is_whole: Like `dict.setdefault`, it keeps the first answer that it is given for a conversation.
        may_begin: Whether the run is wanted, and an earlier turn would have been seen.
    """
    turn = run.trajectory
    if not turn.conversation_id or run.verdicts or is_whole(turn.conversation_id, may_begin and not turn.earlier_steps):
        return run
    # An approval with no fields is one that cannot be checked.
    return replace(run, trajectory=replace(turn, records=(Record(APPROVAL, {}), *turn.records)))
