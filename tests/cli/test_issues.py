"""`trajeval issues`, and what issues and labels change in `report`, `compare` and `calibrate`."""

import csv
import io
import json

import pytest

from otel_trajeval.judge import STEPS_LOST
from otel_trajeval.model import JudgeRun
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, save_labels
from tests.support.command import json_lines, trajeval
from tests.support.hostile import PAYLOAD
from tests.support.verdicts import detected, failed, make_lines, make_store, passed, read_runs, unchecked, violating


def as_json(*arguments):
    return json_lines(trajeval(*arguments, "--format", "json").stdout)


def label(store, **failed_by_id):
    keys = [run.entry.key for run in read_runs(store) if run.verdict.trajectory_id in failed_by_id]
    save_labels(store, [Label(name, failed_by_id[name], run=run) for name, run in keys], Settings())
    return store


def changes(*sides):
    [found] = as_json("compare", *sides)
    return {pattern["name"].split()[-1].strip("()"): pattern["change"] for pattern in found["patterns"]}


def test_the_list_has_the_documented_fields_and_writes_nothing(tmp_path):
    before = (make_store(tmp_path, violating("cap", "a"), failed(), passed()) / "verdicts.sqlite").read_bytes()

    result = trajeval("issues", "list", tmp_path, "--format", "json")

    [issue] = json_lines(result.stdout)
    assert list(issue) == ["id", "title", "state", "severity", "fix", "runs", "run_ids"]
    assert (issue["state"], issue["severity"], issue["runs"], issue["run_ids"]) == ("open", "high", 1, ["a"])
    assert "1 ungrouped failure" in result.stderr
    assert (tmp_path / "verdicts.sqlite").read_bytes() == before


def test_each_decision_is_saved_and_shown(tmp_path):
    make_store(tmp_path, violating("cap", "a", version="1.9"), detected("loop", "b"), failed("c"))
    cap, loop = (issue["id"] for issue in as_json("issues", "list", tmp_path))

    def decide(command, *arguments):
        return trajeval("issues", command, tmp_path, *arguments).stdout

    assert "is ignored" in decide("ignore", cap, "--reason", "Agreed with finance.")
    assert "Agreed with finance." in decide("show", cap)
    assert "is open" in decide("reopen", cap)
    assert "with 2 runs" in decide("move", "c", cap)
    assert f"{cap} is open, with 3 runs" in decide("merge", loop, cap)
    assert "It refunds too much" in decide("rename", loop, "It refunds too much")
    assert "is resolved" in decide("resolve", cap, "--version", "1.10")
    [shown] = as_json("issues", "show", make_store(tmp_path, violating("cap", "d", version="1.10")), loop)
    assert (shown["id"], shown["state"], shown["regressed_run_ids"]) == (cap, "regressed", ["d"])


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (("resolve", "i-00000000"), "there is no issue i-00000000"),
        (("ignore", "ID", "--reason", " "), "the reason has 0 characters"),
        (("rename", "ID", "x" * 201), "the title has 201 characters"),
        (("move", "fine", "ID"), "did not fail"),
        (("move", "nobody", "ID"), "there is no run nobody"),
        (("move", "twin", "ID"), "2 runs have the id twin"),
        (("move", "twin"), "say where the run goes"),
    ],
)
def test_a_refused_decision_says_why_and_changes_nothing(tmp_path, arguments, problem):
    make_store(tmp_path, violating("cap"), passed("fine"), failed("twin", run="1"), failed("twin", run="2"))
    [issue] = as_json("issues", "list", tmp_path)
    command, *rest = (issue["id"] if each == "ID" else each for each in arguments)

    result = trajeval("issues", command, tmp_path, *rest)

    assert (result.returncode, as_json("issues", "list", tmp_path)) == (2, [issue])
    assert problem in result.stderr


def test_trace_content_cannot_drive_the_terminal(tmp_path):
    make_store(
        tmp_path, detected(name=PAYLOAD, tool=PAYLOAD, evidence=PAYLOAD, agent=PAYLOAD), failed(root_cause=PAYLOAD)
    )
    [issue] = as_json("issues", "list", tmp_path)

    for command, *rest in (["list"], ["show", issue["id"]], ["resolve", issue["id"]]):
        result = trajeval("issues", command, tmp_path, *rest)
        assert result.returncode == 0 and "\x1b" not in result.stdout


def test_labels_override_the_judge_in_a_report_and_not_in_its_calibration(tmp_path):
    make_store(tmp_path, detected(name="a"), detected(name="b"), detected(name="c"), passed("d"))
    label(tmp_path, a=False, b=False, c=True, d=True)

    [summary], [agreement] = as_json("report", tmp_path), as_json("calibrate", tmp_path)
    rows = csv.DictReader(io.StringIO(trajeval("report", tmp_path, "--format", "csv").stdout))

    assert (summary["corrected"], summary["failure_rate"]["value"], summary["ungrouped"]) == (3, 0.5, 1)
    assert [pattern["count"] for pattern in summary["patterns"]] == [1]
    assert [(row["outcome"], row["issue_state"], row["corrected"]) for row in rows] == [
        *[("pass", "", "1")] * 2,
        ("fail", "open", "0"),
        ("fail", "ungrouped", "1"),
    ]
    assert "Corrected by labels: 3 runs" in trajeval("report", tmp_path).stdout
    assert (agreement["only_judge_fails"], agreement["only_reference_fails"]) == (2, 1)


