"""A judge client that asks through a provider's batch API, at half the price and within a day.

Nothing is paid for twice, wherever the process is killed. A batch is reserved under the cap, then written to the
journal, and only then sent. One that the journal has and the provider never confirmed is looked for at the provider
before it is sent again.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from otel_trajeval.errors import ConfigError
from otel_trajeval.judge import NOT_BILLED, Completion, JudgeError, Prompt
from otel_trajeval.llm.anthropic import AnthropicModel
from otel_trajeval.llm.batch_apis import BATCH_APIS, Result
from otel_trajeval.llm.client import JudgeClient, JudgeLimits, as_judge_errors, untraced
from otel_trajeval.llm.journal import Amounts, Batch, Journal
from otel_trajeval.llm.openai import OpenAIModel
from otel_trajeval.llm.responses import ServerFault
from otel_trajeval.llm.spend import Reservation
from otel_trajeval.model import JudgeRun
from otel_trajeval.settings import Settings
from otel_trajeval.util.iterables import batched_by_size
from otel_trajeval.util.json import digest, dumps

PRICE_SHARE = 0.5
MAX_BATCH_BYTES = 100_000_000
"""Half of what OpenAI takes, and less than half of what Anthropic does."""
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1.0, 60.0
LISTING_SECONDS = 30.0
"""How long a provider is given to list a batch that it was sent, before that batch counts as lost."""
MAX_FAILED_POLLS = 15
_CLOCK_SKEW_SECONDS = 86_400


class Deferred(Exception):
    """The reply is not there yet. Call `BatchClient.wait`, and ask again."""


@dataclass(frozen=True, slots=True)
class _Request:
    body: Mapping[str, Any]
    worst_case: Amounts


@dataclass
class _Watch:
    """What this process has learnt about a batch that it waits for."""

    send_error: JudgeError | None = None
    missing_since: float | None = None
    failed_polls: int = 0
    others: set[str] = field(default_factory=set)
    """The provider's batches that turned out not to be this one."""


def check_has_batches(settings: Settings) -> None:
    """Raise ConfigError unless the judge's provider has a batch API."""
    if settings.judge.partition(":")[0] not in BATCH_APIS:
        known = " or ".join(f"{name}:MODEL" for name in BATCH_APIS)
        raise ConfigError(f"--batch needs the judge {known}, and the judge is {settings.judge}.")


