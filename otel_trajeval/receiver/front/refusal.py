"""Why a request is not taken, and how each protocol says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from google.rpc import code_pb2
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otel_trajeval.errors import describe

Reason = Literal[
    "malformed", "unauthenticated", "not_found", "wrong_method", "too_large", "unsupported", "busy", "spool", "loop"
]

RETRY_SECONDS = 1
_CODES: dict[Reason, tuple[int, int]] = {
    "malformed": (400, code_pb2.INVALID_ARGUMENT),
    "unauthenticated": (401, code_pb2.UNAUTHENTICATED),
    "not_found": (404, code_pb2.UNIMPLEMENTED),
    "wrong_method": (405, code_pb2.UNIMPLEMENTED),
    # With no retry hint, which is what tells a sender that trying again is useless.
    "too_large": (413, code_pb2.RESOURCE_EXHAUSTED),
    "unsupported": (415, code_pb2.INVALID_ARGUMENT),
    "busy": (503, code_pb2.UNAVAILABLE),
    "spool": (503, code_pb2.UNAVAILABLE),
    "loop": (503, code_pb2.UNAVAILABLE),
}


class Refusal(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.http_status, self.grpc_code = _CODES[reason]

    @property
    def retry_hint(self) -> Any:
        return RetryInfo(retry_delay={"seconds": RETRY_SECONDS}) if self.grpc_code == code_pb2.UNAVAILABLE else None

    @property
    def status(self) -> Any:
        status = Status(code=self.grpc_code, message=str(self))
        if self.retry_hint:
            status.details.add().Pack(self.retry_hint)
        return status


@contextmanager
def failing_retryably() -> Iterator[None]:
    """A sender drops a request after an internal error, and keeps it after this refusal."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal("busy", f"the receiver failed: {describe(error)}. Try again.") from None


def too_large(limit: int) -> Refusal:
    return Refusal("too_large", f"the request is larger than {limit:,} bytes. Send smaller batches.")
