"""The daily cap on spend. It is on disk, so it holds across restarts and across processes."""

import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from otel_trajeval.disk.database import Format, transaction
from otel_trajeval.disk.shared import SharedDatabase
from otel_trajeval.judge.call import JudgeError
from otel_trajeval.settings.evaluation import SpendSettings

FILE = "spend.sqlite"
FORMAT = Format(
    "spend ledger",
    b"TJld",
    (("CREATE TABLE spend (day TEXT PRIMARY KEY, usd REAL NOT NULL, tokens INTEGER NOT NULL)",),),
)


@dataclass(frozen=True, slots=True)
class Reservation:
    day: str
    usd: float
    tokens: int


class Ledger:
    """A call's worst case is written before it is made, so a crash can only overstate what was spent."""

    def __init__(self, folder: Path, settings: SpendSettings, clock: Callable[[], float] = time.time) -> None:
        self._settings = settings
        self._clock = clock
        self._database = SharedDatabase(folder / FILE, FORMAT)

    def reserve(self, usd: float, tokens: int) -> Reservation:
        day = time.strftime("%Y-%m-%d", time.gmtime(self._clock()))
        try:
            with self._database as database, transaction(database):
                spent = database.execute("SELECT usd, tokens FROM spend WHERE day = ?", (day,)).fetchone()
                spent_usd, spent_tokens = spent or (0.0, 0)
                self._check(spent_usd, spent_tokens, usd, tokens)
                _add(database, day, usd, tokens)
        except sqlite3.Error as error:
            raise JudgeError("spend_refused", f"the spend ledger cannot be written ({error})") from None
        return Reservation(day, usd, tokens)

    def settle(self, reservation: Reservation, usd: float, tokens: int) -> None:
        try:
            with self._database as database:
                _add(database, reservation.day, usd - reservation.usd, tokens - reservation.tokens)
        except sqlite3.Error:
            return  # the reservation stands, which errs on the side of the cap

    def close(self) -> None:
        self._database.close()

    def _check(self, spent_usd: float, spent_tokens: int, usd: float, tokens: int) -> None:
        max_usd, max_tokens = self._settings.max_usd_per_day, self._settings.max_tokens_per_day
        if max_usd is not None and spent_usd + usd > max_usd:
            problem = f"max_usd_per_day is ${max_usd:g}, ${spent_usd:.4f} is spent, and this call could cost ${usd:.4f}"
            raise JudgeError("spend_refused", problem)
        if max_tokens is not None and spent_tokens + tokens > max_tokens:
            problem = f"max_tokens_per_day is {max_tokens:,}, {spent_tokens:,} are spent, and this call could use"
            raise JudgeError("spend_refused", f"{problem} {tokens:,}")


def _add(database: sqlite3.Connection, day: str, usd: float, tokens: int) -> None:
    database.execute(
        "INSERT INTO spend VALUES (?, ?, ?)"
        " ON CONFLICT (day) DO UPDATE SET usd = max(usd + excluded.usd, 0), tokens = tokens + excluded.tokens",
        (day, usd, tokens),
    )
