"""What the two SDKs have in common: credentials, reading a response by a deadline, and their errors."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from otel_trajeval.errors import ConfigError
from otel_trajeval.judge.call import NOT_BILLED, JudgeError
from otel_trajeval.settings.evaluation import EvaluationSettings
from otel_trajeval.text.jsontext import loads
from otel_trajeval.text.safe import one_line

MAX_RESPONSE_BYTES = 8 * 1024 * 1024
_MOST_TOKENS = 10**9
_NO_KEY = "no-key-needed"


@dataclass(frozen=True)
class Endpoint:
    url: str | None
    key: str | None

    @classmethod
    def of(cls, settings: EvaluationSettings, prefix: str) -> "Endpoint":
        url = settings.judge_url or os.environ.get(f"{prefix}_BASE_URL") or None
        if url and not _has_address(url):
            place = "judge_url" if settings.judge_url else f"{prefix}_BASE_URL"
            raise ConfigError(f"{place}: its host or port cannot be read. Write it as in http://127.0.0.1:8080/v1.")
        given = settings.judge_api_key.get_secret_value() if settings.judge_api_key else None
        key = (given or os.environ.get(f"{prefix}_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"judge {settings.judge}: the key holds a character that no key has. Copy it again.")
        # The SDKs refuse to start without a key, and a local server ignores it.
        return cls(url, key or (_NO_KEY if url else None))


def _has_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def missing_key(settings: EvaluationSettings, prefix: str) -> ConfigError:
    return ConfigError(
        f"judge {settings.judge}: no key. Set {prefix}_API_KEY, or name a local server with --judge-url."
    )


def exchange(
    sdk: ModuleType, endpoint: Endpoint, send: Callable[[float], AbstractContextManager[Any]], deadline: float
) -> Any:
    """Send a request, given its timeout, and return the response's JSON.

    The SDKs' timeouts apply to each read, so a server that trickles keep-alive lines would outlast them.
    """
    import httpx2

    late = JudgeError("timeout", "no answer within judge_timeout_seconds", bill=None, outage=True)
    body = bytearray()
    try:
        with send(max(deadline - time.monotonic(), 0.001)) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if time.monotonic() > deadline:
                    raise late
                if len(body) > MAX_RESPONSE_BYTES:
                    raise JudgeError("invalid_reply", f"the response passed {MAX_RESPONSE_BYTES >> 20} MiB", bill=None)
    except sdk.APIStatusError as error:
        raise _refused(error.response, endpoint) from None
    except (sdk.APIConnectionError, httpx2.HTTPError) as error:
        cause = error if isinstance(error, httpx2.HTTPError) else error.__cause__
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            problem = f"cannot connect ({cause}). Check judge_url and the network"
            raise JudgeError("api_error", problem, outage=True, retry_after=0) from None
        if isinstance(cause, httpx2.TimeoutException):
            raise late from None
        raise JudgeError(
            "api_error", f"the connection broke ({type(cause).__name__})", bill=None, outage=True
        ) from None
    try:
        return loads(bytes(body))
    except ValueError:
        raise unexpected_response() from None


def unexpected_response() -> JudgeError:
    problem = "the server's response is not that of this API. Check judge_url"
    return JudgeError("api_error", problem, bill=None, outage=True)


def count(usage: Any, key: str) -> int:
    value = usage.get(key) if isinstance(usage, dict) else None
    return min(value, _MOST_TOKENS) if isinstance(value, int) and value > 0 else 0


def _refused(response: Any, endpoint: Endpoint) -> JudgeError:
    code = response.status_code
    message = f"HTTP {code}: {_message(response.text)}"
    if endpoint.key:
        message = message.replace(endpoint.key, "[key]")
    passing = code in (408, 409, 429) or code >= 500
    # A gateway that gave up waiting says nothing of whether the model behind it went on.
    maybe_billed = code == 504
    return JudgeError(
        "rate_limited" if code == 429 else "api_error",
        one_line(message, 300),
        bill=None if maybe_billed else NOT_BILLED,
        outage=passing or code in (401, 402, 403, 404),
        retry_after=_seconds(response.headers.get("retry-after", "")) if passing and not maybe_billed else None,
    )


def _message(body: str) -> str:
    try:
        return str(loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body


def _seconds(header: str) -> float:
    try:
        return max(0.0, float(header))
    except ValueError:
        return 0.0
