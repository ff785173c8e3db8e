"""Switches for the stages, to measure what each is worth."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stages:
    compaction: bool = True
    deduplication: bool = True
    tiers: bool = True
    """Off, every text is cut to one length, whatever its status or kind."""
    selection: bool = True
    """Off, a text that is too long is cut in the middle."""
    hints: bool = True
