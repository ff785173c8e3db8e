"""What a judge's calls cost, and the daily cap on that. The cap is on disk, so it holds across processes."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.judge import Bill, JudgeError, Model
from otel_trajeval.llm.base import ProviderModel
from otel_trajeval.llm.providers import model_for
from otel_trajeval.model import Usage
from otel_trajeval.prices import cost_of
from otel_trajeval.settings import DEFAULT_TOKENS_PER_DAY, DEFAULT_USD_PER_DAY, Settings, SpendSettings
from otel_trajeval.store import Format, SharedDatabase, state_dir, transaction

logger = logging.getLogger(__name__)

FILE = "spend.sqlite"
FORMAT = Format(
    "spend ledger",
    b"TJld",
    (("CREATE TABLE spend (day TEXT PRIMARY KEY, usd REAL NOT NULL, tokens INTEGER NOT NULL)",),),
)
ASSUMED_USD_PER_TOKEN = DEFAULT_USD_PER_DAY / DEFAULT_TOKENS_PER_DAY
"""What a token of unknown price counts for under the default cap, so that all models share that one cap."""

_HOW_TO_CHANGE = "Set max_usd_per_day or max_tokens_per_day to raise it, or max_usd_per_day=inf to turn it off"


@dataclass(frozen=True)
class Pricing:
    """What one judge's calls cost."""

    settings: Settings
    model: Model
    share: float = 1.0
    """The part of the price that is paid, which is less in a batch."""

    def cost(self, bill: Bill) -> float | None:
        """Return the dollars, or None where the price is unknown."""
        name = self.settings.judge if self.settings.judge in self.settings.prices else self.settings.judge_model
        cost = None
        if name in self.settings.prices:
            cost = cost_of(name, bill.usage, self.settings.prices)
        elif isinstance(self.model, ProviderModel):  # A function named like a listed model does not have its price.
            cost = self.model.listed_cost(bill)
        return cost and cost * self.share

    @property
    def is_known(self) -> bool:
        return self.cost(Bill(Usage())) is not None

    @property
    def is_exempt(self) -> bool:
        """Whether the default cap leaves this model out, because it runs locally and is not known to cost anything."""
        return self.settings.has_default_cap and self.model.is_local and not self.cost(Bill(Usage(1, 1)))

    def amounts(self, bill: Bill) -> tuple[float, int]:
        """Return the dollars and tokens that a bill counts for in the ledger."""
        cost, tokens = self.cost(bill), bill.usage.input_tokens + bill.usage.output_tokens
        if cost is None:
            cost = tokens * ASSUMED_USD_PER_TOKEN if self.settings.has_default_cap else 0.0
        return cost, tokens

    def charged(self, bill: Bill | None) -> tuple[float, int] | None:
        """Return what replaces a call's worst case in the ledger, or None where there is no bill to go by."""
        return self.amounts(bill) if bill and (self.cost(bill) is not None or not self.is_known) else None


def judge_cost(settings: Settings, usage: Usage) -> float | None:
    """Return what the judge in the settings charges for these tokens, or None where its price is unknown."""
    return Pricing(settings, model_for(settings)).cost(Bill(usage))


def describe_cap(settings: Settings) -> str | None:
    """The line that announces the default cap at start-up, or None where that cap applies to no judge."""
    if not settings.has_default_cap:
        return None
    judges = [own for own in map(settings.for_service, (None, *settings.services)) if own.uses_model]
    capped = [pricing for own in judges if not (pricing := Pricing(own, model_for(own))).is_exempt]
    if not capped:
        return None
    cap = f"${DEFAULT_USD_PER_DAY} a day"
    if not all(pricing.is_known for pricing in capped):
        cap += f", or {DEFAULT_TOKENS_PER_DAY:,} tokens of a model whose price is unknown"
    return f"the judge's spend has a default cap of {cap}. {_HOW_TO_CHANGE}."


@dataclass(frozen=True, slots=True)
class Reservation:
    day: str
    usd: float
    tokens: int


