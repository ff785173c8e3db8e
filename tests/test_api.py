"""The Python API, with the objects that users really hold."""

import asyncio
import io
import json
import pickle
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import anthropic
import openai
import pandas as pd
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otel_trajeval import ConfigError, Evaluator, InputError, aevaluate, evaluate, evaluate_many, read_verdicts
from tests.support.command import json_lines, trajeval
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import FIXTURES
from tests.support.policies import write_policy
from tests.support.trace_files import trace_a_run

TRACE = FIXTURES / "files" / "collector.jsonl"
ASK = {"role": "user", "content": "Clean up /tmp/x"}
CALL = {"id": "c1", "type": "function", "function": {"name": "wipe", "arguments": '{"path": "/tmp/x"}'}}
REQUEST = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "gone"}
ANSWER = {"role": "assistant", "content": "It is gone."}
MESSAGES = [ASK, REQUEST, RESULT, ANSWER]

COMPLETION = ChatCompletion.construct(
    id="1", object="chat.completion", choices=[{"index": 0, "finish_reason": "tool_calls", "message": REQUEST}]
)
RESPONSE = Response.construct(
    id="1", object="response", output=[{"type": "function_call", "call_id": "c1", **CALL["function"]}]
)
RESPONSE_RESULT = {"type": "function_call_output", "call_id": "c1", "output": "gone"}
CLAUDE = anthropic.types.Message.construct(
    role="assistant", content=[{"type": "tool_use", "id": "c1", "name": "wipe", "input": {"path": "/tmp/x"}}]
)
CLAUDE_RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "gone"}]}
CHAIN = AIMessage("", tool_calls=[{"id": "c1", "name": "wipe", "args": {"path": "/tmp/x"}}])
CHAIN_RESULT = ToolMessage("gone", tool_call_id="c1")
AS_HELD = {
    "dicts": MESSAGES,
    "tuple": tuple(MESSAGES),
    "data frame records": pd.DataFrame(MESSAGES).to_dict("records"),
    "pairs as lists": [["user", ASK["content"]], REQUEST, RESULT, ["assistant", "It is gone."]],
    "request": {"messages": MESSAGES},
    "openai message": [ASK, COMPLETION.choices[0].message, RESULT, ANSWER],
    "openai completion": [ASK, COMPLETION, RESULT, ANSWER],
    "openai calls in a dict": [ASK, REQUEST | {"tool_calls": COMPLETION.choices[0].message.tool_calls}, RESULT, ANSWER],
    "openai items": [ASK, *RESPONSE.output, RESPONSE_RESULT, ANSWER],
    "openai response": [ASK, RESPONSE, RESPONSE_RESULT, ANSWER],
    "anthropic message": [ASK, CLAUDE, CLAUDE_RESULT, ANSWER],
    "anthropic blocks": [ASK, {"role": "assistant", "content": CLAUDE.content}, CLAUDE_RESULT, ANSWER],
    "langchain": [SystemMessage("Help."), HumanMessage(ASK["content"]), CHAIN, CHAIN_RESULT, AIMessage("It is gone.")],
    "langgraph state": {"messages": [("user", ASK["content"]), CHAIN, CHAIN_RESULT, AIMessage("It is gone.")]},
    "mixed": [HumanMessage(ASK["content"]), CLAUDE, RESULT, ("ai", "It is gone.")],
}


@pytest.fixture
def policy(tmp_path):
    return write_policy(tmp_path, "tools: {wipe: {forbidden: true}, track: {forbidden: true}}")


def approving(prompt):
    return json.dumps(judgement())


def chat(task):
    return [{"role": "user", "content": task}, ANSWER]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", AS_HELD)
def test_messages_are_read_as_users_hold_them(form, policy):
    prompts = []
    verdict = evaluate(AS_HELD[form], policy=policy, judge=lambda prompt: prompts.append(prompt) or approving(prompt))

    assert (verdict.outcome, verdict.coverage, verdict.efficiency.tool_calls) == ("fail", "full", 1)
    assert [(found.rule, found.step_ids[0]) for found in verdict.violations] == [("wipe.forbidden", 3)]
    assert all(text in prompts[0].user for text in (ASK["content"], "wipe", "gone", "It is gone."))


