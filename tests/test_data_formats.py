"""Samples of what release 0.1 kept in a data folder. They are never remade: later releases must open them."""

import shutil
from contextlib import closing

import pytest

from otel_trajeval.judge.cache import ReplyCache
from otel_trajeval.judge.call import JudgeError
from otel_trajeval.judge.ledger import Ledger
from otel_trajeval.settings import load_settings
from otel_trajeval.store.conversations import ConversationLog
from tests.support.command import json_lines, trajeval
from tests.support.paths import FIXTURES
from tests.support.runs import refund_run

SAMPLES = FIXTURES / "formats"


@pytest.fixture
def settings(tmp_path):
    folder = shutil.copytree(SAMPLES / "data-dir-1", tmp_path / "data")
    return load_settings(data_dir=folder, retention_days=36_500, encryption_key="sample key", max_tokens_per_day=1500)


def test_a_spend_ledger_of_version_1_still_counts(settings):
    ledger = Ledger(settings.data_dir, settings, clock=lambda: 0)
    with closing(ledger), pytest.raises(JudgeError, match="1,100 are spent"):
        ledger.reserve(0, 401)


def test_a_judge_cache_of_version_1_still_answers(settings):
    with closing(ReplyCache(settings)) as cache:
        assert cache.get("a prompt's digest") == '{"failure_steps": []}'


def test_a_conversation_log_of_version_1_still_holds_its_approval(settings):
    with closing(ConversationLog(settings)) as log:
        [approval] = log.join(refund_run(id="later", conversation_id="conversation-7")).records
    assert "lead:kim" in approval.attributes.values()


def test_a_mined_profile_of_version_1_still_knows_its_traffic():
    profile, runs = SAMPLES / "mined-profile-1.yaml", SAMPLES / "trajectories-1.jsonl"
    [checked] = json_lines(trajeval("rules", "check", runs, "--rules", profile, "--format", "json").stdout)
    assert checked["outputs"] > 0
    assert checked["unlike_share"] == 0
