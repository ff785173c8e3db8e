"""What `itertools` lacks in Python 3.11."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
