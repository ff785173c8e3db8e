"""However the process is ended, finished runs get their verdicts, and the application's own handling is kept."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from textwrap import dedent

import pytest

from tests.support.backend import Backend, eventually
from tests.support.model_server import ModelServer, Reply
from tests.support.paths import EXAMPLES, ROOT
from tests.support.receiver import free_port

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")

PRELUDE = f"""
import os, signal, sys, threading, time
from opentelemetry.sdk.trace import TracerProvider
from examples.refund_agent import agent
from otel_trajeval import TrajectoryProcessor

provider = TracerProvider(shutdown_on_exit=False)

def start(*exporter, **settings):
    provider.add_span_processor(TrajectoryProcessor(*exporter, policy="{EXAMPLES}/policies/refund.yaml", **settings))

def elsewhere(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

def stop(*_):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
"""
KILLED = -signal.SIGTERM


@pytest.fixture
def backend():
    with Backend() as running:
        yield running


def environment(backend):
    return os.environ | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": backend.http_url, "PYTHONPATH": str(ROOT)}


def script(backend, body):
    command = [sys.executable, "-c", PRELUDE + dedent(body)]
    return subprocess.run(command, env=environment(backend), capture_output=True, text=True, timeout=120)


def outcomes(backend):
    return [span.attributes["trajeval.outcome"] for span in backend.verdicts]


ENDINGS = {
    "no shutdown": ("start(); agent.run(provider)", 0),
    "default action": ("start(); agent.run(provider); stop()", KILLED),
    "an earlier handler that exits": (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); start(); agent.run(provider); stop()",
        7,
    ),
    "a later handler that chains, and raises the signal again": (
        """
        def handle(*_):
            assert before is signal.SIG_DFL
            agent.run(provider)
            signal.signal(signal.SIGTERM, before)
            stop()
        start()
        before = signal.signal(signal.SIGTERM, handle)
        stop()
        """,
        KILLED,
    ),
    "an event loop's handler": (
        """
        import asyncio
        async def main():
            stopped = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
            os.kill(os.getpid(), signal.SIGTERM)
            await stopped.wait()
            agent.run(provider)
        start()
        asyncio.run(main())
        """,
        0,
    ),
    "set up off the main thread": ("elsewhere(start); elsewhere(lambda: agent.run(provider)); stop()", KILLED),
    "set up while the main thread is blocked": (
        "elsewhere(lambda: (time.sleep(0.2), start(), agent.run(provider), stop()))",
        KILLED,
    ),
    "set up off the main thread, under a handler that raises the signal again": (
        """
        def handle(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            stop()
        signal.signal(signal.SIGTERM, handle)
        elsewhere(lambda: (start(), agent.run(provider)))
        stop()
        """,
        KILLED,
    ),
    "a worker forked while the main thread is blocked": (
        """
        def serve():
            time.sleep(0.2)
            start()
            if os.fork() == 0:
                agent.run(provider)
                stop()
            assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
        elsewhere(serve)
        """,
        0,
    ),
    "a multiprocessing worker whose main thread the signal does not wake": (
        """
        import multiprocessing
        def work():
            agent.run(provider)
            threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start()
            threading.Event().wait()
        start()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join(60)
        worker.kill()
        assert worker.exitcode == -signal.SIGTERM
        """,
        0,
    ),
    "a multiprocessing worker that outlives a SIGTERM of its own, and one of its child": (
        """
        import multiprocessing
        def work():
            agent.run(provider)
            before = signal.signal(signal.SIGTERM, lambda *_: None)
            signal.raise_signal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, before)
            if os.fork() == 0:
                signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
                stop()
            os.wait()
            time.sleep(2)
        start()
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        """,
        0,
    ),
    "a forked worker": (
        """
        start()
        if os.fork() == 0:
            agent.run(provider)
            stop()
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
        """,
        0,
    ),
}


@pytest.mark.parametrize(("body", "status"), ENDINGS.values(), ids=ENDINGS)
def test_a_finished_run_gets_its_verdict_and_the_exit_status_is_kept(backend, body, status):
    done = script(backend, body)
    assert (done.returncode, outcomes(backend)) == (status, ["fail"]), done.stderr


@pytest.mark.parametrize("step", ["Inbox.close", "ProcessorScheduler.wait", "ProcessorScheduler.stop", "Outbox.close"])
def test_sigterm_at_any_step_of_a_shutdown_loses_nothing(backend, step):
    """Leaving `with multiprocessing.Pool()` signals the workers just as they begin to shut down."""
    body = f"""
    def signal_after_step(frame, event, _):
        if event == "return" and frame.f_code.co_qualname == {step!r}:
            stop()
    start(); agent.run(provider)
    sys.setprofile(signal_after_step)
    provider.shutdown()
    """
    done = script(backend, body)
    assert (done.returncode, outcomes(backend), done.stderr) == (KILLED, ["fail"], "")


@pytest.mark.parametrize("setup", ["exit_on_sigterm(); begin()", "begin(); exit_on_sigterm()"])
def test_a_handler_that_exits_does_not_wait_on_a_slow_judge_until_sigkill(backend, setup):
    """Left to `shutdown_seconds`, the script would outlast its own time limit."""
    with ModelServer(Reply(delay=600)) as model:
        body = f"""
        exit_on_sigterm = lambda: signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        begin = lambda: start(judge="openai:m", judge_url="{model.openai_url}", shutdown_seconds=600,
                              judge_timeout_seconds=600, evaluate_in="thread")
        {setup}; agent.run(provider); stop()
        """
        done = script(backend, body)
    assert (done.returncode, outcomes(backend)) == (7, ["fail"]), done.stderr


def test_what_sigterm_loses_is_logged(backend):
    body = """
    from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
    class Down(SpanExporter):
        def export(self, spans): return SpanExportResult.FAILURE
    start(Down(), shutdown_seconds=2); agent.run(provider); stop()
    """
    done = script(backend, body)
    assert done.returncode == KILLED
    assert "its verdicts are lost" in done.stderr or "not evaluated within" in done.stderr


def test_uvicorn_loses_no_verdict_to_a_slow_judge(backend, tmp_path):
    port = free_port()

    def get(path):
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60).status

    with ModelServer(Reply(delay=600)) as model:
        body = f"""
        start(judge="openai:m", judge_url="{model.openai_url}")
        async def asgi(scope, receive, send):
            if scope["path"] == "/run":
                agent.run(provider)
            await send(dict(type="http.response.start", status=200))
            await send(dict(type="http.response.body", body=b""))
        """
        (tmp_path / "app.py").write_text(PRELUDE + dedent(body))
        command = [sys.executable, "-m", "uvicorn", "app:asgi", "--host=127.0.0.1", f"--port={port}", "--lifespan=off"]
        server = subprocess.Popen(command, cwd=tmp_path, env=environment(backend))
        try:
            eventually(lambda: get("/"))
            assert [get("/run") for _ in range(4)] == [200] * 4
            server.terminate()
            assert server.wait(60) == KILLED
        finally:
            server.kill()
    assert outcomes(backend) == ["fail"] * 4
