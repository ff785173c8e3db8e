"""The user's own function as the judge, and the registry of providers."""

import asyncio
import json
import threading

import pytest

from otel_trajeval.errors import ConfigError
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.judge import Completion, JudgeError, Prompt
from otel_trajeval.llm import PROVIDERS, FunctionModel, JudgeClient, JudgeLimits, awaiting_on, is_judging
from otel_trajeval.settings import load_settings
from tests.support.model_server import judgement
from tests.support.runs import refund_run

PROMPT = Prompt("system", "user", {"type": "object"})


def ask(function, check=str, **given):
    model = FunctionModel(function)
    settings = load_settings(judge=model.name, **given)
    limits = JudgeLimits(settings)
    try:
        return JudgeClient(settings, limits, model).ask(PROMPT, check=check)
    finally:
        limits.close()


def as_async(function):
    async def judge(prompt):
        await asyncio.sleep(0)
        return function(prompt)

    return judge


either = pytest.mark.parametrize("kind", [lambda function: function, as_async], ids=["sync", "async"])


@either
def test_the_function_gets_the_prompt_and_is_not_traced(kind):
    reply, run = ask(kind(lambda prompt: f"{prompt.system} {prompt.user} {prompt.schema.pop('type')} {is_judging()}"))
    assert (reply, run.status, run.calls, run.cost_usd) == ("system user object True", "ok", 1, None)
    assert PROMPT.schema == {"type": "object"}


@either
@pytest.mark.parametrize("failure", [ValueError("no quota"), TimeoutError(), SystemExit(0), asyncio.CancelledError()])
def test_whatever_it_raises_is_a_judge_error(kind, failure):
    def judge(_):
        raise failure

    reply, run = ask(kind(judge))
    assert (reply, run.status) == (None, "api_error")
    assert f"{type(failure).__name__}: {failure}".strip() in run.error


def test_its_reply_is_checked():
    def refuse(_):
        raise JudgeError("invalid_reply", "the reply is not JSON")

    assert ask(lambda _: "fine", refuse)[1].status == "invalid_reply"
    assert "returned NoneType" in ask(lambda _: None)[1].error


def test_two_functions_of_one_name_do_not_share_replies(tmp_path):
    assert [ask(lambda _, reply=reply: reply, data_dir=tmp_path)[0] for reply in "ab"] == ["a", "b"]


def test_it_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert ask(lambda _: "{}")[0] == "{}"
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("judge", ["llama3:8b", "opnai:m"])
def test_an_overridden_judge_must_have_a_known_provider_or_its_address_would_be_dropped(tmp_path, monkeypatch, judge):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    (config := tmp_path / "trajeval.yaml").write_text(f"judge_url: http://127.0.0.1:9/v1\njudge: {judge}")
    with pytest.raises(ConfigError, match=f"'{judge}' is not a judge"):
        RunEvaluator(load_settings(config, judge="openai:m"))


def test_a_function_that_hangs_times_out():
    release, cancelled = threading.Event(), threading.Event()

    async def forever(_):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    assert ask(lambda _: release.wait(), judge_timeout_seconds=0.05)[1].status == "timeout"
    release.set()
    assert ask(forever, judge_timeout_seconds=1)[1].status == "timeout"
    assert cancelled.wait(30)


def test_an_async_function_keeps_one_loop_or_uses_the_callers():
    loops = []

    async def judge(_):
        loops.append(asyncio.get_running_loop())
        return "{}"

    async def application():
        ask(judge)
        with awaiting_on(asyncio.get_running_loop()):
            await asyncio.to_thread(ask, judge)
        return asyncio.get_running_loop()

    ask(judge)
    own = asyncio.run(application())
    assert loops == [loops[0], loops[0], own] and own is not loops[0]


def test_a_provider_is_one_entry_in_the_registry(monkeypatch):
    class Canned:
        address, is_local = None, True

        def __init__(self, settings):
            pass

        def check(self):
            pass

        load = check

        def ask(self, prompt, *, deadline):

            return Completion(json.dumps(judgement()), None)

    with pytest.raises(ConfigError, match=r"'canned:m' is not a judge. Write offline, anthropic:MODEL, openai:MODEL"):
        RunEvaluator(load_settings(judge="canned:m"))
    monkeypatch.setitem(PROVIDERS, "canned", Canned)
    with RunEvaluator(load_settings(judge="canned:m")) as evaluator:
        assert evaluator.evaluate(refund_run(39.5)).verdict.outcome == "pass"


def test_a_client_that_belongs_to_another_loop_fails_with_the_remedy():
    async def notebook():
        bound = asyncio.get_running_loop().create_future()
        return ask(lambda _: bound)[1]

    run = asyncio.run(notebook())
    assert run.status == "api_error" and "use only aevaluate" in run.error
