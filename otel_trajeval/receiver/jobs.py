"""What a worker process does with a job: read its spans from the spool, check them, and encode the verdicts."""

import ctypes
import gc
import platform
from collections import defaultdict, deque
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from otel_trajeval.annotate import parent_attributes, stamp_late, write_verdicts
from otel_trajeval.errors import describe
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.ingest import read_trace
from otel_trajeval.live import LARGE_RUN_BYTES, BlamedTrace, Replays, joined, pack
from otel_trajeval.model import Attributes, Evaluation, LogRecord, Origin, Span, Trace, Verdict
from otel_trajeval.otlp import LOGS, TRACES, log_from_proto, origin_from_proto, span_from_proto, spans_to_proto
from otel_trajeval.pipeline import PreparedRun, Snapshot
from otel_trajeval.receiver import log
from otel_trajeval.receiver.backlog import Job
from otel_trajeval.receiver.raw_spans import may_hold_content, notes_by_part
from otel_trajeval.receiver.spool import EncodedVerdict, SpoolReader, TracePart, UnreadableBatch, span_key
from otel_trajeval.revision import ReadTrace
from otel_trajeval.settings import Settings
from otel_trajeval.store import ConversationLog

if TYPE_CHECKING:
    from otel_trajeval.backends import WriteBack

OBJECTS_BETWEEN_COLLECTIONS = 20_000
LARGE_BUFFER_BYTES = 4 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_WITHOUT_THE_MODEL = {"judge_cache": False, "max_usd_per_day": None, "max_tokens_per_day": None}


class SpanStub(NamedTuple):
    """As much of a span as it takes to place a verdict on it."""

    batch_id: int
    trace_id: str
    span_id: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    origin: Origin

    @classmethod
    def of(cls, span: Span, batch_id: int) -> "SpanStub":
        attributes = parent_attributes(span.attributes)
        return cls(batch_id, span.trace_id, span.span_id, span.start_ns, span.end_ns, attributes, span.origin)

    def as_span(self) -> Span:
        times = self.start_ns, self.end_ns
        return Span(self.trace_id, self.span_id, None, "", *times, self.attributes, origin=self.origin)


@dataclass
class LoadedTrace:
    """The spans and log records of one job, decoded."""

    spans: list[Span] = field(default_factory=list)
    logs: list[LogRecord] = field(default_factory=list)
    stubs: dict[tuple[str, str], SpanStub] = field(default_factory=dict)
    is_whole: bool = True
    replays: Replays | None = None
    """Set for a large run, so that the history that its model calls repeat is held once."""

    def add(self, span: Span, batch_id: int) -> None:
        key = span.trace_id, span.span_id
        if key not in self.stubs:
            self.stubs[key] = SpanStub.of(span, batch_id)
            self.spans.append(self.replays.span(span) if self.replays else span)

    def add_log(self, record: LogRecord) -> None:
        self.logs.append(self.replays.log(record) if self.replays else record)


def load_traces(
    reader: SpoolReader, runs: Sequence[Sequence[TracePart]], large: Container[int] = ()
) -> list[LoadedTrace]:
    """Read each run's parts from the spool. `large` holds the indexes of the runs that are worth compacting."""
    traces = [LoadedTrace(replays=Replays() if index in large else None) for index in range(len(runs))]
    wanted: defaultdict[int, dict[bytes, LoadedTrace]] = defaultdict(dict)
    for parts, loaded in zip(runs, traces, strict=True):
        for part in parts:
            wanted[part.batch_id][bytes.fromhex(part.trace_id)] = loaded
    for batch_id, by_trace in sorted(wanted.items()):
        try:
            _load_batch(reader, batch_id, by_trace)
        except UnreadableBatch:
            for loaded in by_trace.values():
                loaded.is_whole = False
    return traces


def _load_batch(reader: SpoolReader, batch_id: int, by_trace: Mapping[bytes, LoadedTrace]) -> None:
    batch = reader.batch(batch_id)
    if batch.signal is LOGS:
        for _, _, records in LOGS.walk(batch.parse()):
            for record in records:
                if (loaded := by_trace.get(record.trace_id)) and may_hold_content(record):
                    loaded.add_log(log_from_proto(record))
        return
    for resource, scope, spans in TRACES.walk(batch.parse()):
        origin = None
        for span in spans:
            if loaded := by_trace.get(span.trace_id):
                origin = origin or origin_from_proto(resource, scope)
                loaded.add(span_from_proto(span, origin), batch_id)


@dataclass(frozen=True)
class PreparedJob:
    """A job whose runs have been checked, and need only the model's answer."""

    runs: list[PreparedRun]
    stubs: list[SpanStub]
    packed: bytes | None = None
    """The spans, to be kept for a revision."""
    is_revision: bool = False


@dataclass(frozen=True)
class FinishedJob:
    """A job's verdicts, with the spans that carry them if there is a backend."""

    verdicts: list[Verdict]
    encoded: EncodedVerdict | None = None
    packed: bytes | None = None
    blame: BlamedTrace | None = None
    write_backs: "Sequence[WriteBack]" = ()


@dataclass(frozen=True)
class JobFailure:
    """Why a worker did not finish a job."""

    cause: str
    """The label of the `worker_failures` metric."""
    detail: str
    """What the verdict and the log say."""


