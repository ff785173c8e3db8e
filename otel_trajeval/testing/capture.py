"""What the `trajeval` fixture gives a test: it records the test's spans, and asserts on the runs in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from otel_trajeval.api import Evaluator
from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.judge import STEPS_LOST
from otel_trajeval.llm import is_judging
from otel_trajeval.model import Category, Evaluation, LogRecord, Span, Verdict
from otel_trajeval.otlp import from_readable
from otel_trajeval.processor.auto import EventTap, add_to_global_logger_provider
from otel_trajeval.reports import timeline_text
from otel_trajeval.settings import load_settings
from otel_trajeval.sources import LoadedRun


class Recorder:
    """One test's spans and GenAI events, from the global providers and from any that the test names."""

    def __init__(self, provider: TracerProvider) -> None:
        self.provider = provider
        self.spans: list[Span] = []
        self.logs: list[LogRecord] = []


class _Tap(SpanProcessor):
    """Passes spans to the current test's recorder. One serves all tests, as a provider cannot drop a processor."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._providers: WeakSet[TracerProvider] = WeakSet()
        self._has_logs = False

    def watch(self, provider: TracerProvider) -> None:
        if provider not in self._providers:
            self._providers.add(provider)
            provider.add_span_processor(self)
        self._has_logs = self._has_logs or add_to_global_logger_provider(EventTap(self._on_event))

    def on_end(self, span: ReadableSpan) -> None:
        if (recorder := self.recorder) and not is_judging():
            recorder.spans.append(from_readable(span))

    def _on_event(self, record: LogRecord) -> None:
        if recorder := self.recorder:
            recorder.logs.append(record)


_tap = _Tap()
watch = _tap.watch


@contextmanager
def recording() -> Iterator[Recorder]:
    recorder = _tap.recorder = Recorder(_global_provider())
    watch(recorder.provider)
    try:
        yield recorder
    finally:
        _tap.recorder = None


def _global_provider() -> TracerProvider:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    provider = trace.get_tracer_provider()
    return provider if isinstance(provider, TracerProvider) else TracerProvider()


class Capture:
    """The runs of one test. Each method takes any setting by keyword, and fails the test if there was no run.

    Each call evaluates the runs anew, since a judge function or a file may have changed under the same name.

    Example:
        def test_refund(trajeval):
            run_my_agent("Refund order A-1")
            trajeval.assert_policy("policy.yaml")
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @property
    def provider(self) -> TracerProvider:
        """The global provider, for an agent that is given one. It is made if there was none."""
        return self._recorder.provider

    def watch(self, provider: TracerProvider) -> None:
        """Capture the spans of another provider as well."""
        watch(provider)

    def verdicts(self, **settings: Any) -> list[Verdict]:
        """Return the verdict on each of the test's runs."""
        __tracebackhide__ = True
        return [evaluation.verdict for evaluation in self._evaluations(settings)]

    def verdict(self, **settings: Any) -> Verdict:
        """Return the verdict on the test's only run."""
        __tracebackhide__ = True
        verdicts = self.verdicts(**settings)
        if len(verdicts) > 1:
            raise AssertionError(f"The test made {len(verdicts)} runs, not one. Use verdicts().")
        return verdicts[0]

    def assert_ok(self, **settings: Any) -> None:
        """Assert that every run was evaluated, and that none failed."""
        __tracebackhide__ = True
        self._assert_each(settings, _not_ok)

    def assert_policy(self, policy: str | Path, **settings: Any) -> None:
        """Assert that no run broke the policy, and that each could be checked in full. No model is called."""
        __tracebackhide__ = True
        if not policy:
            raise ConfigError(f"assert_policy was given {policy!r}, so nothing would be checked. Give a policy's path.")
        loaded = load_settings(settings.pop("config", None), **settings | {"judge": "offline", "policy": policy})
        fixed = {"judge": loaded.judge, "policy": loaded.policy}
        services = {name: own.model_copy(update=fixed) for name, own in loaded.services.items()}
        self._assert_each({"config": loaded.model_copy(update={"services": services})}, _not_compliant)

    def assert_fails(self, *, at: str | None = None, category: Category | None = None, **settings: Any) -> None:
        """Assert that every run failed, with its root cause at the step named `at` and in `category`, if given."""
        __tracebackhide__ = True
        self._assert_each(settings, lambda evaluation: _not_failing(evaluation.verdict, at, category))

    def _assert_each(self, settings: dict[str, Any], problem_of: Callable[[Evaluation], str | None]) -> None:
        __tracebackhide__ = True
        reports = [
            f"{problem}\n\n{timeline_text(evaluation.trajectory, evaluation.verdict)}"
            for evaluation in self._evaluations(settings)
            if (problem := problem_of(evaluation))
        ]
        if reports:
            raise AssertionError("\n\n".join(reports))

    def _evaluations(self, given: dict[str, Any]) -> list[Evaluation]:
        __tracebackhide__ = True
        spans, logs = list(self._recorder.spans), list(self._recorder.logs)
        with Evaluator(**given) as evaluator:
            evaluations = [evaluation for _, evaluation in evaluator.evaluations(_runs_in(evaluator, [*spans, *logs]))]
        if not evaluations:
            raise AssertionError(
                f"No agent run is among the {len(spans)} spans captured. Trace the agent with trajeval.provider, "
                "or call trajeval.watch(provider) before it runs."
            )
        return evaluations


def _runs_in(evaluator: Evaluator, records: list[Span | LogRecord]) -> list[LoadedRun]:
    """Return the runs, or none if the spans hold none, for which the fixture has advice of its own."""
    try:
        return list(evaluator.read(records))
    except InputError:
        return []


def _not_ok(evaluation: Evaluation) -> str | None:
    verdict = evaluation.verdict
    if verdict.outcome == "fail":
        return f"The run failed: {verdict.root_cause or verdict.reason}"
    return f"The run was not evaluated: {verdict.reason}" if verdict.outcome == "not_evaluated" else None


def _not_compliant(evaluation: Evaluation) -> str | None:
    verdict = evaluation.verdict
    if verdict.violations:
        return f"The run broke the policy: {', '.join(dict.fromkeys(each.rule for each in verdict.violations))}"
    if verdict.unchecked:
        return f"The rule {verdict.unchecked[0].rule} could not be checked: {verdict.unchecked[0].reason}"
    if evaluation.trajectory.steps_lost:
        return STEPS_LOST
    return "The run has no message content to check." if verdict.judge.status == "no_content" else None


def _not_failing(verdict: Verdict, at: str | None, category: Category | None) -> str | None:
    if verdict.outcome != "fail":
        return f"The run was meant to fail, and its outcome is {verdict.outcome}."
    root = verdict.failure_steps[0] if verdict.failure_steps else None
    for wanted, found in ((at, root and root.step_name), (category, root and root.category)):
        if wanted not in (None, found):
            return f"The root cause was meant to be {wanted}, and is {found}."
    return None
