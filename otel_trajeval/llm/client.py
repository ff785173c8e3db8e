"""The judge client: a model behind a cache, a concurrency limit, a circuit breaker, retries and a spend cap."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from math import inf
from weakref import WeakValueDictionary

from opentelemetry import context, trace

from otel_trajeval.errors import ConfigError
from otel_trajeval.judge import NOT_BILLED, Bill, Completion, JudgeError, Model, Prompt
from otel_trajeval.llm.providers import model_for
from otel_trajeval.llm.responses import SchemaNotEnforced, check_prompt_was_read
from otel_trajeval.llm.spend import Ledger, Pricing
from otel_trajeval.model import JudgeRun
from otel_trajeval.settings import Settings
from otel_trajeval.store import ReplyCache
from otel_trajeval.util.json import digest, dumps


class Breaker:
    """A circuit breaker. It stops calls to a provider that is down, and lets one through after each pause."""

    def __init__(self, failures: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._threshold = failures
        self._pause = seconds
        self._clock = clock
        self._lock = threading.Lock()
        self._failures = 0
        self._last_error = ""
        self._next_try = 0.0

    def admit(self) -> None:
        """Raise JudgeError while the circuit is open."""
        with self._lock:
            if self._failures < self._threshold:
                return
            if self._clock() < self._next_try:
                raise JudgeError("circuit_open", f"not called, after {self._failures} failures ({self._last_error})")
            self._next_try = self._clock() + self._pause

    def record(self, error: JudgeError | None) -> None:
        """Record how a call ended. Only outages count as failures."""
        with self._lock:
            if error and error.outage:
                self._failures += 1
                self._last_error = str(error)
                self._next_try = self._clock() + self._pause
            else:
                self._failures = 0


_JUDGING = ContextVar("trajeval.judging", default=False)
is_judging = _JUDGING.get
"""Whether a span that starts now belongs to a judge's call."""

_TRACE_ID = int.from_bytes(b"trajeval.judging")
"""The processor ignores this trace, so it must be none that a counting IdGenerator would reach."""
_UNSAMPLED = trace.NonRecordingSpan(trace.SpanContext(_TRACE_ID, span_id=1, is_remote=False))


@contextmanager
def untraced() -> Iterator[None]:
    """Keep the calls made inside out of the application's traces, so that the judge never judges itself.

    It sets an unsampled parent, OpenTelemetry's suppression key and a flag of our own. All three are needed, because
    some instrumentors ignore the suppression key, and the `always_on` sampler ignores the parent.
    """
    quiet = trace.set_span_in_context(_UNSAMPLED, context.Context())
    quiet = context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True, quiet)
    token, flag = context.attach(quiet), _JUDGING.set(True)
    try:
        yield
    finally:
        _JUDGING.reset(flag)
        context.detach(token)


BACKOFF_SECONDS = (0.5, 2.0)


class JudgeLimits:
    """The spend ledger, reply cache and concurrency slots that all the judges of one process share."""

    def __init__(self, settings: Settings) -> None:
        uncapped = settings.max_usd_per_day == inf and settings.max_tokens_per_day is None
        self.ledger = None if uncapped else Ledger(settings.data_dir, settings)
        self.cache = ReplyCache(settings) if settings.judge_cache else None
        self.slots = threading.Semaphore(settings.judge_concurrency)

    def close(self) -> None:
        for part in (self.ledger, self.cache):
            if part:
                part.close()


