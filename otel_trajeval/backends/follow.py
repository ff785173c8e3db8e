"""`--follow`: keeps reading a backend, and has each run judged once, across restarts too.

Each poll reads the traces that began since shortly before the last one. Between polls, a review walks through the whole
range, a page at a time. It finds what a poll cannot: a trace that came or grew late, and a person's later rating.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile
from pathlib import Path

from otel_trajeval.backends.base import Backend, ListedTrace
from otel_trajeval.backends.http import BackendError
from otel_trajeval.backends.index import Judged, Position, TraceIndex, short_hash
from otel_trajeval.backends.pages import NoSuchProject
from otel_trajeval.backends.ratings import save_later_ratings
from otel_trajeval.backends.scores import as_write_back
from otel_trajeval.backends.sink import KEPT, write
from otel_trajeval.backends.source import SECOND_NS, TraceReader, listing, span_times
from otel_trajeval.errors import InputError
from otel_trajeval.model import APPROVAL, Evaluation, JudgeRun, Trajectory, Verdict, content_fingerprint
from otel_trajeval.pipeline import PipelineConfigs
from otel_trajeval.settings import Settings
from otel_trajeval.sources import LoadedRun, OnProblem, OnWarning, RunFilter
from otel_trajeval.sources.turns import in_doubt, looking_back
from otel_trajeval.store import ConversationLog, state_dir
from otel_trajeval.util.json import fingerprint

POLL_SECONDS = 5.0
RETRY_SECONDS = 300.0
"""How long a run waits for another try when its judge could not be reached, and a message before it is repeated."""
_REVIEW_SHARE = 0.05
"""The most of its time that following spends on the review."""
_MOST_FAILURES = 20
_UNREACHED = ("spend_refused", "circuit_open", "rate_limited", "api_error")

Evaluated = tuple[LoadedRun, Evaluation]
Evaluate = Callable[[Iterable[LoadedRun]], Iterator[Evaluated]]


def for_following(settings: Settings) -> Settings:
    """Give the judge's replies and the approvals somewhere to be kept, so that a restart loses neither."""
    if settings.data_dir or (settings.store and not settings.has_policy):
        return settings
    return settings.model_copy(update={"data_dir": state_dir()})


