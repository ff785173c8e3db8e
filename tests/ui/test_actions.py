import io
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import pytest

from otel_trajeval.settings import Settings
from otel_trajeval.store import read_labels, sqlite
from otel_trajeval.store.verdicts import FILE
from tests.support.command import json_lines, trajeval
from tests.support.model_server import ModelServer
from tests.support.page_api import serving
from tests.support.refund_issue import make_issue
from tests.support.verdicts import bytes_in, failed, make_store, passed, unevaluated, violating
from tests.support.webhook import WebhookServer


@pytest.fixture
def page(tmp_path):
    unsure = failed("unsure", review_reasons=("The judge was unsure.",))
    make_store(tmp_path, unsure, unevaluated("lost"), violating("cap", "over"), violating("consent", "unasked"))
    with serving(tmp_path) as client:
        yield client


def test_a_label_changes_the_counts_at_once_and_can_be_taken_back(page):
    def counts():
        shown = page.get("overview")
        agreement = shown["review"]["agreement"]["outcome"]
        return (
            shown["summary"]["outcomes"]["fail"],
            shown["review"]["waiting"],
            agreement["agreed"],
            agreement["out_of"],
        )

    assert page.label("unsure", failed=False, note="It is allowed.").json()["row"]["corrected"]
    assert counts() == (2, 0, 0, 1)
    assert page.label("unsure", agree=True).json()["label"]["step_ids"] == [7]
    assert counts() == (3, 0, 1, 1)
    page.label("unsure", failed=None)
    assert counts() == (3, 1, 0, 0)


def test_a_label_that_cannot_be_true_is_refused(page, tmp_path):
    assert "no step 99" in page.label("unsure", failed=True, step_ids=[99]).json()["error"]
    assert "none to agree with" in page.label("lost", agree=True).json()["error"]
    assert read_labels(tmp_path, Settings()) == []


def test_people_on_two_servers_who_label_at_once_lose_nothing(tmp_path):
    make_store(tmp_path, passed("shared"), *(passed(f"own-{number}") for number in range(8)))
    with serving(tmp_path) as first, serving(tmp_path) as second, ThreadPoolExecutor(8) as people:
        tag = first.get("run", key="shared")["label_tag"]

        def work(number):
            page = (first, second)[number % 2]
            shared = page.post("label", key="shared", tag=tag, failed=True, note=f"Note {number}")
            assert page.label(f"own-{number}", failed=False).ok
            return shared

        saved, *refused = sorted(people.map(work, range(8)), key=lambda response: response.status_code)
        assert (saved.status_code, {response.status_code for response in refused}) == (200, {409})
        assert all(response.json()["label"] == saved.json()["label"] for response in refused)
        assert len(read_labels(tmp_path, Settings())) == 9
        assert second.post("label", key="shared", tag=refused[0].json()["label_tag"], failed=False).ok


def test_steps_that_were_chosen_before_a_revision_are_not_saved_on_it(page, tmp_path):
    seen = page.get("run", key="unsure")
    make_store(tmp_path, failed("unsure", run="with late spans", revision=2))

    assert (
        page.post("label", key=seen["row"]["key"], tag=seen["label_tag"], failed=True, step_ids=[3]).status_code == 409
    )


