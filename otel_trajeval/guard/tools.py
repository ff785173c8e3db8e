"""A Python function seen as a tool: what it takes, and a call's arguments by name."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from otel_trajeval.model.events import plain
from otel_trajeval.policy.calls import Parameters

_POSITIONAL, _KEYWORDS = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class GuardedTool:
    def __init__(self, name: str, function: Callable[..., Any], ignore: Collection[str]) -> None:
        self.name = name
        self._signature = inspect.signature(function)
        declared = self._signature.parameters
        self._ignored = {*ignore, *{"self", "cls"}.intersection(list(declared)[:1])}
        seen = [parameter for parameter in declared.values() if parameter.name not in self._ignored]
        self._takes_any = any(parameter.kind is _KEYWORDS for parameter in seen)
        defaults = {one.name: plain(one.default) for one in seen if one.default is not one.empty}
        self.parameters = Parameters(
            None if self._takes_any else frozenset(parameter.name for parameter in seen),
            # Any other default is a framework's marker, and not a value.
            {
                name: value
                for name, value in defaults.items()
                if isinstance(value, str | float | int | list | dict | None)
            },
        )

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """The arguments as passed, and whether some had no name, as under a decorator that hides the signature."""
        named: dict[str, Any] = {}
        nameless = False
        for name, value in self._signature.bind(*args, **kwargs).arguments.items():
            kind = self._signature.parameters[name].kind
            nameless |= kind is _POSITIONAL and self._takes_any
            # A keyword may repeat the name of a positional-only parameter, and must not stand in for it.
            named = value | named if kind is _KEYWORDS else named | {name: value}
        return {name: value for name, value in named.items() if name not in self._ignored}, nameless
