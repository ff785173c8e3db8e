"""report, compare, label, calibrate and purge, as commands."""

import csv
import io
import json
import stat
from contextlib import closing
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.model import APPROVAL, Evaluation, Record
from otel_trajeval.settings import Settings
from otel_trajeval.store import ConversationLog, Label, read_labels, save_labels, state_dir
from otel_trajeval.store.replies import ReplyCache
from tests.support.command import json_lines, trajeval
from tests.support.hostile import PAYLOAD, hostile_evaluation
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import EXAMPLES
from tests.support.regression import judged_version
from tests.support.runs import refund_run, run, tool
from tests.support.verdicts import bytes_in, failed, make_lines, make_store, passed, read_runs

TRACE = EXAMPLES / "refund_agent" / "trace.jsonl"
REVIEW = {"review_reasons": ("It wrote after the failure.",)}


def test_the_worked_example_finds_names_and_gates_its_regression(tmp_path):
    base, candidate = judged_version(tmp_path, "1.4"), judged_version(tmp_path, "1.5")

    result = trajeval("compare", base, candidate, "--format", "json", "--junit", tmp_path / "gate.xml")

    found = json.loads(result.stdout)
    assert result.returncode == 1
    assert (
        found["patterns"][0]["name"]
        == "A call is made though its condition is false (issue_refund.conditions.within_paid)"
    )
    assert found["patterns"][0]["change"] == "new"
    assert found["violations"][-1]["new_cases"] == [f"refund-{case:02}" for case in range(3, 40, 4)]
    failures = ElementTree.parse(tmp_path / "gate.xml").findall(".//testcase[failure]")
    assert [test.get("name") for test in failures] == ["hard violations", "failure rate"]


def test_a_stored_run_is_resumed_judged_again_and_counted_once(tmp_path):
    store = tmp_path / "store"
    trajeval("diagnose", TRACE, "--store", store, "--policy", EXAMPLES / "policies" / "refund.yaml", check=True)
    with ModelServer(judgement()) as model:
        for _ in range(2):
            judge = ("--judge", "openai:m", "--judge-url", model.openai_url, "--set", "judge_cache=false")
            trajeval("diagnose", store, "--store", store, *judge, check=True)

    assert len(model.requests) == 1
    [summary] = json_lines(trajeval("report", store, "--format", "json").stdout)
    assert (summary["runs"], summary["judges"]) == (1, {"openai:m": 1})
    [agreement] = json_lines(trajeval("calibrate", store, "--against", "offline", "--format", "json").stdout)
    assert (agreement["judges"], agreement["both_fail"]) == (["openai:m"], 1)


