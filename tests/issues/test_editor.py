"""What is decided about issues, in a real store."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from otel_trajeval.errors import InputError
from otel_trajeval.issues import IssueEditor, NewIssue, assign, read_issues
from otel_trajeval.model import Violation
from otel_trajeval.settings import Settings
from otel_trajeval.store import Filter
from otel_trajeval.store.verdicts import FILE
from tests.support.verdicts import bytes_in, detected, failed, make_store, passed, purge, violating

SETTINGS = Settings()
TITLE = "It refunds the lamp of Ms Okafor twice"
LONG_AGO = 10**18


def group(store, title, *run_ids, settings=SETTINGS):
    """Put runs in an issue as a model's grouping does, and return its id."""
    runs = [run for run in read_issues(store, settings).ungrouped if run.verdict.trajectory_id in run_ids]
    [issue_id] = set(assign(store, settings, [(NewIssue(title, "Check first."), runs)]).values())
    return issue_id


def editor(store):
    return IssueEditor(store, SETTINGS)


def held(store):
    return {issue.id: issue.to_dict()["run_ids"] for issue in read_issues(store, SETTINGS)}


def only(store):
    [issue] = read_issues(store, SETTINGS)
    return issue


def run_named(store, name):
    return next(run for run in read_issues(store, SETTINGS).runs if run.verdict.trajectory_id == name)


def expire_all(store):
    with closing(sqlite3.connect(store / FILE)) as database, database:
        database.execute("UPDATE verdicts SET stored_ns = 1")
    make_store(store)


def test_an_issue_has_the_worst_severity_of_its_runs(tmp_path):
    group(make_store(tmp_path, failed("a", severity="low"), failed("b", severity="high")), TITLE, "a", "b")

    assert (only(tmp_path).severity, only(tmp_path).fix) == ("high", "Check first.")


def test_a_run_stays_in_its_issue_through_a_revision_and_the_same_judgement_in_other_words(tmp_path):
    issue_id = group(make_store(tmp_path, failed("a", trace_id="ab" * 16), failed("b")), TITLE, "a", "b")

    make_store(tmp_path, failed("a", run="longer", revision=2), failed("b", evaluation="second", root_cause="Made up."))

    assert held(tmp_path) == {issue_id: ["a", "b"]}


def test_a_run_that_is_judged_to_have_another_cause_is_grouped_again(tmp_path):
    first = group(make_store(tmp_path, failed("a"), failed("b")), TITLE, "a", "b")

    make_store(tmp_path, failed("b", evaluation="second", step=3))

    assert held(tmp_path) == {first: ["a"]}
    second = group(tmp_path, "It skips the lookup", "b")
    assert held(tmp_path) == {first: ["a"], second: ["b"]}


def test_one_group_of_two_agents_makes_two_issues(tmp_path):
    issues = read_issues(make_store(tmp_path, failed(agent="sales"), failed(agent="support")), SETTINGS)

    assign(tmp_path, SETTINGS, [(NewIssue(TITLE), issues.ungrouped)])

    with pytest.raises(InputError, match="different agents"):
        editor(tmp_path).merge(*held(tmp_path))


def test_a_slow_grouping_overwrites_neither_a_person_nor_a_purge_and_makes_no_duplicate(tmp_path):
    read = read_issues(make_store(tmp_path, failed("a"), failed("b"), failed("c")), SETTINGS).ungrouped
    theirs = editor(tmp_path).move(read[0], NewIssue("A person's title"))
    purge(tmp_path, trace_ids=["b"])

    assert assign(tmp_path, SETTINGS, [(NewIssue(TITLE), read[:2])]) == {}
    assert assign(tmp_path, SETTINGS, [(NewIssue(TITLE), read)], known=()) == {}
    assert held(tmp_path) == {theirs: ["a"]}


def test_only_a_run_that_began_after_the_resolution_regresses(tmp_path):
    issue_id = only(make_store(tmp_path, violating("cap", start_ns=LONG_AGO), violating("cap", start_ns=2**62))).id
    editor(tmp_path).resolve(issue_id)

    assert only(make_store(tmp_path, violating("cap", start_ns=LONG_AGO))).state == "resolved"
    issue = only(make_store(tmp_path, violating("cap", "new", start_ns=time.time_ns())))
    assert (issue.state, [run.verdict.trajectory_id for run in issue.regressions]) == ("regressed", ["new"])
    assert read_issues(tmp_path, SETTINGS, Filter(until_ns=LONG_AGO + 1)).get(issue_id).state == "regressed"
    editor(tmp_path).resolve(issue_id)
    assert only(tmp_path).state == "resolved"


