"""The fixture, in a user's own pytest run."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from examples.refund_agent import agent
from otel_trajeval import ConfigError
from otel_trajeval.otlp import from_readable
from otel_trajeval.testing.capture import Capture, Recorder
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import EXAMPLES, ROOT
from tests.support.policies import write_policy


def pytest_run(folder, source):
    (folder / "test_agent.py").write_text(dedent(source))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:langsmith_plugin",
        "-q",
        "-rA",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180).stdout


def test_assertions_hold_or_fail_with_the_timeline(tmp_path):
    output = pytest_run(
        tmp_path,
        """
        import pytest
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from examples.refund_agent import agent
        from tests.support.paths import EXAMPLES
        from tests.support.tracing import short_run

        POLICY = EXAMPLES / "policies/refund.yaml"

        def test_correct(trajeval):
            agent.run(trajeval.provider, correct=True)
            trajeval.assert_ok()
            trajeval.assert_policy(POLICY)
            with pytest.raises(AssertionError, match="meant to fail"):
                trajeval.assert_fails()

        def test_wrong(trajeval):
            agent.run(trajeval.provider)
            trajeval.assert_fails(at="issue_refund", category="policy_violation", policy=POLICY)
            with pytest.raises(AssertionError, match="meant to be get_policy, and is issue_refund"):
                trajeval.assert_fails(at="get_policy")
            with pytest.raises(AssertionError, match="broke the policy"):
                trajeval.assert_policy(POLICY)

        def test_providers(trajeval):
            with pytest.raises(AssertionError, match="No agent run is among the 0 spans"):
                trajeval.assert_ok()
            short_run(trace.get_tracer("global"))
            assert trajeval.verdict().outcome == "no_findings"
            trajeval.watch(own := TracerProvider())
            short_run(own.get_tracer("own"))
            assert len(trajeval.verdicts()) == 2

        def test_unchecked(trajeval, tmp_path):
            (policy := tmp_path / "policy.yaml").write_text("end_states: {paid: {state.paid: true}}")
            short_run(trace.get_tracer("global"))
            with pytest.raises(AssertionError, match="not evaluated: The rule end_states could not be checked"):
                trajeval.assert_ok(policy=policy)
            with pytest.raises(AssertionError, match="end_states could not be checked"):
                trajeval.assert_policy(policy)

        def test_that_fails(trajeval):
            agent.run(trajeval.provider)
            trajeval.assert_ok()
        """,
    )
    assert "1 failed, 4 passed" in output, output
    assert "FAILED test_agent.py::test_that_fails" in output
    assert "The run failed" in output and "lookup_order" in output and "retry of 3" in output


def test_a_suite_that_does_not_use_the_fixture_loads_only_the_plugin(tmp_path):
    output = pytest_run(
        tmp_path,
        """
        import sys

        def test_imports():
            loaded = {name for name in sys.modules if name.startswith(("otel_trajeval", "opentelemetry", "pydantic"))}
            assert loaded == {"otel_trajeval", "otel_trajeval.testing", "otel_trajeval.testing.plugin"}
        """,
    )
    assert "1 passed" in output, output


@pytest.fixture
def wrong_refund():
    """What the fixture would give, without the global provider that it would set in this process."""
    recorder = Recorder(TracerProvider(resource=agent.RESOURCE))
    recorder.provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    agent.run(recorder.provider)
    recorder.spans += map(from_readable, exporter.get_finished_spans())
    return Capture(recorder)


def test_an_assertion_sees_a_judge_or_a_policy_that_has_changed(wrong_refund, tmp_path):
    replies = iter([json.dumps(judgement()), "Fine!"])

    def judge(_):
        return next(replies)

    assert [wrong_refund.verdict(judge=judge).judge.status for _ in range(2)] == ["ok", "invalid_reply"]
    wrong_refund.assert_policy(policy := write_policy(tmp_path, "budget: {tool_calls: 50}"))
    policy.write_text("tools: {issue_refund: {forbidden: true}}")
    with pytest.raises(AssertionError, match="broke the policy"):
        wrong_refund.assert_policy(policy)


def test_assert_policy_applies_its_own_policy_and_calls_no_model(wrong_refund, tmp_path):
    lax = write_policy(tmp_path, "budget: {tool_calls: 50}")
    with ModelServer(judgement()) as server:
        services = {"refund-agent": {"policy": lax, "judge": "openai:m", "judge_url": server.openai_url}}
        with pytest.raises(AssertionError, match="broke the policy"):
            wrong_refund.assert_policy(EXAMPLES / "policies/refund.yaml", services=services)
    assert not server.requests
    with pytest.raises(ConfigError, match="was given None"):
        wrong_refund.assert_policy(None)