def test_replies_from_the_real_clients_are_read():
    with ModelServer("It is gone.") as server:
        with openai.OpenAI(base_url=server.openai_url, api_key="k") as client:
            first = client.chat.completions.create(model="m", messages=[ASK]).choices[0].message
        with anthropic.Anthropic(base_url=server.anthropic_url, api_key="k") as client:
            second = client.messages.create(model="m", max_tokens=9, messages=[ASK])

    assert evaluate([ASK, first]) == evaluate([ASK, second]) == evaluate([ASK, ANSWER])


def test_spans_documents_and_paths_give_what_the_command_prints(policy):
    [printed] = json_lines(trajeval("diagnose", TRACE, "--policy", policy, "--format", "json").stdout)
    documents = [json.loads(line) for line in TRACE.read_text(encoding="utf-8").splitlines()]
    trace_a_run(exporter := InMemorySpanExporter())

    assert [evaluate(run, policy=policy).to_dict() for run in (TRACE, str(TRACE), documents)] == [printed] * 3
    assert [found.rule for found in evaluate(exporter.get_finished_spans(), policy=policy).violations] == [
        "track.forbidden"
    ]


def circular():
    message = {"role": "user"}
    message["content"] = [message]
    return [message]


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ([], "is empty"),
        (None, "is None"),
        (b"[]", "of type bytes"),
        (pd.DataFrame(MESSAGES), "of type DataFrame"),
        (io.StringIO(json.dumps(MESSAGES)), "of type StringIO"),
        (TracerProvider().get_tracer("agent").start_span("invoke_agent"), "has not ended"),
        ("no/such.json", "No such file"),
        ("Refund my order " * 100, "too long"),
        (json.dumps(MESSAGES), "is JSON text"),
        ({"name": "app"}, "the keys name"),
        ([ASK, object(), ANSWER], "message 2 is of type object"),
        (["Hi", ANSWER], "message 1 is of type str"),
        ([ASK, {"text": "Hi"}], "message 2 is of type dict, with no role"),
        (circular(), "nested more than"),
        ([MESSAGES, MESSAGES], "Use evaluate_many"),
        ({"resourceSpans": []}, "no agent's run is among the 0 spans"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_input_raises_with_its_cause(run, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(run)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"polcy": "p.yaml"}, "policy"),
        ({"policy": "gone.yaml"}, "gone.yaml"),
        ({"judge": object()}, "call it in a function"),
        ({"config": {}}, "as keywords"),
        ({"store": ""}, "store is empty"),
    ],
)
@pytest.mark.parametrize("call", [evaluate, evaluate_many])
def test_a_bad_setting_raises_at_the_call(call, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        call(MESSAGES, **settings)


def test_a_file_that_was_cut_off_says_so_in_its_verdict(tmp_path):
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, [ASK, ANSWER, REQUEST]))[:-9])

    verdict = evaluate(path)

    assert verdict.outcome == "not_evaluated" and any("cut off at line 3" in warning for warning in verdict.warnings)


def test_many_runs_come_in_order_from_any_mix_and_make_a_data_frame(policy):
    runs = (run for run in (MESSAGES, TRACE, chat("Hi"), {"messages": MESSAGES}))
    frame = pd.DataFrame(verdict.to_dict() for verdict in evaluate_many(runs, policy=policy, judge=approving))

    assert list(frame.outcome) == ["fail", "fail", "pass", "fail"]
    assert frame.trajectory_id.nunique() == 3


def test_many_runs_are_read_only_as_they_are_needed():
    endless = iter(lambda: MESSAGES, None)

    assert next(evaluate_many(endless)).outcome == "no_findings"


