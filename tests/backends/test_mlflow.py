"""MLflow's credentials. tests/servers has the tests against its real server."""

import pytest

from tests.support.command import trajeval
from tests.support.langfuse_server import LangfuseServer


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
