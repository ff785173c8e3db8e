"""Langfuse as a source and a sink, against a scripted server. tests/servers has the tests with its real SDK."""

import json

import pytest

from otel_trajeval import evaluate
from otel_trajeval.backends import NotFound, as_write_back, open_backend
from otel_trajeval.model import Evaluation
from otel_trajeval.settings import Settings
from otel_trajeval.store import read_labels
from tests.support.command import trajeval
from tests.support.langfuse_server import KEYS, LangfuseServer
from tests.support.manual import follow_guide
from tests.support.pulling import LOOKUP, REFUND, assert_same_as_file, diagnosed, judged, printed, recorded_run
from tests.support.spans import read


@pytest.fixture
def langfuse(monkeypatch):
    for name in ("LANGFUSE_HOST", "LANGFUSE_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    with LangfuseServer() as server:
        yield server


def stored(server, **options):
    server.ingest(spans := recorded_run(**options))
    return spans[0].trace_id


def scores(server):
    return {(score["name"], score.get("observationId")): score["value"] for score in server.scores}


def test_a_trace_over_several_pages_is_read_whole_with_the_metadata_that_was_cut(langfuse, tmp_path):
    langfuse.page_size = 4
    stored(langfuse, capture="otel_openai_latest")
    assert any(len(text) > 200 for found in langfuse.observations for text in found["metadata"].values())
    assert_same_as_file(langfuse.address, langfuse.spans, tmp_path)


def test_a_range_or_an_id_chooses_the_traces(langfuse):
    old, middle, new = (stored(langfuse, days_ago=days) for days in (9, 5, 1))

    def found(*flags):
        return {verdict["trace_id"] for verdict in diagnosed(langfuse.address, *flags)}

    assert found() == {old, middle, new}
    assert found("--since", "7d", "--until", "3d") == {middle}
    assert found("--trace", old) == {old}


def test_many_runs_take_no_more_requests_than_one(langfuse):
    def requests_made():
        langfuse.requests.clear()
        diagnosed(langfuse.address)
        return len(langfuse.requests)

    stored(langfuse)
    for_one = requests_made()
    for _ in range(5):
        stored(langfuse)
    assert requests_made() == for_one


@pytest.mark.parametrize("takes_lists", [True, False])
def test_writing_twice_changes_nothing_and_a_revision_replaces_only_our_scores(langfuse, takes_lists):
    langfuse.takes_lists = takes_lists
    langfuse.add_score({"id": "theirs", "traceId": stored(langfuse), "name": "toxicity", "value": 0.1})
    [first] = judged(langfuse.address, REFUND, fix="Look the amount up.")
    written = scores(langfuse)
    assert written["trajeval.failure", first["failure_steps"][0]["span_id"]] == "invented_information"
    assert (written["trajeval.outcome", None], written["trajeval.score.goal", None]) == ("fail", 0.2)

    langfuse.requests.clear()
    judged(langfuse.address, REFUND, fix="Look the amount up.")
    assert {method for method, _ in langfuse.requests} == {"GET"}

    [second] = judged(langfuse.address, {"step_id": LOOKUP, "category": "misread_output"})
    blamed = {span_id for name, span_id in scores(langfuse) if name == "trajeval.failure"}
    assert blamed == {step["span_id"] for step in second["failure_steps"]} != {first["failure_steps"][0]["span_id"]}
    assert len(langfuse.scores) == len(scores(langfuse))
    assert ("toxicity", None) in scores(langfuse) and ("trajeval.fix", None) not in scores(langfuse)


@pytest.mark.parametrize("own_id", ["ticket-1042", "0b9f3c1e-7a52-4c11-9d0e-5f6a7b8c9d0e"])
@pytest.mark.parametrize("by_id", [False, True])
def test_scores_go_to_the_ids_that_langfuse_has_when_they_are_not_opentelemetrys(langfuse, own_id, by_id):
    stored(langfuse)
    for found in langfuse.observations:
        parent = found["parentObservationId"]
        found |= {"traceId": own_id, "id": f"obs-{found['id']}", "parentObservationId": parent and f"obs-{parent}"}
    diagnosed(langfuse.address, "--write-back", *["--trace", own_id] * by_id)

    [refund] = [found["id"] for found in langfuse.observations if found["name"].endswith("issue_refund")]
    assert {score["traceId"] for score in langfuse.scores} == {own_id}
    assert scores(langfuse)["trajeval.failure", refund] == "invented_information"


def test_only_what_people_said_is_feedback_and_a_fail_is_a_label(langfuse, tmp_path):
    trace_id = stored(langfuse)
    for name, source, kind, value in [
        ("review", "ANNOTATION", "CATEGORICAL", "fail"),
        ("user-feedback", "API", "BOOLEAN", False),
        ("helpfulness", "EVAL", "NUMERIC", 1),
        ("accuracy", "API", "NUMERIC", 1),
        ("llm_feedback", "API", "NUMERIC", 1),
    ]:
        said = {"name": name, "source": source, "dataType": kind, "value": value, "comment": "Too much."}
        langfuse.add_score({"id": name, "traceId": trace_id} | said)
    diagnosed(langfuse.address, "--write-back", "--store", tmp_path)

    [run], [label] = printed("inspect", langfuse.address), read_labels(tmp_path, Settings())
    assert run["feedback"].split("\n") == ["review: fail. Too much.", "user-feedback: no (thumbs down). Too much."]
    assert (label.trajectory_id, label.failed) == (trace_id, True)


def test_scores_that_are_rejected_are_reported(langfuse):
    stored(langfuse)
    langfuse.rejects = True
    done = trajeval("diagnose", langfuse.address, "--write-back", "--format", "json")
    assert json.loads(done.stdout)["outcome"] == "fail"
    assert done.returncode and "Langfuse rejected" in done.stderr


def test_a_wrong_key_names_the_variables(langfuse, monkeypatch):
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "sk-lf-wrong")
    done = trajeval("diagnose", langfuse.address)
    assert done.returncode and "LANGFUSE_SECRET_KEY" in done.stderr and "sk-lf-wrong" not in done.stderr


