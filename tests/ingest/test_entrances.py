"""Runs that span several traces, through `diagnose` and through `serve`."""

import json

import pytest

from tests.support.backend import Backend, eventually
from tests.support.command import json_lines, trajeval
from tests.support.model_server import ModelServer, judgement
from tests.support.receiver import Receiver
from tests.support.spans import CAPTURES, load, read_all

SPREAD = [CAPTURES / "variant_no_root", CAPTURES / "variant_double_langgraph"]
SESSION = CAPTURES / "variant_session_langgraph"


def judged_by(model):
    return "--judge", "openai:m", "--judge-url", model.openai_url, "--set", "judge_cache=false"


def diagnose(tmp_path, folder, backend, *flags):
    done = trajeval("diagnose", folder / "traces.jsonl.gz", "--export", backend.http_url, "--format=json", *flags)
    assert done.returncode == 0, done.stderr
    assert len(json_lines(done.stdout)) == 1


def serve(tmp_path, folder, backend, *flags):
    spans, _ = load(folder)
    with Receiver(tmp_path, "--forward", backend.http_url, *flags) as receiver:
        receiver.send(spans)
        eventually(lambda: backend.verdicts)
        assert receiver.stop() == 0


@pytest.mark.parametrize("entrance", [diagnose, serve])
@pytest.mark.parametrize("folder", SPREAD, ids=lambda folder: folder.name)
def test_a_run_spread_over_traces_costs_one_judge_call(folder, entrance, tmp_path):
    with ModelServer() as model, Backend() as backend:
        entrance(tmp_path, folder, backend, *judged_by(model))

    assert (len(model.requests), len(backend.verdicts)) == (1, 1)
    assert "issue_refund" in json.dumps(model.requests)


@pytest.mark.parametrize("entrance", [diagnose, serve])
def test_each_marker_of_a_conversation_goes_to_the_trace_of_its_step(entrance, tmp_path):
    [run] = read_all(*load(SESSION), group_by="conversation")
    blamed = {step.trace_id: step for step in run.steps if step.type != "user"}.values()
    grouped = "--group-by", "conversation", "--set", "conversation_idle_seconds=2"

    with ModelServer(judgement(*(step.step_id for step in blamed))) as model, Backend() as backend:
        entrance(tmp_path, SESSION, backend, *judged_by(model), *grouped)

    markers = [span for span in backend.spans if "trajeval.failure.step_id" in span.attributes]
    assert (len(model.requests), len(blamed)) == (1, 3)
    assert sorted((m.attributes["trajeval.failure.step_id"], m.trace_id, m.parent_id) for m in markers) == [
        (step.step_id, step.trace_id, step.span_id) for step in blamed
    ]