class Follower:
    """Follows one backend.

    Args:
        backend: The backend, with settings from `for_following`.
        since_ns: Where the range begins. Time that has passed since an earlier follower stopped is read too.
        writes_back: Whether a run is done only once its verdict has been written back.
        on_problem: Takes each failure that will not mend by itself.
        on_warning: Takes a line about each that may, and about skipped traces.

    Raises:
        InputError: The state cannot be opened.
    """

    def __init__(
        self, backend: Backend, since_ns: int | None, *, writes_back: bool, on_problem: OnProblem, on_warning: OnWarning
    ) -> None:
        self._backend, self._writes_back = backend, writes_back
        self._on_problem, self._on_warning = on_problem, on_warning
        self._overlap_ns = int(backend.settings.idle_seconds * SECOND_NS)
        self._checks = _checks(backend.settings)
        self._index = TraceIndex(_state_file(backend, writes_back))
        self._salt = self._checks ^ self._index.keep_first(("first checks",), self._checks)
        """It makes a run that was judged under other checks look changed. It is 0 under the file's first checks."""
        # Every follower has the default folder, and an approval in one project must not count in another.
        scope = f"{backend.address} " if backend.settings.data_dir == state_dir() else ""
        self._log = ConversationLog(backend.settings, scope=scope) if backend.settings.has_policy else None
        since_ns, self._read_ns = since_ns or 0, 0
        if (earlier := self._index.position()) and earlier.since_ns <= since_ns:
            self._read_ns = earlier.read_ns if self._index.recall(("checks",)) == self._checks else 0
            since_ns = min(since_ns, max(earlier.since_ns, earlier.read_ns - self._overlap_ns))
        self._since_ns = since_ns
        self._wanted = looking_back(RunFilter(since_ns), backend.settings)
        self._stamps: dict[str, str] = {}
        self._review: Iterator[Sequence[ListedTrace]] | None = None
        self._review_at = 0.0
        self._failures = 0
        self._reported_at: dict[str, float] = {}
        self._write_at: dict[str, float] = {}
        """When to try again each run whose verdict the backend refused."""
        self._useless: dict[tuple[str, int], Evaluation] = {}
        """The unwritten verdicts whose judge's reply was of no use. No cache has those, so they would be paid again."""
        self._is_stopped = False

    @property
    def state_file(self) -> Path:
        return self._index.path

    def evaluations(self, evaluate: Evaluate) -> Iterator[Evaluated]:
        """Yield each new or changed run with its evaluation, until `stop`. A run is done when the next is asked for.

        Raises:
            InputError: The backend refuses the credentials or lacks the project, or the state cannot be written.
        """
        while not self._is_stopped:
            yield from self.poll(evaluate)
            wake = time.monotonic() + POLL_SECONDS
            while not self._is_stopped and time.monotonic() < wake:
                time.sleep(min(POLL_SECONDS, 0.1))
            if not self._is_stopped and time.monotonic() >= self._review_at:
                yield from self.review(evaluate)

    def poll(self, evaluate: Evaluate) -> Iterator[Evaluated]:
        """Judge what is new among the recent traces, and move the position past all that are done."""
        began_ns = time.time_ns()
        stamps: dict[str, str] = {}

        def changed(page: Sequence[ListedTrace]) -> list[ListedTrace]:
            stamps.update((trace.trace_id, trace.stamp) for trace in page if self._read_ns)
            return [trace for trace in page if not trace.stamp or trace.stamp != self._stamps.get(trace.trace_id)]

        reader = self._reader()
        pages = listing(self._backend, self._wanted, from_ns=max(self._read_ns - self._overlap_ns, 0))
        yield from self._judge(reader, map(changed, pages), evaluate)
        if not self._read_ns and (left_out := reader.left_out()):
            self._on_warning(f"{self._backend.address}: {left_out} Later ones are skipped too.")
        undone = {*reader.waiting, *reader.unread}
        if self._is_stopped or reader.is_cut_short:
            return
        self._stamps = {trace_id: stamp for trace_id, stamp in stamps.items() if trace_id not in undone}
        # A trace that can never be read must not hold the position for ever. The review goes on trying it.
        self._failures = self._failures + 1 if reader.unread else 0
        if not 0 < self._failures <= _MOST_FAILURES:
            self._read_ns = max(min([began_ns, *reader.waiting.values()]), 1)
            self._index.set_position(Position(self._since_ns, self._read_ns))
            self._index.remember(("checks",), self._checks)

    def review(self, evaluate: Evaluate) -> Iterator[Evaluated]:
        """Judge what is new in the next page of the whole range."""
        began = time.monotonic()

        def next_page() -> Iterator[Sequence[ListedTrace]]:
            pages = list(islice(self._review or (), 1))
            if not pages:
                self._review = listing(self._backend, self._wanted)
                pages = list(islice(self._review, 1))
            yield from pages

        yield from self._judge(self._reader(), next_page(), evaluate)
        self._review_at = time.monotonic() + min((time.monotonic() - began) / _REVIEW_SHARE, RETRY_SECONDS)

    def stop(self) -> None:
        """Take no more runs. Those with the judge are still finished. A signal handler may call this."""
        self._is_stopped = True

    def close(self) -> None:
        if self._log:
            self._log.close()
        self._index.close()
        self._backend.close()

    def _reader(self) -> TraceReader:
        return TraceReader(self._backend, self._index, self._wanted, self._report, is_live=True)

    def _judge(
        self, reader: TraceReader, pages: Iterable[Sequence[ListedTrace]], evaluate: Evaluate
    ) -> Iterator[Evaluated]:
        paid: list[Evaluated] = []

        def unpaid() -> Iterator[LoadedRun]:
            for run in self._new(reader, pages):
                if evaluation := self._useless.get(_key(run.trajectory)):
                    paid.append((run, evaluation))
                else:
                    yield run

        for run, evaluation in chain(evaluate(unpaid()), paid):
            earlier = self._index.judged(run.trajectory.id)
            least = earlier.revision + self._has_changed(run.trajectory, earlier) if earlier else 1
            verdict = replace(evaluation.verdict, revision=max(evaluation.verdict.revision, least))
            evaluation = replace(evaluation, verdict=verdict)
            if self._writes_back and not self._write(reader, run, evaluation):
                continue
            yield run, evaluation
            self._note(run.trajectory, verdict)

    def _new(self, reader: TraceReader, pages: Iterable[Sequence[ListedTrace]]) -> Iterator[LoadedRun]:
        for run in self._in_range(reader.runs(pages)):
            earlier = self._index.judged(run.trajectory.id)
            is_due = earlier and earlier.retry_ns is not None and earlier.retry_ns <= time.time_ns()
            if earlier and not is_due and not self._has_changed(run.trajectory, earlier):
                self._take_ratings(run)
            elif time.monotonic() < self._write_at.get(run.trajectory.id, 0):
                reader.wait_for(run.spans)
            else:
                yield run

    def _in_range(self, runs: Iterable[LoadedRun]) -> Iterator[LoadedRun]:
        """Leave out the runs before the range, which are read only for their approvals and the uses of those."""

        def is_whole(conversation_id: str, answer: bool) -> bool:
            return bool(self._index.keep_first(("whole", conversation_id), answer))

        for run in takewhile(lambda _: not self._is_stopped, runs):
            turn = in_doubt(run, self._wanted, self._backend.settings, is_whole).trajectory
            joined = self._log.join(turn) if self._log else turn
            if span_times(run.spans)[1] >= self._since_ns:
                yield replace(run, trajectory=joined)

    def _has_changed(self, run: Trajectory, earlier: Judged) -> bool:
        """Whether the run or the checks differ from when it was judged, or an approval that it may have lacked came."""
        if all(earlier.content != _content(run, is_paid=is_paid) ^ self._salt for is_paid in (True, False)):
            return True
        before = self._index.recall(("approvals", run.id)) if self._log else None
        return before is not None and before < _count_approvals(run)

    def _note(self, run: Trajectory, verdict: Verdict) -> None:
        judge = verdict.judge
        retry_ns = time.time_ns() + int(RETRY_SECONDS * SECOND_NS) if _was_unreached(judge) else None
        content = _content(run, is_paid=bool(judge.calls or judge.cached) and retry_ns is None)
        self._index.set_judged(run.id, Judged(content ^ self._salt, verdict.revision, retry_ns))
        if verdict.violations or verdict.unchecked or self._index.recall(("approvals", run.id)) is not None:
            self._index.remember(("approvals", run.id), _count_approvals(run))
        if run.feedback:
            self._index.remember(("feedback", run.id), short_hash(run.feedback))

    def _take_ratings(self, run: LoadedRun) -> None:
        """Store what people said after a model judged the run. The model is not paid to read it again."""
        key, said = ("feedback", run.trajectory.id), short_hash(run.trajectory.feedback)
        if run.trajectory.feedback and self._index.recall(key) != said:
            save_later_ratings(run, self._backend.settings)
            self._index.remember(key, said)

    def _write(self, reader: TraceReader, run: LoadedRun, evaluation: Evaluation) -> bool:
        """Write a verdict back, and return whether that is the end of it. If not, a later poll takes the run again."""
        run_id = run.trajectory.id
        try:
            if write(self._backend, list(filter(None, [as_write_back(evaluation, run.spans)]))):
                self._on_warning(f"run {run_id} {KEPT}")
        except BackendError as error:
            self._report(BackendError(f"the verdict on run {run_id} was not written: {error}", error.status))
            reader.wait_for(run.spans)
            if evaluation.verdict.judge.failed and not _was_unreached(evaluation.verdict.judge):
                self._useless[_key(run.trajectory)] = evaluation
            if not error.is_transient:
                self._write_at[run_id] = time.monotonic() + RETRY_SECONDS
            return False
        self._write_at.pop(run_id, None)
        self._useless.pop(_key(run.trajectory), None)
        return True

    def _report(self, error: InputError) -> None:
        """Report a failure, and not again at each poll. One that no poll can get past is raised."""
        # A project that has been read before may come back, as a service does after Jaeger restarts with no traces.
        is_misnamed = isinstance(error, NoSuchProject) and not self._read_ns
        if not isinstance(error, BackendError) or error.status in (401, 403) or is_misnamed:
            raise error
        now = time.monotonic()
        self._reported_at = {line: when for line, when in self._reported_at.items() if now - when < RETRY_SECONDS}
        if self._reported_at.setdefault(str(error), now) != now:
            return
        if error.is_transient or isinstance(error, NoSuchProject):
            self._on_warning(f"{error} It will be tried again.")
        else:
            self._on_problem(error)


