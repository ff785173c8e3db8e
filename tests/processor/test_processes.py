"""What only a process of its own can show: exit, fork, start-up and imports."""

import os
import select
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from otel_trajeval.settings import Settings
from otel_trajeval.store import stored_runs
from tests.support.backend import Backend, eventually
from tests.support.judging import judge_settings
from tests.support.model_server import ModelServer, Reply
from tests.support.paths import EXAMPLES, ROOT

PRELUDE = """
import os, sys, threading
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from otel_trajeval import TrajectoryProcessor
from tests.support.tracing import agent_span, chat, short_run
"""


@pytest.fixture
def backend():
    with Backend() as running:
        yield running


def python(backend, *arguments, launcher=(), **variables):
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.grpc_url, "PYTHONPATH": str(ROOT)}
    command = [*launcher, sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | endpoint | variables, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return done


def script(backend, body, **options):
    return python(backend, "-c", PRELUDE + dedent(body), **options)


def test_a_short_script_loses_no_verdict_and_its_judge_is_not_judged(backend):
    with ModelServer() as model:
        body = f"""
        provider = TracerProvider(sampling.ALWAYS_ON)
        trace.set_tracer_provider(provider)
        provider.add_span_processor(TrajectoryProcessor(judge="anthropic:m", judge_url="{model.anthropic_url}"))
        short_run(provider.get_tracer("shop"))
        """
        assert script(backend, body, ANTHROPIC_API_KEY="scripted").stderr == ""
    assert ([span.name for span in backend.spans], len(model.requests)) == (["verdict: pass"], 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_evaluates_its_own_runs_and_none_of_its_parents(backend):
    body = """
    provider = TracerProvider()
    provider.add_span_processor(TrajectoryProcessor())
    tracer = provider.get_tracer("shop")
    with agent_span(tracer):
        chat(tracer)
        if os.fork() == 0:
            short_run(tracer, context=trace.set_span_in_context(trace.INVALID_SPAN))
            sys.exit()  # which ends the parent's span here too
        os.wait()
    """
    script(backend, body)
    assert len({span.trace_id for span in backend.verdicts}) == len(backend.verdicts) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("evaluate_in", ["process", "thread"])
def test_work_in_a_child_forked_under_an_open_span_is_a_run_of_its_own(backend, tmp_path, evaluate_in):
    """The executor's worker keeps the span that it was forked under, so its later jobs are in that trace too."""
    (policy := tmp_path / "policy.yaml").write_text("allowed: [search]")
    body = f"""
    import multiprocessing, queue
    from concurrent.futures import ProcessPoolExecutor
    provider, verdicts = TracerProvider(), queue.Queue()
    settings = dict(policy={str(policy)!r}, evaluate_in={evaluate_in!r}, root_grace_seconds=200)
    provider.add_span_processor(TrajectoryProcessor(on_verdict=verdicts.put, **settings))
    tracer = provider.get_tracer("shop")
    def job(tool):
        with agent_span(tracer):
            call = {{"name": tool, "call.arguments": "{{}}", "call.result": "Done."}}
            call = {{"gen_ai.tool." + key: value for key, value in call.items()}}
            tracer.start_span("tool", attributes={{"gen_ai.operation.name": "execute_tool", **call}}).end()
            chat(tracer)
        verdict = verdicts.get(timeout=60)
        print(verdict.outcome, verdict.coverage, verdict.trajectory_id == verdict.trace_id, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with agent_span(tracer):
            pool.submit(job, "search").result()
            chat(tracer)
        pool.submit(job, "delete_account").result()
    print(verdicts.get(timeout=60).outcome)
    """
    assert script(backend, body).stdout.splitlines() == ["no_findings full False", "fail full False", "no_findings"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_multiprocessing_worker_loses_no_verdict_when_it_ends(backend):
    body = """
    import multiprocessing
    provider = TracerProvider()
    provider.add_span_processor(TrajectoryProcessor())
    worker = multiprocessing.get_context("fork").Process(target=short_run, args=[provider.get_tracer("shop")])
    worker.start()
    worker.join()
    """
    assert script(backend, body).stderr == ""
    assert len(backend.verdicts) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("rules", ["allowed: [search]", "python: [checks.py:holds]"])
def test_a_worker_that_gevent_patches_after_the_fork_is_not_blocked_and_loses_no_verdict(backend, tmp_path, rules):
    (tmp_path / "checks.py").write_text("def holds(run): pass")
    (policy := tmp_path / "policy.yaml").write_text(rules)
    body = f"""
    import signal
    provider, verdicts = TracerProvider(), []
    provider.add_span_processor(TrajectoryProcessor(policy={str(policy)!r}, on_verdict=verdicts.append))
    if os.fork() == 0:
        signal.alarm(60)
        import gevent.monkey
        gevent.monkey.patch_all()
        gevent.spawn(short_run, provider.get_tracer("shop")).get()
        while not verdicts:
            gevent.sleep(0.05)
        print(verdicts[0].outcome, flush=True)
        short_run(provider.get_tracer("shop"))
        gevent.get_hub().loop.run_callback(os.kill, os.getpid(), signal.SIGTERM)
        gevent.sleep(60)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    over_http = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend.http_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    done = script(backend, body, **over_http)
    assert (done.stdout.split(), len(backend.verdicts)) == (["no_findings", "-15"], 2), done.stderr


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_no_large_import_is_left_to_our_threads_where_a_fork_would_inherit_its_lock(backend, provider):
    with ModelServer() as model:
        body = f"""
        provider = TracerProvider()
        provider.add_span_processor(TrajectoryProcessor(**{judge_settings(model, provider)}))
        before = set(sys.modules)
        short_run(provider.get_tracer("shop"))
        provider.shutdown()
        print(*set(sys.modules) - before)
        """
        late = script(backend, body).stdout.split()
    assert not [name for name in late if name == "grpc" or name.startswith((provider, "genai_prices"))]
    assert [span.name for span in backend.spans] == ["verdict: pass"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_during_shutdown_gives_up_the_judge_and_no_span(backend):
    with ModelServer(Reply(delay=600)) as model:
        body = f"""
        import contextlib, signal
        provider = TracerProvider()
        settings = {judge_settings(model, delivery="annotate", shutdown_seconds=120)}
        provider.add_span_processor(TrajectoryProcessor(**settings))
        short_run(provider.get_tracer("shop"))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        with contextlib.suppress(KeyboardInterrupt):
            provider.shutdown()
        """
        script(backend, body)
    assert (len(backend.spans), len(backend.verdicts)) == (2, 1)


@pytest.mark.parametrize("mishap", ["sys.executable = '/missing/python'", "sys.frozen = True"])
def test_where_no_child_process_can_start_a_thread_evaluates(backend, mishap):
    body = f"""
    {mishap}
    judged = threading.Event()
    provider = TracerProvider()
    provider.add_span_processor(TrajectoryProcessor(on_verdict=lambda verdict: judged.set()))
    short_run(provider.get_tracer("shop"))
    judged.wait()
    """
    assert "evaluated on a thread" in script(backend, body).stderr
    assert len(backend.verdicts) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="finds the child through /proc")
def test_a_child_process_that_dies_is_replaced(backend):
    body = """
    import queue
    from tests.support.processes import children_of
    verdicts = queue.Queue()
    provider = TracerProvider()
    provider.add_span_processor(TrajectoryProcessor(on_verdict=verdicts.put))
    for _ in range(2):
        short_run(provider.get_tracer("shop"))
        verdicts.get()
        [child] = children_of(os.getpid())
        os.kill(child, 9)
    """
    assert "is being replaced" in script(backend, body).stderr
    assert len(backend.verdicts) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="finds the child through /proc")
def test_ctrl_c_does_not_reach_a_child_process_that_is_starting(backend):
    body = """
    import signal, time
    from tests.support.processes import children_of
    os.setsid()
    signal.signal(signal.SIGINT, lambda *_: None)
    provider = TracerProvider()
    provider.add_span_processor(TrajectoryProcessor())
    short_run(provider.get_tracer("shop"))
    while not children_of(os.getpid()):
        time.sleep(0.01)
    time.sleep(0.05)
    os.killpg(os.getpid(), signal.SIGINT)
    """
    assert script(backend, body).stderr == ""
    assert len(backend.verdicts) == 1


def zero_code(backend, **variables):
    body = """
    import time
    short_run(trace.get_tracer("shop"))
    time.sleep(0.5)  # long enough for the child process to be started, which must not be instrumented in its turn
    """
    exporters = {"OTEL_TRACES_EXPORTER": "otlp,trajeval", "OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    return script(
        backend, body, launcher=[Path(sys.executable).with_name("opentelemetry-instrument")], **exporters | variables
    )


def test_it_starts_with_no_code_change(backend):
    assert zero_code(backend).stderr == ""
    assert sorted(span.name for span in backend.spans) == ["chat model", "invoke_agent", "verdict: no findings"]


def test_with_no_code_change_it_can_annotate(backend):
    assert zero_code(backend, OTEL_TRACES_EXPORTER="trajeval", TRAJEVAL_DELIVERY="annotate").stderr == ""
    assert (len(backend.spans), [span.name for span in backend.verdicts]) == (2, ["invoke_agent"])


def test_with_no_code_change_a_bad_setting_costs_the_application_no_span(backend):
    assert "TRAJEVAL_JUDGE" in zero_code(backend, TRAJEVAL_JUDGE="oracle").stderr
    assert len(backend.spans) == 2


def test_the_example_is_a_script_that_exports_its_trace(backend):
    assert "refunded" in python(backend, EXAMPLES / "refund_agent/agent.py").stdout
    assert len(backend.spans) == 12


def test_importing_the_processor_loads_nothing_beyond_the_sdk(backend):
    body = "import sys, opentelemetry.sdk.trace; old = set(sys.modules); from otel_trajeval import TrajectoryProcessor"
    loaded = python(backend, "-c", body + "; print(*set(sys.modules) - old)").stdout.split()
    assert set(loaded) - sys.stdlib_module_names == {
        "otel_trajeval",
        "otel_trajeval.processor",
        "otel_trajeval.processor.processor",
    }


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("runs_before", [0, 4])
def test_a_daemon_whose_parent_has_gone_stores_every_verdict(backend, tmp_path, runs_before):
    """A judged run that is flushed is stored by the application, and the rest by its child process."""
    with ModelServer() as model:
        settings = judge_settings(model, store=str(tmp_path), sampling="share", sample_share=0.5)
        body = f"""
        import queue, time
        verdicts, provider, parent = queue.Queue(), TracerProvider(), os.getpid()
        provider.add_span_processor(TrajectoryProcessor(on_verdict=verdicts.put, **{settings!r}))
        def run(number):
            short_run(provider.get_tracer("shop"), f"Is shop {{number}} open?")
            if number % 2:
                provider.force_flush()
            verdicts.get(timeout=120)
        for number in range({runs_before}):
            run(number)
        if os.fork():
            sys.exit()
        while os.getppid() == parent:
            time.sleep(0.05)
        for number in range({runs_before}, 24):
            run(number)
        """
        script(backend, body)
    assert len(list(stored_runs(tmp_path, Settings()))) == 24


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_ends_with_an_application_killed_during_a_model_call_though_a_fork_lives_on():
    with ModelServer(Reply(delay=600)) as model:
        body = f"""
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter
        provider, settings = TracerProvider(), {judge_settings(model, judge_timeout_seconds=600)}
        provider.add_span_processor(TrajectoryProcessor(ConsoleSpanExporter(), **settings))
        short_run(provider.get_tracer("shop"))
        input()
        if os.fork() == 0:
            os.close(2)
            os.read(0, 1)
        os.kill(os.getpid(), 9)
        """
        command = [sys.executable, "-W", "ignore", "-c", PRELUDE + dedent(body)]
        with subprocess.Popen(command, 0, cwd=ROOT, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as application:
            eventually(lambda: model.requests)
            application.stdin.write(b"\n")
            # The child shares this pipe with the application, so it ends only when both have.
            assert select.select([application.stderr], [], [], 120)[0] and application.stderr.read() == b""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_does_not_hang_under_a_provider_whose_resource_was_given_outright(backend):
    body = """
    import multiprocessing
    from opentelemetry.sdk.resources import Resource
    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    provider.add_span_processor(TrajectoryProcessor())
    short_run(provider.get_tracer("shop"))
    provider.force_flush()
    worker = multiprocessing.get_context("fork").Process(target=short_run, args=[provider.get_tracer("shop")])
    worker.start()
    worker.join(60)
    worker.kill()
    """
    script(backend, body, OTEL_EXPORTER_OTLP_ENDPOINT=backend.http_url, OTEL_EXPORTER_OTLP_PROTOCOL="http/protobuf")
    assert len(backend.verdicts) == 2


def test_a_forked_worker_evaluates_after_the_application_has_removed_a_secret(backend, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("allowed: [lookup_order]\nsigning_key: {env: SIGNING_KEY}")
    body = f"""
    from examples.refund_agent import agent
    provider, verdicts = TracerProvider(), []
    provider.add_span_processor(TrajectoryProcessor(policy={str(policy)!r}, on_verdict=verdicts.append))
    del os.environ["SIGNING_KEY"]
    if os.fork() == 0:
        agent.run(provider, correct=True)
        provider.force_flush()
        print([verdict.outcome for verdict in verdicts], flush=True)
        os._exit(0)
    os.wait()
    """
    assert script(backend, body, SIGNING_KEY="secret").stdout == "['fail']\n"


@pytest.mark.skipif(sys.platform != "linux", reason="finds the child through /proc")
def test_a_forked_worker_keeps_its_policy_when_its_child_is_replaced_after_an_edit(backend, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("allowed: [lookup_order, get_policy, get_customer]")
    body = f"""
    from pathlib import Path
    from examples.refund_agent import agent
    from tests.support.tracing import workers
    from tests.support.backend import eventually
    provider, verdicts, policy = TracerProvider(), [], Path({str(policy)!r})
    provider.add_span_processor(TrajectoryProcessor(policy=policy, evaluate_in="process", on_verdict=verdicts.append))
    if os.fork() == 0:
        agent.run(provider, correct=True)
        eventually(lambda: verdicts, timeout=60)
        policy.write_text("allowed: [lookup_order, get_policy, get_customer, issue_refund]")
        os.kill(*workers(), 9)
        agent.run(provider, correct=True)
        eventually(lambda: len(verdicts) == 2, timeout=60)
        print([len(verdict.violations) for verdict in verdicts], flush=True)
        os._exit(0)
    os.wait()
    """
    done = script(backend, body)
    assert done.stdout == "[1, 1]\n"
