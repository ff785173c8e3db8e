"""A real Jaeger as a source and a sink."""

import subprocess
from contextlib import closing
from dataclasses import replace

import pytest

from otel_trajeval.backends import jaeger as backend
from otel_trajeval.otlp import Sender
from otel_trajeval.settings import ExportSettings
from tests.support.backend import Backend, eventually
from tests.support.command import trajeval
from tests.support.manual import follow_guide
from tests.support.paths import ROOT
from tests.support.peers import Addresses, Jaeger
from tests.support.pulling import LOOKUP, REFUND, assert_same_as_file, diagnosed, judged, recorded_run
from tests.support.refund_model import refund_model
from tests.support.servers import Peer, bare_environment

pytestmark = pytest.mark.backends

SERVICE = "support-agent"
LANGGRAPH = Peer(
    "langgraph",
    "1.3.6",
    ("langchain-openai==1.8.11", "openinference-instrumentation-langchain", "opentelemetry-exporter-otlp-proto-grpc"),
)
AGENT = """
import sys
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from tests.support.frameworks import langgraph

provider = TracerProvider()
for endpoint in sys.argv[2:]:
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
langgraph(provider, sys.argv[1])
provider.shutdown()
"""


@pytest.fixture
def jaeger(tmp_path):
    with Jaeger(tmp_path, Addresses()) as server:
        server.otlp = f"grpc://{server.env['JAEGER_OTLP']}"
        server.address = f"jaeger+{server.url}/{SERVICE}"
        server.writable = f"{server.address}?otlp={server.otlp}"
        yield server


def send(jaeger, spans):
    with closing(Sender(jaeger.otlp, ExportSettings())) as sender:
        sender.send_spans(spans, timeout=120)
    eventually(lambda: jaeger.spans(spans[0].trace_id))
    return spans[0].trace_id


def markers(jaeger, trace_id):
    """The revision and the name of each, and the span that it is under."""
    tagged = ((span, {tag["key"]: tag["value"] for tag in span["tags"]}) for span in jaeger.spans(trace_id))
    return sorted(
        (tags["trajeval.revision"], span["operationName"], span["references"][0]["spanID"])
        for span, tags in tagged
        if "trajeval.marker" in tags
    )


def test_a_langgraph_agent_is_diagnosed_as_from_a_file_and_gets_its_markers_once(jaeger, tmp_path):
    assert LANGGRAPH.install()
    with Backend() as copy, refund_model() as model:
        agent = [LANGGRAPH.python, "-c", AGENT, model, f"http://{jaeger.env['JAEGER_OTLP']}", copy.grpc_url]
        env = bare_environment(str(tmp_path), OTEL_SERVICE_NAME=SERVICE, LANGSMITH_TRACING="false")
        subprocess.run(agent, env=env, cwd=ROOT, check=True, timeout=600)
    trace_id = copy.spans[0].trace_id
    eventually(lambda: len(jaeger.spans(trace_id)) == len(copy.spans))
    verdict = assert_same_as_file(jaeger.address, copy.spans, tmp_path)

    first, written = diagnosed(jaeger.writable, "--write-back"), jaeger.spans(trace_id)
    assert (diagnosed(jaeger.writable, "--write-back"), jaeger.spans(trace_id)) == (first, written)
    assert (1, "1. invented info", verdict["failure_steps"][0]["span_id"]) in markers(jaeger, trace_id)
    [found] = jaeger.search(SERVICE, {"trajeval.outcome": "fail"})
    assert {process["serviceName"] for process in found["processes"].values()} == {SERVICE}


def test_a_range_or_an_id_chooses_among_the_services_traces_however_full_a_page_is(jaeger, monkeypatch):
    monkeypatch.setattr(backend, "PAGE_SIZE", 2)
    old, new, at_once = send(jaeger, recorded_run(9)), send(jaeger, recorded_run(1)), recorded_run(5)
    middle = {send(jaeger, [replace(span, trace_id=f"{n:032x}") for span in at_once]) for n in range(1, 4)}
    other = replace(at_once[0].origin, resource={"service.name": "billing"})
    elsewhere = send(jaeger, [replace(span, origin=other) for span in at_once])

    def found(*flags):
        return sorted(verdict["trace_id"] for verdict in diagnosed(jaeger.address, *flags))

    assert found() == sorted({old, new, *middle})
    assert found("--since", "7d", "--until", "3d") == sorted(middle)
    assert found("--trace", old) == [old]
    assert trajeval("diagnose", jaeger.address, "--trace", elsewhere).returncode


def test_another_verdict_is_the_next_revision_and_an_old_trace_grows_no_longer(jaeger, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{jaeger.env['JAEGER_OTLP']}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    trace_id = send(jaeger, spans := recorded_run(days_ago=3))
    for step in (REFUND, LOOKUP, LOOKUP, REFUND):
        judged(jaeger.address, step)

    assert [revision for revision, _, _ in markers(jaeger, trace_id)] == [1, 1, 2, 2, 3, 3]
    assert max(span["startTime"] for span in jaeger.spans(trace_id)) * 1000 <= max(span.end_ns for span in spans)


def test_an_offline_verdict_leaves_a_models_standing(jaeger):
    trace_id = send(jaeger, recorded_run())
    judged(jaeger.writable, LOOKUP)
    done = trajeval("diagnose", jaeger.writable, "--write-back")
    assert [revision for revision, _, _ in markers(jaeger, trace_id)] == [1, 1] and "1 run kept" in done.stderr


def test_without_an_otlp_address_or_the_usual_port_nothing_is_judged(jaeger, monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT", raising=False)
    send(jaeger, recorded_run())
    done = trajeval("diagnose", jaeger.address, "--write-back")
    assert (done.returncode, done.stdout) == (2, "") and "?otlp=" in done.stderr


def test_markers_that_go_to_another_backend_are_reported(jaeger, monkeypatch):
    monkeypatch.setattr(backend, "ARRIVAL_SECONDS", 0)
    send(jaeger, recorded_run())
    with Backend() as other:
        done = trajeval("diagnose", f"{jaeger.address}?otlp={other.http_url}", "--write-back")
    assert done.returncode and "did not reach Jaeger" in " ".join(done.stderr.split())


def test_a_wrong_service_lists_the_right_ones(jaeger):
    send(jaeger, recorded_run())
    done = trajeval("diagnose", f"jaeger+{jaeger.url}/billing")
    assert done.returncode and SERVICE in done.stderr


def test_the_guide_can_be_followed(jaeger, tmp_path):
    trace_id = send(jaeger, recorded_run())
    real = {"jaeger+http://localhost:16686/refund-agent": jaeger.address, "http://127.0.0.1:24317": jaeger.otlp}
    follow_guide("jaeger.md", tmp_path, real)
    assert [found["traceID"] for found in jaeger.search(SERVICE, {"trajeval.outcome": "fail"})] == [trace_id]
