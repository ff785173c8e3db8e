"""What the HTTP clients for models, backends and webhooks share."""

import re
import time
from email.utils import parsedate_to_datetime


def retry_after_seconds(header: str) -> float | None:
    """Return the wait that a `Retry-After` header asks for, in seconds or by a date. None if it gives neither."""
    if re.fullmatch(r"\d+(\.\d+)?", header := header.strip()):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
