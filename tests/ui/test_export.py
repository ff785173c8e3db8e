import re

from otel_trajeval.model import Evaluation
from otel_trajeval.ui import export
from tests.support.command import trajeval
from tests.support.hostile import hostile_evaluation
from tests.support.page_api import exported, unpacked
from tests.support.runs import llm, run, tool, user
from tests.support.verdicts import failed, make_lines, make_store, passed, violating

LONG = "word " * 1000


def page_of(path, *flags):
    file = path.parent / "report.html"
    result = trajeval("report", path, "--html", file, *flags)
    assert result.returncode == 0, result.stderr
    return file.read_text(encoding="utf-8")


def runs_in(data):
    return {shown["row"]["id"]: shown for chunk in data["chunks"] for shown in unpacked(chunk).values()}


def long_store(tmp_path):
    trajectory = run(user(LONG), tool("read", result=LONG), tool("write", result=LONG), llm(f"Done. {LONG}"))
    return make_store(tmp_path / "store", Evaluation(trajectory, failed("long", step=3)))


def test_the_file_needs_nothing_else_and_trace_content_cannot_leave_its_element(tmp_path):
    page, plain = (
        page_of(make_store(tmp_path / name, verdict))
        for name, verdict in (("hostile", hostile_evaluation()), ("plain", passed()))
    )

    assert page.count("<") == plain.count("<") and "\x1b" not in page
    assert not re.search(r'(src|href)="(static|http)', page)
    assert "default-src 'none'; script-src 'sha256-" in page


def test_steps_are_whole_while_there_is_room(tmp_path):
    data = exported(page_of(long_store(tmp_path)))

    assert runs_in(data)["long"]["trajectory"]["steps"][1]["output"] == LONG
    assert data["state"]["notice"] is None


def test_what_must_be_cut_is_counted_and_is_never_the_blamed_step_or_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_WHOLE_CHARS", 1000)

    data = exported(page_of(long_store(tmp_path)))

    shown = runs_in(data)["long"]
    _, read, blamed, answer = steps = shown["trajectory"]["steps"]
    assert [step["cut"] for step in steps] == [4400, 4400, 0, 0]
    assert read["output"].endswith("[4,400 characters left out]")
    assert (blamed["output"], answer["output"]) == (LONG, f"Done. {LONG}")
    assert "8,800 characters" in shown["omitted"] and "trajeval ui" in shown["omitted"]
    assert "cuts the long steps of 1 run" in data["state"]["notice"]


def test_a_large_export_keeps_examples_of_a_rare_issue_and_counts_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_DETAILED_RUNS", 5)
    monkeypatch.setattr(export, "EXAMPLE_RUNS", 3)
    common = [violating("cap", start_ns=10**18) for _ in range(8)]

    data = exported(page_of(make_store(tmp_path / "store", passed(), *common, violating("consent", "rare"))))

    assert len(runs_in(data)) == 3 and "rare" in runs_in(data)
    assert len(unpacked(data["rows"])) == 10
    assert "7 runs without the steps" in data["state"]["notice"]


def test_runs_that_the_filter_leaves_out_are_not_in_the_file(tmp_path):
    store = make_store(tmp_path / "store", failed("in", version="2", case_id="a"), passed("out", case_id="a"))

    data = exported(page_of(store, "--version", "2"))

    assert [row["id"] for row in unpacked(data["rows"])] == list(runs_in(data)) == ["in"]
    assert runs_in(data)["in"]["passing"] is None


def test_verdict_lines_are_exported_with_a_word_on_their_missing_steps_and_links(tmp_path):
    lines, file = make_lines(tmp_path / "verdicts.jsonl", violating("cap", "line")), tmp_path / "report.html"

    result = trajeval("report", lines, "--html", file, "--trace-url", "http://localhost:6006")

    assert "--store" in runs_in(exported(file.read_text(encoding="utf-8")))["line"]["omitted"]
    assert "as Jaeger needs" in result.stderr and "no run has a trace id" in result.stderr
