"""What `purge` erases beyond the run itself."""

import sqlite3
import time
from contextlib import closing

import pytest

from otel_trajeval.issues import IssueEditor, NewIssue, assign, read_issues
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, save_labels
from otel_trajeval.store.verdicts import FILE
from tests.support.command import trajeval
from tests.support.verdicts import bytes_in, detected, failed, make_store, passed, purge, read_runs, violating

KEY = "k" * 20


def quoting_store(path, key):
    settings, kim = Settings(encryption_key=key), failed("kim", root_cause="It refunded Okafor.")
    lines = [f'Finding "invented_information in issue_refund": {note}' for note in ("Okafor asked.", "It is fine.")]
    lee, other = failed("lee", root_cause="It refunded Lee."), failed("other")
    make_store(path, kim, lee, other, passed("later", accepted=tuple(lines)), encryption_key=key)
    assign(path, settings, [(NewIssue("It refunded Okafor"), read_issues(path, settings).ungrouped)])
    notes = (kim, "Okafor asked."), (other, "It is fine.")
    labels = [Label(each.trajectory_id, False, note=note, run=each.fingerprints["run"]) for each, note in notes]
    save_labels(path, labels, settings)
    return lines


@pytest.mark.parametrize("key", [None, KEY])
def test_a_purged_runs_words_leave_its_issue_and_its_note_leaves_other_verdicts(tmp_path, key):
    lines = quoting_store(tmp_path, key)

    done = trajeval("purge", tmp_path, "--trace", "kim", "--set", f"encryption_key={KEY}")

    issues = read_issues(tmp_path, Settings(encryption_key=key))
    assert (done.stderr, [issue.title for issue in issues]) == ("", ["It refunded [purged]"])
    assert [run.verdict.accepted for run in issues.runs if run.verdict.accepted] == [("[purged]", lines[1])]
    assert b"Okafor" not in bytes_in(tmp_path)


def test_without_the_key_the_run_is_deleted_and_the_user_is_told_what_may_be_left(tmp_path):
    quoting_store(tmp_path, KEY)

    done = trajeval("purge", tmp_path, "--trace", "kim")

    assert "deleted 1 verdict" in done.stdout and "may quote" in done.stderr


def grouped(store, title, settings, fix=""):
    runs = read_issues(store, settings).ungrouped
    [issue_id] = set(assign(store, settings, [(NewIssue(title, fix), runs)]).values())
    return issue_id


@pytest.mark.parametrize("other", [violating("cap", "other"), detected("loop", "other")])
def test_an_issue_that_has_runs_through_a_rule_keeps_its_text(tmp_path, other):
    editor = IssueEditor(make_store(tmp_path, other, failed("kim")), Settings())
    [issue], [kim] = editor.issues, [run for run in editor.issues.runs if run.entry.key[0] == "kim"]
    editor.rename(issue.id, "Ignores the budget")
    editor.ignore(issue.id, "Finance approved it.")
    editor.move(kim, issue.id)

    purge(tmp_path, trace_ids=["kim"])

    [issue] = read_issues(tmp_path, Settings())
    assert (issue.title, issue.record.wording.reason) == ("Ignores the budget", "Finance approved it.")


@pytest.mark.parametrize(("breaking", "is_kept"), [(["kim"], False), (["kim", "lee"], True)])
def test_an_issue_with_an_accepted_rule_loses_its_text_only_with_its_last_run(tmp_path, breaking, is_kept):
    issue_id = grouped(make_store(tmp_path, failed("kim")), "Pays twice", Settings())
    IssueEditor(tmp_path, Settings()).attach_rule(issue_id, "cap")
    make_store(tmp_path, *(violating("cap", name) for name in breaking))

    purge(tmp_path, trace_ids=["kim"])

    assert (read_issues(tmp_path, Settings()).get(issue_id).title == "Pays twice") is is_kept


@pytest.mark.parametrize(("how", "key"), [("expiry", None), ("expiry", KEY), ("purge", None)])
def test_names_and_numbers_go_with_an_old_run_and_the_rest_of_a_title_stays(tmp_path, how, key):
    settings = Settings(encryption_key=key)
    make_store(tmp_path, failed("kim", root_cause="It swapped the date of order 88412 for Zofia."), encryption_key=key)
    issue_id = grouped(tmp_path, "It swapped the date", settings, fix="Zofia had order 88412 swapped.")
    IssueEditor(tmp_path, settings).resolve(issue_id)

    if how == "purge":
        purge(tmp_path, before_ns=time.time_ns())
    else:
        with closing(sqlite3.connect(tmp_path / FILE)) as database, database:
            database.execute("UPDATE verdicts SET stored_ns = 1")
        make_store(tmp_path, encryption_key=key)

    [issue] = read_issues(tmp_path, settings)
    assert (issue.title, issue.fix) == ("It swapped the date", "[purged] had order [purged] swapped.")
    assert b"Zofia" not in bytes_in(tmp_path)


def test_a_person_keeps_their_ordinary_words_and_a_model_does_not(tmp_path):
    make_store(tmp_path, failed("kim", root_cause="It told Okafor to stop."), failed("lee"))
    issue_id = grouped(tmp_path, "Rude", Settings(), fix="Never say stop.")
    IssueEditor(tmp_path, Settings()).rename(issue_id, "Does not stop for Okafor")

    purge(tmp_path, trace_ids=["kim"])

    [issue] = read_issues(tmp_path, Settings())
    assert (issue.title, issue.fix) == ("Does not stop for [purged]", "Never say [purged].")


def test_a_run_is_purged_by_the_name_that_exports_give_it_and_an_unknown_id_is_named(tmp_path):
    first, traced = failed("chat", run="one"), failed("ab" * 16, trace_id="ab" * 16)
    revised = failed("ab" * 16, trace_id="ab" * 16, run="longer", revision=2)
    make_store(tmp_path, first, passed("chat", run="two"), traced, revised)
    names = [f"chat@{first.fingerprints['run']}", f"{'AB' * 16}@{revised.fingerprints['run']}", "typo"]

    done = trajeval("purge", tmp_path, *(f"--trace={name}" for name in names))

    assert [run.verdict.outcome for run in read_runs(tmp_path)] == ["pass"]
    assert "no stored run has the id typo." in done.stderr