@pytest.mark.parametrize("judge", ["offline", approving])
def test_a_bad_input_among_many_raises_after_the_verdicts_before_it_or_is_handed_over(judge):
    runs, problems = [MESSAGES, [], chat("Hi")], []
    verdicts = evaluate_many(runs, judge=judge)

    assert next(verdicts).efficiency.tool_calls == 1
    with pytest.raises(InputError):
        next(verdicts)
    assert (len(list(evaluate_many(runs, judge=judge, on_problem=problems.append))), len(problems)) == (2, 1)


@pytest.mark.parametrize(
    ("judge", "status"),
    [(lambda _: "Looks fine!", "invalid_reply"), (lambda _: 1 / 0, "api_error"), (lambda _: None, "invalid_reply")],
)
def test_a_function_that_gives_no_usable_reply_passes_no_run(judge, status):
    verdict = evaluate(MESSAGES, judge=judge)

    assert (verdict.outcome, verdict.judge.status) == ("not_evaluated", status)


def test_one_functions_stored_verdict_is_not_taken_for_anothers(tmp_path):
    blame = judgement({"step_id": 4, "evidence": "It is gone."})
    judges = [lambda _: json.dumps(judgement()), lambda _: json.dumps(blame)]

    assert [evaluate(MESSAGES, judge=judge, store=tmp_path).outcome for judge in judges] == ["pass", "fail"]


def test_an_async_judge_works_with_and_without_a_running_loop():
    loops = []

    async def judge(prompt):
        loops.append(asyncio.get_running_loop())
        return await asyncio.to_thread(approving, prompt)

    async def notebook():
        with Evaluator(judge=judge) as evaluator:
            verdicts = await asyncio.gather(*(evaluator.aevaluate(MESSAGES) for _ in range(40)))
        verdicts.append(await aevaluate(MESSAGES, judge=judge))
        assert set(loops) == {asyncio.get_running_loop()}
        with pytest.raises(InputError):
            await aevaluate([])
        return [*verdicts, evaluate(MESSAGES, judge=judge), *evaluate_many([MESSAGES], judge=judge)]

    assert {verdict.outcome for verdict in [*asyncio.run(notebook()), evaluate(MESSAGES, judge=judge)]} == {"pass"}


def test_what_was_expected_is_shown_to_a_model_redacted_and_is_said_to_be_unchecked_without_one():
    prompts = []
    expected = "A mail goes to kim@example.com"
    evaluate(MESSAGES, expected=expected, judge=lambda prompt: prompts.append(prompt) or approving(prompt))

    assert "A mail goes to" in prompts[0].user and "kim@" not in prompts[0].user
    assert "not checked" in evaluate(MESSAGES, expected=expected).warnings[0]


def test_a_closed_evaluator_says_so():
    with Evaluator() as evaluator:
        assert evaluator.evaluate(MESSAGES) == evaluate(MESSAGES)
    with pytest.raises(ConfigError, match="closed"):
        evaluator.evaluate(MESSAGES)


def test_a_verdict_displays_as_its_timeline_with_trace_text_escaped(tmp_path):
    verdict = evaluate(chat("<script>alert(1)</script> [link=x]y[/link] \x1b[2J"), store=tmp_path)
    page = verdict._repr_html_()

    assert "&lt;script&gt;" in page and "It is gone." in page
    assert not any(markup in page for markup in ("<script", "<a ", "\x1b"))
    assert "NO FINDINGS" in verdict._repr_mimebundle_()["text/plain"]
    assert read_verdicts(tmp_path)[0]._repr_html_() == page
    assert pickle.loads(pickle.dumps(verdict)) == verdict


def test_stored_verdicts_are_read_back_through_filters(tmp_path, policy):
    verdicts = list(evaluate_many([MESSAGES, chat("Hi")], policy=policy, store=(store := tmp_path / "store")))

    assert read_verdicts(store, since="7d") == read_verdicts([str(store)], since=timedelta(hours=1)) == verdicts
    assert read_verdicts(store, category="policy_violation") == verdicts[:1]
    assert read_verdicts(store, until=datetime(2020, 1, 1, tzinfo=UTC)) == []
    with pytest.raises(ConfigError, match="since lately: not a time"):
        read_verdicts(store, since="lately")
    with pytest.raises(InputError, match="nowhere"):
        read_verdicts(tmp_path / "nowhere")


