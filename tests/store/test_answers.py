"""A run that is judged again without a model's answer."""

from dataclasses import replace

import pytest

from otel_trajeval.issues import IssueEditor, NewIssue, assign, read_issues
from otel_trajeval.model import FailureStep, JudgeRun, Unchecked, Violation
from otel_trajeval.settings import Settings
from tests.support.verdicts import MODEL, detected, failed, make_store, passed, read_runs, unevaluated, violating

OFFLINE = {"judge": JudgeRun(), "evaluation": "second"}
NEW_PROFILE = {**passed("a").fingerprints, "rules": "new", "evaluation": "second"}
NO_ANSWERS = [
    unevaluated("a"),
    unevaluated("a", evaluation="second"),
    passed("a", outcome="no_findings", **OFFLINE),
    passed("a", outcome="no_findings", evaluation="second", judge=replace(MODEL, status="not_sampled")),
    passed("a", outcome="not_evaluated", evaluation="second", needed_steps=(3,)),
]


def breaking(step):
    blamed = FailureStep(step, "policy_violation", "Too much.", "", "policy", rule="cap", role="root_cause")
    return passed("a", outcome="fail", violations=(Violation("cap", (step,)),), failure_steps=(blamed,), **OFFLINE)


def chosen(store, *verdicts, **wanted):
    [run] = read_runs(make_store(store, *verdicts), **wanted)
    return run.verdict


@pytest.mark.parametrize("again", NO_ANSWERS)
def test_a_regressed_issue_stays_regressed_until_a_model_passes_its_run(tmp_path, again):
    settings = Settings()
    runs = read_issues(make_store(tmp_path, failed("a", version="2")), settings).ungrouped
    [issue_id] = assign(tmp_path, settings, [(NewIssue("It invents amounts"), runs)]).values()
    IssueEditor(tmp_path, settings).resolve(issue_id, "2")

    issue = read_issues(make_store(tmp_path, again, again), settings).get(issue_id)

    assert (issue.state, len(issue.runs)) == ("regressed", 1)
    assert not read_issues(make_store(tmp_path, passed("a", version="2")), settings).get(issue_id).runs


@pytest.mark.parametrize(
    ("step", "blamed"), [(9, ["judge", "policy"]), (7, ["policy"]), (3, ["policy", "judge"])], ids=str
)
def test_a_new_violation_shows_beside_what_the_model_found(tmp_path, step, blamed):
    verdict = chosen(tmp_path, failed("a"), breaking(step))

    assert ([each.source for each in verdict.failure_steps], len(verdict.violations)) == (blamed, 1)
    assert [each.role == "root_cause" for each in verdict.failure_steps] == [True, False][: len(blamed)]
    assert verdict.root_cause == verdict.failure_steps[0].explanation


@pytest.mark.parametrize(
    ("first", "again", "outcome"),
    [
        (passed("a"), unevaluated("a", evaluation="second"), "pass"),
        (passed("a"), breaking(7), "fail"),
        (passed("a"), unevaluated("a", unchecked=(Unchecked("cap", "no total"),)), "not_evaluated"),
        (passed("a"), detected("loop", "a", **OFFLINE), "pass"),
        (passed("a"), replace(detected("loop", "a", **OFFLINE), fingerprints=NEW_PROFILE), "fail"),
        (replace(breaking(7), judge=MODEL), passed("a", outcome="no_findings", judge=JudgeRun()), "no_findings"),
    ],
)
def test_the_newest_checks_decide_with_the_models_answer(tmp_path, first, again, outcome):
    assert chosen(tmp_path, first, again).outcome == outcome


def test_a_filter_on_the_judge_joins_only_what_it_admits(tmp_path):
    first, again = violating("old", "a"), breaking(9)
    make_store(tmp_path, first, again)

    assert [each.rule for each in chosen(tmp_path).violations] == ["cap"]
    assert (chosen(tmp_path, judge=MODEL.name), chosen(tmp_path, judge="offline")) == (first, again)
    assert chosen(tmp_path, other_than="first") == again
