import pickle
from dataclasses import replace

import pytest

from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.model import Step, Verdict, from_json
from otel_trajeval.settings import load_settings
from otel_trajeval.util.json import dumps, loads
from tests.support.judging import evaluator_for, verdict_from
from tests.support.model_server import ModelServer, judgement
from tests.support.runs import llm, refund_run, run, tool, user


@pytest.fixture
def policy(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("tools:\n  issue_refund:\n    effect: write\n    arguments:\n      amount: {maximum: 100}\n")
    return path


def offline(trajectory, **settings):
    with RunEvaluator(load_settings(**settings)) as evaluator:
        return evaluator.evaluate(trajectory).verdict


def test_the_offline_judge_never_says_pass():
    verdict = offline(refund_run(39.5))
    assert (verdict.outcome, verdict.failure_steps, verdict.judge.calls) == ("no_findings", (), 0)
    assert set(verdict.scores.values()) == {None}


def test_a_judge_that_answers_pass_cannot_clear_a_violation(policy):
    with ModelServer(judgement()) as server:
        verdict = verdict_from(server, refund_run(), policy=policy)
    [step] = verdict.failure_steps
    assert (verdict.outcome, verdict.layers.safety, verdict.layers.outcome) == ("fail", "fail", "pass")
    assert (step.step_id, step.category, step.source) == (7, "policy_violation", "policy")
    assert verdict.violations[0].rule in server.requests[0]["messages"][1]["content"]


@pytest.mark.parametrize(("cited", "ranked"), [((5, 8), [5, 7, 8]), ((8, 5), [7, 8, 5]), ((7, 5), [7, 5])])
def test_a_violation_leads_unless_the_judge_finds_an_earlier_cause(policy, cited, ranked):
    with ModelServer(judgement(*cited)) as server:
        assert [step.step_id for step in verdict_from(server, refund_run(), policy=policy).failure_steps] == ranked


def test_no_model_is_paid_to_judge_an_empty_run():
    empty = run(llm(), Step(0, "tool", "lookup_order"), llm(), coverage="structure_only")
    with ModelServer() as server:
        verdict = verdict_from(server, empty)
    assert (verdict.outcome, verdict.judge.status, server.requests) == ("not_evaluated", "no_content", [])


def test_a_call_that_was_given_up_is_not_a_pass():
    with ModelServer() as server, evaluator_for(server) as evaluator:
        case = pickle.loads(pickle.dumps(evaluator.prepare(refund_run(39.5))))
        verdict = evaluator.conclude(case, judge=False).verdict
    assert (verdict.outcome, verdict.judge.status, server.requests) == ("not_evaluated", "given_up", [])


def test_a_run_is_the_same_after_it_has_crossed_to_another_process():
    run = refund_run(39.5)
    assert pickle.loads(pickle.dumps(run)) == run


def test_the_judge_is_told_what_the_telemetry_lost():
    with ModelServer() as server:
        verdict_from(server, refund_run(warnings=("40 attributes were dropped.",), coverage="partial"))
    assert "- 40 attributes were dropped." in server.requests[0]["messages"][1]["content"]


def test_the_whole_prompt_has_a_cap(policy):
    refunds = [tool("issue_refund", {"amount": 1000 + n, "note": "x" * 900}, "Error: " + "y" * 900) for n in range(300)]
    noisy = run(user("Refund."), *refunds, warnings=tuple(f"{n} " + "lost " * 500 for n in range(100)))
    with ModelServer() as server:
        verdict_from(server, noisy, policy=policy, budget=5000)
    system, user_part = (message["content"] for message in server.requests[0]["messages"])
    assert len(system) <= 8000
    assert len(user_part) <= 5000 + 6000


def test_services_have_their_own_policy_and_judge(policy):
    with ModelServer(judgement(3)) as server:
        services = {"bank": {"policy": policy}, "shop": {"judge": "openai:m", "judge_url": server.openai_url}}
        found = [offline(refund_run(service=name), services=services) for name in ("bank", "shop", "other")]
    assert [verdict.failure_steps[0].source for verdict in found] == ["policy", "judge", "offline"]


def test_a_stored_verdict_is_bought_again_only_when_something_changed(tmp_path, policy):
    with ModelServer("not JSON", judgement(7)) as server:

        def calls(trajectory=None, **settings):
            return verdict_from(server, trajectory or refund_run(), store=tmp_path / "store", **settings).judge.calls

        assert [calls(), calls(), calls()] == [1, 1, 0]
        assert [calls(policy=policy), calls(budget=9000), calls(refund_run(396))] == [1, 1, 1]


def test_a_run_keeps_its_fingerprint_under_any_policy(policy):
    plain, checked = offline(refund_run()).fingerprints, offline(refund_run(), policy=policy).fingerprints
    assert plain["run"] == checked["run"]
    assert plain["evaluation"] != checked["evaluation"]


def test_a_verdict_survives_json(policy):
    verdict = offline(replace(refund_run(), start_ns=2**62), policy=policy)
    assert from_json(Verdict, loads(dumps(verdict))) == verdict


def judged_again(evaluations, **settings):
    with RunEvaluator(load_settings(**settings)) as evaluator:
        verdicts = [evaluation.verdict for evaluation in evaluations]
        [(_, again)] = evaluator.evaluate_each([evaluations[-1].trajectory], lambda run: run, lambda _: verdicts)
    return again


def test_judging_again_without_a_policy_keeps_what_the_last_policy_found(tmp_path, policy):
    policy.write_text(policy.read_text() + "    conditions:\n      known: \"result('missing').total\"\n")
    with RunEvaluator(load_settings(policy=policy)) as evaluator:
        first = evaluator.evaluate(refund_run())
    assert first.verdict.violations
    assert first.verdict.unchecked
    second = judged_again([first])
    for again in (second.verdict, judged_again([second]).verdict):
        assert replace(again, fingerprints={}) == replace(first.verdict, fingerprints={})
        assert again.fingerprints["policy"] == first.verdict.fingerprints["policy"]

    policy.write_text("tools:\n  issue_refund:\n    effect: write\n")
    relaxed = judged_again([first, second], policy=policy)
    assert relaxed.verdict.violations == judged_again([first, second, relaxed]).verdict.violations == ()
