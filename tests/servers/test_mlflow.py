"""A real MLflow server as a source and a sink."""

import subprocess
import uuid
from typing import NamedTuple

import pytest
import requests

from otel_trajeval.backends import mlflow
from otel_trajeval.settings import Settings
from otel_trajeval.store import read_labels
from tests.frameworks.traced_agents import environment
from tests.support.backend import Backend
from tests.support.command import trajeval
from tests.support.manual import follow_guide
from tests.support.paths import ROOT
from tests.support.pulling import LOOKUP, REFUND, assert_same_as_file, diagnosed, judged, printed, recorded_run
from tests.support.receiver import encoded
from tests.support.refund_model import refund_model
from tests.support.servers import MLFLOW, running_mlflow

pytestmark = pytest.mark.servers


class Experiment(NamedTuple):
    url: str
    name: str
    id: str

    @property
    def address(self):
        return f"mlflow+{self.url}/{self.name}"

    def call(self, path, body):
        answer = requests.post(f"{self.url}/api/3.0/mlflow/{path}", json=body, timeout=120)
        assert answer.ok, answer.text
        return answer.json()

    def send(self, spans):
        headers = {"Content-Type": "application/x-protobuf", "x-mlflow-experiment-id": self.id}
        requests.post(f"{self.url}/v1/traces", encoded(spans), headers=headers, timeout=120).raise_for_status()
        return spans[0].trace_id

    def traces(self, wanted=""):
        query = {"locations": [{"mlflow_experiment": {"experiment_id": self.id}}], "filter": wanted}
        return self.call("traces/search", query).get("traces", [])

    def assessments(self):
        [trace] = self.traces()
        return trace["assessments"]

    def assess(self, trace_id, name, source, value, **fields):
        said = {
            "assessment_name": name,
            "source": {"source_type": source, "source_id": "a"},
            "feedback": {"value": value},
        }
        self.call(f"traces/tr-{trace_id}/assessments", {"assessment": said | fields})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_mlflow(str(tmp_path_factory.mktemp("mlflow"))) as url:
        yield url


def new_experiment(url):
    name = f"shop-{uuid.uuid4().hex[:8]}"
    created = requests.post(f"{url}/api/2.0/mlflow/experiments/create", json={"name": name}, timeout=120)
    return Experiment(url, name, created.json()["experiment_id"])


@pytest.fixture
def experiment(server):
    return new_experiment(server)


def values(assessments):
    return {(found["assessment_name"], found.get("span_id")): found["feedback"]["value"] for found in assessments}


@pytest.mark.parametrize("style", ["graph", "loop"])
def test_an_agent_traced_by_autolog_is_diagnosed_as_from_a_file_and_gets_assessments(style, experiment, tmp_path):
    with Backend() as copy, refund_model() as model:
        env = environment(copy.http_url.removesuffix("/v1/traces"), experiment.url)
        env |= {"MLFLOW_EXPERIMENT_NAME": experiment.name, "MLFLOW_TRACE_ENABLE_OTLP_DUAL_EXPORT": "true"}
        agent = [MLFLOW.python, "-m", "tests.frameworks.traced_agents", "mlflow", style, model]
        subprocess.run(agent, env=env, cwd=ROOT, check=True, timeout=600)
    verdict = assert_same_as_file(experiment.address, copy.spans, tmp_path)

    [before] = experiment.traces()
    first, [after] = diagnosed(experiment.address, "--write-back"), experiment.traces()
    assert (diagnosed(experiment.address, "--write-back"), experiment.traces()) == (first, [after])
    assert experiment.traces("feedback.`trajeval.outcome` = 'fail'") == [after]
    assert (
        values(after.pop("assessments"))["trajeval.failure", verdict["failure_steps"][0]["span_id"]]
        == "invented_information"
    )
    assert after == before


@pytest.mark.parametrize("capture", ["pydantic_ai", "openinference_langgraph"])
def test_spans_that_came_as_otlp_are_read_in_their_own_dialect(capture, experiment, tmp_path):
    experiment.send(spans := recorded_run(capture=capture))
    assert assert_same_as_file(experiment.address, spans, tmp_path)
    assert diagnosed(experiment.address)[0]["service"] == "support-agent"


