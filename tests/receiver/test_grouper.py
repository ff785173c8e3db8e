"""The receiver puts a model's findings in issues by itself."""

import json
from itertools import pairwise

from otel_trajeval.issues import read_issues
from otel_trajeval.receiver.grouper import MAX_ATTEMPTS, GroupingSchedule
from otel_trajeval.settings import Settings
from otel_trajeval.store.alerts import AlertLog
from tests.support.backend import eventually
from tests.support.model_server import ModelServer, judgement
from tests.support.receiver import Receiver
from tests.support.spans import agent, execute
from tests.support.verdicts import failed, make_store
from tests.support.webhook import WebhookServer


def calls_for(arrivals, seconds, *, succeeds=True):
    """Play failures that arrive at these times, and return the time and the size of each call."""
    schedule, calls, waiting = GroupingSchedule(), [], sorted(arrivals, reverse=True)
    for now in (tick / 2 for tick in range(2 * seconds)):
        while waiting and waiting[-1] <= now:
            schedule.add(f"run {len(waiting)}", waiting.pop())
        if taken := schedule.take(now):
            calls.append((now, len(taken)))
            schedule.finish(taken, () if succeeds else taken, now)
    return calls


def test_a_failure_in_light_traffic_is_grouped_within_seconds():
    arrivals = [0, 10, 20, *range(100, 1000, 100)]
    assert calls_for(arrivals, 1000) == [(time + 2, 1) for time in arrivals]


def test_heavy_traffic_takes_about_one_call_for_a_hundred_failures():
    for per_second in (2, 5, 50):
        calls = calls_for([number / per_second for number in range(5000)], 3000)
        assert sum(size for _, size in calls) == 5000
        assert len(calls) <= 60
        assert calls[-1][0] <= 5000 / per_second + 10


def test_a_failing_model_is_asked_less_and_less_and_not_for_ever():
    times = [time for time, _ in calls_for([0], 20_000, succeeds=False)]
    pauses = [later - earlier for earlier, later in pairwise(times)]
    assert (len(times), pauses) == (MAX_ATTEMPTS, sorted(set(pauses)))


def test_a_new_failure_becomes_an_issue_and_an_alert_and_an_earlier_one_only_an_issue(tmp_path):
    def model(request):
        asked = json.dumps(request)
        if "Those are all the failures" not in asked:
            return judgement({"step_id": 1, "evidence": "refund"})
        title = "It is old" if "The amount has no source" in asked else "It refunds unasked"
        return {"issues": [{"title": title, "failures": [1]}]}

    store = make_store(tmp_path / "store", failed("earlier", service="other"))
    with ModelServer(model) as server, WebhookServer() as hook:
        flags = "--store", store, "--judge", "openai:judge", "--judge-url", server.openai_url
        with Receiver(tmp_path, *flags, alert_webhook=hook.url) as receiver:
            receiver.send([root := agent("root"), execute("refund", 1, root, '{"why": "refund"}', "done")])
            eventually(lambda: hook.texts and receiver.metric("grouped_failures_total") == 2)
            assert receiver.stop() == 0

    issues = read_issues(store, Settings())
    assert (sorted(issue.title for issue in issues), issues.ungrouped) == (["It is old", "It refunds unasked"], [])
    assert [text.splitlines()[0].partition(": ")[2] for text in hook.texts] == ["It refunds unasked"]
    assert len(server.requests) == 3
    assert "secret" not in receiver.log


def test_a_failure_that_was_ungrouped_at_shutdown_gets_its_alert_after_the_restart(tmp_path):
    store = make_store(tmp_path / "store")
    AlertLog(store, Settings()).close()
    make_store(store, failed("last"))
    reply = {"issues": [{"title": "It invents the amount", "failures": [1]}]}

    with ModelServer(lambda _: reply) as server, WebhookServer() as hook:
        flags = "--store", store, "--judge", "openai:judge", "--judge-url", server.openai_url
        with Receiver(tmp_path, *flags, alert_webhook=hook.url):
            eventually(lambda: hook.texts)

    assert [text.splitlines()[0].partition(": ")[2] for text in hook.texts] == ["It invents the amount"]
