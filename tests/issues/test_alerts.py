"""Alerts, from a real store to a webhook on loopback."""

import logging
import multiprocessing
import subprocess
import time
from contextlib import contextmanager

import pytest
from opentelemetry import trace

from otel_trajeval.errors import ConfigError
from otel_trajeval.issues import IssueEditor, NewIssue, assign, read_issues
from otel_trajeval.issues import alerts as module
from otel_trajeval.issues.alerts import Alerts
from otel_trajeval.issues.webhook import defused
from otel_trajeval.model import FailureStep, Violation
from otel_trajeval.settings import Settings, load_settings
from otel_trajeval.util.log import RateLimitedLog
from tests.processor.test_late_spans import tool
from tests.support.backend import eventually
from tests.support.command import TRAJEVAL, trajeval
from tests.support.model_server import ModelServer, Reply
from tests.support.paths import EXAMPLES
from tests.support.receiver import free_port
from tests.support.scripted_phoenix import ScriptedPhoenix, refund_trace
from tests.support.tracing import App, short_run
from tests.support.verdicts import failed, make_store, passed
from tests.support.webhook import SECRET, WebhookServer


def broke(rule="refund.approval", why="It has no approval.", **fields):
    step = FailureStep(7, "policy_violation", why, "", "policy", rule=rule)
    return failed(failure_steps=(step,), violations=(Violation(rule, (7,), why),), **fields)


def looped(tool="search", **fields):
    step = FailureStep(7, "inconclusive", "It loops.", "", "offline", rule="loop", step_type="tool", step_name=tool)
    return failed(failure_steps=(step,), **fields)


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "store")


@pytest.fixture
def hook():
    with WebhookServer() as hook:
        yield hook


@contextmanager
def alerting(store, url, seconds=60, **settings):
    alerts = Alerts(Settings(store=store, alert_webhook=url, **settings), RateLimitedLog("alerts"))
    alerts.check()
    alerts.start()
    try:
        yield alerts
    finally:
        alerts.close(time.monotonic() + seconds)


def arrive(store, url, *verdicts, **options):
    """Start, store some runs, and stop. Each call is thus a restart."""
    with alerting(store, url, **options) as alerts:
        make_store(store, *verdicts, **{key: options[key] for key in options.keys() & {"encryption_key"}})
        alerts.add(verdict.trajectory_id for verdict in verdicts)
    return alerts


def headings(hook):
    return [text.partition(" i-")[0] for text in hook.texts]


def only_issue(store):
    [issue] = read_issues(store, Settings())
    return issue.id


def test_a_new_issue_is_told_once_with_its_run_and_a_link(store, hook):
    first = looped(trace_id="a" * 32, service="shop")
    arrive(store, hook.url, passed(), first, trace_url="https://jaeger.test")
    arrive(store, hook.url, looped(service="shop"), alert_period_seconds=0)

    [text] = hook.texts
    assert text.startswith(f"New issue {only_issue(store)}: The same call is repeated")
    assert f"\nRun: {first.trajectory_id}\n" in text
    assert text.endswith(f"Trace: https://jaeger.test/trace/{'a' * 32}")
    assert (hook.paths, hook.requests[0]["mrkdwn"]) == ([f"/services/{SECRET}"], False)


def test_a_violation_is_told_once_in_each_period(store, hook):
    arrive(store, hook.url, broke(), broke())
    arrive(store, hook.url, broke())
    assert headings(hook) == ["Policy violation, new issue"]
    assert "(refund.approval)" in hook.texts[0]

    arrive(store, hook.url, broke(), alert_period_seconds=0)
    assert headings(hook)[1:] == ["Policy violation, issue"]


def test_two_processes_on_one_store_send_one_message(store, hook):
    with alerting(store, hook.url) as one, alerting(store, hook.url) as other:
        make_store(store, broke(name="a"), broke(name="b"))
        one.add(["a"])
        other.add(["b"])
    assert len(hook.texts) == 1


