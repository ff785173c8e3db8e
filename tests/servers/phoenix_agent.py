"""A LangGraph agent, traced as Phoenix's own guide does it. Its spans also go to an OTLP file.

`python -m tests.servers.phoenix_agent PROJECT FILE AMOUNT...` runs it once for each amount that it refunds.
"""

import sys
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from phoenix.otel import register

from tests.support.frameworks import _graph
from tests.support.refund_model import ANSWER, ORDER, TASK, WRONG_REFUND, refund_model, shop_tools

if __name__ == "__main__":
    project, file, *amounts = sys.argv[1:]
    provider = register(project_name=project, protocol="http/protobuf", batch=True, auto_instrument=True)
    copies = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(copies), replace_default_processor=False)
    for amount in map(float, amounts):
        with refund_model([*WRONG_REFUND[:-2], [("issue_refund", ORDER | {"amount": amount})], ANSWER]) as url:
            _graph(url, shop_tools()).invoke({"messages": [("user", TASK)]})
    Path(file).write_bytes(encode_spans(copies.get_finished_spans()).SerializeToString())
    provider.shutdown()
