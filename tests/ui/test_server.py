import logging
import signal
import subprocess

import pytest
import requests

from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.settings import Settings
from otel_trajeval.ui import PageServer
from tests.support.certificates import make_certificates
from tests.support.command import TRAJEVAL
from tests.support.page_api import PageClient, serving
from tests.support.verdicts import failed, make_lines, make_store


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "tokens").write_text("lasting\n")
    settings = {"tokens": ["senders"], "ui_token_file": folder / "tokens", "ui_hosts": ("page.example",)}
    with serving(make_store(folder / "store", failed("teapot")), **settings) as client:
        yield client


def test_the_command_prints_its_address_as_one_line_and_stops_cleanly(tmp_path):
    command = [*TRAJEVAL, "ui", tmp_path / "none-yet", "--listen", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1]
            state = PageClient(url).get("state")
        finally:
            process.send_signal(signal.SIGINT)
        rest = process.stderr.read()

    assert url.startswith("http://127.0.0.1:")
    assert (state["runs"], rest, process.returncode) == (0, "", 0)
    assert not (tmp_path / "none-yet").exists()


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", "Bearer senders", "Basic lasting"])
@pytest.mark.parametrize(("method", "path"), [("GET", "api/runs"), ("GET", "api/state"), ("POST", "api/label")])
def test_nothing_is_read_or_written_without_the_pages_own_token(page, authorization, method, path):
    response = page.send(method, path, {"Authorization": authorization}, params={"token": page.token})

    assert response.status_code == 401
    assert "teapot" not in response.text


def test_a_token_from_the_file_opens_the_page(page):
    assert "teapot" in page.send("GET", "api/runs", {"Authorization": "Bearer lasting"}).text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "localhost.elsewhere.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:16686"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "page.example", "Origin": "https://page.example"}, 200),
    ],
)
def test_only_the_pages_own_names_and_origin_are_answered(page, headers, status):
    assert [page.send("GET", path, headers).status_code for path in ("", "api/runs")] == [status, status]


@pytest.mark.parametrize("path", ["", "static/main.js", "api/runs", "api/run?key=none", "nothing"])
def test_every_answer_is_locked_down_and_the_token_is_left_nowhere(page, path, caplog):
    caplog.set_level(logging.DEBUG)
    response = page.send("GET", path)

    policy = response.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'") and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert (response.headers["Referrer-Policy"], response.headers["Cache-Control"]) == ("no-referrer", "no-store")
    assert page.token not in f"{response.headers} {response.text} {caplog.text}"


def test_only_the_front_ends_files_are_served(page):
    assert "javascript" in page.send("GET", "static/main.js").headers["Content-Type"]
    assert page.send("GET", "static/..%2Fserver.py").status_code == 404


@pytest.mark.parametrize(
    ("path", "options", "status"),
    [
        ("api/label", {"json": {"note": "x" * 70_000}}, 413),
        ("api/label", {"data": {"key": "teapot"}}, 415),
        ("api/label", {"json": [1]}, 400),
        ("api/label", {"json": {"key": "teapot", "tag": "", "step_ids": "all"}}, 400),
        ("api/issue/resolve", {"json": {"id": "none"}}, 400),
        ("api/nothing", {"json": {}}, 400),
        ("api/runs?offset=-1", {}, 400),
        ("api/runs?since=whenever", {}, 400),
        ("api/overview?category=odd", {}, 400),
        ("api/compare?key=teapot", {}, 404),
    ],
)
def test_a_bad_request_gets_a_sentence(page, path, options, status):
    response = page.send("POST" if options else "GET", path, **options)

    assert response.status_code == status
    assert len(response.json()["error"].split()) > 4


def test_beyond_loopback_it_does_not_start_unprotected(tmp_path):
    with pytest.raises(ConfigError, match="--tls-cert"):
        PageServer(Settings(store=tmp_path, tokens=["senders"]), "0.0.0.0:0")


def test_it_speaks_tls_with_the_receivers_settings(tmp_path):
    files = make_certificates(tmp_path / "tls")
    with serving(tmp_path / "store", tls_cert=files.cert, tls_key=files.key, tls_client_ca=files.ca) as page:
        assert page.send("GET", "api/state", verify=files.ca, cert=(files.cert, files.key)).json()["live"]
        with pytest.raises(requests.ConnectionError):
            page.send("GET", "api/state", verify=files.ca)


def test_a_port_in_use_and_what_is_no_store_are_named_at_the_start(page, tmp_path):
    with pytest.raises(ConfigError, match="port is in use"):
        PageServer(Settings(store=tmp_path), page.base.split("/")[2])
    with pytest.raises(InputError, match="report --html"):
        PageServer(Settings(store=make_lines(tmp_path / "verdicts.jsonl", failed())), "0")
    with pytest.raises(InputError, match="encrypted"):
        PageServer(Settings(store=make_store(tmp_path / "store", failed(), encryption_key="secret")), "0")