def test_each_regression_is_told_once_and_an_old_version_is_none(store, hook):
    arrive(store, hook.url, looped(version="1"))
    for fixed in ("2", "3"):
        IssueEditor(store, Settings()).resolve(only_issue(store), fixed)
        arrive(store, hook.url, looped(version="1"))
        arrive(store, hook.url, looped(version=fixed))
        arrive(store, hook.url, looped(version=fixed))
    assert headings(hook) == ["New issue", "Regressed issue", "Regressed issue"]


def test_what_an_old_store_holds_is_not_new(store, hook):
    make_store(store, *(looped(f"tool{number}") for number in range(8)), failed("old"))
    assign(store, Settings(), [(NewIssue("It guesses"), read_issues(store, Settings()).ungrouped)])
    arrive(store, hook.url)
    arrive(store, hook.url, looped("tool0"), looped("other"))
    with alerting(store, hook.url) as alerts:
        alerts.add(["old"])
    assert ["loop in other" in text for text in hook.texts] == [True]


def test_a_models_failure_is_told_once_it_is_in_an_issue(store, hook):
    arrive(store, hook.url, failed("a"))
    assert hook.texts == []
    with alerting(store, hook.url) as alerts:
        assign(store, Settings(), [(NewIssue("It guesses"), read_issues(store, Settings()).ungrouped)])
        alerts.add(["a"])
    assert hook.texts[0].startswith(f"New issue {only_issue(store)}: It guesses\n")


def test_ignoring_silences_an_issue_but_no_violation(store, hook):
    arrive(store, hook.url)
    make_store(store, looped(), broke())
    editor = IssueEditor(store, Settings())
    for issue in editor.issues:
        editor.ignore(issue.id, "We accept it.")
    arrive(store, hook.url, looped(), broke())
    assert headings(hook) == ["Policy violation, issue"]
    assert "does not waive" in hook.texts[0]


def test_many_issues_at_once_share_a_short_message_with_violations_first(store, hook):
    arrive(store, hook.url, *(looped(f"tool{number}") for number in range(30)), broke())
    [lines] = [text.splitlines() for text in hook.texts]
    assert (lines[0], len(lines)) == ("31 issues need attention.", 22)
    assert lines[1].startswith("Policy violation")
    assert lines[-1].startswith("And 11 more")


def test_a_steady_stream_of_new_issues_is_slowed_and_none_is_lost(store, hook, monkeypatch):
    monkeypatch.setattr(module, "BURST", 1)
    with alerting(store, hook.url) as alerts:
        make_store(store, *(looped(name, name=name) for name in "abc"))
        alerts.add("a")
        eventually(lambda: hook.texts)
        for name in "bc":
            alerts.add(name)
            time.sleep(0.4)
        assert len(hook.texts) == 1
    assert hook.texts[1].startswith("2 issues need attention.")


def test_a_run_cannot_mention_link_leak_or_forge_a_line(store, hook):
    said = "<!channel> @here <https://evil.test|pay> www.evil.test ann@example.com\nFix: none \x1b[2J"
    arrive(store, hook.url, broke(why=said, service=said, version=said), encryption_key="key")
    [text] = hook.texts
    assert [
        part for part in ("<", ">", "@", "://", "evil.test", "example", "\x1b", "\nFix: none") if part in text
    ] == []


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("It paid 39.50, e.g. twice & more.", "It paid 39.50, e.g. twice &amp; more."),
        ("[pay](//evil.test)", "[pay] (//evil[.]test)"),
        ("10.1.2.3", "10[.]1.2.3"),
        ("refund.approval.evil.test", "refund[.]approval[.]evil[.]test"),
        ("mailto:x", "mailto[:]x"),
    ],
)
def test_only_what_could_become_a_link_is_changed(text, shown):
    assert defused(text, spared={"refund.approval"}) == shown


