import random
from dataclasses import replace

from pytest import approx

from otel_trajeval.model import Efficiency, JudgeRun
from otel_trajeval.reports import (
    OFFLINE_NOTE,
    as_junit,
    as_markdown,
    comparison_sections,
    runs_as_csv,
    summarise,
    summary_sections,
    timeline_text,
)
from otel_trajeval.reports.comparison import compare
from otel_trajeval.reports.timeline import timeline_html
from otel_trajeval.store.selection import categories_of
from tests.support.runs import refund_run
from tests.support.verdicts import as_runs, detected, failed, issues_of, passed, sampled, unevaluated, violating


def summary_of(verdicts):
    return summarise(issues_of(verdicts))


def test_runs_that_were_not_evaluated_are_kept_out_of_the_rate():
    summary = summary_of([failed(), passed(), unevaluated(), unevaluated()])

    assert summary.failure_rate.value == 0.5
    assert summary.not_evaluated == {"timeout": 2}


def test_a_judge_that_needed_cut_steps_gave_no_answer():
    undecided = [passed(outcome="not_evaluated", needed_steps=(3,)) for _ in range(5)]
    assert summary_of(undecided).not_evaluated == {"needed_steps": 5}
    gate = compare(as_runs([passed()] * 5), as_runs([passed(), *undecided]), max_unevaluated=0.1)
    assert [check.name for check in gate.checks if not check.passed] == ["runs evaluated"]


def test_with_no_model_every_format_gives_a_lower_bound_and_no_rate():
    offline = JudgeRun("offline")
    issues = issues_of([detected(judge=offline), passed(outcome="no_findings", judge=offline)])
    summary, comparison = summarise(issues), compare(issues.runs, issues.runs, max_unevaluated=1)
    text = as_markdown(summary_sections(summary))

    assert "Failure rate" not in text
    for shown in (text, summary.lower_bound):
        assert "at least 1 failed" in shown and shown.count("uses no model") == 1
    for shown in (as_markdown(comparison_sections(comparison)), as_junit(comparison)):
        assert "More runs may have failed" in shown and shown.count("uses no model") == 1
    assert OFFLINE_NOTE in runs_as_csv(issues)
    assert summary_of([failed(), passed()]).lower_bound is None


def test_the_fix_and_each_role_are_shown_as_text():
    verdict = failed(fix="Check <b>amount</b> first.", severity="high", confidence="low")
    [root] = verdict.failure_steps
    verdict = replace(verdict, failure_steps=(root, replace(root, step_id=8, role="symptom")))

    text = " ".join(timeline_text(refund_run(), verdict).split())
    assert "where it showed" in text and "Fix Check <b>amount</b> first. Severity high Confidence low" in text
    assert "&lt;b&gt;amount" in timeline_html(refund_run(), verdict)


def test_a_judge_that_favours_suspicious_runs_does_not_skew_rates_or_scores():
    chance = random.Random(0)
    suspicious = [detected(scores={"goal": 0.0}) for _ in range(200)]
    quiet = [
        detected(tool="search", scores={"goal": 0.0}) if n < 180 else passed(scores={"goal": 1.0}) for n in range(1800)
    ]

    summary = summary_of(suspicious + [sampled(verdict, 0.2, drawn=chance.random() < 0.2) for verdict in quiet])

    assert summary.sampled
    assert summary.failure_rate.low < 0.19 < summary.failure_rate.high
    assert summary.failure_rate.value == approx(0.19, abs=0.03)
    assert summary.scores["goal"] == approx(0.81, abs=0.03)
    assert {pattern.tool: pattern.rate for pattern in summary.patterns} == approx(
        {"issue_refund": 0.1, "search": 0.09}, abs=0.03
    )


def test_a_violation_counts_whether_or_not_its_run_was_sampled():
    undrawn = violating("cap", judge=JudgeRun("openai:judge", "not_sampled", sample_rate=0.1))

    summary = summary_of([undrawn, *(sampled(passed(), 0.1, drawn=n == 0) for n in range(9))])

    assert summary.failure_rate.value == approx(0.1)


def test_runs_for_which_no_sample_speaks_still_count():
    assert summary_of([failed(), *(sampled(passed(), 0.0, drawn=False) for _ in range(9))]).failure_rate.value == 0.1


def test_a_run_is_in_each_of_its_categories_once():
    assert list(map(categories_of, as_runs([violating("cap")]))) == [("policy_violation",)]


def test_a_category_seen_only_outside_the_sample_is_still_listed():
    undrawn = detected(category="guardrail", judge=JudgeRun("openai:judge", "not_sampled", sample_rate=0.5))
    issues = issues_of([undrawn, sampled(passed(), 0.5, drawn=True)], category="guardrail")

    assert [pattern.count for pattern in summarise(issues).patterns] == [1]


def test_no_run_is_shown_under_the_explanation_of_another():
    roaming, limit = failed(root_cause="Roaming was off."), failed(root_cause="The data ran out.")
    loops = [detected(evidence="HTTP 404"), detected(evidence="HTTP 500")]

    summary = summary_of([roaming, limit, *loops])

    [pattern] = summary.patterns
    assert (pattern.count, pattern.evidence, summary.ungrouped) == (2, None, 2)
    assert {(example.trajectory_id, example.explanation) for example in summary.ungrouped_examples} == {
        (verdict.trajectory_id, verdict.root_cause) for verdict in (roaming, limit)
    }


def test_a_trend_is_a_change_in_rate_beyond_noise():
    tools = dict.fromkeys(range(181, 201), "new") | dict.fromkeys(range(1, 21), "old") | {50: "rare", 150: "rare"}
    verdicts = [detected(tool=tools[n], start_ns=n) if n in tools else passed(start_ns=n) for n in range(1, 201)]

    patterns = summary_of(verdicts).patterns

    assert {pattern.tool: pattern.trend for pattern in patterns} == {
        "new": "rising",
        "old": "falling",
        "rare": "steady",
    }
    assert all(sum(pattern.by_period) == pattern.count for pattern in patterns)
    assert summary_of([detected()]).patterns[0].trend is None


def test_what_is_unknown_is_not_counted_as_free():
    priced = passed(efficiency=Efficiency(cost_usd=2.0))

    summary = summary_of([priced, passed(judge=JudgeRun("openai:new", calls=1, cost_usd=None))])

    assert (summary.spend.calls, summary.spend.cost_usd, summary.spend.unpriced_runs) == (2, 0.01, 1)
    assert summary.efficiency["cost_usd"].mean == 2.0
