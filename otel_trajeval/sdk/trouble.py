"""How background work reports trouble: without raising, flooding the log or repeating trace content."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from traceback import extract_tb

from otel_trajeval.errors import TrajevalError

REPEAT_SECONDS = 60

logger = logging.getLogger("otel_trajeval.sdk")


class Trouble:
    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._told_at: dict[str, float] = {}

    def report(self, what: str, *, times: int = 1, cause: str = "") -> None:
        """Log each kind at most once a minute, with its running total."""
        self._totals[what] += times
        now = time.monotonic()
        if now - self._told_at.get(what, -inf) >= REPEAT_SECONDS:
            self._told_at[what] = now
            logger.warning("%s (%d so far)%s", what, self._totals[what], cause and f": {cause}")

    @contextmanager
    def contained(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a callback's SystemExit or failed test must not end the thread either
            self.report(what, cause=describe(error))


def describe(error: BaseException) -> str:
    """Another library's message may quote a span, so only its type and place are told."""
    if isinstance(error, TrajevalError):
        return str(error)
    frame = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
