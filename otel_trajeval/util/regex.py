"""Regular expressions that users write, compiled with RE2.

RE2 matches in linear time, so no pattern and no trace can stall an evaluation. A pattern that is given as `str`
matches `str`, and one that is given as `bytes` matches UTF-8 bytes. Flags go in the pattern, as in `(?im)`.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import re2

from otel_trajeval.util.text import well_formed

_OPTIONS = re2.Options()
_OPTIONS.log_errors = False
_OPTIONS.max_mem = 64 << 20


@lru_cache(maxsize=1024)
def compile_regex(pattern: str | bytes) -> Any:
    """Compile one pattern. The result has the methods of `re.Pattern`.

    Raises:
        ValueError: RE2 refuses the pattern. The message gives the reason.
    """
    try:
        return re2.compile(well_formed(pattern) if isinstance(pattern, str) else pattern, _OPTIONS)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ValueError(
            f"not an RE2 expression ({cause}). RE2 has no lookarounds or backreferences, and \\z ends the text"
        ) from None


def checked_regex(pattern: str) -> str:
    """Return a pattern from a YAML file. Raises ValueError if RE2 refuses it, or if YAML has changed its meaning."""
    if "\b" in pattern:
        raise ValueError("in double quotes, \\b is a backspace. Put the pattern in single quotes")
    compile_regex(pattern)
    return pattern


class RegexSet:
    """Many patterns over UTF-8 bytes, searched in one pass.

    Raises:
        ValueError: RE2 refuses a pattern, or all of them together.
    """

    def __init__(self, patterns: Iterable[bytes]) -> None:
        self._set = re2.Set.SearchSet(_OPTIONS)
        try:
            for pattern in patterns:
                self._set.Add(pattern)
            self._set.Compile()
        except re2.error:
            raise ValueError("the patterns are too large to compile together. Shorten their {m,n} counts") from None

    def found_in(self, data: bytes) -> list[int]:
        """The positions, in order, of the patterns that occur in `data`."""
        return sorted(self._set.Match(data) or ())
