"""A real LangGraph agent, traced into a real Phoenix, diagnosed there and read back through Phoenix's API."""

import json
import signal
import subprocess
from collections import Counter
from contextlib import closing
from uuid import uuid4

import pytest
import requests

from otel_trajeval import evaluate_many
from otel_trajeval.otlp import Sender
from otel_trajeval.settings import ExportSettings, Settings
from otel_trajeval.store import read_labels
from scripts import screenshot_phoenix
from tests.support.backend import eventually
from tests.support.command import TRAJEVAL, json_lines, trajeval
from tests.support.manual import follow_guide
from tests.support.model_server import ModelServer, judgement
from tests.support.phoenix import Project
from tests.support.pulling import recorded_run
from tests.support.scripted_phoenix import refund_trace

pytestmark = pytest.mark.servers


@pytest.fixture
def project(phoenix):
    return Project(phoenix.url, f"shop {uuid4().hex[:8]}")


def send(project, *traces):
    settings = ExportSettings(protocol="http", export_headers={"x-project-name": project.name})
    count = len(project.get("spans")) + sum(map(len, traces))
    with closing(Sender(project.url, settings)) as sender:
        sender.send_spans([span for trace in traces for span in trace], timeout=120)
    eventually(lambda: len(project.get("spans")) == count)
    return [trace[0].trace_id for trace in traces]


def labels(project, name):
    found = (each for each in project.annotations() if each["name"] == name)
    return {each.get("span_id") or each["trace_id"]: each["result"]["label"] for each in found}


def test_a_real_agents_runs_get_the_verdicts_of_their_otlp_file_and_a_second_run_adds_nothing(project, tmp_path):
    file = project.run_agent(tmp_path, 395.0, 39.5)
    spans, projects = project.get("spans"), requests.get(f"{project.url}/v1/projects", timeout=120).json()

    def run(command, *arguments):
        result = trajeval(command, *arguments, "--format", "json")
        assert (result.returncode, result.stderr) == (0, "")
        return json_lines(result.stdout)

    def steps(runs):
        keys = ("type", "name", "input", "output", "error", "span_id")
        return [
            (run["task"], run["final_output"], [[step[key] for key in keys] for step in run["steps"]]) for run in runs
        ]

    def findings(verdicts):
        return [[verdict[key] for key in ("trace_id", "outcome", "coverage", "failure_steps")] for verdict in verdicts]

    assert steps(run("inspect", project.address)) == steps(run("inspect", file))
    bad, good = verdicts = run("diagnose", project.address, "--since", "1h", "--write-back")
    assert findings(verdicts) == findings(run("diagnose", file))
    assert labels(project, "trajeval.outcome") == {bad["trace_id"]: "fail", good["trace_id"]: "no_findings"}
    [blamed] = [span["context"]["span_id"] for span in spans if span["name"] == "issue_refund" and "395" in str(span)]
    assert labels(project, "trajeval.failure") == {blamed: "invented_information"}

    annotations = project.annotations()
    assert run("diagnose", project.address, "--since", "1h", "--write-back") == verdicts
    assert (project.annotations(), project.get("spans")) == (annotations, spans)
    assert requests.get(f"{project.url}/v1/projects", timeout=120).json() == projects


def test_a_revision_takes_back_blame_on_its_own_run_only(project):
    revised, other = refund_trace(), refund_trace(395.0)
    send(project, revised, other)
    list(evaluate_many(project.address, write_back=True))

    def blamed_after(*steps):
        reply = json.dumps(judgement(*steps, fix="Ask first." * bool(steps)))
        list(evaluate_many(project.address, trace=revised[0].trace_id, judge=lambda _: reply, write_back=True))
        return set(labels(project, "trajeval.failure")) - {other[1].span_id}

    assert blamed_after(3, 4) == {revised[1].span_id, revised[2].span_id}
    assert blamed_after(4) == {revised[2].span_id}
    assert (blamed_after(), labels(project, "trajeval.fix")) == (set(), {})
    assert labels(project, "trajeval.outcome") == {revised[0].trace_id: "pass", other[0].trace_id: "fail"}
    assert labels(project, "trajeval.failure") == {other[1].span_id: "invented_information"}


def test_many_pages_of_traces_are_read_whole_and_once(project):
    sent = send(project, *(refund_trace(ago=900 - n) for n in range(130)))
    assert [(each.trace_id, each.coverage) for each in evaluate_many(project.address)] == [(id, "full") for id in sent]


def test_a_persons_annotations_become_feedback_and_a_label(project, tmp_path):
    trace = refund_trace()
    [trace_id] = send(project, trace)
    for route, target, name, label in [
        ("trace_annotations", {"trace_id": trace_id}, "user_feedback", "negative"),
        ("span_annotations", {"span_id": trace[1].span_id}, "review", "fail"),
    ]:
        body = {"data": [{**target, "name": name, "annotator_kind": "HUMAN", "result": {"label": label}}]}
        requests.post(f"{project.url}/v1/{route}?sync=true", json=body, timeout=120).raise_for_status()

    list(evaluate_many(project.address, store=tmp_path, write_back=True))

    [run] = json_lines(trajeval("inspect", project.address, "--format", "json").stdout)
    assert run["feedback"] == "review on step 3: fail\nuser_feedback: negative"
    assert [(label.failed, label.step_ids) for label in read_labels(tmp_path, Settings())] == [(True, (3,))]


def test_a_wrong_project_lists_the_right_one(project):
    send(project, refund_trace())
    assert f"one of these: {project.name}" in trajeval("diagnose", f"{project.address}x").stderr


def test_a_follower_that_is_killed_and_restarted_judges_each_run_once(project, tmp_path):
    output, sent = tmp_path / "verdicts.jsonl", []
    with ModelServer() as model, output.open("a") as file:
        flags = [
            "--follow",
            "--write-back",
            "--format=json",
            "--judge=openai:gpt-4o-mini",
            f"--judge-url={model.openai_url}",
        ]
        for ending in (signal.SIGKILL, signal.SIGTERM):
            sent.extend(send(project, refund_trace()))
            with subprocess.Popen([*TRAJEVAL, "diagnose", project.address, *flags], stdout=file) as process:
                try:
                    sent.extend(send(project, refund_trace(), refund_trace()))
                    eventually(lambda: output.read_text().count("\n") >= len(sent))
                    assert set(labels(project, "trajeval.outcome")) == set(sent)
                finally:
                    process.send_signal(ending)

    assert Counter(verdict["trace_id"] for verdict in json_lines(output.read_text())) == Counter(sent)
    assert len(model.requests) == len(sent)


def test_the_guide_can_be_followed_and_the_verdict_is_found_in_phoenixs_own_page(phoenix, tmp_path):
    screenshot_phoenix.photograph(phoenix.url, tmp_path, tmp_path / "phoenix.png")
    follow_guide("phoenix.md", tmp_path, {"http://localhost:6006": phoenix.url})
    assert set(labels(Project(phoenix.url, "shop"), "trajeval.outcome").values()) == {"pass"}


def test_the_guide_to_backends_can_be_followed(phoenix, tmp_path):
    project = Project(phoenix.url, f"shop-{uuid4().hex[:8]}")
    [trace_id] = send(project, recorded_run())
    follow_guide("backends.md", tmp_path, {"http://localhost:6006/shop": f"{phoenix.url}/{project.name}"})
    assert labels(project, "trajeval.outcome") == {trace_id: "fail"}
