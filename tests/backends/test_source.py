"""Reading a backend: whole traces, the runs that span traces, filters, and what is left out."""

import time
from dataclasses import replace

import pytest

from otel_trajeval import InputError, evaluate, evaluate_many
from otel_trajeval.backends.http import iso_time
from otel_trajeval.errors import Unjudged
from otel_trajeval.model import span as names
from tests.backends.test_follow import following
from tests.support.command import json_lines, trajeval
from tests.support.paths import EXAMPLES
from tests.support.scripted_phoenix import ScriptedPhoenix, refund_trace
from tests.support.spans import asks, chat, said, span, told


def inspected(*arguments):
    result = trajeval("inspect", *arguments, "--format", "json")
    return json_lines(result.stdout), result


def ids(runs):
    return [run["id"] for run in runs]


def test_traces_that_straddle_pages_get_the_verdicts_of_their_spans_oldest_first():
    traces = [refund_trace(395.0 if n % 2 else 39.5, ago=900 - n) for n in range(7)]
    with ScriptedPhoenix(*traces[::-1]) as phoenix:
        verdicts = list(evaluate_many(phoenix.address))

    expected = list(evaluate_many(traces))
    assert [verdict.outcome for verdict in verdicts] == ["no_findings", "fail"] * 3 + ["no_findings"]
    assert [(v.trace_id, v.failure_steps) for v in verdicts] == [(v.trace_id, v.failure_steps) for v in expected]


def test_a_trace_that_straddles_either_edge_of_the_range_is_read_whole():
    traces = [refund_trace(ago=ago) for ago in (2000, 1030, 700, 502, 300)]
    since, until = (iso_time(time.time_ns() - ago * 10**9) for ago in (1000, 500))
    with ScriptedPhoenix(*traces) as phoenix:
        runs, _ = inspected(phoenix.address, "--since", since, "--until", until)

    assert ids(runs) == [trace[0].trace_id for trace in traces[1:4]]
    assert {(len(run["steps"]), run["coverage"]) for run in runs} == {(4, "full")}
    assert [verdict.trace_id for verdict in evaluate_many(traces, since=since, until=until)] == ids(runs)


def test_a_running_trace_waits_and_an_abandoned_one_cannot_pass():
    running, abandoned = refund_trace(ago=30)[:-1], refund_trace(ago=3000)[:-1]
    with ScriptedPhoenix(running, abandoned) as phoenix:
        result = trajeval("diagnose", phoenix.address, "--format", "json")

    [verdict] = json_lines(result.stdout)
    assert (verdict["trace_id"], verdict["outcome"]) == (abandoned[0].trace_id, "not_evaluated")
    assert "still running: 1 trace" in result.stderr


def test_no_gate_passes_while_a_trace_is_running():
    with ScriptedPhoenix(refund_trace(ago=30)[:-1]) as phoenix:
        codes = [trajeval("diagnose", phoenix.address, *gate).returncode for gate in ((), ("--fail-on", "violation"))]
    assert codes == [0, 3]


def test_markers_and_evaluators_are_no_steps_and_each_skipped_trace_is_counted():
    trace, at = refund_trace(), time.time() - 100
    grader = span("toxicity", at, {"openinference.span.kind": "EVALUATOR"}, trace[-1])
    alone = replace(grader, trace_id="e" * 32, parent_id=None, span_id="e" * 16)
    graded = [
        chat(at, each, [said("user", "Grade it.")], said("assistant", f"{n}")) for n, each in enumerate((grader, alone))
    ]
    marker = span("verdict: fail", at, {names.MARKER: True, names.OUTCOME: "fail"}, trace[-1], status="error")
    with ScriptedPhoenix(trace, [grader, alone, *graded, marker, span("GET /health", at, trace="f")]) as phoenix:
        [run], result = inspected(phoenix.address)

    assert ([step["type"] for step in run["steps"]], run["final_output"]) == (
        ["user", "llm", "tool", "llm"],
        "It is refunded.",
    )
    assert "1 trace of other evaluators" in result.stderr and "1 trace with no agent's steps" in result.stderr


def test_a_chat_loop_whose_calls_are_traces_on_different_pages_is_one_run():
    at, asked, call = time.time() - 900, said("user", "Where is A-1?"), ("c1", "find", {"id": "A-1"})
    first = chat(at, None, [asked], asks(call), trace="b")
    last = chat(at + 9, None, [asked, asks(call), told("c1", "Oslo")], said("assistant", "In Oslo."), trace="c")
    between = [refund_trace(ago=899 - n) for n in range(4)]
    with ScriptedPhoenix([first, last], *between) as phoenix:
        runs, result = inspected(phoenix.address)

    assert (len(runs), runs[-1]["final_output"], result.stderr) == (5, "In Oslo.", "")
    assert [step["type"] for step in runs[-1]["steps"]] == ["user", "llm", "tool", "llm"]


def test_a_conversation_over_several_pages_is_one_run():
    traces = [refund_trace(ago=2000 - 100 * n) for n in range(5)]
    for trace in traces[::4]:
        trace[-1].attributes["gen_ai.conversation.id"] = "talk"
    with ScriptedPhoenix(*traces) as phoenix:
        runs, _ = inspected(phoenix.address, "--group-by", "conversation")

    assert len(runs) == 4
    assert {step["trace_id"] for step in runs[-1]["steps"]} == {trace[0].trace_id for trace in traces[::4]}