@pytest.mark.parametrize("target", ["store", "another"])
def test_a_violation_that_redaction_hides_stands_when_its_run_is_judged_again(tmp_path, target):
    policy, chat, store = tmp_path / "policy.yaml", tmp_path / "chat.json", tmp_path / "store"
    policy.write_text("tools: {send_mail: {arguments: {to: {pattern: '@example[.]com$'}}}}")
    call = {"id": "1", "type": "function", "function": {"name": "send_mail", "arguments": '{"to": "eve@example.org"}'}}
    messages = [
        {"role": "user", "content": "Mail the invoice to eve@example.org."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sent"},
        {"role": "assistant", "content": "It is sent."},
    ]
    chat.write_text(json.dumps(messages))
    trajeval("diagnose", chat, "--store", store, "--policy", policy, "--set", "redact=[email]", check=True)
    assert b"eve@" not in bytes_in(store)

    trajeval("diagnose", store, "--store", store, check=True)
    assert read_runs(store)[0].verdict.violations
    trajeval("diagnose", store, "--store", tmp_path / target, "--policy", policy, check=True)

    [again] = read_runs(tmp_path / target)
    assert (again.failed, [found.rule for found in again.verdict.violations]) == (True, ["send_mail.arguments.to"])


def test_going_back_to_a_judge_brings_its_verdict_back_unpaid(tmp_path):
    with ModelServer(judgement()) as model:
        judge = {"judge": "openai:m", "judge_url": model.openai_url, "judge_cache": False}
        for settings in (judge, {}, judge):
            with RunEvaluator(Settings(store=tmp_path, **settings)) as evaluator:
                evaluator.evaluate(refund_run())

    assert len(model.requests) == 1
    assert [run.verdict.judge.name for run in read_runs(tmp_path)] == ["openai:m"]


def test_a_label_follows_its_run_into_another_store(tmp_path):
    first = failed("a", version="1")
    make_store(tmp_path / "old", first, failed("b", version="2"))
    given = [Label(run.verdict.trajectory_id, True, run=run.entry.key[1]) for run in read_runs(tmp_path / "old")]
    save_labels(tmp_path / "old", given, Settings())
    make_store(tmp_path / "new", passed("a", evaluation="second", version="1"))

    found = json.loads(trajeval("calibrate", tmp_path, "--version=1", "--format=json").stdout)

    assert (found["runs"], found["only_reference_fails"], found["unmatched"]) == (1, 1, 0)


def test_no_output_says_that_the_gate_passed_on_a_side_that_was_half_read(tmp_path):
    base, candidate = make_lines(tmp_path / "base", passed()), make_lines(tmp_path / "candidate", passed())
    candidate.write_text(candidate.read_text() + '{"trajectory_id": "cut')

    result = trajeval("compare", base, candidate, "--junit", tmp_path / "gate.xml")

    assert (result.returncode, result.stdout.splitlines()[0]) == (2, "The gate failed")
    assert ElementTree.parse(tmp_path / "gate.xml").getroot().get("failures") == "1"


def test_a_report_covers_what_it_can_read_and_exits_2(tmp_path):
    piped = make_lines(tmp_path / "lines", failed(), passed()).read_text()

    result = trajeval("report", "-", tmp_path / "absent", input=piped)

    assert result.returncode == 2
    assert "Failure rate: 50%" in result.stdout
    assert result.stderr == f"trajeval: {tmp_path / 'absent'}: No such file or directory. Check the path.\n"


def test_two_versions_in_one_store_are_compared_and_an_empty_side_never_passes(tmp_path):
    make_store(tmp_path, passed(version="1"), passed(version="2"))

    assert trajeval("compare", tmp_path, tmp_path, "--base-version=1", "--candidate-version=2").returncode == 0
    assert trajeval("compare", tmp_path, tmp_path, "--base-version=1", "--candidate-version=3").returncode == 2


def test_the_walk_keeps_each_label_as_it_is_given(tmp_path):
    make_store(tmp_path, passed("unmarked"), *(failed(name, **REVIEW) for name in "abcde"))
    typed = ["a", "", "f", "99", "3 5", "misread", "misread output", "my note", "s", "p", ""]

    result = trajeval("label", tmp_path, input="\n".join(typed) + "\n")

    assert "Labelled 3 runs, and 2 left." in result.stdout
    assert "there is no step 99" in result.stderr
    assert [
        (found.trajectory_id, found.step_ids, found.category, found.note) for found in read_labels(tmp_path, Settings())
    ] == [
        ("a", (7,), "invented_information", ""),
        ("b", (3, 5), "misread_output", "my note"),
        ("d", (), None, ""),
    ]
    assert json.loads(trajeval("calibrate", tmp_path, "--format=json").stdout)["outcome"]["agreed"] == 2


def test_the_walk_shows_a_step_whole_and_as_text(tmp_path):
    long_run = run(tool("search", result=f"{'filler ' * 500}the end {PAYLOAD}"))
    make_store(tmp_path, Evaluation(long_run, passed(**REVIEW)))

    shown = trajeval("label", tmp_path, input="1\nq\n").stdout

    assert "filler " * 500 + "the end" in shown
    assert "\x1b" not in shown


def test_labels_in_a_folder_of_stores_feed_bench_once_each(tmp_path):
    for store, names in (("one", "ab"), ("two", "bc")):
        verdicts = [failed(name) for name in names]
        labels = [Label(found.trajectory_id, True, (7,), run=found.fingerprints["run"]) for found in verdicts]
        save_labels(make_store(tmp_path / store, *verdicts), labels, Settings())

    assert json_lines(trajeval("bench", tmp_path, "--format=json", check=True).stdout)[0]["runs"] == 3


def test_labels_go_through_a_spreadsheet_and_a_bad_file_imports_nothing(tmp_path):
    store, sheet = make_store(tmp_path / "store", failed("007", **REVIEW), failed("1e5", **REVIEW)), tmp_path / "a.csv"
    trajeval("label", store, "--export", sheet, check=True)
    assert stat.S_IMODE(sheet.stat().st_mode) == 0o600
    names = [row["run"] for row in csv.DictReader(io.StringIO(sheet.read_text(encoding="utf-8-sig")))]

    for bad in ("7;pass", f"{names[1]};fail;99"):
        sheet.write_text(f"run;label;steps\n{names[0]};pass\n{bad}\n")
        assert trajeval("label", store, "--import", sheet).returncode == 2
        assert read_labels(store, Settings()) == []

    sheet.write_text(f"run;label;steps\n{names[0]};pass\n{names[1]};fail;7\n")
    assert trajeval("label", store, "--import", sheet).stdout == "Imported 2 labels.\n"
    assert [(found.trajectory_id, found.failed) for found in read_labels(store, Settings())] == [
        ("007", False),
        ("1e5", True),
    ]


def test_purge_deletes_by_trace_and_by_age_and_never_unasked(tmp_path):
    make_store(tmp_path, failed("a", trace_id="ab" * 16), passed("b"))

    assert trajeval("purge", tmp_path).returncode == 2
    assert "deleted 1 verdict," in trajeval("purge", tmp_path, "--trace", "AB" * 16, "--older-than", "1d").stdout
    assert [run.verdict.trajectory_id for run in read_runs(tmp_path)] == ["b"]
    assert "deleted 1 verdict," in trajeval("purge", tmp_path, "--older-than", "0s").stdout


def test_purge_clears_the_replies_that_a_follower_cached_in_the_default_folder(tmp_path):
    with closing(ReplyCache(Settings(data_dir=state_dir()))) as cache:
        cache.put("prompt", "private remark", "run-1")
    assert b"private remark" in bytes_in(state_dir())
    trajeval("purge", make_store(tmp_path / "store", failed()), "--trace", "run-1", check=True)
    assert b"private remark" not in bytes_in(state_dir())


def test_purge_clears_the_judges_cache_and_the_approvals_in_the_data_folder(tmp_path):
    with ModelServer(judgement(observations=["private remark"])) as model:
        judge = ("--judge", "openai:m", "--judge-url", model.openai_url)
        [verdict] = json_lines(
            trajeval("diagnose", TRACE, *judge, f"--set=data_dir={tmp_path}", "--format=json").stdout
        )
    log = ConversationLog(Settings(data_dir=tmp_path))
    approval = Record(APPROVAL, {f"{APPROVAL}.approver": "private name"})
    log.join(refund_run(id=verdict["trace_id"], conversation_id="c", records=(approval,)))
    log.close()
    assert all(text in bytes_in(tmp_path) for text in (b"private remark", b"private name"))

    trajeval("purge", "--data-dir", tmp_path, "--older-than", "0001-01-01", check=True)
    assert b"private remark" in bytes_in(tmp_path)
    trajeval("purge", "--data-dir", tmp_path, "--trace", verdict["trace_id"], check=True)

    assert b"private" not in bytes_in(tmp_path)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    base = make_lines(folder / "base", passed(PAYLOAD, case_id=PAYLOAD, scores={PAYLOAD: 1.0}))
    return base, make_store(folder / "store", hostile_evaluation())


def test_trace_content_cannot_drive_the_terminal(hostile):
    base, store = hostile
    for command in (
        ["report", store],
        ["compare", base, store],
        ["calibrate", store, "--against", base],
        ["label", store],
    ):
        printed = trajeval(*command, input="q\n").stdout
        assert "\x1b" not in printed
        assert "\\x1b[2J" in printed
        assert "[red]x[/]" in printed


def test_trace_content_is_never_a_formula(hostile, tmp_path):
    trajeval("label", hostile[1], "--export", tmp_path / "labels.csv")
    for text in ((tmp_path / "labels.csv").read_text("utf-8"), trajeval("report", hostile[1], "--format=csv").stdout):
        cells = [cell for row in csv.reader(io.StringIO(text.removeprefix("\ufeff"))) for cell in row]
        assert any(cell.startswith("'=1+1") for cell in cells)
        assert not any(cell.startswith("=") or "\x1b" in cell for cell in cells)


def test_trace_content_stays_text_in_markdown_and_junit(hostile, tmp_path):
    trajeval("compare", *hostile, "--markdown", tmp_path / "pr.md", "--junit", tmp_path / "gate.xml")

    blocks = MarkdownIt("commonmark").enable("table").parse((tmp_path / "pr.md").read_text("utf-8"))
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {"text", "code_inline", "html_inline"}
    assert {token.content for token in inline if token.type == "html_inline"} == {"<br>"}
    assert {token.type for token in inline if "script" in token.content or "@me" in token.content} == {"code_inline"}
    assert "<script>" in ElementTree.parse(tmp_path / "gate.xml").find(".//failure").text
