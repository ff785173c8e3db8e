import pytest

from examples.refund_agent import agent
from otel_trajeval.issues import IssueEditor, NewIssue
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, save_labels
from tests.support.backend import eventually
from tests.support.command import json_lines, trajeval
from tests.support.judging import evaluator_for, verdict_from
from tests.support.model_server import ModelServer, judgement
from tests.support.runs import refund_run
from tests.support.tracing import App
from tests.support.verdicts import failed, make_store, passed

REASON = "Goodwill refunds may pass the total."


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def sent(server):
    return server.requests[-1]["messages"][-1]["content"]


def label(store, verdict, note, *, fails=False, **settings):
    given = Label(verdict.trajectory_id, fails, note=note, run=verdict.fingerprints["run"])
    save_labels(store, [given], Settings(**settings))


def ignore(store, reason):
    editor = IssueEditor(store, Settings())
    issue_id = editor.move(editor.issues.ungrouped[0], NewIssue("Refunds too much"))
    IssueEditor(store, Settings()).ignore(issue_id, reason)
    return issue_id


def test_a_running_evaluator_follows_each_decision_and_the_verdict_records_it(server, tmp_path):
    store = make_store(tmp_path, first := failed(), failed())
    with evaluator_for(server, store=store) as evaluator:

        def accepted(name):
            return evaluator.evaluate(refund_run(id=name)).verdict.accepted

        assert accepted("before") == ()
        issue_id = ignore(store, REASON)
        assert accepted("ignored") == (f'Finding "Refunds too much": {REASON}',)
        assert REASON in sent(server)
        IssueEditor(store, Settings()).reopen(issue_id)
        assert accepted("reopened") == ()
        for note in ("It is fine.", "It is good."):
            label(store, first, note)
            assert accepted(note) == (f'Finding "invented_information in issue_refund": {note}',)


def test_a_processor_needs_no_restart(server, tmp_path):
    server.replies = [judgement(1), judgement()]
    with App(judge="openai:m", judge_url=server.openai_url, store=tmp_path, evaluate_in="process") as app:
        agent.run(app.provider)
        [first] = eventually(lambda: app.verdicts)
        label(tmp_path, first, REASON)
        agent.run(app.provider)
        [second] = eventually(lambda: app.verdicts[1:])
    assert (first.outcome, second.outcome) == ("fail", "pass")
    assert REASON in second.accepted[0]
    assert REASON in sent(server)


def test_with_no_reason_for_this_agent_the_prompt_is_what_it_is_without_a_store(server, tmp_path):
    verdicts = failed(agent="other"), failed(service="other"), failed(), failed(), passed()
    store = make_store(tmp_path, *verdicts)
    for verdict, note, fails in zip(verdicts, ("x", "x", " ", "x", "x"), (0, 0, 0, 1, 0), strict=True):
        label(store, verdict, note, fails=bool(fails))
    verdict_from(server, refund_run())
    verdict_from(server, refund_run(), store=store)
    assert server.requests[0] == server.requests[1]


def test_the_list_is_bounded_and_redacted_and_labels_do_not_push_out_an_issue(server, tmp_path):
    verdicts = [failed() for _ in range(15)]
    store = make_store(tmp_path, *verdicts)
    ignore(store, REASON)
    for number, verdict in enumerate(verdicts[1:]):
        label(store, verdict, f"Note {number}\nfrom ann@example.com " + "and so on " * 500)
    accepted = verdict_from(server, refund_run(), store=store).accepted
    assert (len(accepted), max(map(len, accepted)) < 400) == (10, True)
    assert REASON in accepted[0]
    assert "Note 13 from [email] and" in accepted[1]
    assert "ann@" not in sent(server)


def test_a_new_reason_never_has_a_stored_run_judged_again(server, tmp_path):
    server.replies = [judgement(7)]
    settings = {"store": tmp_path / "store", "data_dir": tmp_path / "data"}
    first = verdict_from(server, refund_run(), **settings)
    label(settings["store"], first, REASON)
    again = verdict_from(server, refund_run(), **settings)
    # This setting changes the `evaluation` fingerprint and not the prompt, so only the cache can answer.
    cached = verdict_from(server, refund_run(), sample_share=0.5, **settings)
    assert again.fingerprints == first.fingerprints != cached.fingerprints
    assert (len(server.requests), again.accepted, cached.accepted) == (1, (), ())
    # A new run must not get the false alarm from the cache.
    assert verdict_from(server, refund_run(id="new"), **settings).accepted
    assert len(server.requests) == 2


def test_a_run_that_is_judged_again_is_not_shown_its_own_note(server, tmp_path):
    server.replies = [judgement(7)]
    label(tmp_path, verdict_from(server, refund_run(), store=tmp_path), REASON)
    assert verdict_from(server, refund_run(), store=tmp_path, budget=20_000).accepted == ()
    assert (len(server.requests), REASON in sent(server)) == (2, False)


def test_no_reason_waives_a_violation(server, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("tools: {issue_refund: {arguments: {amount: {maximum: 100}}}}")
    settings = {"store": tmp_path / "store", "policy": policy}
    verdict_from(server, refund_run(), **settings)
    editor = IssueEditor(settings["store"], Settings())
    editor.ignore(next(iter(editor.issues)).id, REASON)
    verdict = verdict_from(server, refund_run(id="new"), **settings)
    assert (verdict.outcome, len(verdict.violations), len(verdict.accepted)) == ("fail", 1, 1)


def test_inspect_shows_the_prompt_that_is_sent(server, tmp_path):
    store = make_store(tmp_path / "store", verdict := failed(), encryption_key="k" * 20)
    label(store, verdict, REASON, encryption_key="k" * 20)
    key = ("--set", f"encryption_key={'k' * 20}", "--format", "json")
    (runs := tmp_path / "runs.jsonl").write_text(trajeval("inspect", store, *key).stdout)

    def prompt(*arguments):
        return json_lines(trajeval("inspect", *arguments, "--prompt", *key).stdout)[0]["prompt"]["user"]

    assert REASON in prompt(store)
    assert REASON not in prompt(runs)
    shown = prompt(runs, "--store", store)
    trajeval("diagnose", runs, "--store", store, "--judge", "openai:m", "--judge-url", server.openai_url, *key)
    assert REASON in shown
    assert shown == sent(server)