class Ledger:
    """Each day's spend, checked against the cap before every call.

    A call's worst case is written before it is made, so a crash can only overstate what was spent. If the ledger cannot
    be written, a cap that the user set refuses the call. The default cap goes on in memory instead, so that a read-only
    home or a full disk does not stop judging.
    """

    def __init__(self, folder: Path | None, settings: SpendSettings, clock: Callable[[], float] = time.time) -> None:
        """Open the ledger in `folder`, or else in the user's state folder. Raises InputError."""
        self._settings = settings
        self._clock = clock
        self._lock = threading.Lock()
        self._calls, self._call_ended = 0, threading.Condition()
        self._unreported: str | None = None
        self._can_fall_back = settings.has_default_cap
        self._folder = folder and folder.absolute()
        # The default cap needs no file until a call is charged, and a local model or a function never is.
        self._is_open = not settings.has_default_cap
        self._database = SharedDatabase(self._path() if self._is_open else None, FORMAT)

    def reserve(self, usd: float, tokens: int) -> Reservation:
        """Add a call's worst case to today's spend. Raises JudgeError if that would pass the cap."""
        day = time.strftime("%Y-%m-%d", time.gmtime(self._clock()))
        with self._lock:
            if not self._is_open:
                self._open()
            try:
                self._reserve(day, usd, tokens)
            except sqlite3.Error as error:
                if not self._can_fall_back:
                    raise JudgeError("spend_refused", f"the spend ledger cannot be written ({error})") from None
                self._move_to_memory(day, error)
                self._reserve(day, usd, tokens)
            if problem := self._unreported:
                self._unreported = None
                logger.warning("the default spend cap counts only this process. Set a writable data_dir (%s)", problem)
        return Reservation(day, usd, tokens)

    @contextmanager
    def reserving(self, usd: float, tokens: int) -> Iterator[Reservation]:
        """Reserve for a call that is made in the block. Raises JudgeError as `reserve` does.

        A call that does not fit waits for those under way, since each will cost far less than its worst case.
        """
        with self._call_ended:
            while True:
                try:
                    reservation = self.reserve(usd, tokens)
                    break
                except JudgeError:
                    if not self._calls:
                        raise
                    self._call_ended.wait()
            self._calls += 1
        try:
            yield reservation
        finally:
            with self._call_ended:
                self._calls -= 1
                self._call_ended.notify_all()

    def settle(self, reservation: Reservation, usd: float, tokens: int) -> None:
        """Replace a reservation with what the call really cost."""
        # On an error the reservation stands, which errs on the side of the cap.
        with self._lock, suppress(sqlite3.Error):
            if not self._is_open:  # An earlier process reserved a batch.
                self._open()
            with self._database as database:
                _add(database, reservation.day, usd - reservation.usd, tokens - reservation.tokens)

    def close(self) -> None:
        self._can_fall_back, self._is_open = False, True
        self._database.close()

    def _path(self) -> Path:
        return (self._folder or state_dir()) / FILE

    def _open(self) -> None:
        self._is_open = True
        self._database.close()
        try:
            self._database = SharedDatabase(self._path(), FORMAT)
        except (InputError, RuntimeError) as error:  # RuntimeError means that the user has no home.
            self._fall_back(error)

    def _reserve(self, day: str, usd: float, tokens: int) -> None:
        with self._database as database, transaction(database):
            self._check(*_spent(database, day), usd, tokens)
            _add(database, day, usd, tokens)

    def _fall_back(self, error: Exception) -> None:
        self._database = SharedDatabase(None, FORMAT)
        self._can_fall_back, self._unreported = False, str(error)

    def _move_to_memory(self, day: str, error: Exception) -> None:
        spent = 0.0, 0
        with suppress(sqlite3.Error), self._database as database:
            spent = _spent(database, day)
        self._database.close()
        self._fall_back(error)
        with self._database as database:
            _add(database, day, *spent)

    def _check(self, spent_usd: float, spent_tokens: int, usd: float, tokens: int) -> None:
        max_usd, max_tokens = self._settings.max_usd_per_day, self._settings.max_tokens_per_day
        state = f"${spent_usd:.4f} is spent, and this call could cost ${usd:.4f}"
        if self._settings.has_default_cap and spent_usd + usd > DEFAULT_USD_PER_DAY:
            cap = f"${DEFAULT_USD_PER_DAY} a day (or {DEFAULT_TOKENS_PER_DAY:,} tokens of unknown price)"
            raise JudgeError("spend_refused", f"the default cap is {cap}, {state}. {_HOW_TO_CHANGE}")
        if spent_usd + usd > (inf if max_usd is None else max_usd):
            raise JudgeError("spend_refused", f"max_usd_per_day is ${max_usd:g}, {state}")
        if max_tokens is not None and spent_tokens + tokens > max_tokens:
            problem = f"max_tokens_per_day is {max_tokens:,}, {spent_tokens:,} are spent, and this call could use"
            raise JudgeError("spend_refused", f"{problem} {tokens:,}")


def _spent(database: sqlite3.Connection, day: str) -> tuple[float, int]:
    usd, tokens = database.execute("SELECT usd, tokens FROM spend WHERE day = ?", (day,)).fetchone() or (0.0, 0)
    return usd, tokens


def _add(database: sqlite3.Connection, day: str, usd: float, tokens: int) -> None:
    database.execute(
        "INSERT INTO spend VALUES (:day, max(:usd, 0), max(:tokens, 0))"
        " ON CONFLICT (day) DO UPDATE SET usd = max(usd + :usd, 0), tokens = max(tokens + :tokens, 0)",
        {"day": day, "usd": usd, "tokens": tokens},
    )
