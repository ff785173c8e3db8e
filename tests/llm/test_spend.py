import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from otel_trajeval.errors import ConfigError
from otel_trajeval.judge import JudgeError, is_sampled
from otel_trajeval.llm import describe_cap
from otel_trajeval.llm.client import Breaker
from otel_trajeval.llm.spend import Ledger
from otel_trajeval.settings import load_settings
from otel_trajeval.store import replies as cache
from tests.support.judging import evaluator_for, verdict_from
from tests.support.model_server import ModelServer, Reply, judgement
from tests.support.runs import llm, refund_run, run, user
from tests.support.verdicts import bytes_in


def greeting(number):
    return run(user(f"Say hello to guest {number}."), llm(f"Hello, guest {number}."), id=f"run-{number}")


def verdicts(evaluator, count):
    with evaluator, ThreadPoolExecutor(8) as pool:
        return [done.verdict for done in pool.map(evaluator.evaluate, map(greeting, range(count)))]


def test_calls_made_at_once_cannot_pass_the_cap():
    with ModelServer(Reply(judgement(), input_tokens=5000, output_tokens=8000, delay=0.05)) as server:
        found = verdicts(evaluator_for(server, max_tokens_per_day=50_000, judge_concurrency=8), 12)
    assert 0 < len(server.requests) * 13_000 <= 50_000
    assert {(verdict.outcome, verdict.judge.status, verdict.judge.calls) for verdict in found} == {
        ("pass", "ok", 1),
        ("not_evaluated", "spend_refused", 0),
    }


def test_cheap_calls_wait_for_each_other_where_their_worst_cases_would_pass_the_cap():
    with ModelServer(Reply(judgement(), input_tokens=1000, output_tokens=100, delay=0.05)) as server:
        found = verdicts(evaluator_for(server, max_tokens_per_day=40_000, judge_concurrency=8), 12)
    assert [verdict.judge.status for verdict in found] == ["ok"] * 12


def test_a_price_may_be_given_under_the_judges_whole_name():
    with ModelServer(Reply(judgement(), input_tokens=1000, output_tokens=0)) as server:
        verdict = verdict_from(server, greeting(1), prices={"openai:local-model": {"input": 10, "output": 10}})
    assert verdict.judge.cost_usd == pytest.approx(0.01)


def test_a_stored_verdict_is_not_reused_for_a_model_of_that_name_on_another_server(tmp_path):
    with ModelServer(judgement()) as lenient, ModelServer(judgement(2)) as strict:
        found = [verdict_from(server, greeting(1), store=tmp_path / "store") for server in (lenient, lenient, strict)]
    assert ([verdict.outcome for verdict in found], len(lenient.requests)) == (["pass", "pass", "fail"], 1)


def test_the_cap_survives_a_restart():
    settings = {"max_usd_per_day": 0.26, "prices": {"local-model": {"input": 10, "output": 10}}}
    with ModelServer(Reply(judgement(), input_tokens=5000, output_tokens=5000)) as server:
        statuses = [verdict_from(server, greeting(number), **settings).judge.status for number in range(2)]
    assert statuses == ["ok", "spend_refused"]


@pytest.mark.parametrize(
    ("reply", "second"),
    [
        (Reply(judgement(), delay=60), "spend_refused"),
        (Reply(judgement(), input_tokens=0), "spend_refused"),
        (Reply("no", status=400), "api_error"),
    ],
    ids=["timeout", "no usage", "turned away"],
)
def test_a_call_of_unknown_cost_keeps_its_reservation(reply, second):
    settings = {"max_tokens_per_day": 30_000, "judge_timeout_seconds": 0.5 if reply.delay else 60}
    with ModelServer(reply) as server:
        verdict_from(server, greeting(1), **settings)
        assert verdict_from(server, greeting(2), **settings).judge.status == second


