"""Alerts from a command: they are sent while it works, and awaited before it ends."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from otel_trajeval.cli.output import Problems

if TYPE_CHECKING:
    from otel_trajeval.settings import Settings


@contextmanager
def alerting(settings: "Settings", problems: Problems, *, wanted: bool) -> Iterator[Callable[[Iterable[str]], None]]:
    """Yield a function that takes the ids of failed runs, once they are stored. A lost alert counts as a problem."""
    if not wanted:
        yield lambda _: None
        return
    from otel_trajeval.issues.alerts import Alerts
    from otel_trajeval.util.background import close_all
    from otel_trajeval.util.log import RateLimitedLog

    alerts = Alerts(settings, RateLimitedLog(__name__, prefix="trajeval: "))
    alerts.check()
    alerts.start()
    try:
        yield alerts.add
    finally:
        close_all([alerts], time.monotonic() + settings.shutdown_seconds)
        problems.any |= bool(alerts.lost)
