from dataclasses import replace

from otel_trajeval.reports.calibration import calibrate
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, read_labels, save_labels
from tests.support.command import trajeval
from tests.support.verdicts import MODEL, as_runs, failed, make_store, passed, sampled, unevaluated


def test_a_judge_is_measured_on_outcomes_steps_and_categories():
    runs = as_runs([failed("same"), failed("near"), failed("alarm"), passed("missed"), passed("fine")])
    labels = [
        Label("same", True, (7,), "invented_information"),
        Label("near", True, (6,), "misread_output"),
        Label("alarm", False),
        Label("missed", True),
        Label("fine", False),
    ]

    result = calibrate(runs, labels)

    assert (result.both_fail, result.only_judge_fails, result.only_reference_fails, result.both_pass) == (2, 1, 1, 1)
    assert (result.outcome.agreed, result.kappa) == (3, 1 / 6)
    assert (result.root_step.agreed, result.root_step_within_1.agreed, result.category.agreed) == (1, 2, 1)
    assert [(found.about, found.judge.trajectory_id) for found in result.disagreements] == [
        ("outcome", "alarm"),
        ("outcome", "missed"),
        ("step", "near"),
    ]


def test_a_judge_is_not_scored_on_runs_that_it_did_not_answer():
    fallback = failed("c", judge=replace(MODEL, status="api_error"))
    runs = as_runs([unevaluated("a"), sampled(passed("b"), 0.1, drawn=False), fallback])

    result = calibrate(runs, [Label(name, True) for name in "abc"])

    assert (result.runs, result.not_evaluated, result.kappa) == (0, 3, None)


def test_a_label_never_goes_to_another_run_with_the_same_id():
    second = failed("chat", run="two")
    runs = as_runs([passed("chat", run="one"), second])

    result = calibrate(runs, [Label("chat", True), Label("chat", True, run=second.fingerprints["run"])])

    assert (result.both_fail, result.runs, result.unmatched) == (1, 1, 1)


def test_an_older_export_never_silently_replaces_a_newer_label(tmp_path):
    a, b = failed("a"), failed("b")
    store, sheet = make_store(tmp_path / "store", a, b), tmp_path / "labels.csv"
    save_labels(store, [Label("a", False, note="=first\x1b\r\nlook ", run=a.fingerprints["run"])], Settings())
    trajeval("label", store, "--all", "--export", sheet, check=True)
    newer = Label("a", True, (7,), note="Checked.", run=a.fingerprints["run"])
    save_labels(store, [newer], Settings())
    text = sheet.read_text("utf-8").replace(f'{b.fingerprints["run"]}",""', f'{b.fingerprints["run"]}","pass"')

    for _ in range(2):
        sheet.write_text(text, "utf-8")
        assert "Kept 1 label" in trajeval("label", store, "--import", sheet, check=True).stdout
    sheet.write_text(text.replace("first", "second"), "utf-8")
    assert "labelled since" in trajeval("label", store, "--import", sheet).stderr

    assert read_labels(store, Settings()) == [newer, Label("b", False, run=b.fingerprints["run"])]


def test_an_import_skips_the_rows_that_a_filter_leaves_out(tmp_path):
    store = make_store(tmp_path / "store", failed("a", version="1"), failed("b", version="2"))
    (sheet := tmp_path / "labels.csv").write_text("run,label\na,pass\nb,pass\n")

    assert "Skipped 1 row" in trajeval("label", store, "--import", sheet, "--version=1", check=True).stdout
    assert [label.trajectory_id for label in read_labels(store, Settings())] == ["a"]
