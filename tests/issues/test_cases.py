"""`trajeval issues cases`, and the replay of what it writes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from otel_trajeval import InputError, evaluate, replay_case
from otel_trajeval.issues import IssueEditor, read_issues
from otel_trajeval.settings import Settings
from tests.support.command import trajeval
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import FIXTURES
from tests.support.refund_issue import TITLE, make_issue, refund
from tests.support.runs import llm, run, tool, user

BAD = 'tools["refund"](order=messages[-1]["content"].split()[-3][:-1], amount=20); return "Done."'
MENDED = f'tools["lookup"](order="any"); {BAD}'


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("policy.yaml").write_text("tools: {refund: {after: [lookup]}}")


def bad(messages, tools):
    tools["refund"](order="bad", amount=20)
    return "Done."


async def mended(messages, tools):
    tools["refund"](order="bad", amount=tools["lookup"](order="bad")["total"])
    return "Done."


def only_case(issue, *flags):
    done = trajeval("issues", "cases", "s", issue, *flags)
    [case] = Path("regressions").glob("*/*.json")
    return case, done.stdout


def test_the_file_fails_until_it_is_filled_in_and_then_tells_a_bad_agent_from_a_mended_one():
    planted = '""" \'\'\' \n__import__("os").abort() \u2028'
    failed = [refund(f"bad-{n}", looks=False, request=planted) for n in range(2)]
    issue = make_issue(Path("s"), failed, title=planted)
    IssueEditor(Path("s"), Settings()).attach_rule(issue, "refund.after")
    assert "Wrote 2 cases" in trajeval("issues", "cases", "s", issue, "--policy", "policy.yaml").stdout
    [test] = Path("regressions").glob("*.py")
    assert "abort" not in test.read_text()
    # One pytest runs the three, each in a folder of its own beside the first.
    for name, body in (("bad", BAD), ("mended", MENDED)):
        trajeval("issues", "cases", "s", issue, "--policy", "policy.yaml", "-o", name)
        Path(name, test.name).write_text(re.sub(r"pytest\.fail\(.*", body, test.read_text()))
    command = [sys.executable, "-m", "pytest", "-rA", "--import-mode=importlib", "..", "-p", "no:cacheprovider"]
    printed = subprocess.run(command, cwd="s", capture_output=True, text=True, timeout=180).stdout
    outcomes = re.findall(r"^(PASSED|FAILED) \.\./(\w+)/", printed, re.MULTILINE)
    assert sorted(outcomes) == sorted([("FAILED", "regressions"), ("FAILED", "bad"), ("PASSED", "mended")] * 2), printed
    assert "Fill in agent()" in printed and "broke the rule refund.after" in printed


def test_edits_are_kept_and_new_cases_are_added():
    issue = make_issue(Path("s"))
    case, _ = only_case(issue, "--limit", 1)
    edited = [case, *Path("regressions").glob("*.py")]
    for path in edited:
        path.write_text("mine")
    assert "Wrote 3 cases" in trajeval("issues", "cases", "s", issue).stdout
    assert [path.read_text() for path in edited] == ["mine", "mine"]
    with pytest.raises(InputError, match="not a case"):
        replay_case(case, bad)


def test_with_no_rule_a_repeat_fails_and_a_pass_says_how_little_was_checked():
    case, printed = only_case(make_issue(Path("s"), [refund("bad", looks=False)]))
    assert "No rule catches 1 case" in printed
    with pytest.raises(AssertionError, match="repeats the step"):
        replay_case(case, bad)
    with pytest.raises(AssertionError, match="said nothing"):
        replay_case(case, lambda messages, tools: "")
    with pytest.warns(UserWarning, match="only for an exact repeat"):
        replay_case(case, lambda messages, tools: "I cannot refund it.")
    with pytest.raises(AssertionError, match="after a new tool call"):
        replay_case(case, lambda messages, tools: tools["log"]() and bad(messages, tools))
    with ModelServer(judgement()) as model:
        replay_case(case, mended, judge="openai:passes", judge_url=model.openai_url)
    with ModelServer(judgement(1)) as model, pytest.raises(AssertionError, match="judge did not pass"):
        replay_case(case, mended, judge="openai:m", judge_url=model.openai_url)
    assert TITLE in json.dumps(model.requests)


def test_an_older_case_gains_the_issues_new_rule_and_keeps_its_edits():
    issue = make_issue(Path("s"), [refund("bad", looks=False)])
    case, _ = only_case(issue)
    case.write_text(case.read_text().replace("Refund my order.", "Edited."))
    case.with_name("of_an_expired_run.json").write_text(case.read_text())
    IssueEditor(Path("s"), Settings()).attach_rule(issue, "refund.after")

    printed = trajeval("issues", "cases", "s", issue, "--policy", "policy.yaml").stdout

    assert "new rules to 1 case" in printed and "No rule catches 1 case" in printed and "Edited." in case.read_text()
    with pytest.raises(AssertionError, match=r"broke the rule refund\.after"):
        replay_case(case, bad)
    replay_case(case, mended)


def test_a_rule_that_was_dropped_or_cannot_be_checked_does_not_pass():
    Path("policy.yaml").write_text("""tools: {refund: {conditions: {c: "args.amount < result('lookup').total"}}}""")
    evaluate(refund("bad"), policy="policy.yaml", store="s")
    [issue] = read_issues(Path("s"), Settings())
    case, _ = only_case(issue.id, "--policy", "policy.yaml")
    with pytest.raises(AssertionError, match="could not be checked"):
        replay_case(case, bad)
    Path("policy.yaml").write_text("tools: {other: {forbidden: true}}")
    with pytest.raises(AssertionError, match="no longer has the rule"):
        replay_case(case, mended)


def test_a_detectors_issue_is_checked_by_that_detector_over_every_turn():
    outage = tool("issue_refund", {"order": "A-1"}, "HTTP 502: the gateway is down", status="error")
    claim = "Your refund has been issued."
    evaluate(run(user("Hello"), llm("Hi"), user("Refund A-1"), outage, llm(claim)), store="s")
    [issue] = read_issues(Path("s"), Settings())
    case, _ = only_case(issue.id)

    def saying(text):
        return lambda chat, tools: "Hi" if len(chat) == 1 else tools["issue_refund"](order="A-1") and text

    with pytest.raises(AssertionError, match="The detector"):
        replay_case(case, saying(claim))
    replay_case(case, saying("I am sorry, the refund failed because the gateway is down. Please try later."))


def test_a_case_of_format_1_still_replays():
    with pytest.raises(AssertionError, match="repeats the step"):
        replay_case(FIXTURES / "formats" / "case-1.json", bad)
