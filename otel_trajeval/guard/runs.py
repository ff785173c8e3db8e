"""What a Guard remembers of each live run, within a bound."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice

from otel_trajeval.guard import records
from otel_trajeval.model import APPROVAL, CANCELLATION, Approval, Record, Step
from otel_trajeval.policy import Call, CheckResult, Parameters, PolicyChecker
from otel_trajeval.util.json import canonical

# What an entry costs beside its text, so that a flood of empty ones is bounded too.
ENTRY_CHARS = 1_000
MAX_FORGOTTEN = 100_000
FIRST_SWEEP = 10_000
FORGOTTEN = CheckResult("guard.memory", "this run's history was dropped to stay within the guard's max_chars")


class SpentApprovals:
    """The approvals that have been used, with a lock to hold while one is checked and used.

    All of a Guard's runs share it, so that an approval which is recorded in two is still used only once.
    """

    def __init__(self) -> None:
        self.expiries: dict[str, int] = {}
        self._lock = threading.RLock()
        self._sweep_at = FIRST_SWEEP

    def __enter__(self) -> None:
        self._lock.acquire()
        if len(self.expiries) >= self._sweep_at:
            now = time.time()
            for identity in [identity for identity, expiry in self.expiries.items() if expiry <= now]:
                del self.expiries[identity]
            self._sweep_at = max(2 * len(self.expiries), FIRST_SWEEP)

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class GuardedRun:
    """One run's history, which may be dropped to make room."""

    def __init__(
        self,
        checker: PolicyChecker,
        spent: SpentApprovals,
        on_growth: Callable[["GuardedRun", int], None],
        *,
        may_write: bool = True,
    ) -> None:
        self.wrote_or_was_cancelled = not may_write
        """Whether forgetting it could let a write through: it has written, or been cancelled."""
        self.has_called = checker.history.reads_forgotten
        self._may_write = may_write
        self._checker: PolicyChecker | None = checker
        self._on_growth = on_growth
        self._spent = spent
        checker.history.spent = spent.expiries
        # One lock over checking and beginning, so that two calls cannot both take one approval.
        self._lock = threading.RLock()
        self._calls = 0
        self._unwritten: list[Record] = []
        self._approvals: dict[str, list[tuple[Record, tuple[int, int]]]] = {}
        """By identity, the records of each unused approval, and the place of each."""

    def hear(self, step: Step) -> None:
        self._update(len(step.output), lambda checker: checker.history.hear(step))

    def describe(self, attributes: Mapping[str, str]) -> None:
        with self._lock:
            if checker := self._checker:
                checker.history.attributes = dict(attributes)

    def note(self, record: Record) -> None:
        self.wrote_or_was_cancelled |= record.name == CANCELLATION
        if record.name == APPROVAL and (approval := Approval.from_record(record)):
            with self._lock:
                if self._checker:
                    self._approvals.setdefault(approval.identity, []).append((record, records.place()))
        self._update(len(canonical(record.attributes)), lambda checker: checker.note(record))

    def hold(self, record: Record) -> None:
        """Keep a record that had no span to go on, until a call of the run has one."""
        with self._lock:
            if self._checker:
                self._unwritten.append(record)

    def take_held(self) -> list[Record]:
        with self._lock:
            held, self._unwritten = self._unwritten, []
        return held

    def admit(self, step: Step, parameters: Parameters) -> tuple[Call, CheckResult | None, list[Record]]:
        """Begin the call, unless some rule is not known to hold. A broken rule is named before an unchecked one.

        Also return the approvals that it used up and that were recorded in another trace or process.
        """
        needs_approval = self._needs_approval(step.name)
        with self._lock, self._spent if needs_approval else nullcontext():
            self._calls += 1
            now, checker = time.time_ns(), self._checker
            call = Call(replace(step, step_id=self._calls, start_ns=now), now, now, parameters=parameters)
            if checker is None or (step.effect == "write" and not self._may_write):
                return call, FORGOTTEN, []
            if findings := checker.objections(call):
                return call, min(findings, key=lambda finding: finding.breach is None), []
            self.wrote_or_was_cancelled |= step.effect == "write"
            self.has_called = True
            spent, before = self._spent.expiries, len(self._spent.expiries)
            checker.begin(call)
            newly_spent = islice(reversed(spent), len(spent) - before) if needs_approval else ()
            used = [entry for identity in newly_spent for entry in self._approvals.pop(identity, ())]
        self._on_growth(self, ENTRY_CHARS + len(step.input))
        return call, None, [record for record, place in used if place != records.place()]

    def finish(self, call: Call, step: Step) -> None:
        call.step = step
        self._update(len(step.output), lambda checker: checker.history.finish(call))

    def forget(self) -> None:
        self._checker, self._unwritten, self._approvals = None, [], {}

    def _needs_approval(self, tool: str) -> bool:
        checker = self._checker
        return bool(checker and checker.approval_rules(tool))

    def _update(self, size: int, change: Callable[[PolicyChecker], None]) -> None:
        with self._lock:
            if (checker := self._checker) is None:
                return
            change(checker)
        self._on_growth(self, ENTRY_CHARS + size)


