"""Sends one request over HTTP, as protobuf or JSON. It is imported on first use."""

import gzip

import requests
from google.protobuf.message import DecodeError

from otel_trajeval.otlp.endpoint import Cause, OtlpEndpoint, SendError
from otel_trajeval.otlp.json import request_from_json, request_to_json
from otel_trajeval.util.http import retry_after_seconds
from otel_trajeval.util.json import dumps, loads

_CAUSES: dict[int, Cause] = {
    **dict.fromkeys(range(500, 600), "failed"),
    **dict.fromkeys((408, 429, 502, 503, 504), "unavailable"),
    **dict.fromkeys((401, 403, 407), "denied"),
    # A redirect is not followed: it would turn the POST into a GET, or take the headers to another host.
    **dict.fromkeys((*range(300, 400), 404, 405, 415, 501), "unsupported"),
    413: "too_large",
}


class HttpTransport:
    def __init__(self, endpoint: OtlpEndpoint) -> None:
        self._endpoint = endpoint
        self._json = endpoint.protocol == "http/json"
        self._session = requests.Session()
        # With no auth of its own, the session would send a login from ~/.netrc, in place of our Authorization header.
        self._session.auth = lambda request: request
        self._session.headers.update(endpoint.headers)
        self._session.headers["Content-Type"] = "application/json" if self._json else "application/x-protobuf"
        if endpoint.gzip:
            self._session.headers["Content-Encoding"] = "gzip"
        if endpoint.secure and endpoint.cert:
            self._session.cert = (str(endpoint.cert), str(endpoint.key or endpoint.cert))

    def export(self, data: bytes, timeout: float) -> int:
        """Make one attempt, and return how many items the backend rejected. Raises SendError."""
        endpoint = self._endpoint
        verify = str(endpoint.ca) if endpoint.ca else True
        try:
            response = self._session.post(
                endpoint.url, data=self._encode(data), timeout=timeout, allow_redirects=False, verify=verify
            )
        except OSError as error:
            raise SendError(str(endpoint), "unavailable", _problem(error)) from None
        if response.status_code // 100 != 2:
            cause, delay = _CAUSES.get(response.status_code, "refused"), response.headers.get("Retry-After", "")
            answer, advice = f"it answered HTTP {response.status_code}", endpoint.access_advice
            raise SendError(
                str(endpoint), cause, answer, retry_after_seconds(delay), advice=advice if cause == "denied" else None
            )
        if response.content and response.headers.get("Content-Type", "").startswith("text/html"):
            # A backend's web interface, or a login page, says 200 to any path.
            raise SendError(str(endpoint), "unsupported", "it answered with a web page")
        return self._rejected(response.content)

    def close(self) -> None:
        self._session.close()

    def _encode(self, data: bytes) -> bytes:
        if self._json:
            data = dumps(request_to_json(self._endpoint.signal.request.FromString(data))).encode()
        return gzip.compress(data, compresslevel=1) if self._endpoint.gzip else data

    def _rejected(self, body: bytes) -> int:
        signal = self._endpoint.signal
        try:
            reply = request_from_json(loads(body), signal.response) if self._json else signal.response.FromString(body)
        except (DecodeError, ValueError):
            return 0
        return int(getattr(reply.partial_success, signal.rejected))


def _problem(error: OSError) -> str:
    if isinstance(error, requests.exceptions.SSLError):
        return "the TLS handshake failed"
    return "no answer in time" if isinstance(error, requests.Timeout) else "cannot connect"
