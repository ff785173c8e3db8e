"""The runs that have closed and have no verdict yet. Their spans stay in the spool while they wait."""

import heapq
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from otel_trajeval.live import BlamedTrace
from otel_trajeval.model import CloseReason
from otel_trajeval.receiver.spool import TracePart
from otel_trajeval.revision import Earlier
from otel_trajeval.settings import Settings

BUNDLE_JOBS, BUNDLE_BYTES = 64, 16 << 20
"""Runs that close together share batches, so a worker is given several, and reads each batch once."""
MODEL_QUEUE_BYTES = 128 << 20
_RECHECK_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Job:
    """A closed trace or conversation that waits for its verdicts."""

    trace_ids: tuple[str, ...]
    parts: list[TracePart]
    size: int
    reason: CloseReason
    closed_at: float
    crashes: int = 0
    earlier: Earlier | None = None
    """What closed before of the same trace."""
    conversation_id: str | None = None
    earlier_traces: Sequence[Sequence[TracePart]] = ()
    """Other traces of the conversation, whose calls have the first claim on an approval."""
    shared_parts: Collection[TracePart] = ()
    """The parts that also hold spans of a run that closes later, and so must stay in the spool."""
    last_entry: int = 0
    """The conversation log's newest entry when the job was queued."""
    blame: BlamedTrace | None = None
    """Set if the job checks a run again, for an approval that came after its verdict."""

    def __lt__(self, other: "Job") -> bool:
        return self.closed_at < other.closed_at


class Backlog:
    """The queue of jobs, oldest first. Threads can share it.

    Only so many prepared jobs may wait for the model in memory. The rest are postponed and prepared again later, so
    that a slow model does not hold up the jobs that need none.
    """

    def __init__(self, settings: Settings) -> None:
        self._max_wait = settings.judge_backlog_seconds
        self._judge_slots = max(64, 2 * settings.judge_concurrency)
        self._changed = threading.Condition()
        self._unfinished: dict[Job, None] = {}
        self._ready: list[Job] = []
        self._postponed: list[Job] = []
        self._with_judge: set[Job] = set()
        self.under_pressure = False
        """The spool is filling, so runs are finished without the model."""

    def __len__(self) -> int:
        return len(self._unfinished)

    def age(self) -> float:
        with self._changed:
            return next((time.monotonic() - job.closed_at for job in self._unfinished), 0.0)

    def add(self, job: Job) -> None:
        with self._changed:
            self._unfinished[job] = None
            self.put_back([job])

    def put_back(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            for job in jobs:
                heapq.heappush(self._ready, job)
            self._changed.notify_all()

    def take(self) -> list[Job]:
        """Wait for work, and take a bundle of the oldest jobs."""
        with self._changed:
            while not (bundle := self._bundle()):
                self._changed.wait(_RECHECK_SECONDS)
            return bundle

    def may_ask_model(self, job: Job) -> bool:
        return not self.under_pressure and time.monotonic() - job.closed_at < self._max_wait

    def reserve_judge_slot(self, job: Job) -> bool:
        """Give a job a place in the model's queue. If there is none, postpone the job and return False."""
        with self._changed:
            if self._free_slots():
                self._with_judge.add(job)
                return True
            heapq.heappush(self._postponed, job)
            return False

    def finish(self, job: Job) -> None:
        with self._changed:
            del self._unfinished[job]
            self._with_judge.discard(job)
            if self._postponed or not self._unfinished:
                self._changed.notify_all()

    def wait_until_empty(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, timeout)

    def _free_slots(self) -> int:
        return (
            self._judge_slots - len(self._with_judge)
            if sum(job.size for job in self._with_judge) < MODEL_QUEUE_BYTES
            else 0
        )

    def _bundle(self) -> list[Job]:
        bundle: list[Job] = []
        size, slots = 0, self._free_slots()
        while len(bundle) < BUNDLE_JOBS and size < BUNDLE_BYTES:
            is_due = self._postponed and (len(bundle) < slots or not self.may_ask_model(self._postponed[0]))
            queue = self._postponed if is_due else self._ready
            # A large run goes alone. It would be read, and given back, once for each run ahead of it in a bundle.
            if not queue or (bundle and size + queue[0].size > BUNDLE_BYTES):
                break
            # So does one that was in a crash, which may have been another's fault.
            if bundle and (bundle[0].crashes or queue[0].crashes):
                break
            bundle.append(heapq.heappop(queue))
            size += bundle[-1].size
        return bundle
