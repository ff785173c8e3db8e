import pytest

from tests.support.backend import Backend
from tests.support.command import json_lines, trajeval
from tests.support.paths import EXAMPLES

TRACE = EXAMPLES / "refund_agent" / "trace.jsonl"


def recorded_ids():
    documents = json_lines(TRACE.read_text(encoding="utf-8"))
    scopes = [scope for each in documents for resource in each["resourceSpans"] for scope in resource["scopeSpans"]]
    return sorted(span["spanId"] for scope in scopes for span in scope["spans"])


def export(protocol, *flags):
    with Backend() as backend:
        done = trajeval("diagnose", TRACE, "--format", "json", "--export", backend.url(protocol), *flags)
    assert done.returncode == 0, done.stderr
    [blamed] = [span for span in backend.spans if "trajeval.failure.rank" in span.attributes]
    return backend.spans, blamed, json_lines(done.stdout)[0]["failure_steps"][0]["span_id"]


@pytest.mark.parametrize(("protocol", "emit"), [("grpc", "all"), ("http", "verdicts")])
def test_a_marker_goes_under_the_blamed_span(protocol, emit):
    spans, marker, blamed_id = export(protocol, "--emit", emit)
    originals = sorted(span.span_id for span in spans if "trajeval.marker" not in span.attributes)
    assert originals == (recorded_ids() if emit == "all" else [])
    assert (marker.parent_id, marker.status) == (blamed_id, "error")


def test_annotate_writes_on_the_original_span():
    spans, annotated, blamed_id = export("grpc", "--delivery", "annotate")
    assert sorted(span.span_id for span in spans) == recorded_ids()
    assert annotated.span_id == blamed_id


def test_a_late_summary_is_sent_again_with_its_first_time_until_that_is_past_the_retention(tmp_path):
    def sent_at(*more):
        with_state = "--emit", "verdicts", "--data-dir", tmp_path, *more
        assert trajeval("diagnose", TRACE, "--export", backend.http_url, *with_state).returncode == 0
        return backend.verdicts[-1].start_ns

    with Backend() as backend:
        assert sent_at() == sent_at() < sent_at("--set", "retention_days=1e-12")
