"""The pace of garbage collection, in the processes that are the receiver's own."""

import gc

OBJECTS_BETWEEN_COLLECTIONS = 20_000


def collect_seldom() -> None:
    """Spans make many short-lived objects and few cycles, so Python's usual pace is mostly wasted."""
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