def test_a_save_that_fails_says_why_and_works_when_tried_again(page, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(tmp_path / FILE)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert "locked" in page.label("unsure", failed=False).json()["error"]

    assert page.label("unsure", failed=False).ok


def test_an_encrypted_store_stays_encrypted(tmp_path):
    make_store(tmp_path, violating("cap", "over"), encryption_key="secret")
    with serving(tmp_path, encryption_key="secret") as page:
        [issue] = page.get("overview")["issues"]
        assert page.post("issue/ignore", id=issue["id"], reason="A teapot is cheap.").ok
        assert page.label("over", failed=True, note="The teapot again.").ok
        assert page.ids(q="teapot") == ["over"]

        assert b"teapot" not in bytes_in(tmp_path)


def test_the_actions_on_issues_are_those_of_the_command(page, tmp_path):
    def after(action, **body):
        response = page.post(f"issue/{action}", **body)
        assert response.ok, response.text
        listed = json_lines(trajeval("issues", "list", tmp_path, "--format=json").stdout)
        return next((each["title"], each["state"], each["runs"]) for each in listed if each["id"] == cap)

    cap, consent = (page.get("run", key=key)["issues"][0]["id"] for key in ("over", "unasked"))

    assert after("rename", id=cap, title="Too much") == ("Too much", "open", 1)
    assert after("resolve", id=cap, version=None) == ("Too much", "resolved", 1)
    assert after("ignore", id=cap, reason="It is rare.") == ("Too much", "ignored", 1)
    assert after("reopen", id=cap) == ("Too much", "open", 1)
    assert after("merge", id=consent, into=cap) == ("Too much", "open", 2)
    assert after("move", key="unsure", into=cap) == ("Too much", "open", 3)
    assert (page.get("issue", id=consent)["id"], len(page.ids(issue=consent))) == (cap, 3)
    assert after("move", key="unsure", title="A cause of its own") == ("Too much", "open", 2)
    assert "reason" in page.post("issue/ignore", id=cap, reason=None).json()["error"]


def test_cases_and_the_ticket_are_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    issue = make_issue(store := tmp_path / "store")
    with serving(store) as page:
        archive, shown = ZipFile(io.BytesIO(page.post("issue/cases", id=issue).content)), page.get("issue", id=issue)

    trajeval("issues", "cases", store, issue)
    written = {file.as_posix(): file.read_bytes() for file in Path("regressions").rglob("*.*")}
    assert written and {name: archive.read(name) for name in archive.namelist()} == written
    assert shown["markdown"] == trajeval("issues", "show", store, issue, "--format=markdown").stdout


def test_a_policy_changes_only_when_the_rule_that_was_shown_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    issue, policy = make_issue(store := tmp_path / "store"), tmp_path / "policy.yaml"
    policy.write_text("max_depth: 9\n")
    with ModelServer({"reasoning": "", "rule": "tools: {refund: {after: [lookup]}}", "question": ""}) as model:
        judge = {"judge": "openai:m", "judge_url": model.openai_url}
        with serving(store, policy=policy, **judge) as page, serving(store, **judge) as without_policy:
            assert without_policy.post("issue/rule", id=issue).json()["proposal"] is None
            offer = page.post("issue/rule", id=issue).json()
            assert "catches 4" in offer["report"] and "lookup" in offer["diff"]
            assert not page.post("issue/accept", proposal=f"{issue} another").ok
            assert not without_policy.post("issue/accept", proposal=offer["proposal"]).ok
            assert policy.read_text() == "max_depth: 9\n"

            assert page.post("issue/accept", proposal=offer["proposal"]).ok
    assert "lookup" in policy.read_text()


def test_grouping_needs_a_model_and_says_when_it_fails(page, tmp_path):
    assert "needs a model" in page.post("group").json()["error"]
    group = {"existing": "", "title": "Amounts are invented", "fix": "", "severity": "low", "failures": [1]}
    with (
        ModelServer("garbage", {"issues": [group]}) as model,
        serving(tmp_path, judge="openai:m", judge_url=model.openai_url) as with_model,
    ):
        assert "1 failure could not be grouped" in with_model.post("group").json()["error"]
        assert with_model.post("group").json() == {"message": "Grouped 1 failure, and made 1 issue."}
    assert page.get("run", key="unsure")["issues"][0]["title"] == "Amounts are invented"


def test_grouping_tells_the_webhook_of_a_new_issue(tmp_path):
    group = {"existing": "", "title": "Amounts are invented", "fix": "", "severity": "low", "failures": [1]}
    with ModelServer({"issues": [group]}) as model, WebhookServer() as hook:
        settings = {"judge": "openai:m", "judge_url": model.openai_url, "alert_webhook": hook.url}
        with serving(make_store(tmp_path, failed()), **settings) as page:
            assert page.post("group").ok

    [text] = hook.texts
    assert text.startswith("New issue") and "Amounts are invented" in text
