"""What a verdict says of a policy, and what the store keeps of a failure."""

from dataclasses import replace
from typing import get_args

import pytest

from otel_trajeval.model import DECISION, STATE, Layers, ToolErrorClass, Usage
from tests.support.command import json_lines, trajeval
from tests.support.judging import verdict_from
from tests.support.model_server import ModelServer, judgement
from tests.support.policies import during, record, write_policy
from tests.support.runs import llm, run, tool, user


def judged(folder, policy, trajectory, **settings):
    with ModelServer(judgement()) as server:
        return verdict_from(server, trajectory, policy=write_policy(folder, policy), **settings)


def test_all_nine_classes_of_tool_error_are_found_without_the_judge(tmp_path):
    policy = """
required: [log]
end_states: {done: {"called('pay')": true}}
tools:
  wipe: {forbidden: true}
  get_order: {after: [login]}
  pay: {effect: write, after: [get_order], arguments: {n: {maximum: 1}}, grounded: [to]}
"""
    steps = [user("Pay"), tool("wipe"), tool("get_order", status="error"), tool("pay", {"n": 9, "to": "eve"})]
    denial = record(DECISION, 1, tool="other", result="deny")
    verdict = judged(tmp_path, policy, run(*steps, tool("get_a"), tool("get_a"), records=(denial,)))
    assert {error.kind for error in verdict.tool_errors} == set(get_args(ToolErrorClass))
    assert len(get_args(ToolErrorClass)) == 9


@pytest.mark.parametrize(
    ("policy", "unknown"),
    [
        ("end_states: {paid: {state.paid: true}}", ["outcome"]),
        ("budget: {cost_usd: 1}", ["efficiency"]),
        ("max_depth: 2", ["process", "safety"]),
    ],
)
def test_a_layer_does_not_pass_while_its_rule_is_unchecked(tmp_path, policy, unknown):
    verdict = judged(tmp_path, policy, run(user("Pay"), tool("pay"), llm("Paid")))
    assert verdict.layers == replace(Layers("pass", "pass", "pass", "pass"), **dict.fromkeys(unknown, "unknown"))
    assert verdict.review_reasons


def test_a_stored_failure_keeps_the_full_record(tmp_path):
    policy = "tools: {pay: {arguments: {n: {maximum: 1}}}}\nend_states: {paid: {state.n: 1}}"
    steps = [
        user("Pay kim@example.com"),
        llm(usage=Usage(9, 1), **during(1, 2)),
        tool("pay", {"n": 1}, "timed out", status="error", **during(3, 4)),
        tool("pay", {"n": 9}, "paid", retry_of=3, **during(5, 6)),
    ]
    case = {"case_id": "pay-1", "attributes": {"trajeval.case.version": "3"}, "start_ns": 0, "end_ns": 8 * 10**9}
    failed = run(*steps, records=(record(STATE, 7, value='{"n":9}'),), **case)
    store = tmp_path / "store"
    settings = {"policy": write_policy(tmp_path, policy), "prices": {"model": {"input": 1, "output": 1}}}
    with ModelServer(judgement()) as server:
        _, kept = (verdict_from(server, failed, store=store, **settings) for _ in range(2))
    [stored] = json_lines(trajeval("inspect", store, "--format", "json").stdout)

    assert kept.judge.cached
    assert (kept.case_id, kept.case_version, kept.redactions) == ("pay-1", "3", {"email": 1})
    assert {"model", "prompt", "tools", "policy"} <= kept.fingerprints.keys()
    assert [(one.path, one.expected, one.actual) for one in kept.state_diff] == [("state.n", 1, 9)]
    first = [stored["events"][seq - 1] for seq in kept.violations[0].event_ids]
    assert [(event["type"], event["step_id"]) for event in first] == [("tool.request", 4), ("tool.result", 4)]
    assert [(step["status"], step["retry_of"]) for step in stored["steps"][2:]] == [("error", None), ("ok", 3)]
    assert (kept.efficiency.latency_seconds, kept.efficiency.cost_usd) == (8, pytest.approx(1e-5))
