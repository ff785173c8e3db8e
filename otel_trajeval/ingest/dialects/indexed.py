"""Lists that were flattened into attributes such as `prefix.3.role`."""

from typing import Any

from otel_trajeval.traces.span import Attributes

_MOST_DIGITS = 9


def indexed(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """The items under `prefix`, in order, each with the rest of its keys. Indexes may start anywhere."""
    items: dict[str, dict[str, Any]] = {}
    start = len(prefix)
    # `in` turns most keys down sooner than `startswith` does.
    for key in [key for key in attributes if prefix in key and key.startswith(prefix)]:
        index, _, rest = key[start:].partition(".")
        if index in items:
            items[index][rest] = attributes[key]
        else:
            items[index] = {rest: attributes[key]}
    return [items[index] for index in sorted(filter(_is_index, items), key=int)] if items else []


def _is_index(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MOST_DIGITS
