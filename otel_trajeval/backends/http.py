"""Requests to a backend's API. They are retried, and credentials go to the backend's own address only."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

import requests

from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.util.http import retry_after_seconds
from otel_trajeval.util.json import dumps, loads
from otel_trajeval.util.text import one_line

PAUSES = (0.5, 1.0, 2.0, 4.0)
"""The seconds before each retry of a request that failed."""
RATE_LIMIT_SECONDS = 900.0
"""The longest that one request waits in all for a backend that asks it to wait."""
_TIMEOUTS = (10, 120)
_PASSING = (408, 429, 500, 502, 503, 504)


class BackendError(InputError):
    """A request to a backend failed for good. `status` is None if no answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after: float | None = None
        """The seconds that the backend asked us to wait."""

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status is None or self.status in _PASSING


class NotFound(BackendError):
    """The backend has no such project, trace or span, or has not got it yet."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 404)


@dataclass(frozen=True, slots=True)
class Credentials:
    """The headers that a vendor's variables give, and what to tell a user whom the server refuses."""

    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    advice: str = ""


class ApiClient:
    """Calls one server's JSON API. Threads may share it.

    Args:
        title: The backend's name, for messages.
        url: The server. Every path is taken to be under it, and no redirect is followed.
        credentials: What is sent with each request.
        retries: Whether a request that may succeed later is tried again.
    """

    def __init__(self, title: str, url: str, credentials: Credentials, *, retries: bool = True) -> None:
        if not all(text.isascii() and text.isprintable() for pair in credentials.headers.items() for text in pair):
            raise ConfigError(f"{title}'s credentials hold a character that no key has. {credentials.advice}")
        self._place, self._url, self._advice = f"{title} at {url}", url, credentials.advice
        self._pauses = PAUSES if retries else ()
        self._keys = [value.split()[-1] for value in credentials.headers.values() if value.strip()]
        self._closed = threading.Event()
        self.session = requests.Session()
        self.session.headers.update({name: value.strip() for name, value in credentials.headers.items()})
        # With no `auth`, requests would replace the credentials with those in ~/.netrc.
        self.session.auth = lambda request: request

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        return self.request("GET", path, params)

    def post(self, path: str, body: Any, params: Mapping[str, Any] | None = None) -> Any:
        return self.request("POST", path, params, body)

    def request(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, body: Any = None, *, repeat: bool = True
    ) -> Any:
        """Return the JSON of the answer, or None if it is empty. The arguments and errors are those of `send`."""
        content = self.send(method, path, params, body, repeat=repeat)
        try:
            return loads(content) if content.strip() else None
        except ValueError:
            raise BackendError(f"{self._place} did not answer {path} with JSON. Check the address.", 200) from None

    def send(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, body: Any = None, *, repeat: bool = True
    ) -> bytes:
        """Make a request, and return the body of the answer.

        Args:
            method: The HTTP method.
            path: The path, which starts with a slash.
            params: The query. A list is repeated, and None is left out.
            body: A value to send as JSON.
            repeat: False if the request must not be carried out twice. It is then retried only after a rate limit.

        Raises:
            NotFound: The answer was 404.
            BackendError: The request was refused, or still failed after its retries.
        """
        data, headers = (None, {}) if body is None else (dumps(body).encode(), {"Content-Type": "application/json"})
        pauses, deadline = iter(self._pauses), time.monotonic() + RATE_LIMIT_SECONDS
        while True:
            try:
                response = self.session.request(
                    method, self._url + path, params, data, headers, timeout=_TIMEOUTS, allow_redirects=False
                )
            except requests.RequestException as cause:
                error = BackendError(f"{self._place} {_unanswered(cause)}.")
            else:
                if response.status_code < 300:
                    return response.content
                error = self._refusal(response, path)
                error.retry_after = retry_after_seconds(response.headers.get("Retry-After", ""))
            if not (self._pauses and error.is_transient and (repeat or error.status == 429)):
                raise error
            # A rate limit is no failure, so it uses up no retry, unless it names no time.
            asked = error.retry_after or 0
            pause = asked if error.status == 429 and asked else next(pauses, None)
            if pause is None:
                raise error
            if time.monotonic() + (pause := max(pause, asked)) > deadline:
                raise BackendError(f"{error} It asks for a wait of {pause:.0f} s more.", error.status)
            if self._closed.wait(pause):
                raise error

    def close(self) -> None:
        """Close the connections. A request that is waiting for its retry fails at once."""
        self._closed.set()
        self.session.close()

    def _refusal(self, response: requests.Response, path: str) -> BackendError:
        status = response.status_code
        answered = f"{self._place} answered {status} to {path}"
        if status in (401, 403):
            return BackendError(f"{self._place} refused the request ({status}). {self._advice}".strip(), status)
        if status < 400:
            target = one_line(response.headers.get("Location", "").partition("?")[0], 200)
            return BackendError(f"{answered}, a redirect to {target}. None is followed, so check the address.", status)
        detail = "" if "html" in response.headers.get("Content-Type", "") else self._without_secrets(response.text)
        message = f"{answered}{': ' * bool(detail)}{detail.rstrip('.')}."
        return NotFound(message) if status == 404 else BackendError(message, status)

    def _without_secrets(self, text: str) -> str:
        """Shorten an error's text, without the key that a server may quote in it."""
        for key in self._keys:
            text = text.replace(key, "***")
        return one_line(text, 200)


def _unanswered(error: requests.RequestException) -> str:
    if isinstance(error, requests.exceptions.SSLError):
        return "failed the TLS handshake. Check http or https, and set REQUESTS_CA_BUNDLE for a private certificate"
    if isinstance(error, requests.ReadTimeout):
        return f"gave no answer within {_TIMEOUTS[1]} s"
    if isinstance(error, requests.ConnectionError):
        return "cannot be reached. Check the address, and that it is running"
    return f"broke off its answer ({type(error).__name__})"


def iso_time(time_ns: int) -> str:
    """Write a time as RFC 3339 in UTC, to the microsecond."""
    moment = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=time_ns // 1000)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def next_page(query: Mapping[str, Any], name: str, cursor: str) -> dict[str, Any]:
    """Return the query for the next page. Raises ValueError if it is the same, since reading would then never end."""
    if query.get(name) == cursor:
        raise ValueError("the next page is the same page")
    return {**query, name: cursor}
