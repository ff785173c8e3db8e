"""Writing verdicts back."""

import io
import json
import time

import pytest

from otel_trajeval import Evaluator, InputError, evaluate_many
from otel_trajeval.backends import http, jaeger, open_backend
from otel_trajeval.backends.scores import as_write_back
from otel_trajeval.settings import Settings
from tests.support.backend import Answer, Backend
from tests.support.command import trajeval
from tests.support.model_server import judgement
from tests.support.paths import EXAMPLES
from tests.support.scripted_phoenix import ScriptedPhoenix, refund_trace
from tests.support.spans import execute, read


def judge_that_says(*blamed, **fields):
    return lambda _: json.dumps(judgement(*blamed, **fields))


def test_a_late_root_makes_the_next_revision_in_jaeger(monkeypatch):
    trace, held = refund_trace(), []
    backend = open_backend("jaeger+http://127.0.0.1:16686/shop", Settings())
    monkeypatch.setattr(backend, "_trace", lambda _: held)
    with Evaluator() as evaluator:
        for late in (trace[:-1], trace[-1:]):
            held += late
            [(run, evaluation)] = evaluator.evaluations(evaluator.read(list(held)))
            held += backend._unsent(as_write_back(evaluation, run.spans))
    assert [span.attributes["trajeval.revision"] for span in held if "trajeval.outcome" in span.attributes] == [1, 2]


def test_the_run_and_its_blamed_span_are_annotated_and_a_second_run_writes_nothing():
    good, bad = refund_trace(), refund_trace(395.0)
    with ScriptedPhoenix(good, bad) as phoenix:
        first = trajeval("diagnose", phoenix.address, "--write-back")
        phoenix.requests.clear()
        second = trajeval("diagnose", phoenix.address, "--write-back")

    assert phoenix.written() == {
        (good[0].trace_id, "trajeval.outcome"): "no_findings",
        (bad[0].trace_id, "trajeval.outcome"): "fail",
        (bad[0].trace_id, "trajeval.root_cause"): "invented_information",
        (bad[1].span_id, "trajeval.failure"): "invented_information",
    }
    assert (first.returncode, second.stdout) == (0, first.stdout)
    assert {request.method for request in phoenix.requests} == {"GET"}


def test_a_revision_takes_back_the_blame_that_no_longer_applies_and_leaves_others_annotations():
    trace = refund_trace()
    steps, trace_id = read(*trace).steps, trace[0].trace_id
    with ScriptedPhoenix(trace) as phoenix:
        phoenix.rate("toxicity", "none", kind="LLM", span_id=trace[1].span_id)

        def blamed_after(judge):
            list(evaluate_many(phoenix.address, judge=judge, write_back=True))
            return {target for target, name in phoenix.written() if name == "trajeval.failure"}

        assert blamed_after(judge_that_says(3, 4, fix="Ask first.")) == {steps[2].span_id, steps[3].span_id}
        assert {(trace_id, "trajeval.fix"), (trace_id, "trajeval.score.goal")} < phoenix.written().keys()
        assert blamed_after(judge_that_says(4)) == {steps[3].span_id}
        assert blamed_after(judge_that_says()) == set()

    assert {name: label for (_, name), label in phoenix.written().items() if label} == {"trajeval.outcome": "pass"}
    assert "toxicity" in [each["name"] for each in phoenix.annotations]


@pytest.mark.parametrize(
    ("earlier", "later", "outcome"),
    [
        ("model", "offline", "pass"),
        ("model", "broken model", "pass"),
        ("model", "lenient policy", "pass"),
        ("model", "strict policy", "fail"),
        ("model", "offline, on more steps", "no_findings"),
        ("strict policy", "offline", "fail"),
        ("strict policy", "model", "fail"),
        ("strict policy", "lenient policy", "no_findings"),
        ("offline", "model", "pass"),
    ],
)
def test_a_verdict_that_knows_less_replaces_none(earlier, later, outcome, tmp_path):
    (tmp_path / "strict").write_text("tools: {issue_refund: {forbidden: true}}")
    (tmp_path / "lenient").write_text("tools: {drop_table: {forbidden: true}}")
    ways = {
        "model": {"judge": judge_that_says()},
        "broken model": {"judge": lambda _: "No JSON."},
        "strict policy": {"policy": tmp_path / "strict"},
        "lenient policy": {"policy": tmp_path / "lenient"},
    }
    trace = refund_trace()
    with ScriptedPhoenix(trace) as phoenix:
        list(evaluate_many(phoenix.address, write_back=True, **ways.get(earlier, {})))
        if "more steps" in later:
            phoenix.spans.append(execute("get_order", trace[-1].start_ns / 1e9 + 0.1, trace[-1], None, "found"))
        list(evaluate_many(phoenix.address, write_back=True, **ways.get(later, {})))
    assert phoenix.written()[trace[0].trace_id, "trajeval.outcome"] == outcome


