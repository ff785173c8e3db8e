"""Which runs are in which issue, with no store."""

from dataclasses import replace
from pathlib import Path

from otel_trajeval.issues import Decisions, find_issues
from otel_trajeval.model import Violation
from otel_trajeval.store import Entry, Filter, Label, select
from tests.support.verdicts import detected, failed, issues_of, passed, violating


def run_ids(issues):
    return [issue.to_dict()["run_ids"] for issue in issues]


def labelled(verdict, **label):
    entry = Entry(verdict, 0, Path())
    return find_issues(select([entry], Filter(), {entry.key: Label(verdict.trajectory_id, **label)}), Decisions())


def test_violations_and_findings_group_by_rule_and_a_models_failures_wait():
    issues = issues_of(
        [
            violating("cap", "a", evidence="one"),
            violating("cap", "b", evidence="another"),
            detected("loop", "c"),
            detected("loop", "d", tool="search"),
            failed("e"),
            passed(),
        ]
    )

    assert run_ids(issues) == [["a", "b"], ["c"], ["d"]]
    assert [run.verdict.trajectory_id for run in issues.ungrouped] == ["e"]


def test_an_issue_belongs_to_one_agent_and_has_the_same_id_everywhere():
    owners = [{"agent": "sales"}, {"agent": "support"}, {"agent": "sales", "service": "shop"}]

    first, second = (issues_of(violating("cap", version=version, **owner) for owner in owners) for version in "12")

    assert len(first.by_id) == 3
    assert first.by_id.keys() == second.by_id.keys()


def test_a_run_that_breaks_two_rules_is_in_both_issues_with_what_it_shows_of_each():
    both = [Violation("cap", (7,), "Too much."), Violation("consent", (9,), "Not asked."), Violation("cap", (11,))]

    issues = issues_of([replace(violating("cap"), violations=tuple(both))])

    assert {issue.record.rule: [issue.diagnosis(run).explanation for run in issue.runs] for issue in issues} == {
        "cap": ["Too much."],
        "consent": ["Not asked."],
    }


def test_a_violation_does_not_hide_an_earlier_cause_that_the_model_found():
    issues = issues_of([violating("cap", "a", step=3, fix="Read the order first.")])

    assert (run_ids(issues), len(issues.ungrouped)) == ([["a"]], 1)
    assert all("Read the order" not in issue.fix for issue in issues)


def test_a_pass_label_takes_a_run_out_of_its_issue():
    issues = labelled(violating("cap"), failed=False)

    [run] = issues.runs
    assert (run_ids(issues), run.corrected, run.verdict.outcome, run.entry.verdict.outcome) == (
        [],
        True,
        "pass",
        "fail",
    )


def test_a_fail_label_puts_a_passed_run_in_with_the_persons_words():
    [run] = labelled(passed(), failed=True, category="misread_output", note="It misread the total.").ungrouped

    assert (run.category, run.verdict.root_cause) == ("misread_output", "It misread the total.")


def test_a_label_that_blames_another_step_takes_the_run_from_the_detectors_issue():
    moved, agreed = (labelled(detected("loop", "a"), failed=True, step_ids=(step,)) for step in (3, 7))

    assert (run_ids(moved), len(moved.ungrouped)) == ([], 1)
    assert (run_ids(agreed), agreed.runs[0].corrected) == ([["a"]], False)
