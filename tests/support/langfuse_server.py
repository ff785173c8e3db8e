"""A scripted Langfuse on loopback. The real server needs Docker.

It follows the API definition from which the SDK 5.3.0 is generated: OTLP ingestion, observations v2 and scores v3.
"""

import gzip
import json
import threading
from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from otel_trajeval.backends.http import iso_time
from otel_trajeval.otlp import TRACES, spans_from_proto

KEYS = {"LANGFUSE_PUBLIC_KEY": "pk-lf-shop", "LANGFUSE_SECRET_KEY": "sk-lf-shop"}
_AUTHORIZATION = "Basic " + b64encode(":".join(KEYS.values()).encode()).decode()
_OWN = "langfuse.observation."
_FIELDS = {
    "core": ("id", "traceId", "startTime", "endTime", "projectId", "parentObservationId", "type"),
    "basic": ("name", "level", "statusMessage", "environment", "sessionId", "isRootObservation"),
    "io": ("input", "output"),
    "metadata": ("metadata",),
    "model": ("model",),
    "usage": ("usageDetails",),
}


class LangfuseServer(ThreadingHTTPServer):
    """`page_size` caps each page, as the server may. Without `takes_lists`, it wants one score in each request."""

    def __init__(self, *, page_size=1000, takes_lists=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.page_size, self.takes_lists = page_size, takes_lists
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.address = f"langfuse+{self.url}"
        self.spans, self.observations, self.scores, self.requests = [], [], [], []
        self.rejects, self.credentials = False, set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def ingest(self, spans):
        self.spans += spans
        self.observations += map(_observation, spans)

    def add_score(self, score):
        """A score replaces another only if it has the same id and the same time."""
        now = "2026-01-01T00:00:00Z"
        score = {"source": "API", "dataType": "NUMERIC", "environment": "default", "timestamp": now} | score
        subject = {"kind": "trace", "id": score["traceId"]}
        if "observationId" in score:
            subject = {"kind": "observation", "id": score["observationId"], "traceId": score["traceId"]}
        others = [old for old in self.scores if (old["id"], old["timestamp"]) != (score["id"], score["timestamp"])]
        self.scores = [*others, {"projectId": "shop", "createdAt": now, "updatedAt": now, "subject": subject} | score]

    def answer(self, method, path, query, body):
        self.requests.append((method, path))
        match method, path.removeprefix("/api/public/").split("/"):
            case "POST", ["otel", "v1", "traces"]:
                self.ingest(spans_from_proto(TRACES.request.FromString(body)))
                return 200, {}
            case "GET", ["v2", "observations"]:
                return self._page(self._observations(query), query, most=1000)
            case "GET", ["v3", "scores"]:
                return self._page(self._scores(query), query, most=100)
            case "POST", ["scores"]:
                return self._create(json.loads(body))
            case "DELETE", ["scores", score_id]:
                self.scores = [score for score in self.scores if score["id"] != score_id]
                return 202, {"message": "Score deletion queued successfully"}
        return 404, {"message": "Not found"}

    def _create(self, given):
        scores = given if isinstance(given, list) else [given]
        is_typed = all(isinstance(score["value"], str) == (score["dataType"] == "CATEGORICAL") for score in scores)
        if isinstance(given, list) != self.takes_lists or not is_typed:
            return 400, {"message": "Invalid request data"}
        if self.rejects:
            return 207, {"accepted": 0, "rejected": len(scores), "errors": [{"message": "Invalid"}]}
        for score in scores:
            self.add_score(score)
        return 202, {"message": "Accepted"}

    def _observations(self, query):
        trace_ids = [query["traceId"]] if "traceId" in query else None
        for condition in json.loads(query.get("filter", "[]")):
            assert [condition[key] for key in ("type", "column", "operator")] == ["stringOptions", "traceId", "any of"]
            trace_ids = condition["value"]
        bounds = query.get("fromStartTime", "2020-01-01T00:00Z"), query.get("toStartTime", "2100-01-01T00:00Z")
        since, until = map(datetime.fromisoformat, bounds)
        fields = [name for group in ("core", *query.get("fields", "basic").split(",")) for name in _FIELDS[group]]
        whole = query.get("expandMetadata", "").split(",")
        for found in sorted(self.observations, key=lambda found: found["startTime"], reverse=True):
            in_range = since <= datetime.fromisoformat(found["startTime"]) < until
            if in_range and (trace_ids is None or found["traceId"] in trace_ids):
                metadata = {
                    key: _parsed(text if key in whole else text[:200]) for key, text in found["metadata"].items()
                }
                yield {name: (found | {"metadata": metadata})[name] for name in fields}

    def _scores(self, query):
        groups = query.get("fields", "").split(",")
        hidden = ["traceId", "observationId"]
        hidden += ["comment", "metadata"] * ("details" not in groups) + ["subject"] * ("subject" not in groups)
        for score in self.scores:
            if score["traceId"] in query["traceId"].split(","):
                yield {key: value for key, value in score.items() if key not in hidden}

    def _page(self, items, query, most):
        """The first page is empty, which the definition allows."""
        items, limit = list(items), int(query.get("limit", 50))
        if limit > most:
            return 400, {"message": "Invalid request data"}
        start = int(query.get("cursor", 0))
        end = start + min(limit, self.page_size) if "cursor" in query or len(items) <= self.page_size else 0
        return 200, {
            "data": items[start:end],
            "meta": {"limit": limit} | ({"cursor": str(end)} if end < len(items) else {}),
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.credentials.add(self.headers.get("Authorization"))
        status, answer = 401, {"message": "Invalid credentials"}
        if self.headers.get("Authorization") == _AUTHORIZATION:
            status, answer = self.server.answer(self.command, url.path, dict(parse_qsl(url.query)), body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def _observation(span):
    """Map a span of Langfuse's own SDK. Times are kept to the millisecond, and metadata as text."""
    own = {key.removeprefix(_OWN): value for key, value in span.attributes.items() if key.startswith(_OWN)}
    metadata = {key.removeprefix("metadata."): value for key, value in own.items() if key.startswith("metadata.")}
    metadata |= {
        f"attributes.{key}": value for key, value in span.attributes.items() if not key.startswith("langfuse.")
    }
    metadata |= {f"resourceAttributes.{key}": value for key, value in span.origin.resource.items()}
    usage = json.loads(own.get("usage_details", "{}"))
    return {
        "id": span.span_id,
        "traceId": span.trace_id,
        "projectId": "shop",
        "parentObservationId": span.parent_id,
        "isRootObservation": not span.parent_id or bool(span.attributes.get("langfuse.internal.is_app_root")),
        "type": own.get("type", "span").upper(),
        "name": span.name,
        "startTime": iso_time(span.start_ns)[:-4] + "Z",
        "endTime": iso_time(span.end_ns)[:-4] + "Z",
        "level": own.get("level", "ERROR" if span.status == "error" else "DEFAULT"),
        "statusMessage": own.get("status_message", span.status_message),
        "environment": (span.origin.resource | span.attributes).get("langfuse.environment", "default"),
        "sessionId": span.attributes.get("session.id"),
        "input": own.get("input"),
        "output": own.get("output"),
        "model": own.get("model.name"),
        "usageDetails": {key: count for key, count in usage.items() if isinstance(count, int)},
        "metadata": {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()},
    }


def _parsed(text):
    with suppress(ValueError):
        return json.loads(text)
    return text