def test_a_range_or_an_id_chooses_among_the_experiments_traces_page_by_page(experiment, monkeypatch):
    monkeypatch.setattr(mlflow, "PAGE_SIZE", 2)
    old, middle, new = (experiment.send(recorded_run(days)) for days in (9, 5, 1))
    elsewhere = new_experiment(experiment.url).send(recorded_run(5))

    def found(*flags, address=experiment.address):
        return [verdict["trace_id"] for verdict in diagnosed(address, *flags)]

    assert found() == found(address=f"mlflow+{experiment.url}/{experiment.id}") == [old, middle, new]
    assert found("--since", "7d", "--until", "3d") == [middle]
    assert found("--trace", f"tr-{old}") == found("--trace", old) == [old]
    missing = trajeval("diagnose", experiment.address, "--trace", elsewhere)
    assert missing.returncode and elsewhere in missing.stderr


def test_a_trace_without_its_root_waits(experiment):
    experiment.send([span for span in recorded_run(days_ago=0) if span.parent_id])
    done = trajeval("diagnose", experiment.address, "--format", "json")
    assert not done.stdout and "still running" in done.stderr


def test_a_revision_replaces_only_our_assessments(experiment):
    trace_id = experiment.send(recorded_run())
    experiment.assess(trace_id, "toxicity", "LLM_JUDGE", 0.1)
    [first] = judged(experiment.address, REFUND, fix="Look the amount up.")
    written = experiment.assessments()
    assert values(written)["trajeval.score.goal", None] == 0.2
    assert {found["source"]["source_type"] for found in written} == {"LLM_JUDGE"}
    judged(experiment.address, REFUND, fix="Look the amount up.")
    assert experiment.assessments() == written

    [second] = judged(experiment.address, {"step_id": LOOKUP, "category": "misread_output"})
    held = values(experiment.assessments())
    blamed = {span_id for name, span_id in held if name == "trajeval.failure"}
    assert blamed == {step["span_id"] for step in second["failure_steps"]} != {first["failure_steps"][0]["span_id"]}
    assert len(held) == len(experiment.assessments())
    assert ("toxicity", None) in held and ("trajeval.fix", None) not in held


def test_a_thumb_is_feedback_and_a_persons_override_is_a_label_that_outlasts_a_revision(experiment, tmp_path):
    trace_id = experiment.send(recorded_run())
    diagnosed(experiment.address, "--write-back")
    [ours] = [
        found["assessment_id"] for found in experiment.assessments() if found["assessment_name"].endswith("outcome")
    ]
    experiment.assess(trace_id, "trajeval.outcome", "HUMAN", "pass", overrides=ours)
    experiment.assess(trace_id, "user_feedback", "HUMAN", False, rationale="Too slow.")
    experiment.assess(trace_id, "relevance", "LLM_JUDGE", "fail")
    judged(experiment.address, REFUND, flags=("--write-back", "--store", tmp_path))

    [run], [label] = printed("inspect", experiment.address), read_labels(tmp_path, Settings())
    assert run["feedback"].split("\n") == ["trajeval.outcome: pass", "user_feedback: no (thumbs down). Too slow."]
    assert (label.trajectory_id, label.failed) == (trace_id, False)
    assert values(found for found in experiment.assessments() if found["valid"])["trajeval.outcome", None] == "pass"
    assert [found["valid"] for found in experiment.assessments() if found["assessment_id"] == ours] == [False]


def test_a_wrong_experiment_lists_the_right_ones(experiment):
    done = trajeval("diagnose", f"{experiment.address}x")
    assert done.returncode and f"{experiment.name}x" in done.stderr
    assert experiment.name in done.stderr.replace(f"{experiment.name}x", "")


def test_the_guide_can_be_followed(experiment, tmp_path):
    experiment.send(recorded_run())
    follow_guide("mlflow.md", tmp_path, {"mlflow+http://localhost:5000/shop": experiment.address})
    assert {"trajeval.outcome", "trajeval.score.goal"} <= {name for name, _ in values(experiment.assessments())}
