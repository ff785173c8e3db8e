"""Every reader takes a run's highest revision."""

import json
from contextlib import closing
from dataclasses import replace
from itertools import permutations

import pytest

from otel_trajeval.model import Evaluation
from otel_trajeval.reports import labels_for, stored_labels
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, Store, labelled_runs, save_labels, stored_runs
from tests.support.command import json_lines, trajeval
from tests.support.paths import EXAMPLES
from tests.support.runs import run, tool
from tests.support.verdicts import failed, make_lines, make_store, passed, purge, read_runs, unchecked


def revision(make, number, *names, **fields):
    steps = (tool(name, span_id=name) for name in names)
    verdict = make("a", run=" ".join(names), trace_id="a", revision=number, start_ns=10, **fields)
    return Evaluation(run(*steps, id="a", trace_id="a", start_ns=10, end_ns=20), verdict)


# The last has the same steps as the one before, as when only an approval came late.
REVISIONS = (revision(passed, 1, "pay"), revision(unchecked, 2, "look", "pay"), revision(failed, 3, "look", "pay"))


@pytest.mark.parametrize("saved", list(permutations(REVISIONS)))
def test_the_highest_revision_wins_in_any_order(tmp_path, saved):
    highest = REVISIONS[-1]
    store = make_store(tmp_path / "store", *saved)
    lines = make_lines(tmp_path / "lines.jsonl", *(found.verdict for found in saved))
    apart = (
        make_store(tmp_path / "apart", saved[0]),
        make_lines(tmp_path / "a.jsonl", saved[1].verdict, saved[2].verdict),
    )

    for sources in ([store], [lines], apart):
        assert [found.verdict for found in read_runs(*sources)] == [highest.verdict]
    assert list(stored_runs(store, Settings())) == [(highest.trajectory, (highest.verdict,))]


def test_a_filter_does_not_bring_back_a_lower_revision(tmp_path):
    make_store(tmp_path, revision(passed, 1, "pay", agent="inner"), revision(failed, 2, "look", "pay", agent="outer"))

    assert read_runs(tmp_path, agent="inner") == []


def test_a_lower_revision_that_was_saved_late_does_not_outlive_the_higher(tmp_path):
    make_store(tmp_path, REVISIONS[2], REVISIONS[0])
    [highest] = read_runs(tmp_path)

    assert purge(tmp_path, before_ns=highest.entry.stored_ns + 1) == 2


@pytest.mark.parametrize(
    ("stored", "changes", "expected"),
    [
        ((), {}, 1),
        (REVISIONS, {}, 3),
        ([revision(passed, 2, "pay")], {}, 3),
        (REVISIONS[:1], {}, 2),
        (REVISIONS[:1], {"start_ns": 30, "end_ns": 40}, 1),
        (REVISIONS[:1], {"steps_lost": True}, 1),
        ([revision(passed, 1, "pay", version="1.4")], {"version": "1.5"}, 1),
    ],
    ids=["new", "judged again", "whole after a revision", "whole after a part", "reused id", "a part", "other version"],
)
def test_a_run_that_is_diagnosed_gets_the_revision_that_readers_take(tmp_path, stored, changes, expected):
    whole = REVISIONS[-1]
    with closing(Store(Settings(store=make_store(tmp_path, *stored)))) as store:
        trajectory = replace(whole.trajectory, **changes)
        assert store.revision_for(trajectory, run=whole.verdict.fingerprints["run"]) == expected


def test_diagnosing_the_whole_trace_or_judging_it_again_becomes_what_readers_see(tmp_path):
    trace, policy = EXAMPLES / "refund_agent" / "trace.jsonl", EXAMPLES / "policies" / "refund.yaml"
    [name] = [
        verdict["trajectory_id"] for verdict in json_lines(trajeval("diagnose", trace, "--format", "json").stdout)
    ]
    make_store(tmp_path, *(passed(name, trace_id=name, run=f"part {n}", revision=n) for n in (2, 1)))

    trajeval("diagnose", trace, "--store", tmp_path, check=True)
    [whole] = read_runs(tmp_path)
    trajeval("diagnose", tmp_path, "--store", tmp_path, "--policy", policy, check=True)
    [again] = read_runs(tmp_path)

    assert (whole.verdict.outcome, whole.verdict.revision, whole.verdict.violations) == ("fail", 3, ())
    assert again.verdict.revision == 3 and again.verdict.violations


def test_a_label_follows_its_run_and_its_step_into_a_revision(tmp_path):
    first, last, settings = REVISIONS[0], REVISIONS[2], Settings()
    label = Label("a", True, (1,), run=first.verdict.fingerprints["run"])
    store = make_store(tmp_path / "store", first)
    save_labels(store, [label], settings)
    (tmp_path / "old.csv").write_text(f"run,label,steps\na@{label.run},fail,1\n")
    runs = read_runs(make_store(store, last))

    moved = replace(label, step_ids=(2,), run=last.verdict.fingerprints["run"])
    assert list(stored_labels(runs, [store], settings).values()) == [moved]
    assert labels_for(runs, tmp_path / "old.csv", settings) == [moved]
    assert json.loads(trajeval("calibrate", store, "--format", "json").stdout)["both_fail"] == 1
    assert list(labelled_runs([store], settings)) == [(first.trajectory, label)]

    save_labels(store, [moved], settings)
    assert list(labelled_runs([store], settings)) == [(last.trajectory, moved)]


def test_a_label_names_no_step_that_the_revision_lacks(tmp_path):
    make_store(tmp_path, REVISIONS[0], revision(failed, 2, "late"))
    save_labels(tmp_path, [Label("a", True, (1,), run=REVISIONS[0].verdict.fingerprints["run"])], Settings())

    [label] = stored_labels(read_runs(tmp_path), [tmp_path], Settings()).values()
    assert (label.failed, label.step_ids) == (True, ())
