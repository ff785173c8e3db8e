"""Files that a release wrote or read. They are never made again: every later release must read them whole."""

import gzip
import json
import re
import shutil
from contextlib import closing

import pytest

from otel_trajeval.annotate import carries_verdict
from otel_trajeval.backends.index import TraceIndex, short_hash
from otel_trajeval.issues import IssueEditor, NewIssue, read_issues
from otel_trajeval.judge import JudgeError
from otel_trajeval.llm.spend import Ledger
from otel_trajeval.settings import Settings
from otel_trajeval.store import ConversationLog, ReplyCache, read_labels
from otel_trajeval.util.json import dumps
from tests.support.backend import Backend, eventually
from tests.support.command import json_lines, trajeval
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import EXAMPLES, FIXTURES, ROOT
from tests.support.receiver import Receiver
from tests.support.runs import refund_run
from tests.support.spans import load
from tests.support.trace_files import read
from tests.support.verdicts import bytes_in, make_store, passed, read_runs, stored_trajectories

SAMPLES = FIXTURES / "formats"
KEY = "sample key"
RETENTION_DAYS = 100_000
OWN_RUN = (SAMPLES / "span-events-1.jsonl", "--config", SAMPLES / "own-files-1" / "trajeval.yaml", "--format", "json")


def holds(value, written):
    """Whether a value has everything that was written. A later release may add fields."""
    if isinstance(written, dict):
        return all(key in value and holds(value[key], item) for key, item in written.items())
    if isinstance(written, list):
        return len(value) == len(written) and all(map(holds, value, written))
    return value == written


def matches(values, sample):
    return holds(json.loads(dumps(list(values))), json_lines((SAMPLES / sample).read_text(encoding="utf-8")))


@pytest.fixture
def settings(tmp_path):
    folder = shutil.copytree(SAMPLES / "data-dir-1", tmp_path / "data")
    return Settings(data_dir=folder, retention_days=RETENTION_DAYS, encryption_key=KEY, max_tokens_per_day=1500)


@pytest.fixture
def signing_key(monkeypatch):
    monkeypatch.setenv("SAMPLE_SIGNING_KEY", "sample signing key")


def test_the_manual_lists_every_sample_and_every_kind_of_database():
    page = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    section = page.partition("## What is stored")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]
    samples = [re.findall("`(.+?)`", row.split("|")[-2]) for row in rows]
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "otel_trajeval").rglob("*.py"))

    assert all(samples)
    assert {name for names in samples for name in names} == {path.name for path in SAMPLES.iterdir()}
    assert set(re.findall(r"`(TJ\w\w)`", page)) == set(re.findall(r'b"(TJ\w\w)"', source))


@pytest.mark.parametrize(("name", "key"), [("store-1", None), ("store-1-encrypted", KEY)])
def test_a_store_of_format_1_opens_whole_and_takes_more(tmp_path, name, key):
    store, settings = shutil.copytree(SAMPLES / name, tmp_path / name), Settings(encryption_key=key)

    assert matches((run.verdict for run in read_runs(store, key=key)), "verdicts-1.jsonl")
    assert matches(stored_trajectories(store, settings), "trajectories-1.jsonl")
    assert read_labels(store, settings) == read_labels(SAMPLES / "labels-1.csv", settings)
    assert len(read_runs(make_store(store, passed(), encryption_key=key), key=key)) == 3


@pytest.mark.parametrize(("name", "key"), [("store-1", None), ("store-1-encrypted", KEY)])
def test_a_store_of_format_1_has_issues_where_it_cannot_be_written_and_a_decision_migrates_it(tmp_path, name, key):
    store, settings = shutil.copytree(SAMPLES / name, tmp_path / name), Settings(encryption_key=key)
    store.chmod(0o500)
    before = read_issues(store, settings)
    store.chmod(0o700)
    assert bytes_in(store) == (SAMPLES / name / "verdicts.sqlite").read_bytes()

    issue_id = IssueEditor(store, settings).move(before.ungrouped[0], NewIssue("It invents the amount"))

    after = read_issues(store, settings)
    assert (len(after.get(issue_id).runs), after.runs) == (1, before.runs)
    assert matches(stored_trajectories(store, settings), "trajectories-1.jsonl")


def test_a_store_of_format_2_keeps_every_decision(tmp_path):
    issues = read_issues(
        shutil.copytree(SAMPLES / "store-2-encrypted", tmp_path / "store"), Settings(encryption_key=KEY)
    )

    assert [(issue.id, issue.state, issue.to_dict()["run_ids"]) for issue in issues] == [
        ("i-1c89bdbb", "regressed", ["grouped", "merged"]),
        ("i-fb76a5a6", "ignored", ["polling", "moved"]),
    ]
    assert issues.get("i-34c3a364").title == "It refunds more than was paid"
    assert [issue.record.wording.reason for issue in issues] == ["", "It polls a job."]


@pytest.mark.parametrize(("name", "key"), [("spool-1.sqlite.gz", ""), ("spool-1-encrypted.sqlite.gz", KEY)])
def test_a_spool_of_format_1_is_opened_and_finished(tmp_path, name, key):
    """It holds an annotated trace and a log record in the outbox, and a whole trace that is held and not yet judged."""
    with Backend() as backend:
        flags = ("--forward", backend.grpc_url, "--delivery", "annotate")
        receiver = Receiver(tmp_path, *flags, env={"TRAJEVAL_ENCRYPTION_KEY": key}, retention_days=RETENTION_DAYS)
        receiver.data_dir.mkdir()
        (receiver.data_dir / "spool.sqlite").write_bytes(gzip.decompress((SAMPLES / name).read_bytes()))
        with receiver:
            eventually(lambda: receiver.metric("spool_bytes") == 0)
            assert receiver.metric("verdicts_total") == 1
    assert (len(backend.originals), len(backend.spans), len(backend.logs)) == (4, 4, 1)
    assert [span.attributes["trajeval.outcome"] for span in backend.verdicts] == ["no_findings"] * 2