class GuardedRuns:
    """The runs of one Guard, by name. Past `max_chars`, the idlest are dropped.

    A dropped run starts afresh. If it had written or been cancelled, it may not write again.
    """

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._lock = threading.Lock()
        self._named: dict[str, GuardedRun] = {}
        self._held: OrderedDict[GuardedRun, tuple[str, int]] = OrderedDict()
        self._total = 0
        self._spent = SpentApprovals()
        self._forgotten: OrderedDict[str, None] = OrderedDict()
        # Kept apart, so that a flood of runs that only read cannot push out one that wrote.
        self._forgotten_readers: OrderedDict[str, None] = OrderedDict()

    def get(self, name: str, new_checker: Callable[[], PolicyChecker]) -> GuardedRun:
        with self._lock:
            if (run := self._named.get(name)) is None:
                may_write = name not in self._forgotten
                checker = new_checker()
                checker.history.steps_lost |= not may_write
                checker.history.reads_forgotten = name in self._forgotten_readers
                run = self._named[name] = GuardedRun(checker, self._spent, self._grow, may_write=may_write)
                self._held[run] = (name, 0)
                self._resize(run, ENTRY_CHARS)
            return run

    def unknown(self, checker: PolicyChecker) -> GuardedRun:
        """Make a run for a call that belongs to none. It is not kept."""
        return GuardedRun(checker, self._spent, self._grow)

    def end(self, name: str) -> None:
        with self._lock:
            self._forgotten.pop(name, None)
            self._forgotten_readers.pop(name, None)
            if run := self._named.get(name):
                self._drop(run)

    def _grow(self, run: GuardedRun, size: int) -> None:
        with self._lock:
            if run in self._held:
                self._resize(run, size)

    def _resize(self, run: GuardedRun, size: int) -> None:
        name, before = self._held[run]
        self._held[run] = (name, before + size)
        # A run too large for the whole allowance goes first, and spares the rest.
        self._held.move_to_end(run, last=before + size <= self._max_chars)
        self._total += size
        while self._total > self._max_chars:
            idlest = next(iter(self._held))
            dropped = self._drop(idlest)
            if idlest.wrote_or_was_cancelled or idlest.has_called:
                names = self._forgotten if idlest.wrote_or_was_cancelled else self._forgotten_readers
                names[dropped] = None
                names.move_to_end(dropped)
                if len(names) > MAX_FORGOTTEN:
                    names.popitem(last=False)

    def _drop(self, run: GuardedRun) -> str:
        name, size = self._held.pop(run)
        del self._named[name]
        self._total -= size
        run.forget()
        return name
