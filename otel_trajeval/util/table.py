"""Lists that are counted and filtered many times, a column at a time.

Reading one field from each of 100,000 large objects is slow, since they lie all over memory. So a table reads each
column once, and its filtered parts take their columns from it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
V = TypeVar("V")

_getter = cache(attrgetter)


class Table(list[T]):
    """A list that keeps its columns, each under the function that read it.

    Its rows must stay in their places. A row may be replaced in a filtered part, but columns still show the original.
    """

    def __init__(self, rows: Iterable[T], source: tuple[Sequence[T], Sequence[object]] | None = None) -> None:
        super().__init__(rows)
        self._source = source
        self._columns: dict[Callable[[T], Any], list[Any]] = {}

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a table's rows must stay in their places. Copy it with list() first.")

    sort = reverse = append = extend = insert = pop = remove = _refuse

    def _column(self, read: Callable[[T], V]) -> Sequence[V]:
        if self._source:
            whole, mask = self._source
            return list(compress(column(whole, read), mask))
        if read not in self._columns:
            self._columns[read] = list(map(read, self))
        return self._columns[read]


def column(rows: Sequence[T], read: Callable[[T], V]) -> Sequence[V]:
    """Return what `read` gives for each row. For a table, pass the same function every time."""
    return rows._column(read) if isinstance(rows, Table) else list(map(read, rows))


def attribute(rows: Sequence[Any], path: str) -> Sequence[Any]:
    """Return the column of an attribute, such as `verdict.outcome`."""
    return column(rows, _getter(path))


def where(rows: Sequence[T], mask: Sequence[object]) -> list[T]:
    """Return the rows that have a true value at their place in `mask`. A table gives a table."""
    kept = compress(rows, mask)
    return Table(kept, (rows, mask)) if isinstance(rows, Table) else list(kept)
