"""Addresses, credentials, rate limits and failures."""

import threading

import pytest

from otel_trajeval import ConfigError
from otel_trajeval.backends import http, open_backend
from otel_trajeval.backends.http import next_page
from otel_trajeval.settings import Settings
from tests.support.command import json_lines, trajeval
from tests.support.scripted_phoenix import ScriptedPhoenix, refund_trace


@pytest.fixture
def phoenix(monkeypatch):
    monkeypatch.setattr(http, "PAUSES", (0, 0))
    with ScriptedPhoenix(*(refund_trace(ago=900 - n) for n in range(7))) as phoenix:
        yield phoenix


def diagnose(address):
    result = trajeval("diagnose", address, "--format", "json")
    return len(json_lines(result.stdout)), result.returncode, result.stderr


@pytest.mark.parametrize(
    ("text", "url", "project"),
    [
        ("phoenix+http://localhost:6006/shop/", "http://localhost:6006", "shop"),
        (" Phoenix+https://example.test/s/team/my%20shop", "https://example.test/s/team", "my shop"),
        ("phoenix+http://[::1]:6006/my shop", "http://[::1]:6006", "my shop"),
    ],
)
def test_the_last_part_of_an_address_is_its_project(text, url, project):
    address = open_backend(text, Settings()).address
    assert (address.url, address.project) == (url, project)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pheonix+http://localhost/shop", "Did you mean phoenix"),
        ("phoenix+grpc://localhost/shop", "scheme, host or port"),
        ("phoenix+http://localhost:port/shop", "scheme, host or port"),
        ("phoenix+http://me:hunter2@localhost/shop", "holds a password"),
        ("phoenix+http://localhost/shop?key=hunter2", "unknown part"),
    ],
)
def test_a_malformed_address_is_refused_and_not_quoted(text, message):
    with pytest.raises(ConfigError, match=message) as raised:
        open_backend(text, Settings())
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("ending", ["/shopp", ""])
def test_a_wrong_project_lists_the_right_ones(phoenix, ending):
    count, code, errors = diagnose(f"phoenix+{phoenix.url}{ending}")
    assert (count, code) == (0, 2)
    assert "one of these: " in errors and "shop" in errors.partition("these")[2] and "default" in errors


def test_a_401_names_the_variable_and_the_key_then_opens_the_project(phoenix, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    phoenix.fault = lambda request: request.headers.get("authorization") != "Bearer k3y" and (401, "no")
    count, code, errors = diagnose(phoenix.address)
    assert (count, code, len(phoenix.requests)) == (0, 2, 1) and "Set PHOENIX_API_KEY" in errors

    monkeypatch.setenv("PHOENIX_API_KEY", "k3y\n")
    assert diagnose(phoenix.address) == (7, 0, "")


@pytest.mark.parametrize("named", ["http://phoenix.example.test", "https://127.0.0.1:8443"])
def test_a_key_for_another_host_or_for_https_is_not_sent(named, phoenix, monkeypatch):
    monkeypatch.setenv("PHOENIX_API_KEY", "k3y")
    monkeypatch.setenv("PHOENIX_COLLECTOR_ENDPOINT", named)
    phoenix.fault = lambda _: (401, "no")
    assert "unset PHOENIX_COLLECTOR_ENDPOINT" in diagnose(phoenix.address)[2]
    assert "k3y" not in str(phoenix.requests)


def test_a_redirect_is_not_followed_and_a_quoted_key_is_not_shown(phoenix, monkeypatch):
    monkeypatch.setenv("PHOENIX_CLIENT_HEADERS", "api_key=s3cret-k3y")
    with ScriptedPhoenix() as other:
        phoenix.fault = lambda _: (307, "", {"Location": f"{other.url}/v1/projects/shop/traces"})
        assert "a redirect to" in diagnose(phoenix.address)[2]
    assert other.requests == []

    phoenix.fault = lambda request: (400, f"bad key {request.headers['api_key']}")
    assert "bad key ***" in diagnose(phoenix.address)[2]


def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks(phoenix, monkeypatch):
    waits, wait = [], threading.Event.wait
    monkeypatch.setattr(
        threading.Event, "wait", lambda self, time=None: waits.append(7) if time == 7 else wait(self, time)
    )
    phoenix.fault = lambda _: len(waits) < 5 and (429, "slow down", {"Retry-After": 7})
    assert (diagnose(phoenix.address), len(waits)) == ((7, 0, ""), 5)

    phoenix.fault = lambda _: (429, "slow down", {"Retry-After": 86_400})
    assert "asks for a wait of 86400 s" in diagnose(phoenix.address)[2]


def test_a_request_that_fails_once_is_retried(phoenix):
    phoenix.fault = lambda _: len(phoenix.requests) % 2 and (503, "busy")
    assert diagnose(phoenix.address) == (7, 0, "")


def test_a_search_that_keeps_failing_says_what_was_and_was_not_read(phoenix):
    phoenix.fault = lambda request: request.route == "traces" and "cursor" in request.query and (500, "boom")
    count, code, errors = diagnose(phoenix.address)
    assert (count, code) == (3, 2)
    assert "boom" in errors and "stopped after 3 traces" in errors and "The rest were not read" in errors


@pytest.mark.parametrize(
    ("fault", "read"), [((503, "busy"), 4), ((500, "boom"), 6), ((200, {"data": [{}]}), 6), ((200, "<html>"), 4)]
)
def test_a_page_that_cannot_be_downloaded_is_named_and_the_rest_are_read(phoenix, fault, read):
    lost = phoenix.spans[0].trace_id
    phoenix.fault = lambda request: lost in request.query.get("trace_id", ()) and fault
    count, code, errors = diagnose(phoenix.address)
    assert (count, code) == (read, 2)
    assert f"Not read: {7 - read} trace" in errors and lost in errors


def test_a_server_that_is_down_is_named(monkeypatch):
    monkeypatch.setattr(http, "PAUSES", ())
    with ScriptedPhoenix() as stopped:
        pass
    assert f"Phoenix at {stopped.url} cannot be reached" in diagnose(stopped.address)[2]


def test_a_cursor_that_does_not_advance_ends_the_reading_with_an_error():
    second = next_page({"limit": 5}, "cursor", "a")
    assert next_page(second, "cursor", "b") == {"limit": 5, "cursor": "b"}
    with pytest.raises(ValueError, match="same page"):
        next_page(second, "cursor", "a")