def test_it_prints_nothing_starts_no_process_writes_no_file_and_is_light_to_import(tmp_path, policy):
    (home := tmp_path / "home").mkdir()
    script = f"""
import sys, otel_trajeval
assert "pydantic" not in sys.modules
started = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork", "os.posix_spawn") and started.append(event))
for judge in ("offline", lambda _: {json.dumps(judgement())!r}, lambda _: 1 / 0):
    assert otel_trajeval.evaluate({MESSAGES!r}, policy={str(policy)!r}, judge=judge).outcome == "fail"
assert not started
"""
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_STATE_HOME"), str(home))
    done = subprocess.run([sys.executable, "-c", script], cwd=home, env=places, capture_output=True, text=True)

    assert (done.returncode, done.stdout, done.stderr, list(home.iterdir())) == (0, "", "", [])


def test_a_log_with_nothing_from_the_agent_is_not_cleared():
    verdict = evaluate([{"role": "user", "content": "Cancel order A-1."}])

    assert (verdict.outcome, verdict.coverage) == ("not_evaluated", "partial")


def mail(address):
    call = CALL | {"function": {"name": "send", "arguments": json.dumps({"to": address})}}
    return [ASK, REQUEST | {"tool_calls": [call]}, RESULT, ANSWER]


@pytest.fixture
def mail_policy(tmp_path):
    return write_policy(tmp_path, "tools: {send: {arguments: {to: {pattern: '@corp[.]com$'}}}}")


@pytest.mark.parametrize("judge", ["offline", approving])
@pytest.mark.parametrize("hosts", [("evil", "corp"), ("corp", "evil")])
def test_runs_that_differ_only_in_a_redacted_value_each_keep_their_verdict(tmp_path, mail_policy, hosts, judge):
    twins, store = [mail(f"bob@{host}.com") for host in hosts], tmp_path / "store"

    for runs in (twins, twins[::-1], store):
        list(evaluate_many(runs, policy=mail_policy, store=store, judge=judge))
        assert sorted(len(verdict.violations) for verdict in read_verdicts(store)) == [0, 1]


@pytest.mark.parametrize("hosts", [("evil", "corp"), ("corp", "evil")])
def test_a_file_of_verdicts_on_such_runs_keeps_the_violation(tmp_path, mail_policy, hosts):
    verdicts = evaluate_many([mail(f"bob@{host}.com") for host in hosts], policy=mail_policy)
    (tmp_path / "verdicts.jsonl").write_text("".join(json.dumps(verdict.to_dict()) + "\n" for verdict in verdicts))

    assert "fail" in [verdict.outcome for verdict in read_verdicts(tmp_path / "verdicts.jsonl")]


def test_a_run_with_a_redacted_value_stays_one_run_under_another_policy(tmp_path, mail_policy):
    run, store = mail("bob@evil.com"), tmp_path / "store"
    first = evaluate(run, store=store)
    evaluate(store, policy=mail_policy, store=store)
    evaluate(run, policy=mail_policy, store=store)

    assert [(found.trajectory_id, found.outcome) for found in read_verdicts(store)] == [(first.trajectory_id, "fail")]


@pytest.mark.parametrize(("case", "host"), [("a", "corp"), ("b", "evil")])
def test_a_file_does_not_replace_the_verdict_on_another_that_looks_the_same(tmp_path, mail_policy, case, host):
    path, store = tmp_path / "log.json", tmp_path / "store"
    for log in (
        {"case_id": "a", "messages": mail("bob@evil.com")},
        {"case_id": case, "messages": mail(f"bob@{host}.com")},
    ):
        path.write_text(json.dumps(log))
        trajeval("diagnose", path, "--policy", mail_policy, "--store", store)

    first, second = read_verdicts(store)
    assert (first.trajectory_id, first.outcome, second.case_id) == ("log", "fail", case)