def _state_file(backend: Backend, writes_back: bool) -> Path:
    """Name the file after what is asked for, so that another judge or destination starts afresh."""
    settings = backend.settings
    asked = [str(backend.address), settings.judge, settings.store and str(settings.store.resolve()), writes_back]
    return (settings.store or settings.data_dir or state_dir()) / f"follow-{fingerprint(asked)}.sqlite"


def _checks(settings: Settings) -> int:
    """Hash what decides a verdict, but for the model's settings. A change to those alone is not worth paying for."""
    each = [
        (config.fingerprints["policy"], config.fingerprints["rules"], sorted(config.settings.disabled_detectors))
        for config in PipelineConfigs(settings).all()
    ]
    return short_hash(fingerprint([each, settings.model_dump(mode="json", include={"group_by", "root_selector"})]))


def _content(run: Trajectory, *, is_paid: bool) -> int:
    """Hash what was read of a run. Once a model has been paid for it, new feedback is no reason to judge it again."""
    read = replace(run, feedback="") if is_paid else run
    return short_hash((content_fingerprint(read), run.coverage, run.steps_lost, run.error, is_paid))


def _key(run: Trajectory) -> tuple[str, int]:
    return run.id, _content(run, is_paid=False)


def _count_approvals(run: Trajectory) -> int:
    return sum(record.name == APPROVAL for record in run.records)


def _was_unreached(judge: JudgeRun) -> bool:
    """Whether the judge gave no answer and charged nothing, so that asking again pays for nothing twice."""
    return judge.status in _UNREACHED and not (judge.cost_usd or judge.input_tokens or judge.output_tokens)
