"""Dataclasses that are cheap to make, copy and pickle, for the values of which every run has dozens."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Make a dataclass, of two fields or more, that is frozen for the type checker and not at run time.

    `dataclass(frozen=True)` sets and pickles each field through a function call, which is several times slower.
    """
    made: Any = dataclass(slots=True, unsafe_hash=True)(cls)
    made.__reduce__ = _reduce
    return made  # type: ignore[no-any-return]


def replaced(value: T, **changes: object) -> T:
    """Copy a dataclass with some fields changed, as `dataclasses.replace` does, but without a loop over the rest."""
    kind: type = type(value)
    copy: T = kind(*_getter(kind)(value))
    for name, new in changes.items():
        object.__setattr__(copy, name, new)
    return copy


def _reduce(value: object) -> tuple[type, tuple[Any, ...]]:
    kind: type = type(value)
    return kind, _getter(kind)(value)


@cache
def _getter(kind: type) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(each.name for each in fields(kind)))
