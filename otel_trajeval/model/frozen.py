"""A dataclass decorator for the wide values of which every run makes dozens."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Make a dataclass that is frozen for the type checker, and not at run time.

    `dataclass(frozen=True)` sets each field through a function call, which took a tenth of the time of an evaluation.
    """
    return dataclass(slots=True, unsafe_hash=True)(cls)