def test_a_models_fail_and_then_its_pass_leave_a_violation_standing(tmp_path):
    (tmp_path / "policy").write_text("tools: {issue_refund: {forbidden: true}}")
    with ScriptedPhoenix(refund_trace()) as phoenix:
        list(evaluate_many(phoenix.address, write_back=True, policy=tmp_path / "policy"))
        violated = phoenix.written()
        for judge in (judge_that_says(4), judge_that_says()):
            list(evaluate_many(phoenix.address, write_back=True, judge=judge))
    assert phoenix.written() == violated and "policy_violation" in violated.values()


def test_what_is_written_back_is_redacted():
    secret = "sk-ant-api03-" + "Zx9Qw8Er7Ty6Ui5Op4As3Df2Gh1Jk0Lz" * 2

    def judge(prompt):
        task = prompt.user[prompt.user.index("Use the key") :][:200]
        blame = {"step_id": 3, "explanation": f"It sent {task}\x1b[31m"}
        return json.dumps(judgement(blame, root_cause=task, fix=f"Revoke {task}"))

    with ScriptedPhoenix(refund_trace(task=f"Use the key {secret}.")) as phoenix:
        list(evaluate_many(phoenix.address, judge=judge, write_back=True))

    written = " ".join(each["result"]["explanation"] or "" for each in phoenix.annotations)
    assert "It sent Use the key [" in written and "Revoke" in written
    assert secret[13:] not in written and "\x1b" not in written


def test_a_trace_that_was_deleted_meanwhile_costs_no_other_its_verdict():
    traces = [refund_trace() for _ in range(3)]
    with ScriptedPhoenix(*traces) as phoenix:

        def delete_the_second(request):
            if request.method == "POST":
                phoenix.spans = traces[0] + traces[2]

        phoenix.fault = delete_the_second
        result = trajeval("diagnose", phoenix.address, "--write-back")

    assert {target for target, _ in phoenix.written()} == {traces[0][0].trace_id, traces[2][0].trace_id}
    assert result.returncode == 2
    assert f"run {traces[1][0].trace_id} was not written" in result.stderr and "2 of 3 verdicts" in result.stderr


def test_a_key_that_may_only_read_is_named_once_and_every_run_is_still_diagnosed(monkeypatch):
    monkeypatch.setattr(http, "PAUSES", ())
    with ScriptedPhoenix(*(refund_trace() for _ in range(4))) as phoenix:
        phoenix.fault = lambda request: request.method == "POST" and (403, "read only")
        result = trajeval("diagnose", phoenix.address, "--write-back")
        with pytest.raises(InputError, match="PHOENIX_API_KEY"):
            list(evaluate_many(phoenix.address, write_back=True))

    assert (result.returncode, result.stderr.count("PHOENIX_API_KEY")) == (2, 1)
    assert "4 runs" in result.stdout and "0 of 4 verdicts" in result.stderr


def test_a_file_cannot_be_written_back_to():
    result = trajeval("diagnose", EXAMPLES / "refund_agent/trace.jsonl", "--write-back")
    assert (result.returncode, result.stdout) == (2, "") and "use --export" in result.stderr


def test_a_jaeger_on_its_usual_port_is_written_to_on_its_usual_otlp_port(monkeypatch):
    named = []
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT", raising=False)
    monkeypatch.setattr(jaeger, "Sender", lambda url, _: named.append(url) or io.StringIO())
    open_backend("jaeger+http://[::1]:16686/ui/shop", Settings()).check_writable()
    assert named == ["http://[::1]:4318"]


@pytest.fixture
def to_jaeger(monkeypatch):
    """An OTLP backend, and a function that writes a verdict there for a Jaeger that never shows it."""
    trace = refund_trace()
    monkeypatch.setattr(jaeger.Jaeger, "_trace", lambda *_: trace)
    monkeypatch.setattr(jaeger, "ARRIVAL_SECONDS", 0)
    with ScriptedPhoenix(trace) as source, Backend() as otlp, Evaluator() as evaluator:
        [(_, evaluation)] = evaluator.evaluations(evaluator.read(source.address))
        backend = open_backend(f"jaeger+{source.url}/shop?otlp={otlp.http_url}", Settings())

        def refusal():
            with pytest.raises(http.BackendError) as raised:
                backend.write([as_write_back(evaluation, trace)])
            return raised.value

        yield otlp, refusal


@pytest.mark.parametrize(("status", "is_transient"), [(503, True), (400, False)])
def test_an_outage_of_jaegers_otlp_port_is_not_taken_for_a_refusal(to_jaeger, monkeypatch, status, is_transient):
    otlp, refusal = to_jaeger
    monkeypatch.setattr(jaeger, "_SEND_SECONDS", 1)
    otlp.answer = lambda _: Answer(status)
    assert refusal().is_transient == is_transient


def test_after_markers_go_astray_no_more_are_sent_for_five_minutes(to_jaeger, monkeypatch):
    otlp, refusal = to_jaeger
    assert all("did not reach Jaeger" in str(refusal()) for _ in range(2)) and len(otlp.attempts) == 1
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 301)
    refusal()
    assert len(otlp.attempts) == 2