def test_a_server_without_the_observations_api_is_explained(langfuse):
    done = trajeval("diagnose", f"{langfuse.address}/shop")
    assert done.returncode and "version 4" in " ".join(done.stderr.split())


def test_the_runs_scores_do_not_wait_for_spans_that_langfuse_lacks(langfuse):
    spans = recorded_run()
    run = read(*spans)
    verdict = as_write_back(Evaluation(run, evaluate(run)))
    backend = open_backend(langfuse.address, Settings())
    with pytest.raises(NotFound):
        backend.write([verdict])
    assert not langfuse.scores

    langfuse.ingest([span for span in spans if span.name.startswith("chat")])
    with pytest.raises(NotFound):
        backend.write([verdict])
    assert scores(langfuse)["trajeval.outcome", None] == "fail"


def test_a_traces_stamp_changes_only_when_it_grows(langfuse):
    def stamps():
        return [trace.stamp for page in open_backend(langfuse.address, Settings()).search(None, None) for trace in page]

    late, *others = recorded_run()
    langfuse.ingest(others)
    before = stamps()
    assert stamps() == before
    langfuse.ingest([late])
    assert stamps() != before


def test_the_guide_can_be_followed(langfuse, tmp_path):
    stored(langfuse)
    keys = dict(zip(("pk-lf-...", "sk-lf-..."), KEYS.values(), strict=True))
    follow_guide("langfuse.md", tmp_path, {"langfuse+https://cloud.langfuse.com": langfuse.address} | keys)
    assert {"trajeval.outcome", "trajeval.score.goal"} <= {name for name, _ in scores(langfuse)}


def test_an_offline_verdict_leaves_a_models_standing(langfuse):
    stored(langfuse)
    judged(langfuse.address, LOOKUP, fix="Look again.")
    written = scores(langfuse)
    done = trajeval("diagnose", langfuse.address, "--write-back")
    assert scores(langfuse) == written and "1 run kept" in done.stderr
