"""Warnings that do not flood the log. None may hold trace content or a key."""

import logging
import threading
import time
from collections import OrderedDict

logger = logging.getLogger("otel_trajeval.receiver")

QUIET_SECONDS = 60.0
_REMEMBERED = 256

_said: OrderedDict[str, float] = OrderedDict()
_lock = threading.Lock()


def complain(message: str, *, kind: str | None = None) -> None:
    """Log a warning, unless the same message, or one of the same kind, was logged in the last minute."""
    key, now = kind or message, time.monotonic()
    with _lock:
        if key in _said and now - _said[key] < QUIET_SECONDS:
            return
        _said[key] = now
        _said.move_to_end(key)
        if len(_said) > _REMEMBERED:
            _said.popitem(last=False)
    logger.warning(message)
