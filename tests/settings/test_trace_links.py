import pytest

from otel_trajeval.errors import ConfigError
from otel_trajeval.settings import doubt_about, load_settings, trace_link

MLFLOW = "http://localhost:5000/#/experiments/3/traces?selectedEvaluationId="


@pytest.mark.parametrize(
    ("given", "link"),
    [
        ("http://localhost:16686/", "http://localhost:16686/trace/ab12"),
        (" https://ops.example/jaeger ", "https://ops.example/jaeger/trace/ab12"),
        ("http://localhost:6006/redirects/traces/{trace_id}", "http://localhost:6006/redirects/traces/ab12"),
        (MLFLOW + "tr-{trace_id}", MLFLOW + "tr-ab12"),
        ("https://langfuse.example/project/p/traces/%7Btrace_id%7D", "https://langfuse.example/project/p/traces/ab12"),
        ('http://ui.example/explore?q={"id":"{trace_id}"}', 'http://ui.example/explore?q={"id":"ab12"}'),
    ],
)
def test_an_address_links_to_a_trace_in_its_backend(given, link):
    url = load_settings(trace_url=given).trace_url

    assert (trace_link(url, "ab12"), doubt_about(url)) == (link, None)


@pytest.mark.parametrize(
    "given",
    [
        "javascript:void(0)",
        "localhost:16686",
        "http://",
        "http://localhost:port",
        "http://ann:secret@localhost:16686",
        "http://localhost:4318",
        "http://localhost:6006/v1/traces",
        "http://localhost:16686/search",
        "http://localhost:16686/trace/4bf92f3577b34da6",
        "http://localhost:5000/#/experiments/3",
        *(f"http://ui.example/t/{place}" for place in ("{traceId}", "{{trace_id}}", "${trace_id}", "<id>", "%s")),
        "http://ui.example/{project}/{trace_id}",
    ],
)
def test_an_address_that_can_only_make_dead_links_is_refused(given):
    with pytest.raises(ConfigError, match="trace_url") as error:
        load_settings(trace_url=given)

    assert "secret" not in str(error.value)


@pytest.mark.parametrize("given", ["http://localhost:6006", MLFLOW + "{trace_id}"])
def test_an_address_that_is_likely_to_make_dead_links_gets_a_warning(given):
    assert "{trace_id}" in doubt_about(load_settings(trace_url=given).trace_url)


def test_a_trace_id_cannot_change_where_a_link_goes():
    assert trace_link("http://localhost:16686", "../x?y#z") == "http://localhost:16686/trace/..%2Fx%3Fy%23z"
    assert trace_link("http://localhost:16686", None) is None
