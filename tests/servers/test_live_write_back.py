"""The processor and the receiver, writing to a real Phoenix."""

import pytest
import requests
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from otel_trajeval import TrajectoryProcessor
from tests.processor.test_late_spans import tool
from tests.support.backend import eventually
from tests.support.receiver import Receiver
from tests.support.tracing import short_run

pytestmark = pytest.mark.servers


@pytest.fixture
def policy(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("tools: {wipe: {forbidden: true}}")
    return path


def provider_for(project, url, *first):
    """Its spans leave only when they are flushed, so each verdict is ready before its trace has arrived."""
    provider = TracerProvider(resource=Resource({"openinference.project.name": project}), shutdown_on_exit=False)
    for processor in (*first, BatchSpanProcessor(OTLPSpanExporter(url), schedule_delay_millis=600_000)):
        provider.add_span_processor(processor)
    return provider


def outcomes(phoenix, project, root):
    query = {"trace_ids": trace.format_trace_id(root.context.trace_id)}
    found = requests.get(f"{phoenix.url}/v1/projects/{project}/trace_annotations", query, timeout=60)
    return (
        [each["result"]["label"] for each in found.json()["data"] if each["name"] == "trajeval.outcome"]
        if found
        else []
    )


def test_the_processor_waits_for_the_trace_and_a_revision_replaces_its_predecessor(phoenix, policy):
    processor = TrajectoryProcessor(write_back=f"phoenix+{phoenix.url}/in-process", policy=policy, evaluate_in="thread")
    provider = provider_for("in-process", f"{phoenix.url}/v1/traces", processor)
    root = short_run(tracer := provider.get_tracer("shop"))
    eventually(processor.force_flush)
    assert outcomes(phoenix, "in-process", root) == ["no_findings"]

    tool(tracer, "wipe", trace.set_span_in_context(root))
    provider.shutdown()
    assert outcomes(phoenix, "in-process", root) == ["fail"]
    spans = requests.get(f"{phoenix.url}/v1/projects/in-process/spans", timeout=60).json()["data"]
    assert len(spans) == 3


def test_the_receiver_forwards_a_trace_and_writes_its_verdict(phoenix, policy, tmp_path):
    flags = "--forward", f"{phoenix.url}/v1/traces", "--write-back", f"phoenix+{phoenix.url}/received"
    with Receiver(tmp_path, *flags, policy=policy) as receiver:
        provider = provider_for("received", receiver.url())
        root = short_run(tracer := provider.get_tracer("shop"))
        tool(tracer, "wipe", trace.set_span_in_context(root))
        provider.shutdown()
        eventually(lambda: receiver.metric("deliveries_total", result="sent"))
    assert outcomes(phoenix, "received", root) == ["fail"]
