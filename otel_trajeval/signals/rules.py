"""A rule profile as its author writes it."""

from functools import cache
from typing import Annotated, Any, Literal

import re2
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from otel_trajeval.disk.yaml_file import Strict
from otel_trajeval.model import Category, StepType


@cache
def pattern_options() -> Any:
    options = re2.Options()
    options.case_sensitive = False
    options.never_capture = True
    options.log_errors = False
    options.max_mem = 64 << 20
    return options


def line_wise(pattern: str) -> bytes:
    """The pattern as re2 gets it, with ^ and $ meaning the ends of a line."""
    return b"(?m)" + pattern.encode(errors="replace")


def compile_pattern(pattern: str) -> Any:
    """A regular expression over UTF-8 bytes. Raises ValueError with the reason."""
    try:
        return re2.compile(line_wise(pattern), pattern_options())
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(
            f"re2 refuses this pattern ({reason}). It has no lookarounds or backreferences, and \\z ends the text"
        ) from None


def _checked(pattern: str) -> str:
    compile_pattern(pattern)
    return pattern


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Pattern = Annotated[str, StringConstraints(min_length=1, max_length=2000), AfterValidator(_checked)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_listed)]


class Rule(Strict):
    """Patterns ignore case. ^ and $ are the ends of a line; \\A and \\z are the ends of the output."""

    id: Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,80}$")]
    description: str = ""
    priority: int = 50
    """Of the rules that match a step, the one with the highest priority sets its status."""
    scope: Annotated[tuple[StepType, ...], BeforeValidator(_listed), Field(min_length=1)] = ("tool",)
    patterns: Annotated[Patterns, Field(min_length=1)]
    exclusions: Patterns = ()
    """The rule is silent on an output that holds one of these."""
    names: Patterns = ()
    """If given, the tool or speaker must match one."""
    exclude_names: Patterns = ()
    max_length: int | None = Field(None, ge=1)
    """The rule is silent on longer outputs, which are more likely to discuss an error than to be one."""
    status: Literal["warning", "error"]
    categories: Annotated[tuple[Category, ...], BeforeValidator(_listed)] = ()
    examples: tuple[str, ...] = ()
    support: int | None = Field(None, ge=0)
    """How many outputs it matched when it was mined."""


class MinedOn(Strict):
    """The traffic that a profile was mined on, so that drift from it can be measured."""

    runs: int = 0
    outputs: int = 0
    expected_unlike: float = Field(0.0, ge=0, le=1)
    """The share of fresh traffic of the same kind that would belong to no cluster here."""
    clusters: tuple[Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{4})+$")], ...] = ()
    """Each is the 16-bit hashes of one representative's tokens."""


class ProfileFile(Strict):
    description: str = ""
    extends: str | None = None
    """A shipped profile's name, or a path from this file's folder. A rule replaces an inherited one with its id."""
    disable: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    mined_on: MinedOn | None = None