def test_the_cap_starts_anew_each_day(tmp_path):
    now = [0.0]
    ledger = Ledger(tmp_path, load_settings(max_tokens_per_day=10), clock=lambda: now[0])
    ledger.reserve(0, 10)
    with pytest.raises(JudgeError, match="max_tokens_per_day is 10, 10 are spent"):
        ledger.reserve(0, 1)
    now[0] = 86_400
    assert ledger.reserve(0, 10).day == "1970-01-02"


PRICED = {"prices": {"local-model": {"input": 15, "output": 75}}}
COSTLY = Reply(judgement(), input_tokens=900_000)


def three_commands(server, **settings):
    return [verdict_from(server, greeting(number), **settings).judge for number in range(3)]


def test_with_no_cap_set_a_day_stops_at_the_default_across_commands():
    with ModelServer(COSTLY) as server:
        judges = three_commands(server, **PRICED)
    assert [judge.status for judge in judges] == ["ok", "ok", "spend_refused"]
    assert "default cap is $25 a day" in judges[2].error
    assert "max_usd_per_day=inf to turn it off" in judges[2].error


@pytest.mark.parametrize("cap", [{"max_usd_per_day": 100}, {"max_usd_per_day": "inf"}, {"max_tokens_per_day": 10**7}])
def test_the_users_cap_replaces_the_default(cap):
    with ModelServer(COSTLY) as server:
        assert {judge.status for judge in three_commands(server, **PRICED, **cap)} == {"ok"}


@pytest.mark.parametrize(
    ("host", "cap", "last"),
    [("models.test", None, "spend_refused"), ("models.test", "inf", "ok"), ("localhost", None, "ok")],
)
def test_a_model_of_unknown_price_is_capped_in_tokens_unless_it_is_local(monkeypatch, host, cap, last):
    with ModelServer(Reply(judgement(), input_tokens=2_500_000)) as server:
        monkeypatch.setenv("http_proxy", server.anthropic_url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        judges = three_commands(server, judge_url=f"http://{host}/v1", max_usd_per_day=cap)
    assert [judge.status for judge in judges] == ["ok", "ok", last]
    assert judges[0].cost_usd is None


def test_with_no_place_to_write_the_default_cap_holds_in_memory(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with ModelServer(COSTLY) as server, evaluator_for(server, **PRICED) as evaluator:
        statuses = [evaluator.evaluate(greeting(number)).verdict.judge.status for number in range(3)]
    assert statuses == ["ok", "ok", "spend_refused"]
    assert caplog.text.count("counts only this process") == 1


def test_a_ledger_that_stops_taking_writes_keeps_what_was_spent(tmp_path):
    with closing(Ledger(tmp_path, load_settings())) as ledger:
        ledger.reserve(20, 0)
        with closing(sqlite3.connect(tmp_path / "spend.sqlite")) as other:
            other.execute("CREATE TRIGGER full BEFORE INSERT ON spend BEGIN SELECT RAISE(FAIL, 'disk full'); END")
        ledger.reserve(4, 0)
        with pytest.raises(JudgeError, match=r"\$24.0000 is spent"):
            ledger.reserve(4, 0)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, None),
        ({"judge": "anthropic:claude-sonnet-5-5"}, "$25 a day. Set max_usd_per_day"),
        ({"judge": "anthropic:claude-sonnet-5-5", "max_usd_per_day": 5}, None),
        ({"services": {"shop": {"judge": "openai:unlisted"}}}, "5,000,000 tokens"),
        ({"judge": "openai:unlisted", "judge_url": "http://[::1]:8080/v1"}, None),
    ],
)
def test_the_default_cap_is_announced_where_it_applies(settings, said):
    line = describe_cap(load_settings(**settings))
    assert said in line if said else line is None


def test_a_dollar_cap_needs_a_price():
    with ModelServer() as server, pytest.raises(ConfigError, match="its price is unknown"):
        evaluator_for(server, max_usd_per_day=5)


