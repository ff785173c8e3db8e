import time

import pytest

from otel_trajeval.errors import ConfigError
from otel_trajeval.model import LogRecord, Origin, Span
from otel_trajeval.otlp import LOGS, METRICS, TRACES, Sender, SendError, logs_to_proto, spans_to_proto
from otel_trajeval.settings import ExportSettings
from tests.support.backend import Answer, Backend
from tests.support.certificates import make_certificates

both_protocols = pytest.mark.parametrize("protocol", ["grpc", "http"])
ORIGIN = Origin(resource={"service.name": "shop"}, scope_name="tests")


@pytest.fixture
def backend():
    with Backend(max_bytes=100_000) as backend:
        yield backend


def spans(count, size=10):
    return [Span("a" * 32, f"{n + 1:016x}", attributes={"text": "x" * size}, origin=ORIGIN) for n in range(count)]


def send(url, batch, timeout=60, **settings):
    with Sender(url, ExportSettings(**settings)) as sender:
        sender.send_spans(batch, timeout=timeout)


@pytest.mark.parametrize(
    ("url", "variables", "expected"),
    [
        ("localhost:4317", {}, "localhost:4317 (gRPC)"),
        ("host", {}, "host:4317 (gRPC)"),
        ("[::1]:4318", {}, "http://[::1]:4318/v1/traces"),
        ("http://host:4318", {"PROTOCOL": "grpc"}, "http://host:4318/v1/traces"),
        ("https://host/otel/v1/traces?key=secret", {}, "https://host:443/otel/v1/traces"),
        ("http://host:9/otel/", {"PROTOCOL": "http/protobuf"}, "http://host:9/otel/v1/traces"),
        (None, {}, "localhost:4317 (gRPC)"),
        (None, {"PROTOCOL": "http/protobuf"}, "http://localhost:4318/v1/traces"),
        (None, {"ENDPOINT": "http://host:4318"}, "http://host:4318/v1/traces"),
        (None, {"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b:9/in", "PROTOCOL": "http/json"}, "http://b:9/in"),
        ("https://host/api/public/otel", {}, "https://host:443/api/public/otel/v1/traces"),
        ("https://host/api/public/otel/", {"PROTOCOL": "grpc"}, "https://host:443/api/public/otel/v1/traces"),
        ("https://host/", {}, "host:443 (gRPC)"),
        (None, {"ENDPOINT": "https://host/api/public/otel"}, "https://host:443/api/public/otel/v1/traces"),
        (None, {"ENDPOINT": "https://host/otel", "PROTOCOL": "grpc"}, "https://host:443/otel/v1/traces"),
        (None, {"ENDPOINT": "http://host:9/v1/traces", "PROTOCOL": "grpc"}, "http://host:9/v1/traces"),
        (None, {"ENDPOINT": "http://host:4317/v1/traces", "PROTOCOL": "grpc"}, "host:4317 (gRPC)"),
        (None, {"TRACES_ENDPOINT": "https://host/in"}, "https://host:443/in"),
    ],
)
def test_the_url_and_the_standard_variables_choose_the_destination(monkeypatch, url, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    assert str(Sender(url, ExportSettings()).destination()) == expected


def test_the_protocol_setting_outranks_the_url():
    assert Sender("host:4318", ExportSettings(protocol="grpc")).destination().protocol == "grpc"


def test_grpc_to_an_http_port_says_how_to_choose_http(backend):
    address = backend.url("http").removesuffix("/v1/traces")
    with pytest.raises(SendError, match=r"\(gRPC\): cannot connect.*--protocol http"):
        send(address, spans(1), timeout=1)
    send(address, spans(1), protocol="http")
    assert backend.spans == spans(1)


@pytest.mark.parametrize("url", ["ftp://host", "http://", "host:port", "host:99999", "a b", "https://me:secret@host"])
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(ConfigError) as caught:
        Sender(url, ExportSettings())
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("protocol", ["grpc", "http", "http/json"])
def test_spans_and_logs_arrive_with_headers_and_gzip(backend, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20abc, x-tenant=old")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url(protocol))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    logs = [LogRecord("a" * 32, "b" * 16, "gen_ai.choice", body="hello")]
    with Sender(backend.url(protocol), ExportSettings(protocol=protocol, export_headers={"X-Tenant": "new"})) as sender:
        sender.send_spans(spans(3), timeout=60)
        sender.send(LOGS, logs_to_proto(logs).SerializeToString(), timeout=60)
    assert (backend.spans, backend.logs) == (spans(3), logs)
    assert [export.signal for export in backend.accepted] == [TRACES, LOGS]
    assert {(e.headers["authorization"], e.headers["x-tenant"]) for e in backend.accepted} == {("Bearer abc", "new")}


def test_grpc_is_not_sent_to_a_path():
    with pytest.raises(ConfigError, match="gRPC cannot send to a path"):
        Sender("https://host/api/public/otel", ExportSettings(protocol="grpc"))


@pytest.mark.parametrize(
    ("url", "signal", "endpoints", "expected"),
    [
        (None, TRACES, {}, "traces"),
        (None, LOGS, {"": "https://a"}, "general"),
        (None, LOGS, {"TRACES_": "https://a/v1/traces"}, None),
        ("localhost:4317", TRACES, {}, None),
        ("https://b", TRACES, {"": "https://a"}, None),
        ("https://b", METRICS, {"": "https://a"}, None),
        ("https://a:8443", TRACES, {"": "https://a"}, None),
        ("http://a:443", TRACES, {"": "https://a"}, None),
        ("https://a/two", TRACES, {"": "https://a/one"}, None),
        ("https://b", TRACES, {"": "not an address"}, None),
        ("https://A:443/otel/v1/traces", TRACES, {"": "https://a/otel/"}, "traces"),
        ("a:4317", TRACES, {"": "http://a:4317"}, "traces"),
        ("https://a/v1/metrics", METRICS, {"": "https://a"}, "general"),
        ("https://a", TRACES, {"": "https://a", "TRACES_": "https://b/v1/traces"}, "general"),
        ("https://b/v1/traces", LOGS, {"": "https://a", "TRACES_": "https://b/v1/traces"}, "traces"),
    ],
)
def test_headers_from_variables_go_only_to_their_endpoint(monkeypatch, url, signal, endpoints, expected):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "key=general")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "key=traces")
    for prefix, endpoint in endpoints.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{prefix}ENDPOINT", endpoint)
    assert Sender(url, ExportSettings()).destination(signal).headers.get("key") == expected


