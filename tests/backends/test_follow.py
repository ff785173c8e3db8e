"""`--follow` judges each run once."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from otel_trajeval import Evaluator, InputError
from otel_trajeval.backends import follow, http, open_backend
from otel_trajeval.settings import load_settings
from otel_trajeval.store import read_labels, stored_runs
from tests.support.backend import eventually
from tests.support.command import json_lines, trajeval
from tests.support.model_server import ModelServer, Reply, judgement
from tests.support.scripted_phoenix import ScriptedPhoenix, refund_trace
from tests.support.spans import execute


@pytest.fixture
def phoenix(monkeypatch):
    monkeypatch.setattr(http, "PAUSES", ())
    with ScriptedPhoenix() as phoenix:
        yield phoenix


@contextmanager
def following(phoenix, since_ns=None, lines=None, **given):
    """Gives a function that polls, or reviews a page, and returns the verdicts."""
    settings, tell = follow.for_following(load_settings(None, **given)), ([] if lines is None else lines).append
    backend = open_backend(phoenix.address, settings)
    follower = follow.Follower(backend, since_ns, writes_back=True, on_problem=tell, on_warning=tell)
    with closing(follower), Evaluator(settings) as evaluator:
        yield lambda step="poll": [found.verdict for _, found in getattr(follower, step)(evaluator.evaluations)]


def arrive(phoenix, *traces):
    phoenix.spans += [span for trace in traces for span in trace]
    return [trace[0].trace_id for trace in traces]


def ids(verdicts):
    return [verdict.trace_id for verdict in verdicts]


def test_each_run_is_judged_once_when_it_has_ended_across_a_restart(phoenix):
    running = refund_trace(ago=110)
    done = arrive(phoenix, refund_trace())
    arrive(phoenix, running[:-1], refund_trace(ago=90))
    with following(phoenix, root_grace_seconds=100) as step:
        assert (ids(step()), step(), step("review")) == (done, [], [])
    arrive(phoenix, running[-1:])
    with following(phoenix, root_grace_seconds=0) as step:
        verdicts = step()
        assert (len(verdicts), verdicts[0].trace_id, verdicts[0].coverage) == (2, running[0].trace_id, "full")
        phoenix.requests.clear()
        assert step() == []
    assert [request.route for request in phoenix.requests] == ["traces"]


def test_a_trace_that_grew_gets_a_revision_that_replaces_its_verdict(phoenix):
    trace = refund_trace()
    [trace_id] = arrive(phoenix, trace)
    with following(phoenix) as step:
        [first] = step()
        arrive(phoenix, [execute("issue_refund", trace[-1].end_ns / 1e9 + 1, trace[-1], {"amount": 395.0}, "done")])
        [second] = step()

    assert [(verdict.revision, verdict.outcome) for verdict in (first, second)] == [(1, "no_findings"), (2, "fail")]
    assert phoenix.written()[trace_id, "trajeval.outcome"] == "fail"


def test_the_review_finds_a_trace_that_came_very_late_and_a_later_rating(phoenix):
    rated = arrive(phoenix, *(refund_trace() for _ in range(4)))[-1:]
    with following(phoenix) as step:
        assert (len(step()), step()) == (4, [])
        late = arrive(phoenix, refund_trace(ago=900_000))
        phoenix.rate("user_feedback", "negative", trace_id=rated[0])
        assert [ids(step(name)) for name in ("poll", "review", "review", "review")] == [[], late, rated, []]


def test_the_time_that_it_was_stopped_is_read_whatever_since_says(phoenix, monkeypatch):
    now_ns = follow.time.time_ns()
    arrive(phoenix, refund_trace(ago=30_000))
    with monkeypatch.context() as earlier:
        earlier.setattr(follow.time, "time_ns", lambda: now_ns - 9000 * 10**9)
        with following(phoenix, now_ns - 9060 * 10**9) as step:
            assert step() == []
    missed = arrive(phoenix, refund_trace(ago=8000))
    with following(phoenix, now_ns - 60 * 10**9) as step:
        assert ids(step()) == missed


@pytest.mark.parametrize("route", ["traces", "spans", "trace_annotations"])
def test_an_outage_loses_no_run_and_pays_for_none_twice(phoenix, route):
    arrived, lines = arrive(phoenix, refund_trace(ago=5000), refund_trace(ago=4000)), []
    with ModelServer() as model, following(phoenix, None, lines, **judged_by(model)) as step:
        is_lost = lambda request: request.route == route and "trace_ids" not in request.query  # noqa: E731
        phoenix.fault = lambda request: is_lost(request) and (503, "down")
        assert (step(), step(), len(lines)) == ([], [], len(set(lines)))
        phoenix.fault = lambda _: None
        assert ids(step()) == arrived
    assert (len(model.requests), "tried again" in lines[0]) == (2, True)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_trace_that_the_server_always_fails_on_holds_up_no_other(phoenix, method):
    bad, *others = arrive(phoenix, *(refund_trace(ago=300 - n) for n in range(5)))
    lines, posts = [], lambda: sum(request.method == "POST" for request in phoenix.requests)
    is_bad = {"GET": lambda request: bad in request.query.get("trace_id", ()), "POST": lambda _: posts() == 1}[method]
    phoenix.fault = lambda request: request.method == method and is_bad(request) and (500, "boom")
    with following(phoenix, None, lines) as step:
        assert ids(step()) == others
    assert bad in lines[0]


def judged_by(model):
    return {"judge": "openai:gpt-4o-mini", "judge_url": model.openai_url}


@pytest.mark.parametrize("stores", [False, True])
def test_a_changed_policy_is_applied_to_judged_runs_and_no_prompt_is_paid_for_twice(phoenix, tmp_path, stores):
    arrive(phoenix, refund_trace(ago=50_000))
    policy, found = tmp_path / "policy.yaml", []
    with ModelServer() as model:
        for most in (500, 500, 400, 5, 500):
            policy.write_text(f"tools: {{issue_refund: {{arguments: {{amount: {{maximum: {most}}}}}}}}}")
            with following(phoenix, policy=policy, store=tmp_path if stores else None, **judged_by(model)) as step:
                found.append([(verdict.revision, verdict.outcome) for verdict in step()])
    assert found == [[(1, "pass")], [], [(2, "pass")], [(3, "fail")], [(4, "pass")]]
    assert len(model.requests) == 2


def test_a_later_rating_is_a_label_and_costs_no_second_call(phoenix, tmp_path):
    [trace_id] = arrive(phoenix, refund_trace())
    with ModelServer() as model, following(phoenix, store=tmp_path, **judged_by(model)) as step:
        assert ids(step()) == [trace_id]
        phoenix.rate("review", "fail", "Wrong card 4111 1111 1111 1111", trace_id=trace_id)
        assert (step("review"), step("review"), len(model.requests)) == ([], [], 1)
    [label] = read_labels(tmp_path, load_settings(None))
    assert label.failed and "Wrong card" in label.note and "4111" not in label.note


def test_a_later_thumbs_down_is_kept_with_the_stored_run_and_costs_no_second_call(phoenix, tmp_path):
    [trace_id] = arrive(phoenix, refund_trace())
    with ModelServer() as model, following(phoenix, store=tmp_path, **judged_by(model)) as step:
        [judged] = step()
        phoenix.rate("user_feedback", "negative", "Not 4111 1111 1111 1111", trace_id=trace_id)
        assert (step("review"), step("review"), len(model.requests)) == ([], [], 1)
    [(run, verdicts)] = stored_runs(tmp_path, load_settings(None))
    assert run.feedback.startswith("user_feedback: negative. Not [card") and list(verdicts) == [judged]
    assert read_labels(tmp_path, load_settings(None)) == []


def test_a_verdict_that_was_refused_is_written_after_a_restart(phoenix):
    arrived = arrive(phoenix, refund_trace(ago=5000))
    phoenix.fault = lambda request: request.method == "POST" and (422, "no")
    with following(phoenix) as step:
        assert (step(), step()) == ([], [])
    assert sum(request.method == "POST" for request in phoenix.requests) == 1
    phoenix.fault = lambda _: None
    with following(phoenix) as step:
        assert ids(step()) == [target for target, _ in phoenix.written()] == arrived


def test_a_useless_reply_is_paid_for_once_and_written_when_the_backend_is_back(phoenix):
    [trace_id] = arrive(phoenix, refund_trace())
    phoenix.fault = lambda request: request.method == "POST" and (503, "down")
    with ModelServer(Reply("No JSON.")) as model, following(phoenix, **judged_by(model)) as step:
        assert (step(), step()) == ([], [])
        phoenix.fault = lambda _: None
        assert (ids(step()), step()) == ([trace_id], [])
    assert (len(model.requests), phoenix.written()) == (1, {(trace_id, "trajeval.outcome"): "not_evaluated"})


def test_a_run_whose_judge_could_not_be_reached_is_tried_again(phoenix, monkeypatch):
    monkeypatch.setattr(follow, "RETRY_SECONDS", 0)
    arrive(phoenix, refund_trace())
    with ModelServer(Reply("no", status=401), judgement()) as model, following(phoenix, **judged_by(model)) as step:
        outcomes = [[verdict.outcome for verdict in step(name)] for name in ("poll", "review", "review")]
    assert outcomes == [["not_evaluated"], ["pass"], []]


def test_a_project_that_is_gone_for_a_while_is_waited_for(phoenix):
    with following(phoenix) as step:
        assert step() == []
        arrived = arrive(phoenix, refund_trace())
        phoenix.fault = lambda request: (200, {"data": []}) if request.route == "projects" else (404, "no")
        assert step() == []
        phoenix.fault = lambda _: None
        assert ids(step()) == arrived


def test_a_refused_key_ends_it(phoenix):
    phoenix.fault = lambda _: (401, "no")
    with following(phoenix) as step, pytest.raises(InputError, match="PHOENIX_API_KEY"):
        step()


@pytest.mark.parametrize("arguments", [["log.json"], ["phoenix+http://localhost/shop", "--until", "1h"]])
def test_it_follows_one_backend_with_no_end(arguments):
    result = trajeval("diagnose", *arguments, "--follow")
    assert result.returncode == 2 and "--follow" in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_a_command_that_is_killed_and_restarted_while_runs_arrive_judges_each_exactly_once(phoenix, tmp_path):
    quick = "from otel_trajeval.backends import follow; from otel_trajeval.cli.main import main; "
    output, arrived, held = tmp_path / "verdicts.jsonl", [], []

    def printed():
        return [verdict["trace_id"] for verdict in json_lines(output.read_text().rpartition("\n")[0])]

    @contextmanager
    def command():
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in judged_by(model).items()]
        program = [sys.executable, "-c", f"{quick}follow.POLL_SECONDS = 0.05; main()", "diagnose", phoenix.address]
        with (
            output.open("a") as file,
            subprocess.Popen([*program, "--follow", "--write-back", "--format=json", *flags], stdout=file) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    with ModelServer() as model:
        with command() as process:
            arrived += arrive(phoenix, refund_trace(), refund_trace())
            eventually(lambda: len(printed()) == 2)
            # It dies after it has paid for a run, and before that run's verdict is anywhere.
            phoenix.fault = lambda request: request.method == "POST" and (held.append(process.kill()) or (503, ""))
            arrived += arrive(phoenix, refund_trace())
            eventually(lambda: held)
        phoenix.fault = lambda _: None
        arrived += arrive(phoenix, refund_trace(), refund_trace())
        with command() as process:
            arrived += arrive(phoenix, refund_trace())
            eventually(lambda: len(printed()) >= len(arrived))
            process.send_signal(signal.SIGTERM)
            assert process.wait(90) == 0

    assert (Counter(printed()), len(model.requests)) == (Counter(arrived), len(arrived))
    assert {target for target, _ in phoenix.written()} == set(arrived)
