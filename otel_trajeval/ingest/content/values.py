"""Values of any type and shape as text, labels, objects and arrays. None of these functions raises."""

from collections.abc import Mapping
from typing import Any

from otel_trajeval.text.jsontext import dumps, parse_or_none
from otel_trajeval.text.safe import well_formed

_WITHHELD = frozenset({"__REDACTED__", "<elided>", "<not serializable>", "[REDACTED]"})
_NO_LABEL = _WITHHELD | {""}
_LONGEST_WITHHELD = max(map(len, _WITHHELD))


def text_of(value: Any) -> str | None:
    """Any value as well-formed text, JSON where it has structure. None if it is absent or was withheld."""
    if isinstance(value, str):
        if len(value) <= _LONGEST_WITHHELD and value in _WITHHELD:
            return None
        return value if value.isascii() else well_formed(value)
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return dumps(value)
    except (ValueError, TypeError, RecursionError):
        return None


def label_of(value: Any) -> str | None:
    """A name or an id: a string or an integer, and not empty."""
    if value is None:
        return None
    if isinstance(value, str) and value.isascii():
        return None if value in _NO_LABEL else value
    return text_of(value) if isinstance(value, (str, int)) else None


def first_of(source: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The value of the first key that has one."""
    for key in keys:
        if key in source and (value := source[key]) is not None:
            return value
    return None


def mapping_of(value: Any) -> Mapping[str, Any]:
    """A JSON object, given as one or as text. Empty for anything else."""
    if isinstance(value, str):
        value = parse_or_none(value)
    return value if value and isinstance(value, (dict, Mapping)) else {}


def list_of(value: Any) -> list[Any]:
    """A JSON array, given as one or as text. Empty for anything else."""
    value = structure_of(value)
    return list(value) if isinstance(value, (list, tuple)) else []


def structure_of(value: Any) -> Any:
    return parse_or_none(value) if isinstance(value, str) else value
