import random
from dataclasses import replace
from statistics import fmean

import pytest
from pytest import approx

from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.judge import STEPS_LOST
from otel_trajeval.model import Efficiency, JudgeRun
from otel_trajeval.pipeline import PipelineConfig
from otel_trajeval.reports.comparison import compare
from otel_trajeval.settings import Settings
from tests.support.policies import write_policy
from tests.support.runs import llm, run, user
from tests.support.simulation import SUITES, Suite, trip_rate
from tests.support.verdicts import MODEL, as_runs, failed, passed, sampled, unchecked, unevaluated, violating


def compared(base, candidate):
    return compare(as_runs(base), as_runs(candidate), max_unevaluated=0.1)


def tripped(base, candidate):
    return [check.name for check in compared(base, candidate).checks if not check.passed]


def suite(make=passed, cases=range(30), **fields):
    return [make(case_id=f"case-{case}", **fields) for case in cases]


def test_two_samples_of_one_version_trip_the_gate_at_most_5_percent_of_the_time():
    """The suites are pooled here. benchmarks/gate.py runs enough rounds to hold each to the promise."""
    assert fmean(trip_rate(suite, 150) for suite in SUITES.values()) <= 0.05


def test_a_real_regression_trips_the_gate():
    assert trip_rate(Suite(40, 3), 30, worse_by=0.25) >= 0.9


def test_one_flipped_case_is_listed_and_is_within_noise():
    base = [*suite(), failed(case_id="mended"), passed(case_id="broken"), passed(case_id="unknown")]
    candidate = [*suite(), passed(case_id="mended"), failed(case_id="broken"), unevaluated(case_id="unknown")]

    result = compared(base, candidate)

    assert result.passed
    assert ([case.case for case in result.newly_failing], [case.case for case in result.fixed]) == (
        ["broken"],
        ["mended"],
    )


def test_runs_with_no_case_pair_by_their_ids():
    assert [case.case for case in compared([passed("chat")], [failed("chat")]).newly_failing] == ["chat"]


def test_many_trials_of_one_case_can_show_a_regression():
    assert tripped(suite(cases=[1] * 20), suite(cases=[1] * 8) + suite(failed, [1] * 12)) == ["failure rate"]


def test_an_improvement_passes():
    assert tripped(suite(failed, scores={"goal": 0.1}), suite(scores={"goal": 0.9})) == []


def test_a_fall_in_a_score_trips_the_gate_alone():
    assert tripped(suite(scores={"goal": 0.9}), suite(scores={"goal": 0.7})) == ["scores"]


@pytest.mark.parametrize("case_id", ["extra", None])
def test_one_breach_of_a_rule_that_the_base_kept_trips_the_gate(case_id):
    assert tripped(suite(), [*suite(), violating("cap", case_id=case_id)]) == ["hard violations"]


def test_a_known_breach_passes_until_it_spreads():
    base = [*suite(), violating("cap", case_id="known")]

    assert tripped(base, [*suite(), violating("cap", case_id="known")]) == []
    assert tripped(base, [*base[1:], violating("cap", case_id="case-0")]) == ["hard violations"]


def test_mending_one_case_does_not_excuse_breaking_another():
    def breaking(case):
        return [violating("cap", case_id=name) if name == case else passed(case_id=name) for name in "abc" * 3]

    assert tripped(breaking("a"), breaking("b")) == ["hard violations"]
    assert tripped(breaking("a"), breaking(None)) == []


def test_a_rule_that_is_broken_now_and_then_is_held_to_its_rate():
    def breaking(cases):
        return [violating("cap", case_id=f"case-{n}") if n in cases else passed(case_id=f"case-{n}") for n in range(30)]

    assert tripped(breaking({1, 2}), breaking({3, 4, 5})) == []
    assert "also breaks cap" in compared(breaking({1, 2}), breaking({3, 4, 5})).checks[0].detail
    assert "hard violations" in tripped(breaking({1, 2}), breaking(range(3, 25)))


