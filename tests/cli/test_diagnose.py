import json
import subprocess

import pytest

from tests.support.command import TRAJEVAL, json_lines, trajeval
from tests.support.model_server import ModelServer, Reply, judgement
from tests.support.paths import EXAMPLES, SHARED, needs_shared
from tests.support.verdicts import failed, make_lines

TRACE = EXAMPLES / "refund_agent" / "trace.jsonl"
POLICY = EXAMPLES / "policies" / "refund.yaml"


def chat_log(path, answer="Hello."):
    messages = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": answer}]
    path.write_text(json.dumps(messages))
    return path


def model(server):
    return "--judge", "openai:local-model", "--judge-url", server.openai_url


def test_the_demo_names_the_wrong_refund_and_not_the_timeout():
    [verdict] = json_lines(trajeval("diagnose", TRACE, "--format", "json").stdout)
    assert [step["step_name"] for step in verdict["failure_steps"]] == ["issue_refund"]
    shown = trajeval("diagnose", TRACE)
    [blamed] = [line for line in shown.stdout.splitlines() if line.startswith("✗")]
    assert "issue_refund" in blamed
    assert (shown.returncode, shown.stderr) == (0, "")


@pytest.mark.parametrize("content", [None, "", '{"resourceSpans": [', "plain words"])
def test_a_bad_file_gets_one_line_and_the_others_are_still_diagnosed(tmp_path, content):
    bad = tmp_path / "bad.json"
    if content is not None:
        bad.write_text(content)
    done = trajeval("diagnose", bad, TRACE, "--format", "json", "--fail-on", "failure")
    [line] = done.stderr.splitlines()
    assert str(bad) in line
    assert (done.returncode, len(json_lines(done.stdout))) == (2, 1)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--fail-on", "failure"], 1),
        (["--fail-on", "violation"], 0),
        (["--fail-on", "violation", "--policy", POLICY], 1),
    ],
)
def test_gates(flags, code):
    assert trajeval("diagnose", TRACE, *flags).returncode == code


def test_a_failed_judge_is_exit_3_with_its_cause(tmp_path):
    with ModelServer(Reply("no such model", status=404)) as server:
        done = trajeval("diagnose", chat_log(tmp_path / "a.json"), *model(server))
    assert done.returncode == 3
    assert "HTTP 404: no such model" in done.stderr
    assert "NOT EVALUATED" in done.stdout


def test_verdicts_come_in_input_order_whichever_is_judged_first(tmp_path):
    logs = [chat_log(tmp_path / f"{name}.json", f"Hello {name}.") for name in ("slow", "b", "a")]
    with ModelServer(lambda request: Reply(judgement(), delay=0.5 * ("Hello slow" in str(request)))) as server:
        done = trajeval("diagnose", *logs, *model(server), "--format", "json")
    assert [verdict["trajectory_id"] for verdict in json_lines(done.stdout)] == ["slow", "b", "a"]


def test_inspect_shows_the_exact_prompt_and_its_worst_case():
    flags = ("--judge", "anthropic:claude-sonnet-5-5", "--budget", "2000")
    [shown] = json_lines(trajeval("inspect", TRACE, "--prompt", "--format", "json", *flags).stdout)
    with ModelServer() as server:
        trajeval("diagnose", TRACE, *flags, "--judge-url", server.anthropic_url)
    assert server.requests[0]["messages"][0]["content"] == shown["prompt"]["user"]
    assert shown["serialized"] in shown["prompt"]["user"]
    assert 0 < len(shown["serialized"]) <= 2000
    assert 0.16 < shown["worst_case"]["cost_usd"] < 0.20


def test_inspect_output_and_a_store_are_diagnosed_like_the_trace(tmp_path):
    (tmp_path / "read.json").write_text(trajeval("inspect", TRACE, "--format", "json").stdout, encoding="utf-8")
    [first] = json_lines(trajeval("diagnose", TRACE, "--store", tmp_path / "store", "--format", "json").stdout)
    again = json_lines(trajeval("diagnose", tmp_path / "read.json", tmp_path / "store", "--format", "json").stdout)
    assert [verdict["failure_steps"] for verdict in again] == [first["failure_steps"]] * 2


@pytest.mark.parametrize(
    "command", [["diagnose"], ["inspect"], ["inspect", "--prompt"], ["inspect", "--format", "json"]]
)
def test_content_cannot_drive_the_terminal(tmp_path, command):
    done = trajeval(*command, chat_log(tmp_path / "a.json", "\x1b]0;owned\x07 \x9b2J [bold red]markup[/]"))
    assert not {"\x1b", "\x07", "\x9b"} & set(done.stdout)
    assert "[bold red]markup[/]" in done.stdout


@pytest.mark.parametrize("command", ["diagnose", "inspect", "rules check", "report"])
def test_no_line_ends_in_spaces(tmp_path, command):
    source = make_lines(tmp_path / "verdicts.jsonl", failed()) if command == "report" else TRACE
    lines = trajeval(*command.split(), source, check=True).stdout.splitlines()
    assert len(lines) > 5
    assert [line for line in lines if line.endswith(" ")] == []


def test_a_closed_pipe_is_no_error(tmp_path):
    logs = [chat_log(tmp_path / f"{number}.json", "word " * 20_000) for number in range(5)]
    command = [*TRAJEVAL, "inspect", "--format", "json", *logs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert process.stderr.read() == b""


@needs_shared
@pytest.mark.parametrize("budget", [50_000, 12_000])
def test_every_public_run_costs_one_request_within_its_budget(budget):
    data = SHARED / "data" / "agentrx" / "data"
    paths = (data / "magentic_dataset", data / "tau_retail", "--format", "json", "--budget", budget)
    shown = json_lines(trajeval("inspect", "--prompt", *paths).stdout)
    with ModelServer() as server:
        verdicts = json_lines(trajeval("diagnose", *paths, *model(server)).stdout)
    assert len(server.requests) == len(verdicts) == len(shown) >= 22 + 15 + 37
    assert max(len(run["serialized"]) for run in shown) <= budget
    assert {request["messages"][1]["content"] for request in server.requests} == {
        run["prompt"]["user"] for run in shown
    }


def test_a_narrow_encoding_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    log = chat_log(tmp_path / "a.json", "你好")
    assert trajeval("diagnose", log).returncode == 0
    assert json_lines(trajeval("inspect", log, "--format", "json").stdout)[0]["final_output"] == "你好"


@pytest.mark.parametrize("lost", ['{"messages": [{"role": "user", "cont', '{"turns": 3}\n'])
def test_no_gate_passes_when_a_line_of_the_file_gave_no_run(tmp_path, lost):
    path = chat_log(tmp_path / "runs.jsonl")
    path.write_text(f'{{"messages": {path.read_text()}}}\n{lost}')
    assert trajeval("diagnose", path).returncode == 0
    assert trajeval("diagnose", path, "--fail-on", "violation").returncode == 3