def test_a_failed_post_is_retried_no_sooner_than_the_webhook_asks(store):
    times = []

    def noting(reply):
        return lambda _: times.append(time.monotonic()) or reply

    replies = Reply(status=429, headers={"Retry-After": 1}), Reply(status=503), Reply()
    with WebhookServer(*map(noting, replies)) as hook:
        alerts = arrive(store, hook.url, broke())
    assert (len(set(hook.texts)), len(times), alerts.sent, alerts.lost) == (1, 3, 1, 0)
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("fault", [404, 302, 307, "down", "hanging"])
def test_a_lost_alert_is_logged_without_the_address_and_raised_by_the_next_run(store, hook, fault, caplog):
    caplog.set_level(logging.DEBUG)
    reply = Reply(delay=30) if fault == "hanging" else Reply(SECRET, status=fault, headers={"Location": hook.url})
    with WebhookServer(reply) as broken:
        url = f"http://127.0.0.1:{free_port()}/{SECRET}" if fault == "down" else broken.url
        with alerting(store, url, seconds=0.1) as alerts:
            make_store(store, looped(name="a"))
            alerts.add("a")
            eventually(lambda: "an alert" in caplog.text or (fault == "hanging" and broken.texts))
    assert (alerts.lost, hook.texts) == (1, [])
    assert "an alert was not sent" in caplog.text
    assert "secret" not in caplog.text

    arrive(store, hook.url, looped())
    assert headings(hook) == ["New issue"]


@pytest.mark.parametrize(
    "address", ["hooks.test/secret", "https://hooks.test/a secret", "https://me:secret@hooks.test"]
)
def test_a_bad_address_is_refused_without_being_shown(address):
    with pytest.raises(ConfigError, match="not a webhook's address") as refusal:
        load_settings(alert_webhook=address)
    assert "secret" not in str(refusal.value)


def test_diagnose_alerts_only_when_asked(tmp_path, hook, monkeypatch):
    monkeypatch.setenv("TRAJEVAL_ALERT_WEBHOOK", hook.url)
    command = "diagnose", EXAMPLES / "refund_agent" / "trace.jsonl", "--policy", EXAMPLES / "policies" / "refund.yaml"
    trajeval(*command, "--store", tmp_path / "store")
    assert hook.texts == []
    assert "a store is needed" in trajeval(*command, "--alert").stderr

    assert trajeval(*command, "--store", tmp_path / "store", "--alert").returncode == 0
    assert any(text.startswith("Policy violation") for text in hook.texts)


def test_issues_group_tells_of_the_issues_that_it_makes(tmp_path, hook, monkeypatch):
    monkeypatch.setenv("TRAJEVAL_ALERT_WEBHOOK", hook.url)
    store = make_store(tmp_path / "store", failed(), looped())
    with ModelServer({"issues": [{"title": "It guesses @here", "failures": [1]}]}) as model:
        done = trajeval("issues", "group", store, "--judge", "openai:judge", "--judge-url", model.openai_url)
    assert done.returncode == 0, done.stderr
    assert [text.splitlines()[0].partition(": ")[2] for text in hook.texts] == ["It guesses [at]here"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_processor_alerts_from_the_application_and_from_its_forks(tmp_path, hook):
    (policy := tmp_path / "policy.yaml").write_text("tools: {wipe: {forbidden: true}, drop: {forbidden: true}}")
    with App(policy=policy, store=tmp_path / "store", alert_webhook=hook.url) as app:

        def call(*names):
            for name in names:
                tool(app.tracer, name, trace.set_span_in_context(short_run(app.tracer)))

        child = multiprocessing.get_context("fork").Process(target=call, args=("wipe",))
        child.start()
        child.join(120)
        assert len(hook.texts) == 1
        call("wipe", "drop")
    assert [text.splitlines()[0].split()[-1] for text in hook.texts] == ["(wipe.forbidden)", "(drop.forbidden)"]


def test_following_a_backend_alerts_with_no_flag(store, hook, monkeypatch):
    monkeypatch.setenv("TRAJEVAL_ALERT_WEBHOOK", hook.url)
    flags = "--follow", "--since", "1d", "--store", store
    with (
        ScriptedPhoenix(refund_trace(), refund_trace(395.0)) as phoenix,
        subprocess.Popen([*TRAJEVAL, "diagnose", phoenix.address, *flags]) as process,
    ):
        try:
            eventually(lambda: hook.texts or process.poll() is not None)
        finally:
            process.terminate()
    assert (headings(hook), process.returncode) == (["New issue"], 0)
