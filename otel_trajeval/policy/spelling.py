"""Telling a misspelt tool name from the name of another tool.

A policy may be shared between agents, so an unused name proves nothing. Only one that is a single slip away from a
real tool's is suspect. A wider net would catch siblings, such as `lock_door` and `unlock_door`.
"""

import re
from functools import lru_cache

from otel_trajeval.policy.calls import is_name, matches

_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[-._ ]+")
_SERVER = re.compile(r".*(?:__|[./:])|mcp_[^_]+_")
_LONG_WORD = re.compile(r"[a-z]{5,}")
_SHORTEST_NAME = 4
_LONGEST_NAME = 200


def is_near_miss(written: str, tool: str) -> bool:
    """Whether a name or a wildcard pattern, which does not match a tool, looks like a try at its name."""
    return len(tool) <= _LONGEST_NAME and _is_near_miss(written, tool)


def differs_by_server(written: str, tool: str) -> bool:
    """Whether a name or a pattern would match a tool, but that only one of them has an MCP server or a namespace."""
    return matches(written, _without_server(tool)) or tool == _without_server(written)


def _without_server(name: str) -> str:
    prefix = _SERVER.match(name)
    return name[prefix.end() :] if prefix else name


@lru_cache(maxsize=16_384)
def _is_near_miss(written: str, tool: str) -> bool:
    written, tool = (_WORD_BREAK.sub("_", name).lower() for name in (written, tool))
    if is_name(written):
        is_long = max(len(written), len(tool)) >= _SHORTEST_NAME
        return written.replace("_", "") == tool.replace("_", "") or (is_long and _is_slip(written, tool))
    # A pattern has fewer letters to go by. `charge_*` is not meant for `change_plan`, nor `*_order` for `list_orders`.
    return matches(written, tool) or any(
        _is_slip(word, other, may_replace=False) and matches(written.replace(word, other), tool)
        for word in _LONG_WORD.findall(written)
        for other in tool.split("_")
        if not other.startswith(word) and word != f"{other}s"
    )


def _is_slip(one: str, other: str, *, may_replace: bool = True) -> bool:
    """Whether two names differ by a plural, or by one letter that was added, dropped, replaced or swapped."""
    head = one[: _common_start(one, other)]
    one, other = one[len(head) :], other[len(head) :]
    tail = _common_start(one[::-1], other[::-1])
    short, long = sorted((one[: len(one) - tail], other[: len(other) - tail]), key=len)
    if any(map(str.isdigit, short + long)):
        return False
    if len(short) == len(long) == 1:
        # Another first letter makes another word, as in `get_mode` and `set_mode`.
        return may_replace and head[-1:].isalpha()
    return len(long) == 1 or (len(long) == 2 and short == long[::-1]) or (short, long) in (("", "es"), ("y", "ies"))


def _common_start(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(one), len(other)))