def test_a_run_with_no_time_regresses_when_it_is_new_and_not_when_it_is_judged_again(tmp_path):
    editor(make_store(tmp_path, violating("cap", "old"))).resolve(only(tmp_path).id)

    make_store(tmp_path, violating("cap", "old"), violating("cap", "old", evaluation="second"))

    assert only(tmp_path).state == "resolved"
    assert only(make_store(tmp_path, violating("cap", "new"))).state == "regressed"


@pytest.mark.parametrize(
    ("old", "fixed", "later"),
    [
        ("1.9", "1.10", "1.10"),
        ("1.9", "1.10", "1.11"),
        ("ffa9c1d", "3fa9c1d", "3fa9c1d"),
        ("ffa9c1d", "3fa9c1d", "0b1c2d3"),
    ],
)
def test_as_of_a_version_the_old_one_may_go_on_failing(tmp_path, old, fixed, later):
    editor(make_store(tmp_path, violating("cap", version=old))).resolve(only(tmp_path).id, fixed)

    assert only(make_store(tmp_path, violating("cap", version=old))).state == "resolved"
    assert only(make_store(tmp_path, violating("cap", version=later))).state == "regressed"


def test_a_hash_that_first_ran_after_the_fix_is_later_than_it(tmp_path):
    runs = [violating("cap", version="ffa9c1d"), passed(version="3fa9c1d"), violating("cap", "c", version="0b1c2d3")]

    editor(make_store(tmp_path, *runs)).resolve(only(tmp_path).id, "3fa9c1d")

    assert [run.verdict.trajectory_id for run in only(tmp_path).regressions] == ["c"]


@pytest.mark.parametrize("stored_first", [1, 2])
def test_a_hash_is_ordered_by_when_it_ran_and_not_by_when_it_was_imported(tmp_path, stored_first):
    runs = [
        violating("cap", version="ffa9c1d", start_ns=LONG_AGO),
        passed(version="8812345", start_ns=LONG_AGO + 2),
        violating("cap", "before", version="9912345", start_ns=LONG_AGO + 1),
        violating("cap", "still before", version="9912345", start_ns=LONG_AGO + 3),
        violating("cap", "after", version="0b1c2d3", start_ns=LONG_AGO + 3),
    ]
    editor(make_store(tmp_path, *runs[:stored_first])).resolve(only(tmp_path).id, "8812345")

    issue = only(make_store(tmp_path, *runs[stored_first:]))

    assert [run.verdict.trajectory_id for run in issue.regressions] == ["after"]


def test_a_version_that_lost_its_dot_is_refused(tmp_path):
    issue_id = only(make_store(tmp_path, violating("cap", version="1.0"))).id

    with pytest.raises(InputError, match=r"written like 1\.0"):
        editor(tmp_path).resolve(issue_id, "11")
    editor(tmp_path).resolve(issue_id, "11.0")


def test_an_ignored_issue_stays_ignored_until_it_is_reopened(tmp_path):
    editor(make_store(tmp_path, detected())).ignore(only(tmp_path).id, "It polls a job.")

    issue = only(make_store(tmp_path, detected()))
    assert (issue.state, issue.record.wording.reason) == ("ignored", "It polls a job.")
    editor(tmp_path).reopen(issue.id)
    assert (only(tmp_path).state, only(tmp_path).record.wording.reason) == ("open", "")


def test_a_merged_id_leads_to_the_issue_that_took_its_runs_past_and_future(tmp_path):
    rule = only(make_store(tmp_path, violating("cap", "a"), failed("b"), failed("c"))).id
    second, third = group(tmp_path, TITLE, "b"), group(tmp_path, "Another", "c")
    stale = editor(tmp_path)

    editor(tmp_path).merge(rule, second)
    editor(tmp_path).merge(second, third)
    stale.rename(rule, "One cause")

    assert held(make_store(tmp_path, violating("cap", "d"))) == {third: ["a", "b", "c", "d"]}
    assert read_issues(tmp_path, SETTINGS).get(rule).title == "One cause"
    with pytest.raises(InputError, match="the same issue"):
        stale.merge(third, rule)