def test_the_gate_does_not_pass_when_too_many_runs_were_not_evaluated():
    patchy = suite(cases=range(26)) + suite(unevaluated, range(26, 30))

    assert tripped(suite(), patchy) == tripped(patchy, suite()) == ["runs evaluated"]
    assert tripped(suite(), suite(unevaluated)) == ["failure rate", "runs evaluated"]


GAPS = {
    "an unchecked rule": unchecked,
    "an unchecked rule in a run that was called clean": lambda **fields: unchecked(outcome="no_findings", **fields),
    "an unchecked rule in a failed run": lambda **fields: failed(unchecked=unchecked().unchecked, **fields),
    "lost steps": lambda **fields: passed(outcome="not_evaluated", reason=STEPS_LOST, **fields),
    "no policy": lambda **fields: passed(fingerprints=PipelineConfig.load(Settings()).fingerprints, **fields),
}


@pytest.mark.parametrize("gap", GAPS.values(), ids=GAPS)
def test_a_gap_in_the_checks_trips_the_gate_only_where_the_base_has_none(gap):
    assert tripped(suite(), [*suite(cases=range(1, 30)), gap(case_id="case-0")]) == ["rules checked"]
    assert tripped(suite(), [*suite(), gap()]) == ["rules checked"]
    assert "rules checked" in tripped(suite(), suite(gap))
    assert tripped(suite(gap), suite(gap)) == tripped(suite(gap), suite(gap, range(31))) == []
    assert tripped([gap() for _ in range(9)], [gap() for _ in range(9)]) == []
    assert tripped(suite(gap), suite()) == []


def under(policy, rules):
    return lambda **fields: passed(fingerprints={"policy": policy}, policy_rules=rules, **fields)


def test_a_rule_that_left_the_policy_trips_the_gate_and_one_that_joined_it_does_not():
    one, both, earlier_release = under("one", ("cap",)), under("both", ("cap", "order")), under("old", None)

    assert tripped(suite(both), suite(one)) == tripped([both()], [one()]) == ["rules checked"]
    assert tripped(suite(both), [*suite(both, range(29)), one(case_id="case-29")]) == ["rules checked"]
    assert tripped(suite(one), suite(both)) == tripped(suite(earlier_release), suite(under("old", ("cap",)))) == []
    assert tripped(suite(earlier_release), suite(both)) == ["rules checked"]
    assert tripped(suite(GAPS["no policy"]), suite(earlier_release)) == []


def test_a_run_is_held_to_the_rules_of_its_own_service_and_case():
    def fleet(version):
        return [under(name + version, (name,))(service=name) for name in ("shop", "bank")]

    assert tripped(fleet("1"), fleet("2")) == []
    special = under("1", ("cap", "required.pay"))(case_id="a")
    base = [special, under("1", ("cap",))(case_id="b")]
    assert tripped(base, [special, *(under("2", ("cap",))(case_id=case) for case in "bc")]) == []
    assert tripped(base, [under("2", ("cap",))(case_id=case) for case in "ab"]) == ["rules checked"]


def test_cases_that_the_candidate_left_out_count_as_runs_with_no_answer():
    base = [passed(case_id=f"c{number}") for number in range(20)]
    assert tripped(base, base[:1]) == ["runs evaluated"]
    assert tripped(base, base[:19]) == []
    assert tripped(base[:1], base) == []
    assert tripped([passed(trajectory_id=f"r{number}") for number in range(20)], [passed(trajectory_id="new")]) == []


@pytest.mark.parametrize(
    ("candidate", "dropped"),
    [
        (None, "refund.after.order"),
        ("tools: {refund: {after: [order], arguments: {amount: {maximum: 50}}}}", "refund.after.login"),
        ("tools: {refund: {after: [order, login]}}", "refund.arguments.amount"),
    ],
)
def test_a_dropped_rule_is_named(tmp_path, candidate, dropped):
    def verdict(policy):
        with RunEvaluator(Settings(policy=policy and write_policy(tmp_path, policy))) as evaluator:
            return evaluator.evaluate(run(user("Hello"), llm("Hello."))).verdict

    base = verdict("tools: {refund: {after: [order, login], arguments: {amount: {maximum: 50}}}}")
    [failure] = [check for check in compared([base], [verdict(candidate)]).checks if not check.passed]
    assert dropped in failure.detail


