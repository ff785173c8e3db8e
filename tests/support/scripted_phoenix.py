"""A small Phoenix on loopback, for paging, faults and following. tests/servers has the real one."""

import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from otel_trajeval.backends.http import iso_time
from tests.support.spans import agent, asks, chat, execute, said, told

_numbers = count(1)


def refund_trace(amount=39.5, *, ago=200, task="Refund order A-1, which cost 39.5."):
    """A run that began `ago` seconds ago and took 90, with its root last. Any other amount is invented."""
    number, at = next(_numbers), time.time() - ago
    top = replace(agent("clerk", at), trace_id=f"{number:032x}")
    call = (f"call-{number}", "issue_refund", {"amount": amount})
    asked = [said("user", f"{task} (Ticket {'x' * number}.)")]
    return [
        chat(at + 1, top, asked, asks(call)),
        execute("issue_refund", at + 2, top, call[2], "done", call[0]),
        chat(at + 3, top, [*asked, asks(call), told(call[0], "done")], said("assistant", "It is refunded.")),
        top,
    ]


class Request(NamedTuple):
    method: str
    route: str
    query: dict
    headers: dict


class ScriptedPhoenix:
    """Holds the project `shop`. `fault` is given each request, and may return a status, a body and headers."""

    def __init__(self, *traces, page=3):
        self.spans = [span for trace in traces for span in trace]
        self.annotations, self.requests, self.page = [], [], page
        self.fault = lambda request: None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.phoenix = self
        self._server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.address = f"phoenix+{self.url}/shop"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def rate(self, name, label=None, explanation=None, *, kind="HUMAN", score=None, **target):
        result = {"label": label, "score": score, "explanation": explanation}
        self._put({"name": name, "annotator_kind": kind, "identifier": "", "result": result, **target})

    def written(self):
        """Our annotations, as {(trace or span id, name): label}."""
        ours = (each for each in self.annotations if each["identifier"].startswith("trajeval"))
        return {_key(each)[:2]: each["result"]["label"] for each in ours}

    def answer(self, request, path, body):
        self.requests.append(request)
        if fault := self.fault(request):
            return fault
        if path == "/v1/projects":
            return self._paged([{"name": "default"}, {"name": "shop"}], request.query)
        if request.method == "POST":
            return self._annotate(body["data"])
        if not path.startswith("/v1/projects/shop/"):
            return 404, "Project not found"
        query, spans = request.query, list(self.spans)
        if request.route == "traces":
            return self._paged(_traces(spans, query), query)
        if request.route == "spans":
            return self._paged([_record(span) for span in spans[::-1] if span.trace_id in query["trace_id"]], query)
        target = request.route.replace("annotations", "id")
        filters = {target: query.get(f"{target}s"), "identifier": query.get("identifier"), "name": query.get("name")}
        found = [each for each in self.annotations if target in each]
        found = [each for each in found if all(not some or each[key] in some for key, some in filters.items())]
        if request.method == "GET":
            return self._paged(found, query)
        self.annotations = [each for each in self.annotations if each not in found]
        return 204, ""

    def _paged(self, items, query):
        start = int(query.get("cursor", [0])[0])
        end = start + self.page
        return 200, {"data": items[start:end], "next_cursor": str(end) if end < len(items) else None}

    def _annotate(self, annotations):
        known = {each for span in self.spans for each in (span.trace_id, span.span_id)}
        if not all(_key(each)[0] in known for each in annotations):
            return 404, "Spans do not exist."
        for each in annotations:
            self._put(each)
        return 200, {"data": []}

    def _put(self, annotation):
        now = iso_time(time.time_ns())
        others = [each for each in self.annotations if _key(each) != _key(annotation)]
        self.annotations = [*others, annotation | {"created_at": now, "updated_at": now}]


def _key(annotation):
    return annotation.get("span_id") or annotation["trace_id"], annotation["name"], annotation["identifier"]


def _traces(spans, query):
    times = {}
    for span in spans:
        times.setdefault(span.trace_id, []).extend(map(iso_time, (span.start_ns, span.end_ns)))
    [since], [until] = query.get("start_time", [""]), query.get("end_time", ["9"])
    traces = [{"trace_id": each, "start_time": min(own), "end_time": max(own)} for each, own in times.items()]
    return sorted((each for each in traces if since <= each["start_time"] < until), key=lambda each: each["start_time"])


def _record(span):
    return {
        "name": span.name,
        "context": {"trace_id": span.trace_id, "span_id": span.span_id},
        "span_kind": span.attributes.get("openinference.span.kind", "UNKNOWN"),
        "parent_id": span.parent_id,
        "start_time": iso_time(span.start_ns),
        "end_time": iso_time(span.end_ns),
        "status_code": span.status.upper(),
        "attributes": dict(span.attributes),
        "events": [
            {"name": event.name, "timestamp": iso_time(event.time_ns), "attributes": dict(event.attributes)}
            for event in span.events
        ],
    }


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path.rpartition("/")[2], parse_qs(url.query), headers)
        status, body, *more = self.server.phoenix.answer(request, url.path, sent and json.loads(sent))
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(*more)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = _handle

    def log_message(self, *_):
        pass
