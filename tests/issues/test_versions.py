from itertools import pairwise

import pytest

from otel_trajeval.issues import version_key
from otel_trajeval.issues.versions import is_at_least


def test_versions_sort_as_people_read_them():
    ordered = [
        "0.9",
        "v1.9",
        "1.10.dev1",
        "1.10.0-beta.2",
        "1.10-rc2",
        "1.10-rc10",
        "1.10",
        "1.10.post1",
        "1.10.1",
        "2",
    ]

    assert all(version_key(earlier) < version_key(later) for earlier, later in pairwise(ordered))


@pytest.mark.parametrize(
    ("version", "other", "expected"),
    [
        ("1.10", "1.9", True),
        ("1.9", "1.10", False),
        ("V1.5.0", "1.5", True),
        ("1.5+3fa9c1d", "1.5", True),
        ("1.4-ffa9c1d", "1.5-0fa9c1d", False),
        ("2026-12-09", "2026-12-10", False),
        ("prompt-v10", "prompt-v9", True),
        ("3fa9c1d", "3fa9c1d07e4b", True),
        ("9fa9c1d", "3fa9c1d", None),
        ("9134567", "3fa9c1d", None),
        ("1234567", "8812345", None),
        ("main-1234567", "main-8812345", None),
        ("20261209", "20261210", False),
        ("1.4.1234567", "1.4.3", True),
        ("main-9fa9c1d", "main-3fa9c1d", None),
        ("green", "blue", None),
        ("canary-7", "stable-3", None),
    ],
)
def test_an_order_is_claimed_only_where_the_names_give_one(version, other, expected):
    assert is_at_least(version, other) is expected