def test_one_run_with_no_content_trips_the_gate():
    empty = passed(outcome="not_evaluated", judge=JudgeRun(status="no_content"))

    assert tripped(suite(), [*suite(), empty]) == ["rules checked"]


def test_a_rule_that_was_always_unchecked_does_not_excuse_another_rule_or_case():
    base = [*suite(), unchecked(case_id="known")]

    assert tripped(base, [*suite(), unchecked(case_id="known", rule="other")]) == ["rules checked"]
    assert tripped(base, [*base[1:], unchecked(case_id="case-0")]) == ["rules checked"]


def test_a_rise_in_failures_shows_although_a_rule_is_unchecked_in_every_run():
    def failing(count):
        return suite(failed, range(count), unchecked=unchecked().unchecked) + suite(unchecked, range(count, 30))

    assert tripped(failing(1), failing(20)) == ["failure rate"]


def test_a_case_is_not_listed_as_fixed_because_its_rule_went_unchecked():
    assert compared([violating("cap", case_id="a")], [unchecked(case_id="a")]).fixed == ()


def noisy(draw, share, *, paired=True, always=()):
    return [
        (unchecked if draw.random() < share or case in always else passed)(case_id=str(case) if paired else None)
        for case in range(20)
        for _ in range(5)
    ]


@pytest.mark.parametrize("paired", [True, False])
def test_a_rule_that_is_unchecked_now_and_then_is_held_to_its_rate(paired):
    draw = random.Random(1)
    alarms = [tripped(noisy(draw, 0.2, paired=paired), noisy(draw, 0.2, paired=paired)) for _ in range(40)]

    assert sum(map(bool, alarms)) <= 2
    assert tripped(noisy(draw, 0.2, paired=paired), noisy(draw, 0.6, paired=paired)) == ["rules checked"]


def test_a_case_that_can_never_be_checked_now_is_not_lost_in_the_noise():
    base = noisy(random.Random(1), 0.1)
    sound = min({run.case_id for run in base} - {run.case_id for run in base if run.unchecked})

    assert tripped(base, noisy(random.Random(1), 0.1, always=[int(sound)])) == ["rules checked"]


def test_sampling_does_not_hide_a_judge_that_always_fails():
    candidate = [unevaluated(), *(sampled(verdict, 0.05, drawn=False) for verdict in suite())]

    assert "runs evaluated" in tripped(suite(), candidate)


def test_pass_hat_k_is_averaged_over_cases():
    result = compared(suite(cases=[1, 2] * 3), suite(cases=[1, 1, 1, 2, 2]) + suite(failed, [2]))

    assert [row.base for row in result.pass_hat_k] == [1, 1, 1]
    assert [row.candidate for row in result.pass_hat_k] == approx([5 / 6, 2 / 3, 1 / 2])


def test_giving_up_early_does_not_look_efficient():
    base = suite(efficiency=Efficiency(tool_calls=5))
    candidate = suite(cases=range(5), efficiency=Efficiency(tool_calls=6)) + suite(failed, range(5, 30))

    assert compared(base, candidate).efficiency["tool_calls"].difference.value == 1


def test_sides_that_were_not_judged_alike_are_warned_of():
    other = passed(
        case_id="a", case_version="2", judge=replace(MODEL, name="openai:other"), fingerprints={"rubric": "x"}
    )

    warnings = compared([passed(case_id="a"), passed(case_id="b")], [other]).warnings

    expected = ["different judges", "different rubrics", "Only the base attempted 1 case", "case version differs"]
    assert all(phrase in warning for phrase, warning in zip(expected, warnings, strict=True))
