"""Bodies into requests, within the limit on their size."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import zstandard
from google.protobuf.message import DecodeError

from otel_trajeval.receiver.front.refusal import Refusal, too_large
from otel_trajeval.receiver.front.utf8 import with_valid_text
from otel_trajeval.text.jsontext import loads
from otel_trajeval.traces.envelopes import Signal
from otel_trajeval.traces.otlp_json import request_from_json

_CHUNK = 1 << 20
_ZSTD_SLICE = 256
"""Four bytes of zstd give at most 128 KiB, so this gives at most 8 MiB."""


def parse(signal: Signal, data: bytes) -> tuple[Any, bytes]:
    """The request and its bytes, which differ from those given only if its text had to be mended."""
    try:
        try:
            return signal.request.FromString(data), data
        except DecodeError:
            data = with_valid_text(signal.request, data)
            return signal.request.FromString(data), data
    except DecodeError:
        raise Refusal("malformed", f"not an OTLP request of {signal.name}, or nested over 100 deep.") from None


def json_to_protobuf(signal: Signal, body: bytes) -> bytes:
    try:
        return bytes(request_from_json(loads(body), signal.request).SerializeToString()) if body else b""
    except ValueError as error:
        raise Refusal("malformed", f"not OTLP/JSON: {error}.") from None


def decompress(body: bytes, encoding: str, limit: int, take: Callable[[int], None]) -> bytes:
    """Stops as soon as the limit is passed, so a bomb costs no more than the largest honest request."""
    if encoding in ("", "identity"):
        return body
    if encoding not in _DECOMPRESSORS:
        raise Refusal("unsupported", f"the Content-Encoding is unknown. Use {', '.join(_DECOMPRESSORS)} or none.")
    plain = io.BytesIO()
    try:
        for chunk in _DECOMPRESSORS[encoding](body):
            if plain.tell() + len(chunk) > limit:
                raise too_large(limit)
            take(len(chunk))
            plain.write(chunk)
    except (EOFError, OSError, zlib.error, zstandard.ZstdError):
        raise Refusal("malformed", f"the body is not valid {encoding}.") from None
    return plain.getvalue()


def _gunzip(body: bytes) -> Iterator[bytes]:
    return iter(partial(gzip.GzipFile(fileobj=io.BytesIO(body)).read, _CHUNK), b"")


def _unzstd(body: bytes) -> Iterator[bytes]:
    """Not by zstandard's reader, which takes a frame that is cut short for the end of the data."""
    decompressor, position = zstandard.ZstdDecompressor(), 0
    while position < len(body):
        frame = decompressor.decompressobj()
        while not frame.eof:
            if not (piece := body[position : position + _ZSTD_SLICE]):
                raise EOFError
            yield frame.decompress(piece)
            position += len(piece) - len(frame.unused_data)


def _inflate(body: bytes) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while chunk := stream.decompress(body, _CHUNK):
        yield chunk
        body = stream.unconsumed_tail
    if not stream.eof:
        raise EOFError


_DECOMPRESSORS = {"gzip": _gunzip, "zstd": _unzstd, "deflate": _inflate}