@both_protocols
def test_a_backend_that_was_not_sent_the_variables_headers_is_told_of(backend, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-vendor-key=secret")
    backend.answer = lambda _: Answer(401)
    with pytest.raises(SendError, match=r"as export_headers.*Only the endpoint in OTEL_EXPORTER_OTLP_ENDPOINT"):
        send(backend.url(protocol), spans(1))
    assert ["x-vendor-key" in attempt.headers for attempt in backend.attempts] == [False]


@both_protocols
def test_a_client_certificate_from_variables_is_shown_only_to_its_endpoint(tmp_path, monkeypatch, protocol):
    files = make_certificates(tmp_path)
    for name, setting in {"CERTIFICATE": "ca", "CLIENT_CERTIFICATE": "cert", "CLIENT_KEY": "key"}.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(files.export_settings[f"export_{setting}"]))
    with Backend(certificates=files) as backend:
        with pytest.raises(SendError):
            send(backend.url(protocol), spans(2), timeout=0.3)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url(protocol))
        send(backend.url(protocol), spans(1))
    assert backend.spans == spans(1)


@pytest.mark.parametrize(("logs", "expected"), [("https://a/v1/logs", {"key": "k"}), ("https://b/v1/logs", {})])
def test_the_trace_backends_headers_do_not_go_to_another_host_for_logs(monkeypatch, logs, expected):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "https://a")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", logs)
    sender = Sender(None, ExportSettings(export_headers={"key": "k", "trajeval-instance": "1"}))
    assert sender.destination(LOGS).headers == expected | {"trajeval-instance": "1"}


def test_a_login_in_netrc_is_not_sent(backend, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    send(backend.http_url, spans(1))
    send(backend.http_url, spans(1), export_headers={"authorization": "Bearer ours"})
    assert [export.headers.get("authorization") for export in backend.accepted] == [None, "Bearer ours"]


def test_splitting_keeps_the_limit_the_order_and_unknown_fields():
    unknown = b"\xf8\x7f\x07"
    request = spans_to_proto(spans(50, 300))
    request.resource_spans[0].MergeFromString(unknown)
    pieces = TRACES.split(request.SerializeToString(), 2000)
    assert all(len(piece) <= 2000 and unknown in piece for piece in pieces)
    merged = TRACES.request.FromString(b"".join(pieces))
    assert [span for *_, items in TRACES.walk(merged) for span in items] == list(next(TRACES.walk(request))[2])


@both_protocols
def test_a_backend_with_a_lower_limit_gets_smaller_requests(backend, protocol):
    send(backend.url(protocol), spans(40, 10_000))
    assert backend.spans == spans(40, 10_000)


@both_protocols
def test_one_span_that_is_too_large_does_not_take_the_others_with_it(backend, protocol):
    with pytest.raises(SendError, match="Raise its limit") as caught:
        send(backend.url(protocol), [*spans(1, 200_000), *spans(3)])
    assert (caught.value.retryable, backend.spans) == (False, spans(3))


@both_protocols
def test_a_busy_backend_is_tried_again_no_sooner_than_it_asks(backend, protocol):
    times = []
    backend.answer = lambda _: times.append(time.monotonic()) or (Answer(429, 1) if len(times) == 1 else None)
    send(backend.url(protocol), spans(1))
    assert backend.spans == spans(1)
    assert times[1] - times[0] >= 1


@both_protocols
@pytest.mark.parametrize("answer", [Answer(400), Answer(401), Answer(404), Answer(500), Answer(rejected=1)])
def test_a_permanent_refusal_is_raised_and_not_repeated(backend, protocol, answer):
    backend.answer = lambda _: answer
    with pytest.raises(SendError) as caught:
        send(backend.url(protocol), spans(2))
    assert (caught.value.retryable, len(backend.attempts)) == (False, 1)


@both_protocols
def test_a_backend_that_stays_busy_is_given_up_at_the_timeout(backend, protocol):
    backend.answer = lambda _: Answer(503)
    with pytest.raises(SendError) as caught:
        send(backend.url(protocol), spans(1), timeout=0.3)
    assert caught.value.retryable


@both_protocols
def test_mutual_tls_works_and_an_unknown_authority_is_not_trusted(tmp_path, protocol):
    files, other = make_certificates(tmp_path / "ours"), make_certificates(tmp_path / "other")
    with Backend(certificates=files) as backend:
        with pytest.raises(SendError):
            send(backend.url(protocol), spans(2), timeout=0.3, **files.export_settings | {"export_ca": other.ca})
        send(backend.url(protocol), spans(1), **files.export_settings)
    assert backend.spans == spans(1)


def test_a_missing_certificate_is_named_at_start_up(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.pem: No such file"):
        Sender("https://host", ExportSettings(export_ca=tmp_path / "none.pem"))
