"""Reaches every string in a value, so that a field added later is redacted too."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from otel_trajeval.model import Usage
from otel_trajeval.text.jsontext import dumps, parse_or_none
from otel_trajeval.text.safe import ELLIPSIS

T = TypeVar("T")
Change = Callable[[str], str]

_MAX_DEPTH = 100
_SMALLEST_SECRET, _LARGEST_SECRET = 100, 10**40
# Fields that hold any JSON value.
_CONTENT_FIELDS = frozenset({"expected", "actual"})
# Fields that hold our own vocabulary, or an id that has to match the trace.
_KEPT_FIELDS = frozenset(
    {"type", "status", "effect", "coverage", "category", "categories", "outcome", "source", "rule", "redactions"}
    | {"span_id", "trace_id", "root_span_id"}
)
# The types of fields that hold our own counts, times and flags.
_MEASURES = (bool, int, int | None, float, float | None, Usage, Usage | None)


def map_strings(value: T, change: Change) -> T:
    result: T = _map(value, change, 0)
    return result


def _map(value: Any, change: Change, depth: int, *, is_ours: bool = False) -> Any:
    """`is_ours` where a number is a time, a count or a step id, and not something from the run."""
    if isinstance(value, str):
        return change(value) if value else value
    if isinstance(value, int):
        is_kept = is_ours or not _SMALLEST_SECRET <= value < _LARGEST_SECRET
        return value if is_kept or (text := change(str(value))) == str(value) else text
    if depth > _MAX_DEPTH:
        return ELLIPSIS
    if isinstance(value, tuple | list):
        items = [_map(item, change, depth + 1, is_ours=is_ours) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if hasattr(type(value), "__dataclass_fields__"):
        return _map_fields(value, change, depth + 1)
    if isinstance(value, Mapping):
        return {_map(key, change, depth): _map_entry(key, item, change, depth + 1) for key, item in value.items()}
    return change(value.decode(errors="replace")) if isinstance(value, bytes) else value


def _map_fields(value: Any, change: Change, depth: int) -> Any:
    kind: type = type(value)
    changed = {}
    for name in _open_fields(kind):
        if old := getattr(value, name):
            new = change(old) if type(old) is str else _map(old, change, depth, is_ours=name not in _CONTENT_FIELDS)
            if new is not old and new != old:
                changed[name] = new
    return dataclasses.replace(value, **changed) if changed else value


@cache
def _open_fields(kind: type) -> tuple[str, ...]:
    """The fields of a dataclass that may hold a secret."""
    fields = dataclasses.fields(kind)
    return tuple(field.name for field in fields if field.name not in _KEPT_FIELDS and field.type not in _MEASURES)


def _map_entry(key: Any, value: Any, change: Change, depth: int) -> Any:
    """A key may be what gives a value away, as `password` does, so the two are read together."""
    if isinstance(key, str) and isinstance(value, str | int) and not isinstance(value, bool):
        written = dumps({key: value})
        changed = change(written)
        entry = {key: value} if changed == written else parse_or_none(changed)
        if isinstance(entry, dict) and not (isinstance(value, str) and parse_or_none(value)):
            return next(iter(entry.values()))
    return _map(value, change, depth)