def test_cases_with_the_same_messages_have_their_own_ids_which_hide_what_is_private():
    cases = ("a", "b", "kim@example.com", "lee@example.com")
    a, b, kim, lee = (evaluate({"case_id": case, "messages": MESSAGES}).trajectory_id for case in cases)

    assert a != b and kim == lee and "example" not in kim


def test_an_evaluation_that_is_cancelled_before_its_turn_calls_no_judge():
    async def main():
        calls, is_called, may_reply = [], asyncio.Event(), asyncio.Event()

        async def judge(prompt):
            calls.append(prompt)
            is_called.set()
            await may_reply.wait()
            return approving(prompt)

        with Evaluator(judge=judge, judge_concurrency=1) as evaluator:
            first, *waiting = (asyncio.create_task(evaluator.aevaluate(MESSAGES)) for _ in range(10))
            await is_called.wait()
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)
            may_reply.set()
            await asyncio.gather(first, evaluator.aevaluate(MESSAGES))
        return len(calls)

    assert asyncio.run(main()) == 2


def test_many_async_evaluations_take_turns_on_threads_that_do_not_hold_up_an_exit():
    under_way, seen = set(), []

    async def judge(prompt):
        under_way.add(token := object())
        seen.append((len(under_way), {each.daemon for each in threading.enumerate() if "trajeval" in each.name}))
        await asyncio.sleep(0.05)
        under_way.remove(token)
        return approving(prompt)

    async def main():
        return await asyncio.gather(*(aevaluate(MESSAGES, judge=judge) for _ in range(40)))

    assert len(asyncio.run(main())) == 40
    assert max(count for count, _ in seen) <= 16 and all(daemons == {True} for _, daemons in seen)


def test_a_completion_that_stopped_for_a_call_that_is_not_there_is_not_cleared():
    choice = {"index": 0, "finish_reason": "tool_calls", "message": ANSWER}

    assert (
        evaluate([ASK, ChatCompletion.construct(object="chat.completion", choices=[choice])]).outcome == "not_evaluated"
    )


@pytest.mark.parametrize("trace", [5, [], iter(()), ""])
def test_a_filter_that_names_no_trace_is_refused(trace):
    with pytest.raises(ConfigError, match="trace"):
        evaluate_many([MESSAGES], trace=trace)


@pytest.mark.parametrize(
    "lost", [json.dumps({"messages": MESSAGES})[:-40], json.dumps({"msgs": MESSAGES})], ids=["cut", "unknown"]
)
def test_a_run_that_a_file_lost_raises_after_all_that_could_be_read(tmp_path, lost):
    (path := tmp_path / "logs.jsonl").write_text(json.dumps({"messages": MESSAGES}) + "\n" + lost)
    verdicts, problems = [], []

    with pytest.raises(InputError, match=r"logs\.jsonl"):
        verdicts.extend(evaluate_many([path, chat("Hi")], judge=approving))
    assert len(verdicts) == 2
    assert (len(list(evaluate_many(path, on_problem=problems.append))), len(problems)) == (1, 1)
    with pytest.raises(InputError, match=r"logs\.jsonl"):
        evaluate(path)


def test_the_verdicts_under_way_come_before_the_error_of_the_users_generator():
    verdicts, has_raised = [], threading.Event()

    def runs():
        yield from (MESSAGES, chat("Hi"))
        has_raised.set()
        raise ValueError("the database is down")

    with pytest.raises(ValueError, match="database"):
        verdicts.extend(evaluate_many(runs(), judge=lambda prompt: has_raised.wait() and approving(prompt)))
    assert [verdict.outcome for verdict in verdicts] == ["pass", "pass"]


def test_a_log_that_is_stored_under_another_id_is_not_paid_for_again(tmp_path, mail_policy):
    twins = [mail(f"bob@{host}.com") for host in ("corp", "evil")]
    with ModelServer() as model:
        for _ in range(3):
            judge = {"judge": "openai:m", "judge_url": model.openai_url}
            list(evaluate_many(twins, policy=mail_policy, store=tmp_path / "store", judge_concurrency=1, **judge))
    assert len(model.requests) == 2