def test_breaking_an_attached_rule_makes_a_models_issue_regress(tmp_path):
    issue_id = group(make_store(tmp_path, failed("a")), TITLE, "a")
    editor(tmp_path).attach_rule(issue_id, "cap")
    editor(tmp_path).resolve(issue_id)

    issue = only(make_store(tmp_path, violating("cap")))

    assert (issue.id, issue.state) == (issue_id, "regressed")


def test_a_moved_run_leaves_one_issue_and_stays_in_that_of_its_other_rule(tmp_path):
    both = failed("a", violations=(Violation("cap", (7,)), Violation("consent", (9,))))
    make_store(tmp_path, both, violating("cap", "b"), detected("loop", "c"))
    ids = {issue.record.rule: issue.id for issue in read_issues(tmp_path, SETTINGS)}
    before = held(tmp_path)

    editor(tmp_path).move(run_named(tmp_path, "a"), ids["loop"])

    assert held(tmp_path) == {ids["cap"]: ["b"], ids["consent"]: ["a"], ids["loop"]: ["a", "c"]}
    editor(tmp_path).move(run_named(tmp_path, "a"), ids["cap"])
    assert held(tmp_path) == before


def test_writers_that_decide_at_once_lose_nothing(tmp_path):
    stale = editor(make_store(tmp_path, *(violating(f"rule{number}") for number in range(6))))
    changes = [(change, issue.id) for issue in stale.issues for change in (stale.rename, stale.ignore)]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda each: each[0](each[1], "Decided"), changes))

    assert [(issue.title, issue.state) for issue in read_issues(tmp_path, SETTINGS)] == [("Decided", "ignored")] * 6


def test_an_open_issue_expires_with_its_runs_and_a_resolved_one_can_still_regress(tmp_path):
    resolved = group(make_store(tmp_path, failed("a"), failed("b")), "It skips the lookup", "a")
    group(tmp_path, TITLE, "b")
    editor(tmp_path).resolve(resolved)

    expire_all(tmp_path)

    issues = read_issues(tmp_path, SETTINGS)
    assert (held(tmp_path), issues.decisions.placements) == ({resolved: []}, {})
    assert b"Okafor" not in bytes_in(tmp_path)
    assign(tmp_path, SETTINGS, [(issues.get(resolved), read_issues(make_store(tmp_path, failed()), SETTINGS).runs)])
    assert (only(tmp_path).title, only(tmp_path).state) == ("It skips the lookup", "regressed")


@pytest.mark.parametrize("decided", [False, True])
def test_purging_an_issues_runs_erases_their_ids_and_its_wording(tmp_path, decided):
    issue_id = group(
        make_store(tmp_path, failed("run-of-kim"), failed("run-of-lee")), TITLE, "run-of-kim", "run-of-lee"
    )
    if decided:
        editor(tmp_path).ignore(issue_id, "Ms Okafor asked for it.")

    purge(tmp_path, trace_ids=["run-of-kim"])

    assert b"run-of-kim" not in bytes_in(tmp_path)
    assert (only(tmp_path).title, held(tmp_path)) == (TITLE, {issue_id: ["run-of-lee"]})
    purge(tmp_path, trace_ids=["run-of-lee"])
    assert b"run-of-" not in bytes_in(tmp_path) and b"Okafor" not in bytes_in(tmp_path)
    assert list(held(tmp_path)) == [issue_id] * decided


def test_a_reader_from_before_a_purge_cannot_bring_a_title_back(tmp_path):
    issue_id = group(make_store(tmp_path, failed("a")), TITLE, "a")
    stale = editor(tmp_path)
    purge(tmp_path, trace_ids=["a"])

    with pytest.raises(InputError, match="deleted with its runs"):
        stale.resolve(issue_id)


def test_a_key_seals_all_that_is_decided_and_nothing_is_written_without_it(tmp_path):
    settings = Settings(encryption_key="a key")
    issue_id = group(
        make_store(tmp_path, failed("a", agent="Okafor"), encryption_key="a key"), TITLE, "a", settings=settings
    )
    IssueEditor(tmp_path, settings).ignore(issue_id, "Ms Okafor asked for it.")

    with pytest.raises(InputError, match="encrypted"):
        IssueEditor(tmp_path, SETTINGS, read_issues(tmp_path, settings)).rename(issue_id, "Okafor")
    assert b"Okafor" not in bytes_in(tmp_path)
