"""Tells text from OTLP protobuf and from the Collector's length-prefixed records, and reads each."""

import io
import json
import re
from collections.abc import Iterator
from itertools import count
from typing import IO

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_trajeval.ingest.files.documents import documents
from otel_trajeval.ingest.files.items import MAX_DOCUMENT_BYTES, TOO_LARGE, Flaw, Telemetry, Unreadable
from otel_trajeval.ingest.files.json_formats import Item, read_documents
from otel_trajeval.ingest.files.streams import ZSTD_MAGIC, Stream
from otel_trajeval.traces.otlp import logs_from_proto, spans_from_proto

# Colour codes are left out, since an application's output may hold them.
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a]")
_PROTOBUF_START = b"\n"
_LENGTH_BYTES = 4


def read_items(source: IO[bytes], name: str) -> Iterator[Item]:
    """Raises Unreadable."""
    stream = Stream(source)
    head = stream.head
    if head[:1] < b"\t" and head[_LENGTH_BYTES:].startswith((_PROTOBUF_START, ZSTD_MAGIC, b"{")):
        yield from _read_records(io.BufferedReader(stream), name)
    else:
        yield from _read_payload(stream, name)
    if stream.was_cut:
        yield Flaw("cut", "the compressed data is cut off")


def _read_records(source: IO[bytes], name: str) -> Iterator[Item]:
    for number in count(1):
        if not (prefix := source.read(_LENGTH_BYTES)):
            return
        size = int.from_bytes(prefix)
        if size > MAX_DOCUMENT_BYTES:
            raise Unreadable(f"record {number} claims more than {MAX_DOCUMENT_BYTES >> 20} MiB. Export it again")
        record = source.read(size)
        if len(prefix) < _LENGTH_BYTES or len(record) < size:
            yield Flaw("cut", f"record {number} is cut off")
            return
        if not record:
            raise Unreadable(f"record {number} is empty, so the file is damaged from there on. Export it again")
        yield from _read_payload(Stream(io.BytesIO(record)), name)


def _read_payload(stream: Stream, name: str) -> Iterator[Item]:
    encoding = json.detect_encoding(stream.head)
    is_utf8 = encoding.startswith("utf-8")
    if not is_utf8 or not _BINARY.search(stream.head[:256]):
        errors = "surrogateescape" if is_utf8 else "replace"
        text = io.TextIOWrapper(io.BufferedReader(stream, 1 << 16), encoding, errors)
        yield from read_documents(documents(text), name)
    elif stream.head.startswith(_PROTOBUF_START):
        yield _read_protobuf(_read_whole(stream))
    elif stream.head.startswith(b"PK\x03\x04"):
        yield Flaw("foreign", "is a zip archive, which has to be unpacked first")
    else:
        yield Flaw("text", "is binary, and not OTLP protobuf")


def _read_whole(stream: Stream) -> bytes:
    data = bytearray()
    while chunk := stream.read(1 << 20):
        data += chunk
        if len(data) > MAX_DOCUMENT_BYTES:
            raise Unreadable(TOO_LARGE)
    return bytes(data)


def _read_protobuf(data: bytes) -> Item:
    """Nothing in the bytes names their signal, so the ids decide."""
    try:
        spans = spans_from_proto(ExportTraceServiceRequest.FromString(data))
        if all((len(span.trace_id), len(span.span_id)) == (32, 16) for span in spans):
            return Telemetry(spans)
    except DecodeError:
        pass
    try:
        logs = logs_from_proto(ExportLogsServiceRequest.FromString(data))
        if all(log.time_ns or len(log.trace_id) == 32 for log in logs):
            return Telemetry(logs=logs)
    except DecodeError:
        pass
    return Flaw("broken", "its protobuf is cut off, damaged, or neither OTLP spans nor logs. Export it again")