@pytest.mark.parametrize("verdict", [violating("cap", "a"), unchecked("a"), failed("a", reason=STEPS_LOST)])
def test_no_label_or_ignore_hides_a_violation_or_a_gap_from_the_gate(tmp_path, verdict):
    base, candidate = make_store(tmp_path / "base", passed("a")), make_store(tmp_path / "candidate", verdict)
    for issue in as_json("issues", "list", candidate):
        trajeval("issues", "ignore", candidate, issue["id"], "--reason", "We accept it.")

    [found] = as_json("compare", base, label(candidate, a=False))

    assert {check["name"] for check in found["checks"] if not check["passed"]} & {"hard violations", "rules checked"}


def test_false_alarms_that_were_overturned_no_longer_fail_the_gate(tmp_path):
    names = [f"case{number}" for number in range(8)]
    base = make_store(tmp_path / "base", *(passed(name, scores={"goal": 1.0}) for name in names))
    candidate = make_store(tmp_path / "candidate", *(failed(name, scores={"goal": 0.0}) for name in names))

    assert trajeval("compare", base, candidate).returncode == 1
    assert trajeval("compare", base, label(candidate, **dict.fromkeys(names, False))).returncode == 0


def test_compare_names_the_issues_that_are_new_gone_or_back_across_two_stores(tmp_path):
    base = make_store(tmp_path / "base", violating("mended", version="1"))
    trajeval("issues", "resolve", base, as_json("issues", "list", base)[0]["id"])
    make_store(base, violating("dropped", version="2"), violating("lasting", version="2"))
    candidate = make_store(tmp_path / "candidate", *map(violating, ("mended", "lasting", "fresh")))
    sides = base, candidate, "--base-version", "2"

    assert changes(*sides) == {"mended": "back", "dropped": "gone", "fresh": "new", "lasting": None}
    assert all(f"Issues that are {word}" in trajeval("compare", *sides).stdout for word in ("back", "gone", "new"))


@pytest.mark.parametrize("after", [unchecked(rule="cap"), passed(policy_rules=())])
def test_an_issue_is_not_gone_because_its_rule_was_not_checked(tmp_path, after):
    base, candidate = make_lines(tmp_path / "a.jsonl", violating("cap")), make_lines(tmp_path / "b.jsonl", after)

    assert changes(base, candidate) == {"cap": None}


def test_inspect_shows_one_stored_run_with_its_verdict(tmp_path):
    make_store(tmp_path, failed("a", fix="Look the amount up."), passed("b"))

    shown = trajeval("inspect", tmp_path, "--trace", "a")

    assert "The amount has no source." in shown.stdout and "Look the amount up." in shown.stdout
    assert (
        json.loads(trajeval("inspect", tmp_path, "--trace", "b", "--format", "json").stdout)["verdict"]["outcome"]
        == "pass"
    )


def test_the_list_takes_a_folder_of_stores_and_does_not_pass_over_a_damaged_one(tmp_path):
    for name in "ab":
        make_store(tmp_path / name, violating("cap", name))
    make_store(tmp_path / "c").joinpath("verdicts.sqlite").write_text("damaged " * 100)

    result = trajeval("issues", "list", tmp_path, "--format", "json")

    assert (result.returncode, [issue["run_ids"] for issue in json_lines(result.stdout)]) == (2, [["a", "b"]])


@pytest.mark.parametrize("flag", ["--base-version=1", "--candidate-version=2"])
def test_one_version_of_a_store_is_compared_with_the_rest_and_never_with_itself(tmp_path, flag):
    before = [passed(version="1", case_id=case) for case in "abc"]
    make_store(tmp_path, *before, violating("cap", version="2", case_id="a"), passed(version="2", case_id="b"))

    [found] = as_json("compare", tmp_path, tmp_path, flag)

    assert (found["passed"], found["base"]["evaluated"], found["candidate"]["evaluated"]) == (False, 3, 2)


def test_an_issue_is_not_new_because_the_base_had_another_judge(tmp_path):
    base = make_lines(tmp_path / "a.jsonl", passed())
    offline_base = make_lines(tmp_path / "b.jsonl", passed(outcome="no_findings", judge=JudgeRun("offline")))
    candidate = make_lines(tmp_path / "c.jsonl", detected(judge=JudgeRun("offline")))

    assert [list(changes(side, candidate).values()) for side in (base, offline_base)] == [[None], ["new"]]