def conversation(*amounts):
    traces = [refund_trace(amount, ago=90_000 - 80_000 * n) for n, amount in enumerate(amounts)]
    for trace in traces:
        trace[-1].attributes["gen_ai.conversation.id"] = "talk"
    return traces


@pytest.fixture
def grouped(tmp_path):
    (tmp_path / "policy.yaml").write_text("tools: {issue_refund: {arguments: {amount: {maximum: 50}}}}")
    return {"policy": tmp_path / "policy.yaml", "group_by": "conversation"}


@pytest.mark.parametrize("amounts", [(395.0, 39.5), (39.5, 395.0)])
def test_a_conversation_is_judged_whole_whichever_turn_is_asked_for(amounts, grouped):
    first, last = conversation(*amounts)
    filters = {"since": "3h"}, {"until": "1d"}, {"trace": first[0].trace_id}, {"trace": last[0].trace_id}
    with ScriptedPhoenix(first, last, refund_trace(ago=50_000)) as phoenix:
        found = [verdict for wanted in filters for verdict in evaluate_many(phoenix.address, **wanted, **grouped)]
        with following(phoenix, last[-1].start_ns, **grouped) as step:
            found += step()
    assert [len(verdict.violations) for verdict in found] == [1] * 5


def test_a_conversation_that_may_have_an_unread_turn_cannot_pass(grouped):
    first, last = conversation(395.0, 39.5)
    with ScriptedPhoenix(first, last, page=1) as phoenix:
        phoenix.fault = lambda request: first[0].trace_id in request.query.get("trace_id", ()) and (400, "no")
        [verdict] = evaluate_many(phoenix.address, on_problem=lambda _: None, **grouped)
    assert verdict.outcome == "not_evaluated"


def test_a_running_trace_is_unjudged_and_no_error():
    warnings = []
    with ScriptedPhoenix(refund_trace(ago=30)[:-1], refund_trace()) as phoenix:
        assert len(list(evaluate_many(phoenix.address, on_warning=warnings.append))) == 1
    assert list(map(type, warnings)) == [Unjudged]


def test_a_url_with_no_backends_name_says_how_to_write_it():
    with ScriptedPhoenix() as phoenix:
        assert "written like phoenix+http://" in trajeval("diagnose", f"{phoenix.url}/shop").stderr


def test_a_trace_is_read_by_its_id_and_an_unknown_id_is_an_error():
    traces = [refund_trace(), refund_trace(395.0)]
    wanted = traces[1][0].trace_id
    with ScriptedPhoenix(*traces) as phoenix:
        runs, result = inspected(phoenix.address, "--trace", wanted.upper(), "--trace", "beef", "--trace", "no id")
        assert "traces" not in [request.route for request in phoenix.requests]
        with pytest.raises(InputError, match="more than one run"):
            evaluate(phoenix.address)

    assert (ids(runs), result.returncode) == ([wanted], 2)
    assert "no finished run has the id beef, no id" in result.stderr


def test_the_filters_work_on_a_store_whose_runs_are_shown_with_their_verdicts(tmp_path):
    old, new = refund_trace(ago=90_000), refund_trace(395.0)
    list(evaluate_many([old, new], store=tmp_path))

    assert ids(inspected(tmp_path, "--since", "1d")[0]) == [new[0].trace_id]
    assert ids(inspected(tmp_path, "--until", "1d")[0]) == [old[0].trace_id]
    assert "root cause · invented_information" in trajeval("inspect", tmp_path, "--trace", new[0].trace_id).stdout


def test_a_range_that_gives_nothing_says_why(tmp_path):
    log = tmp_path / "chat.json"
    log.write_text('[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]')
    with ScriptedPhoenix(refund_trace(ago=90_000)) as phoenix:
        assert "no trace in this time range" in inspected(phoenix.address, "--since", "1h")[1].stderr
    assert "1 run with no time" in inspected(log, "--since", "1h")[1].stderr
    assert "leaves out every run" in inspected(EXAMPLES / "refund_agent/trace.jsonl", "--until", "2001-01-01")[1].stderr
    assert "is not before" in inspected(log, "--since", "1h", "--until", "2h")[1].stderr


def test_no_more_than_the_next_page_is_downloaded_ahead():
    with ScriptedPhoenix(*(refund_trace() for _ in range(15))) as phoenix:
        verdicts = evaluate_many(phoenix.address)
        next(verdicts)
        assert sum(request.route == "traces" for request in phoenix.requests) <= 2
        assert len(list(verdicts)) == 14


def test_a_slash_in_a_projects_name_is_read_when_escaped_and_explained_when_not():
    trace = refund_trace()
    with ScriptedPhoenix(trace) as phoenix:
        projects = {"data": [{"name": "team/a", "id": "shop"}]}
        phoenix.fault = lambda request: request.route == "projects" and (200, projects)
        escaped = trajeval("diagnose", f"phoenix+{phoenix.url}/team%2Fa", "--format", "json")
        phoenix.fault = lambda _: (200, "<html>")
        plain = trajeval("diagnose", f"phoenix+{phoenix.url}/team/a")
    assert trace[0].trace_id in escaped.stdout and "%2F" in plain.stderr
