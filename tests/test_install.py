"""The package as a stranger gets it: built, and installed into a clean environment outside the checkout."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import requests

from tests.support.paths import EXAMPLES, ROOT

pytestmark = pytest.mark.install

# Much quicker than pip, which tests/test_docs.py runs as the manual shows it.
UV = (sys.executable, "-m", "uv")


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, encoding="utf-8", timeout=1200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(*UV, "build", "--wheel", "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl")).as_uri()


def git_url(_):
    return f"git+{ROOT.as_uri()}"


def served(command, cwd, *paths):
    """Start the page, and fetch each path with the token that it prints."""
    with subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            address, token = re.search(r"(http://[^/]+)/#\S*token=([\w-]+)", server.stderr.readline()).groups()
            return [requests.get(address + path, headers={"Authorization": f"Bearer {token}"}).text for path in paths]
        finally:
            server.kill()


@pytest.mark.parametrize("extras", ["", "azure,bedrock,encryption,ollama,vertex"], ids=["plain", "extras"])
@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_clean_install_diagnoses_a_trace_and_serves_its_page(source, extras, tmp_path, monkeypatch):
    run(*UV, "venv", "--python", sys.executable, "clean", cwd=tmp_path)
    tools = tmp_path / "clean" / "bin"
    requirement = f"otel-trajeval[{extras}] @ {source(tmp_path)}"
    run(*UV, "pip", "install", "--python", tools / "python", requirement, cwd=tmp_path)
    shutil.copy(EXAMPLES / "refund_agent" / "trace.jsonl", tmp_path)
    if extras:
        monkeypatch.setenv("TRAJEVAL_ENCRYPTION_KEY", "a key that is long enough for a test store")

    shown = run(tools / "trajeval", "diagnose", "trace.jsonl", "--rules", "retail", "--store", "runs", cwd=tmp_path)
    run(tools / "trajeval", "report", "runs", "--html", "report.html", cwd=tmp_path)
    page, runs = served([tools / "trajeval", "ui", "runs", "--listen", "127.0.0.1:0"], tmp_path, "/", "/api/runs")
    assert "root cause" in shown
    assert "issue_refund" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" in page
    assert len(json.loads(runs)["runs"]) == 1

    [package] = (tmp_path / "clean").glob("lib/*/site-packages/otel_trajeval")
    tracked = run("git", "ls-files", cwd=ROOT / "otel_trajeval").split()
    assert "py.typed" in tracked
    assert [name for name in tracked if not (package / name).is_file()] == []
