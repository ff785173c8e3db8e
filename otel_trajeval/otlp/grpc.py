"""Sends one request over gRPC. It is imported on first use, since grpc is slow to load."""

from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from otel_trajeval.otlp.endpoint import GRPC_PORT, Cause, OtlpEndpoint, SendError

STATUS_DETAILS = "grpc-status-details-bin"

_CAUSES: dict[StatusCode, Cause] = {
    StatusCode.CANCELLED: "unavailable",
    StatusCode.DEADLINE_EXCEEDED: "unavailable",
    StatusCode.ABORTED: "unavailable",
    StatusCode.OUT_OF_RANGE: "unavailable",
    StatusCode.UNAVAILABLE: "unavailable",
    StatusCode.DATA_LOSS: "unavailable",
    StatusCode.UNAUTHENTICATED: "denied",
    StatusCode.PERMISSION_DENIED: "denied",
    StatusCode.UNIMPLEMENTED: "unsupported",
    StatusCode.INTERNAL: "failed",
    StatusCode.UNKNOWN: "failed",
    StatusCode.RESOURCE_EXHAUSTED: "failed",
}
_MAY_BE_HTTP = (
    "Check that it is running, and its address and TLS. "
    "If this is an HTTP port, add --protocol http, or set `protocol` to http."
)
_OPTIONS = (
    # By default gRPC would go on failing for up to two minutes after the backend came back.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
)


class GrpcTransport:
    def __init__(self, endpoint: OtlpEndpoint) -> None:
        self._endpoint = endpoint
        self._channel = _connect(endpoint)
        self._export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(endpoint.signal.method)

    def export(self, data: bytes, timeout: float) -> int:
        """Make one attempt, and return how many items the backend rejected. Raises SendError."""
        signal = self._endpoint.signal
        try:
            reply = self._export(data, timeout=timeout, metadata=tuple(self._endpoint.headers.items()))
            return int(getattr(signal.response.FromString(reply).partial_success, signal.rejected))
        except grpc.RpcError as error:
            raise self._failure(error) from None
        except DecodeError:
            return 0
        except ValueError:
            raise SendError(str(self._endpoint), "unavailable", "the connection was closed") from None

    def close(self) -> None:
        self._channel.close()

    def _failure(self, error: grpc.RpcError) -> SendError:
        code, details, delay = error.code(), error.details() or "", _retry_delay(error)
        cause, answer = _CAUSES.get(code, "refused"), f"it answered {code.name}"
        if code == StatusCode.RESOURCE_EXHAUSTED and delay is not None:
            cause = "unavailable"
        elif code == StatusCode.RESOURCE_EXHAUSTED and "large" in details:
            cause = "too_large"
        elif code == StatusCode.UNAVAILABLE and "failed to connect" in details:
            answer = "the TLS handshake failed" if "handshake" in details.lower() else "cannot connect"
        advice = self._endpoint.access_advice if cause == "denied" else None
        if answer == "cannot connect" and self._endpoint.port != GRPC_PORT:
            advice = _MAY_BE_HTTP
        return SendError(str(self._endpoint), cause, answer, delay, advice=advice)


def _connect(endpoint: OtlpEndpoint) -> grpc.Channel:
    compression = grpc.Compression.Gzip if endpoint.gzip else None
    if not endpoint.secure:
        return grpc.insecure_channel(endpoint.address, _OPTIONS, compression)
    files = (endpoint.ca, endpoint.key or endpoint.cert, endpoint.cert)
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() if path else None for path in files))
    return grpc.secure_channel(endpoint.address, credentials, _OPTIONS, compression)


def _retry_delay(error: grpc.RpcError) -> float | None:
    hint = RetryInfo()
    metadata: Any = error.trailing_metadata() or ()  # pairs, which the stubs do not say
    try:
        for key, value in metadata:
            if key == STATUS_DETAILS and any(detail.Unpack(hint) for detail in Status.FromString(value).details):
                return float(hint.retry_delay.seconds + hint.retry_delay.nanos / 1e9)
    except DecodeError:
        pass
    return None
