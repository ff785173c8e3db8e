"""Turns the filters that a user writes, as flags or as arguments, into a `Filter`."""

import re
import time
from datetime import UTC, date, datetime, timedelta
from typing import Any

from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.model import CATEGORIES
from otel_trajeval.store.selection import Filter

When = str | date | timedelta
"""A moment: an age such as "7d" or a timedelta, or a date or time as an object or in ISO form."""

FILTER_NAMES = ("since", "until", "service", "agent", "version", "category", "judge")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_time(name: str, when: When) -> int:
    """Return a moment in nanoseconds since 1970. A time with no zone is in UTC. `name` is for the error message."""
    if isinstance(when, timedelta):
        time_ns = time.time_ns() - int(when.total_seconds() * 1e9)
    elif age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", str(when)):
        time_ns = time.time_ns() - int(float(age[1]) * _SECONDS[age[2]] * 1e9)
    else:
        try:
            moment = datetime.fromisoformat(str(when))
        except ValueError:
            raise ConfigError(f"{name} {when}: not a time. Write 2026-12-01, 2026-12-01T09:30Z, 12h or 7d.") from None
        time_ns = int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6) * 1000
    # SQLite's integers have 64 bits.
    return min(max(time_ns, 0), 2**63 - 1)


def parse_filter(given: dict[str, Any], *, prefix: str = "") -> Filter:
    """Return the filter that the `FILTER_NAMES` among `given` describe. A message puts `prefix` before a name."""
    since, until, service, agent, version, category, judge = map(given.get, FILTER_NAMES)
    if category not in (None, *CATEGORIES):
        raise ConfigError(f"{prefix}category {category}: unknown. {did_you_mean(str(category), CATEGORIES)}")
    since_ns = None if since is None else parse_time(f"{prefix}since", since)
    until_ns = None if until is None else parse_time(f"{prefix}until", until)
    return Filter(since_ns, until_ns, service=service, agent=agent, version=version, category=category, judge=judge)
