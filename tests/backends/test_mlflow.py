"""MLflow's credentials and its form of a span. tests/servers has the tests against its real server."""

import json

import pytest

from otel_trajeval import evaluate
from otel_trajeval.sources.formats.mlflow import mlflow_spans
from tests.support.command import trajeval
from tests.support.langfuse_server import LangfuseServer
from tests.support.pulling import recorded_run
from tests.support.spans import read


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({}, None),
        ({"TOKEN": "sesame"}, "Bearer sesame"),
        ({"TOKEN": "sesame", "USERNAME": "a", "PASSWORD": "b"}, "Basic YTpi"),
        ({"TOKEN": "sesame", "URI": "https://mlflow.example"}, None),
    ],
)
def test_its_own_variables_are_sent_to_their_server_and_a_refusal_names_them(variables, sent, monkeypatch):
    for name in ("TOKEN", "USERNAME", "PASSWORD", "URI"):
        monkeypatch.setenv(f"MLFLOW_TRACKING_{name}", variables.get(name, ""))
    with LangfuseServer() as refusing:
        done = trajeval("diagnose", f"mlflow+{refusing.url}/shop")
    assert refusing.credentials == {sent}
    assert done.returncode and "MLFLOW_TRACKING_TOKEN" in done.stderr and "sesame" not in done.stderr


def as_mlflow_keeps(spans, **metadata):
    def kept(span):
        texts = {key: value if str(value)[:1] in "{[" else json.dumps(value) for key, value in span.attributes.items()}
        ids = {"trace_id": span.trace_id, "span_id": span.span_id, "parent_span_id": span.parent_id}
        times = {"start_time_unix_nano": span.start_ns, "end_time_unix_nano": span.end_ns}
        return ids | times | {"name": span.name, "attributes": texts | {"mlflow.spanType": '"UNKNOWN"'}}

    info = {"tags": {"service.name": "shop"}, "trace_metadata": metadata}
    return mlflow_spans({"info": info, "data": {"spans": list(map(kept, spans))}})


def test_a_span_that_came_as_otlp_is_read_as_it_was_sent():
    spans = recorded_run(capture="openinference_openai")
    sent, kept = read(*spans), read(*as_mlflow_keeps(spans))
    assert (kept.steps, kept.usage, kept.service) == (sent.steps, sent.usage, "shop")


@pytest.mark.parametrize(("lost", "coverage"), [(0, "full"), (1, "partial")])
def test_a_trace_with_fewer_spans_than_mlflow_counted_is_partial(lost, coverage):
    spans = recorded_run(capture="openinference_openai")
    counted = {"mlflow.trace.sizeStats": json.dumps({"num_spans": len(spans) + lost})}
    assert evaluate(read(*as_mlflow_keeps(spans, **counted))).coverage == coverage
