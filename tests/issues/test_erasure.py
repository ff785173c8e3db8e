"""What `purge` erases beyond the run itself."""

import pytest

from otel_trajeval.issues import NewIssue, assign, read_issues
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, save_labels
from tests.support.command import trajeval
from tests.support.verdicts import bytes_in, failed, make_store, passed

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