class BatchClient(JudgeClient):
    """Collects the prompts that it is asked, and raises Deferred for each until `wait` has fetched the replies.

    Args:
        settings: The settings of one service.
        limits: The spend ledger and the cache.
        journal: Where batches are recorded.
        report: Takes a line about each batch that is sent or taken up again.

    Raises:
        ConfigError: As for `JudgeClient`, or the provider has no batch API.
    """

    def __init__(
        self, settings: Settings, limits: JudgeLimits, journal: Journal, report: Callable[[str], None]
    ) -> None:
        check_has_batches(settings)
        super().__init__(settings, limits)
        assert isinstance(self._model, AnthropicModel | OpenAIModel)
        self._api = BATCH_APIS[settings.judge.partition(":")[0]](self._model)
        self._pricing = replace(self._pricing, share=PRICE_SHARE)
        self._journal, self._report = journal, report
        self._wanted: dict[str, _Request] = {}
        self._results: dict[str, Result] = {}
        self._watched: dict[str, _Watch] = {}
        self._payers: dict[str, object] = {}
        """The run whose verdict shows each request's cost. It is the batch itself if an earlier command showed that."""

    def ask(
        self, prompt: Prompt, *, check: Callable[[str], object], run_id: str | None = None
    ) -> tuple[str | None, JudgeRun]:
        """Return the reply and the record of its call, the same each time that a run asks. Raises Deferred."""
        key, cache = self._key(prompt, attempt=1), self._limits.cache
        if key not in self._results and cache and (text := cache.get(self._cache_key(prompt))) is not None:
            return text, JudgeRun(self._settings.judge, cached=True)
        text, run = self._ask_model(prompt, check)
        if cache and text is not None:
            cache.put(self._cache_key(prompt), text, run_id)
        if self._payers.setdefault(key, run_id) != run_id:
            run = replace(run, cached=run.calls > 0, calls=0, input_tokens=0, output_tokens=0, cost_usd=0.0)
        return text, run

    def send(self) -> JudgeError | None:
        """Send the prompts that no batch holds yet, as far as the cap allows. Returns the cap's refusal of the rest."""
        unsent, held = [], defaultdict[str, int](int)
        for key in self._wanted:
            if name := self._journal.batch_of(key):
                held[name] += 1
            else:
                unsent.append(key)
        for name in held.keys() - self._watched.keys():
            self._watched[name] = _Watch()
            self._report(f"taking up {held[name]:,} of the requests in batch {name}, which was begun earlier.")
        for keys in batched_by_size(unsent, self._bytes_of, MAX_BATCH_BYTES):
            count, reservation, refusal = self._reserve(keys)
            if count:
                self._create(keys[:count], reservation)
            if refusal:
                return refusal
        return None

    def wait(self) -> None:
        """Return when every prompt that was asked has its result, which may be a failure.

        A batch's worst case is many times its cost, so each batch that ends makes room under the cap for another.
        """
        while self._wanted:
            refusal = self.send()
            if refusal and not self._watched:
                self._deliver(dict.fromkeys(self._wanted, refusal))
            running, pause = len(self._watched), FIRST_POLL_SECONDS
            while running:
                for name in list(self._watched):
                    self._poll(self._journal.batch(name))
                if len(self._watched) < running:
                    break
                time.sleep(pause)
                pause = min(pause * 1.5, LONGEST_POLL_SECONDS)

    def _complete(self, prompt: Prompt, attempt: int) -> Completion:
        key = self._key(prompt, attempt)
        result = self._results.get(key)
        if result is None:
            self._wanted[key] = _Request(self._api.model.request(prompt), self._worst_case(prompt))
            raise Deferred
        if isinstance(result, JudgeError):
            raise result.with_traceback(None)
        return result

    def _key(self, prompt: Prompt, attempt: int) -> str:
        """Name a request by all that is sent. With the batch's name, it fits the 64 characters of an id."""
        sent = self._settings.judge, self._model.address, self._api.model.request(prompt), attempt
        return digest(dumps(sent))[:40]

    def _bytes_of(self, key: str) -> int:
        return len(dumps(self._wanted[key].body).encode())

    def _reserve(self, keys: list[str]) -> tuple[int, Reservation | None, JudgeError | None]:
        """Reserve the worst case of as many requests as fit, in one entry. Also return why the rest do not."""
        ledger, count, refusal = self._limits.ledger, len(keys), None
        if ledger is None or self._pricing.is_exempt:
            return count, None, None
        while count:
            try:
                return count, ledger.reserve(*_total(self._wanted[key].worst_case for key in keys[:count])), refusal
            except JudgeError as error:
                count, refusal = count * 9 // 10, error
        return 0, None, refusal

    def _create(self, keys: list[str], reservation: Reservation | None) -> None:
        name = secrets.token_hex(8)
        day = reservation.day if reservation else None
        self._journal.add(name, day, {key: self._wanted[key].worst_case for key in keys})
        watch = self._watched[name] = _Watch()
        try:
            with _calling():
                provider_id = self._api.create(name, {f"{name}-{key}": self._wanted[key].body for key in keys})
        except JudgeError as error:
            watch.send_error = JudgeError(error.status, f"the batch was not accepted: {error}")
            if error.bill == NOT_BILLED and not isinstance(error, ServerFault):
                self._give_up(self._journal.batch(name))
        else:
            self._journal.confirm(name, provider_id)
            self._report(
                f"sent {len(keys):,} of the requests as batch {name} ({provider_id:.80}). It may take a day. "
                "You can stop this command, and run it again later."
            )

    def _poll(self, batch: Batch) -> None:
        watch = self._watched[batch.name]
        try:
            results = self._fetch(batch, batch.provider_id) if batch.provider_id else self._search(batch, watch)
        except JudgeError as error:
            watch.failed_polls += 1
            is_transient = error.retry_after is not None or error.bill is None
            if not is_transient or watch.failed_polls >= MAX_FAILED_POLLS:
                problem = (
                    f"batch {batch.name} could not be fetched: {str(error).rstrip('.')}. Run the command again to "
                    f"resume, or delete {self._journal.path} to send and pay anew"
                )
                del self._watched[batch.name]
                self._deliver(dict.fromkeys(batch.requests, JudgeError(error.status, problem, bill=None)))
            return
        watch.failed_polls = 0
        if results is not None:
            absent = JudgeError("api_error", "the batch ended with no result for this run", bill=None)
            self._finish(batch, {key: results.get(key, absent) for key in batch.requests})
        elif watch.missing_since is not None and time.monotonic() - watch.missing_since >= LISTING_SECONDS:
            self._give_up(batch)

    def _fetch(self, batch: Batch, provider_id: str) -> dict[str, Result] | None:
        """Return the results that belong to this batch, by key, or None while the provider's batch is running."""
        keys = {f"{batch.name}-{key}": key for key in batch.requests}
        with _calling():
            results = self._api.results(provider_id, list(keys))
        return None if results is None else {keys[known]: result for known, result in results.items() if known in keys}

    def _search(self, batch: Batch, watch: _Watch) -> dict[str, Result] | None:
        """Look for a batch whose sending was cut short, and return its results if it is found and has ended."""
        with _calling():
            listed = self._api.candidates(batch.name, len(batch.requests), batch.sent_at - _CLOCK_SKEW_SECONDS)
        candidates = set(listed) - self._journal.provider_ids()
        for provider_id in candidates - watch.others:
            if results := self._fetch(batch, provider_id):
                self._journal.confirm(batch.name, provider_id)
                return results
            if results is not None:
                watch.others.add(provider_id)
        watch.missing_since = None if candidates - watch.others else watch.missing_since or time.monotonic()
        return None

    def _give_up(self, batch: Batch) -> None:
        """Release a batch that the provider never had. Its requests are sent again, unless that just failed."""
        error = self._watched.pop(batch.name).send_error
        self._settle(batch, unpaid=list(batch.requests), charged=(0.0, 0))
        if error:
            self._deliver(dict.fromkeys(batch.requests, error))

    def _finish(self, batch: Batch, results: Mapping[str, Result]) -> None:
        del self._watched[batch.name]
        if batch.is_settled:
            self._payers |= dict.fromkeys(results, batch)
        else:
            unpaid = [key for key, result in results.items() if result.bill == NOT_BILLED]
            amounts = (self._pricing.charged(result.bill) or batch.requests[key] for key, result in results.items())
            self._settle(batch, unpaid, _total(amounts))
        self._deliver(results)

    def _settle(self, batch: Batch, unpaid: list[str], charged: Amounts) -> None:
        """Correct the ledger after the journal, so that a kill between the two overstates the spend."""
        self._journal.settle(batch.name, unpaid)
        if self._limits.ledger and batch.day:
            self._limits.ledger.settle(Reservation(batch.day, *_total(batch.requests.values())), *charged)

    def _deliver(self, results: Mapping[str, Result]) -> None:
        self._results |= results
        self._wanted = {key: request for key, request in self._wanted.items() if key not in results}


@contextmanager
def _calling() -> Iterator[None]:
    with untraced(), as_judge_errors(bill=None):
        yield


def _total(amounts: Iterable[Amounts]) -> Amounts:
    listed = list(amounts)
    return sum(usd for usd, _ in listed), sum(tokens for _, tokens in listed)
