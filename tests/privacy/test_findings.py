"""Findings are made from true values, and must give none away."""

import json

import pytest

from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.model import STATE
from otel_trajeval.settings import load_settings
from otel_trajeval.util.json import dumps
from tests.support.policies import during, record, write_policy
from tests.support.runs import run, tool, user

CARD, KEY = 4111111111111111, "sk-live-Zq81hTw0pLx93nVb27KdYe5R"


def evaluated(trajectory, **settings):
    with RunEvaluator(load_settings(**settings)) as evaluator:
        return evaluator.evaluate(trajectory)


@pytest.mark.parametrize(
    ("name", "secret"), [("password", "hunter"), ("password", "pässwörd-1"), ("pin", 4821), ("card", CARD)]
)
def test_neither_an_explanation_nor_a_state_diff_holds_the_value(tmp_path, name, secret):
    policy = f"""
tools: {{set: {{arguments: {{{name}: {{const: x}}}}, conditions: {{c: "args.{name} == 'x'"}}, grounded: [{name}]}}}}
end_states: {{done: {{state.{name}: x, "[state.{name}]": [x]}}}}
"""
    state = record(STATE, 3, value=json.dumps({name: secret}))
    trajectory = run(user("Set it"), tool("set", {name: secret}, **during(1, 2)), records=(state,))
    evaluation = evaluated(trajectory, policy=write_policy(tmp_path, policy))
    assert (len(evaluation.verdict.violations), len(evaluation.verdict.state_diff)) == (4, 2)
    assert str(secret) not in dumps(evaluation)


@pytest.mark.parametrize(
    "text", [f"use_{KEY}", f"?auth=Bearer%20{KEY}", f"card-{CARD}", f"pay_{CARD}_now", f"n%3D{CARD}"]
)
def test_a_secret_is_found_inside_a_name_or_a_url(text):
    kept = dumps(evaluated(run(tool(text, {}, text))))
    assert KEY not in kept and str(CARD) not in kept


@pytest.mark.parametrize("secret", [KEY, str(CARD)])
def test_a_rules_quote_holds_no_part_of_a_secret_wherever_it_is_cut(secret):
    pieces = [secret[start : start + 10] for start in range(len(secret) - 9)]
    with RunEvaluator(load_settings()) as evaluator:
        for gap in ("x " * count for count in range(0, 160, 2)):
            for text in (f"Error: refused {gap}{secret} {gap}", f"{secret} {gap}permission denied {gap}"):
                kept = dumps(evaluator.evaluate(run(tool("get", {}, text, status="error", error=text))))
                assert not any(piece in kept for piece in pieces), text


def test_a_violations_evidence_holds_no_digit_of_a_pin_wherever_it_is_cut(tmp_path):
    policy = write_policy(tmp_path, "tools: {add: {arguments: {role: {enum: [viewer]}}}}")
    with RunEvaluator(load_settings(policy=policy)) as evaluator:
        for gap in range(250):
            before, after = {"a": "a" * 300, "pin": 482593, "b": "b" * gap}, {"c": "c" * gap, "cvv": 7365}
            call = tool("add", {**before, "role": "admin", **after, "d": "d" * 300})
            [violation] = evaluator.evaluate(run(user("Add one"), call)).verdict.violations
            assert not set(violation.evidence) & set("3456789")
