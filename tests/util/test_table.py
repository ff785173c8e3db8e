from types import SimpleNamespace

import pytest

from otel_trajeval.util.table import Table, attribute, column, where


def test_a_table_and_its_parts_read_each_row_once():
    read = []

    def square(row):
        read.append(row)
        return row * row

    table = Table(range(6))
    even = where(table, [row % 2 == 0 for row in table])
    not_two = where(even, [row != 2 for row in even])

    assert (not_two, column(not_two, square)) == ([0, 4], [0, 16])
    assert column(even, square) == [0, 4, 16]
    assert column(table, square) == [0, 1, 4, 9, 16, 25]
    assert read == list(range(6))


def test_a_table_cannot_be_reordered():
    with pytest.raises(TypeError, match="stay in their places"):
        Table([2, 1]).sort()


def test_a_plain_list_is_read_afresh():
    rows = [SimpleNamespace(verdict=SimpleNamespace(outcome=outcome)) for outcome in ("fail", "pass")]
    kept = where(rows, [True, False])
    assert attribute(kept, "verdict.outcome") == ["fail"]

    kept.append(rows[1])

    assert attribute(kept, "verdict.outcome") == ["fail", "pass"]