def test_a_spend_ledger_of_format_1_still_counts(settings):
    ledger = Ledger(settings.data_dir, settings, clock=lambda: 0)
    with closing(ledger), pytest.raises(JudgeError, match="1,100 are spent"):
        ledger.reserve(0, 401)


def test_a_judge_cache_of_format_1_still_answers(settings):
    with closing(ReplyCache(settings)) as cache:
        assert cache.get("a prompt's digest") == '{"failure_steps": []}'


def test_a_conversation_log_of_format_1_still_holds_its_approval(settings):
    with closing(ConversationLog(settings)) as log:
        [approval] = log.join(refund_run(id="later", conversation_id="conversation-7")).records
    assert "lead:kim" in approval.attributes.values()


def test_a_follow_state_of_format_1_still_knows_its_place_and_its_runs(tmp_path):
    (path := tmp_path / "follow.sqlite").write_bytes(gzip.decompress((SAMPLES / "follow-1.sqlite.gz").read_bytes()))
    with closing(TraceIndex(path)) as index:
        index.link({"c" * 32: [("conversation", "talk")]})
        assert index.position() == (1_790_000_000 * 10**9, 1_790_000_600 * 10**9)
        assert index.judged("talk") == (short_hash("content"), 2, None)
        assert sorted(index.linked("c" * 32)) == ["a" * 32, "b" * 32, "c" * 32]


def test_verdict_lines_of_format_1_are_read_whole():
    assert matches((run.verdict for run in read_runs(SAMPLES / "verdicts-1.jsonl")), "verdicts-1.jsonl")


def test_trajectory_lines_of_format_1_are_read_whole():
    assert matches(read(SAMPLES / "trajectories-1.jsonl").trajectories, "trajectories-1.jsonl")


def test_labels_of_format_1_are_read_whole():
    blamed, fine = read_labels(SAMPLES / "labels-1.csv", Settings())

    assert (blamed.step_ids, blamed.category, blamed.note) == ((7,), "invented_information", "=ten times the total")
    assert (fine.trajectory_id, fine.failed, fine.note) == ("007", False, "Très bien")


def test_a_mined_profile_of_format_1_still_has_its_rule_and_knows_its_traffic():
    profile, runs = SAMPLES / "mined-profile-1.yaml", SAMPLES / "trajectories-1.jsonl"
    [checked] = json_lines(trajeval("rules", "check", runs, "--rules", profile, "--format", "json").stdout)

    assert [rule["matches"] for rule in checked["rules"] if rule["id"].startswith("draft_")] == [1]
    assert checked["unlike_share"] == 0


@pytest.mark.usefixtures("signing_key")
def test_span_events_and_a_teams_own_files_of_format_1_keep_their_meaning():
    """The refund has a signed approval, a deletion is denied, the run is cancelled, and a receipt is sent anyway."""
    [verdict] = json_lines(trajeval("diagnose", *OWN_RUN).stdout)

    assert [(found["rule"], found["step_ids"]) for found in verdict["violations"]] == [("cancellation", [4])]
    assert [found["step_ids"] for found in verdict["tool_errors"] if found["kind"] == "blocked_call"] == [[3]]
    assert (verdict["unchecked"], verdict["layers"]["outcome"]) == ([], "pass")
    assert verdict["efficiency"]["over_budget"] == ["tool_calls"]
    assert any("stale_order" in observation for observation in verdict["observations"])
    assert list(verdict["scores"]) == ["tone"]


@pytest.mark.usefixtures("signing_key")
@pytest.mark.parametrize("key", ["", KEY])
def test_a_placeholder_has_the_shape_of_format_1_and_does_not_depend_on_the_key(monkeypatch, key):
    monkeypatch.setenv("TRAJEVAL_ENCRYPTION_KEY", key)
    [shown] = json_lines(trajeval("inspect", *OWN_RUN, "--prompt").stdout)
    assert "[ticket:00000001]" in shown["steps"][0]["output"]


def test_markers_of_schema_1_are_still_known_as_a_verdict_and_still_written():
    def facts(spans):
        return {
            (place, name, type(value))
            for span in spans
            for place, attributes in (
                ("span", span.attributes),
                *((each.name, each.attributes) for each in span.events),
            )
            for name, value in attributes.items()
        }

    reply = judgement({"step_id": 10, "evidence": "395"})
    with ModelServer(reply) as model, Backend() as backend:
        judge = ("--judge", "openai:m", "--judge-url", model.openai_url, "--set", "prices={m: {input: 1, output: 2}}")
        export = ("--export", backend.grpc_url, "--emit", "verdicts")
        trajeval("diagnose", EXAMPLES / "refund_agent" / "trace.jsonl", *judge, *export, check=True)
    released, _ = load(SAMPLES / "markers-1")

    assert len(released) == 2
    assert any(carries_verdict(span.attributes) for span in released)
    assert facts(released) <= facts(backend.spans)