JobResult = PreparedJob | FinishedJob | JobFailure


def conclude(
    job: Job, prepared: PreparedJob, evaluator: RunEvaluator, settings: Settings, *, judge: bool
) -> FinishedJob:
    """Reach the verdicts, asking the model only if `judge` is set, and encode them for the outbox."""
    evaluations = [evaluator.conclude(run, judge=judge) for run in prepared.runs]
    verdicts = [evaluation.verdict for evaluation in evaluations]
    spans = [stub.as_span() for stub in prepared.stubs]
    blame = BlamedTrace.of(job.trace_ids, job.reason, verdicts, spans)
    write_backs = _write_backs(evaluations, spans) if settings.write_back else ()
    if not (evaluations and settings.forward):
        return FinishedJob(verdicts, None, prepared.packed, blame, write_backs)
    # Markers are made in any case, since the spans may have to leave before the verdict is saved.
    markers = write_verdicts(evaluations, spans, "markers").markers
    request = spans_to_proto(stamp_late(markers, beside_trace=settings.emit == "all"))
    keys = [span_key(span) for _, _, items in TRACES.walk(request) for span in items]
    notes: Mapping[TracePart, bytes] = {}
    if settings.delivery == "annotate" and not prepared.is_revision:
        annotated = write_verdicts(evaluations, spans, "annotate").originals
        notes = notes_by_part(spans, annotated, [stub.batch_id for stub in prepared.stubs])
    encoded = EncodedVerdict(request.SerializeToString(), keys, notes)
    return FinishedJob(verdicts, encoded, prepared.packed, blame, write_backs)


def _write_backs(evaluations: Sequence[Evaluation], spans: Sequence[Span]) -> "list[WriteBack]":
    from otel_trajeval.backends import as_write_back

    return [scores for evaluation in evaluations if (scores := as_write_back(evaluation, spans))]


def tune_memory() -> None:
    """Set up memory management in one of the receiver's own processes.

    Garbage is collected less often, since spans make many short-lived objects and few cycles. Large buffers go back to
    the system when they are freed. Left to itself, glibc keeps those of the largest request in every thread's arena.
    """
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGE_BUFFER_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * LARGE_BUFFER_BYTES)


class _ReadJob(NamedTuple):
    trace: ReadTrace
    stubs: list[SpanStub]
    packed: bytes


class JobService:
    """The object that a worker process serves. It never calls the model, so it needs no cache and no spend ledger."""

    def __init__(self, spool: Path, settings: Settings, snapshot: Snapshot) -> None:
        self._settings = settings
        self._reader = SpoolReader(spool, settings)
        with snapshot.in_use():
            offline = settings.model_copy(update=_WITHOUT_THE_MODEL)
            self._evaluator = RunEvaluator(offline, on_store_error=partial(log.warn, kind="store"))
        self._conversations = ConversationLog(settings)
        self._pending: deque[tuple[Job, _ReadJob | JobFailure]] = deque()
        tune_memory()

    def read(self, bundle: Sequence[Job]) -> None:
        """Read a bundle's jobs, for `evaluate_next`.

        Each batch is then decoded once, and reading is faster while its code stays in the CPU's caches.
        """
        self._pending.clear()
        large = {index for index, job in enumerate(bundle) if job.size > LARGE_RUN_BYTES}
        traces = load_traces(self._reader, [job.parts for job in bundle], large)
        self._pending += [(job, self._read(job, loaded)) for job, loaded in zip(bundle, traces, strict=True)]

    def evaluate_next(self) -> JobResult:
        """Evaluate the next job of the bundle that was read."""
        job, read = self._pending.popleft()
        if isinstance(read, JobFailure):
            return read
        self._log_earlier_calls(job)
        try:
            runs = self._evaluator.prepare_trace(read.trace, job.earlier)
            prepared = PreparedJob(runs, read.stubs, read.packed, is_revision=job.earlier is not None)
            if any(run.prompt for run in runs):
                return prepared
            return conclude(job, prepared, self._evaluator, self._settings, judge=False)
        except Exception as error:
            return JobFailure("error", f"checking it raised {describe(error)}")

    def _read(self, job: Job, loaded: LoadedTrace) -> _ReadJob | JobFailure:
        if not loaded.is_whole:
            return JobFailure("abandoned", "its spans had left the spool, to make room")
        try:
            trace = joined(Trace(tuple(loaded.spans), tuple(loaded.logs), job.reason), job.earlier)
            trace = job.blame.or_root(trace) if job.blame else trace
            stubs = [loaded.stubs.get((span.trace_id, span.span_id)) or SpanStub.of(span, 0) for span in trace.spans]
            return _ReadJob(self._evaluator.read_closed(trace), stubs, pack(trace))
        except Exception as error:
            return JobFailure("error", f"reading it raised {describe(error)}")

    def _log_earlier_calls(self, job: Job) -> None:
        """Log the calls of the conversation's earlier traces, which have the first claim on an approval.

        Errors are ignored: a trace that has left the spool is logged already, and an unreadable one has its own job.
        """
        for parts in job.earlier_traces:
            with suppress(Exception):
                [loaded] = load_traces(self._reader, [parts], large={0})
                for run in read_trace(Trace(tuple(loaded.spans), tuple(loaded.logs), "root_ended"), self._settings):
                    self._conversations.join(run)