def test_calls_under_way_are_limited():
    lock, active, seen = threading.Lock(), [], []

    def slow(_):
        with lock:
            active.append(1)
            seen.append(len(active))
        time.sleep(0.05)
        active.pop()
        return judgement()

    with ModelServer(slow) as server:
        verdicts(evaluator_for(server, judge_concurrency=2), 8)
    assert len(seen) == 8
    assert max(seen) <= 2


def test_a_provider_that_is_down_is_left_alone():
    with ModelServer(Reply("bad key", status=401)) as server:
        found = verdicts(evaluator_for(server, breaker_failures=2, judge_concurrency=1), 6)
    assert len(server.requests) == 2
    assert sorted(verdict.judge.status for verdict in found) == ["api_error"] * 2 + ["circuit_open"] * 4


def test_after_the_pause_one_call_tests_the_provider():
    now = [0.0]
    breaker = Breaker(1, 30, clock=lambda: now[0])
    breaker.record(JudgeError("timeout", "late", outage=True))
    now[0] = 30
    breaker.admit()
    with pytest.raises(JudgeError, match="not called"):
        breaker.admit()
    breaker.record(None)
    breaker.admit()


def test_equal_prompts_are_bought_once_even_at_the_same_moment():
    runs = [refund_run(id=f"run-{number}") for number in range(4)]
    with ModelServer(Reply(judgement(7), delay=0.1)) as server, evaluator_for(server) as evaluator:
        found = [done.verdict for _, done in evaluator.evaluate_each(runs, lambda each: each)]
    assert len(server.requests) == 1
    assert [verdict.trajectory_id for verdict in found] == [each.id for each in runs]
    assert sorted((verdict.judge.cached, verdict.outcome) for verdict in found) == [
        (False, "fail"),
        *[(True, "fail")] * 3,
    ]


def test_the_cache_outlives_the_process_until_it_is_purged(tmp_path):
    with ModelServer("not JSON", judgement(7, root_cause="a remarkable cause")) as server:
        cached = [verdict_from(server, refund_run(), data_dir=tmp_path).judge.cached for _ in range(3)]
    assert cached == [False, False, True]
    assert cache.purge(tmp_path, trace_ids=["run-1"]) == 1
    assert not any(b"remarkable" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_purged_reply_leaves_no_copy_from_when_it_moved_between_pages(tmp_path):
    rng, numbers = random.Random(5), list(range(200))
    with closing(cache.ReplyCache(load_settings(data_dir=tmp_path))) as replies:
        for number in numbers:
            replies.put(f"p{number}", f"<quote {number}>" * rng.randint(3, 60), f"run-{number}")
    rng.shuffle(numbers)

    assert cache.purge(tmp_path, trace_ids=[f"run-{number}" for number in numbers[:150]]) == 150

    left = bytes_in(tmp_path)
    assert {number for number in numbers if f"<quote {number}>".encode() in left} == set(numbers[150:])


def test_a_share_is_the_same_share_everywhere():
    ids = [f"{number:032x}" for number in range(4000)]
    tenth = {each for each in ids if is_sampled(each, 0.1)}
    assert 340 < len(tenth) < 460
    assert tenth < {each for each in ids if is_sampled(each, 0.5)}


def test_suspicious_runs_are_judged_and_the_rest_still_checked():
    with ModelServer(judgement(7)) as server:
        wrong = verdict_from(server, refund_run(), sampling="suspicious", sample_share=0)
        sound = verdict_from(server, greeting(1), sampling="suspicious", sample_share=0)
        unsampled = verdict_from(server, refund_run(), sampling="share", sample_share=0)
    assert len(server.requests) == 1
    assert (wrong.judge.status, wrong.judge.sample_rate) == ("ok", 1)
    assert (sound.outcome, sound.judge.status, sound.judge.sample_rate) == ("no_findings", "not_sampled", 0)
    assert (unsampled.outcome, unsampled.failure_steps[0].source) == ("fail", "offline")