class JudgeClient:
    """Asks a model within the limits: cache, concurrency, breaker, retries and spend cap. Threads may share it.

    Args:
        settings: The settings of one service.
        limits: The limits that this client shares with the others of its process.
        model: A model to use in place of the provider that `settings.judge` names, such as a `FunctionModel`.

    Raises:
        ConfigError: The provider is unknown, its key is missing, or a cap in dollars cannot be kept.
    """

    def __init__(self, settings: Settings, limits: JudgeLimits, model: Model | None = None) -> None:
        self._settings = settings
        self._model = model or model_for(settings)
        self.is_cacheable = model is None
        """Whether the settings identify the model, so that an earlier reply or verdict of it may be reused."""
        self._pricing = Pricing(settings, self._model)
        if settings.max_usd_per_day not in (None, inf) and not self._pricing.is_known:
            raise ConfigError(
                f"judge {settings.judge}: its price is unknown, so max_usd_per_day could not be kept. Set "
                f"prices: {{{settings.judge_model}: {{input: 3, output: 15}}}} in dollars per million tokens, "
                "or use max_tokens_per_day."
            )
        self._model.check()
        self._limits = limits
        self._breaker = Breaker(settings.breaker_failures, settings.breaker_seconds)
        self._lock = threading.Lock()
        self._asking: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()

    def load(self) -> None:
        """Import the SDK ahead of the first call. A failure is left for that call to report."""
        _ = self._pricing.is_known
        with suppress(JudgeError), as_judge_errors(bill=NOT_BILLED):
            self._model.load()

    def ask(
        self, prompt: Prompt, *, check: Callable[[str], object], run_id: str | None = None
    ) -> tuple[str | None, JudgeRun]:
        """Ask the model, or the cache. A failed call is returned, never raised.

        Args:
            prompt: What to ask.
            check: Raises JudgeError on a reply that is of no use. Such a reply is not cached.
            run_id: The run that the prompt quotes, so that `purge` can find its cached reply.

        Returns:
            The reply, or None if there is none, and the record of the call.
        """
        cache = self._limits.cache
        if cache is None or not self.is_cacheable:
            return self._ask_model(prompt, check)
        key = self._cache_key(prompt)
        with self._lock:
            turn = self._asking.setdefault(key, threading.Semaphore())
        # Equal prompts take turns, so that the second finds the first one's reply.
        with turn:
            if (text := cache.get(key)) is not None:
                return text, JudgeRun(self._settings.judge, cached=True)
            text, run = self._ask_model(prompt, check)
            if text is not None:
                cache.put(key, text, run_id)
            return text, run

    def has_cached(self, prompt: Prompt) -> bool:
        """Return whether `ask` would answer this prompt without a call."""
        cache = self._limits.cache
        return bool(cache and self.is_cacheable and cache.get(self._cache_key(prompt)) is not None)

    def _cache_key(self, prompt: Prompt) -> str:
        effort = [self._settings.judge_effort] if self._settings.judge_effort else []
        return digest(dumps([self._settings.judge, self._model.address, prompt, *effort]))

    def _ask_model(self, prompt: Prompt, check: Callable[[str], object]) -> tuple[str | None, JudgeRun]:
        """Ask the model. A request whose schema the provider failed to enforce is sent once more, as it advises."""
        bills: list[Bill | None] = []
        try:
            try:
                completion = self._complete(prompt, attempt=1)
            except SchemaNotEnforced as error:
                bills.append(error.bill)
                completion = self._complete(prompt, attempt=2)
        except JudgeError as error:
            if error.status not in ("circuit_open", "spend_refused"):
                bills.append(error.bill)
            return None, replace(self._record(bills), status=error.status, error=str(error))
        run = self._record([*bills, completion.bill])
        try:
            check_prompt_was_read(prompt, completion.bill, is_hosted=self._model.address is None)
            check(completion.text)
        except JudgeError as error:
            return None, replace(run, status=error.status, error=str(error))
        return completion.text, run

    def _complete(self, prompt: Prompt, attempt: int) -> Completion:
        with self._limits.slots:
            self._breaker.admit()
            return self._within_cap(prompt)

    def _within_cap(self, prompt: Prompt) -> Completion:
        """Reserve the call's worst case in the ledger, make the call, and settle at what it cost."""
        ledger = self._limits.ledger
        if ledger is None or self._pricing.is_exempt:
            return self._call(prompt)
        with ledger.reserving(*self._worst_case(prompt)) as reservation:
            bill = None
            try:
                completion = self._call(prompt)
                bill = completion.bill
                return completion
            except JudgeError as error:
                bill = error.bill
                raise
            finally:
                if charged := self._pricing.charged(bill):
                    ledger.settle(reservation, *charged)

    def _worst_case(self, prompt: Prompt) -> tuple[float, int]:
        return self._pricing.amounts(Bill(prompt.worst_case(self._settings.judge_max_tokens)))

    def _call(self, prompt: Prompt) -> Completion:
        """Make the call. It is retried only if the provider refused it, so that a run is never charged twice."""
        with as_judge_errors(bill=NOT_BILLED):
            self._model.load()
        deadline = time.monotonic() + self._settings.judge_timeout_seconds
        backoffs = iter(BACKOFF_SECONDS)
        while True:
            try:
                with untraced(), as_judge_errors(bill=None):
                    completion = self._model.ask(prompt, deadline=deadline)
            except JudgeError as error:
                backoff = next(backoffs, None)
                pause = None if backoff is None or error.retry_after is None else max(backoff, error.retry_after)
                if pause is None or time.monotonic() + pause >= deadline:
                    self._breaker.record(error)
                    raise
                time.sleep(pause)
            else:
                self._breaker.record(None)
                return completion

    def _record(self, bills: Sequence[Bill | None]) -> JudgeRun:
        """Sum up the calls made for one prompt. The cost is unknown if that of any call is."""
        known = [bill for bill in bills if bill]
        costs = [self._pricing.cost(bill) if bill.usage.input_tokens else 0.0 for bill in known]
        return JudgeRun(
            self._settings.judge,
            calls=len(bills),
            input_tokens=sum(bill.usage.input_tokens for bill in known),
            output_tokens=sum(bill.usage.output_tokens for bill in known),
            cost_usd=None if None in bills or None in costs else sum(filter(None, costs), 0.0),
        )


@contextmanager
def as_judge_errors(*, bill: Bill | None) -> Iterator[None]:
    """Turn an SDK's unexpected exception into a JudgeError. Its message is dropped, since it may hold a key."""
    try:
        yield
    except JudgeError:
        raise
    except Exception as error:
        raise JudgeError("api_error", f"the SDK raised {type(error).__name__}", bill=bill, outage=True) from None
