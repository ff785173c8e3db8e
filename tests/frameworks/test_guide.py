"""The guide to tracing an agent, followed with the real frameworks. Only the model is scripted."""

import os

import pytest

from otel_trajeval.model import span as names
from tests.support.manual import TRACE_AN_AGENT, Reader, blocks
from tests.support.paths import ROOT
from tests.support.refund_model import ORDER, refund_model

pytestmark = pytest.mark.frameworks

FULL_REFUND = [[("lookup_order", ORDER)], [("issue_refund", ORDER | {"amount": 395.0})], "I refunded $395."]


def test_each_application_prints_its_verdict_and_marks_the_refund_in_its_own_trace(tmp_path):
    with Reader(tmp_path) as reader, refund_model(FULL_REFUND * 2) as url:
        reader.environment |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        reader.environment |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
        # Every clone shares the frameworks' environment, so the package installed there may be another's.
        reader.environment["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
        for block in blocks(TRACE_AN_AGENT):
            reader.follow(*block)
        spans = {span.span_id: span for span in reader.backend.spans}

    causes = [span for span in spans.values() if span.attributes.get(names.FAILURE_RANK) == 1]
    marked = [(cause.name, spans[cause.parent_id].name) for cause in causes]
    assert marked == [("1. policy violation", "issue_refund")] * 2
    assert [span.attributes["trajeval.coverage"] for span in spans.values() if span.name == "verdict: fail"] == [
        "full",
        "full",
    ]
