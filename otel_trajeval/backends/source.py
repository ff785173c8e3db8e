"""Reads a backend's traces into runs: the same runs that a file of those traces would give.

Most traces are a run by themselves, and are read as their page arrives. One that may be a part of a longer run, such as
a turn of a conversation, is put off until every page has been seen. It is then downloaded again with its relatives.
When runs are grouped by conversation, every page of the project is seen, since a turn may be at any time.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from otel_trajeval.annotate import is_marker
from otel_trajeval.backends.base import Backend, ListedTrace
from otel_trajeval.backends.http import BackendError, iso_time
from otel_trajeval.backends.index import TraceIndex
from otel_trajeval.backends.pages import PAGE_TRACES, Page, download, prefetched, search
from otel_trajeval.backends.ratings import PulledRun, label_of, with_feedback
from otel_trajeval.backends.registry import open_backend
from otel_trajeval.errors import InputError, Unjudged
from otel_trajeval.ingest import Unread, loop_keys, may_be_lone_call, span_facts, with_unread
from otel_trajeval.ingest.operations import is_evaluator
from otel_trajeval.ingest.survey import conversation_of, stops_for_tool
from otel_trajeval.model import Span, Trajectory
from otel_trajeval.settings import Settings
from otel_trajeval.sources import OnProblem, OnWarning, RunFilter
from otel_trajeval.sources.approvals import approves
from otel_trajeval.sources.span_buffer import runs_with_spans
from otel_trajeval.sources.turns import in_doubt, looking_back
from otel_trajeval.util.iterables import batched
from otel_trajeval.util.text import counted

SECOND_NS = 10**9
_NO_SPANS = "with no spans"
_CALL_NS = 3600 * SECOND_NS
"""Two spans of one model call overlap, so they begin or end within the same period of this length."""


@dataclass(frozen=True, slots=True)
class BackendRuns:
    """The wanted runs at backends' addresses, among the earlier ones that a policy needs."""

    locations: Sequence[str]
    settings: Settings
    wanted: RunFilter

    def runs(self, on_problem: OnProblem, on_warning: OnWarning) -> Iterator[PulledRun]:
        for backend in [open_backend(location, self.settings) for location in self.locations]:
            with (
                TemporaryDirectory(prefix="trajeval-") as folder,
                closing(TraceIndex(Path(folder, "index.sqlite"))) as index,
                closing(backend.api.session),
            ):
                around = _range_around(backend, self.wanted)
                read = looking_back(around or self.wanted, self.settings)
                reader = TraceReader(backend, index, read, on_problem)
                whole: dict[str, bool] = {}
                for run in reader.runs(listing(backend, read)):
                    yield in_doubt(run, read, self.settings, whole.setdefault)
                if not around:
                    self._sum_up(reader, backend, on_problem, on_warning)

    def _sum_up(self, reader: "TraceReader", backend: Backend, on_problem: OnProblem, on_warning: OnWarning) -> None:
        if left_out := reader.left_out():
            on_warning((Unjudged if _NO_SPANS in left_out else str)(f"{backend.address}: {left_out}"))
        if waiting := len(reader.waiting):
            on_warning(Unjudged(f"{backend.address}: left for later, as still running: {counted(waiting, 'trace')}."))
        elif not (reader.run_count or reader.unread or reader.is_cut_short or self.wanted.trace_ids):
            if left_out:
                advice = "Check that the agent's framework is instrumented."
                on_problem(InputError(f"{backend.address}: no trace holds an agent's run. {advice}"))
            else:
                on_warning(f"{backend.address}: there is no trace{' in this time range' * self.wanted.has_range}.")


def _range_around(backend: Backend, wanted: RunFilter) -> RunFilter | None:
    """Return the time range of the traces that are wanted by id, if they cannot be judged without other turns."""
    if wanted.trace_ids and (backend.settings.has_policy or backend.settings.group_by == "conversation"):
        # The reader meets a failure again, and reports it.
        with suppress(BackendError):
            pages = [download(backend, listed) for listed in listing(backend, wanted)]
            spans = [span for page in pages for trace in page.traces.values() for span in trace]
            needs_others = any(conversation_of(span.attributes) or approves(span) for span in spans)
            if needs_others and not any(page.failures for page in pages):
                start_ns, end_ns = span_times(spans)
                return RunFilter(start_ns, end_ns + SECOND_NS)
    return None


def listing(backend: Backend, wanted: RunFilter, *, from_ns: int = 0) -> Iterator[Sequence[ListedTrace]]:
    """Yield pages that name every wanted trace which began after `from_ns`, and perhaps some others."""
    if wanted.trace_ids:
        listed = []
        for given in wanted.trace_ids:
            # Whoever filters the runs reports an id that names none.
            with suppress(ValueError):
                listed.append(ListedTrace(backend.trace_id(given)))
        yield from batched(listed, PAGE_TRACES)
        return
    if backend.settings.group_by == "conversation":
        wanted = RunFilter()
    # Backends search by when a trace began, and one that began before the range may reach into it.
    since_ns = wanted.since_ns or 0
    earliest = max(since_ns - int(backend.settings.max_age_seconds * SECOND_NS), from_ns)
    for page in search(backend, earliest or None, wanted.until_ns):
        yield [trace for trace in page if trace.end_ns is None or trace.end_ns >= since_ns]


class TraceReader:
    """One pass over some of a backend's traces, and the account of those that gave no run.

    Args:
        backend: The backend, with the settings.
        index: Where the links between traces are kept.
        wanted: The time range. A trace that lies outside it is read only as a part of a run inside it.
        on_problem: Takes each page that cannot be read, with what was lost by it.
        is_live: Whether the traces will be looked at again. A run then waits for its late spans too.
    """

    def __init__(
        self, backend: Backend, index: TraceIndex, wanted: RunFilter, on_problem: OnProblem, *, is_live: bool = False
    ) -> None:
        self._backend, self._settings, self._index = backend, backend.settings, index
        self._wanted, self._on_problem, self._is_live = wanted, on_problem, is_live
        self._seen: set[str] = set()
        self._put_off: dict[str, tuple[int, bool]] = {}
        """When each trace that was put off began, and whether it is running."""
        self._skipped: Counter[str] = Counter()
        self._trace_count = self._reached_ns = 0
        self.run_count = 0
        self.waiting: dict[str, int] = {}
        """When each trace that is still running began."""
        self.unread: set[str] = set()
        """The traces that could not be downloaded."""
        self.is_cut_short = False
        """Whether it failed before it had seen every trace."""

    def runs(self, pages: Iterable[Sequence[ListedTrace]]) -> Iterator[PulledRun]:
        """Yield the runs that have ended in the listed traces."""
        try:
            for page in prefetched(download(self._backend, self._unseen(listed)) for listed in pages):
                self._report(page)
                yield from self._runs_in_page(page)
        except BackendError as error:
            self.is_cut_short = True
            self._stop(error)
        try:
            for groups, page in prefetched((groups, self._download(groups)) for groups in self._groups()):
                self._report(page)
                for group in groups:
                    if page.failures.keys().isdisjoint(group):
                        yield from self._runs_in(page, group)
                    else:
                        self.unread.update(group)
        except BackendError as error:
            self.is_cut_short = True
            self._fail(error, f"Some of the {len(self._put_off)} traces that are parts of longer runs were not read.")

    def wait_for(self, spans: Sequence[Span]) -> None:
        """Note that the traces of these spans must be read again."""
        self.waiting |= dict.fromkeys((span.trace_id for span in spans), span_times(spans)[0])

    def left_out(self) -> str:
        """Say which traces were read and are no runs."""
        parts = (f"{counted(count, 'trace')} {reason}" for reason, count in self._skipped.items())
        return f"skipped {' and '.join(parts)}." if self._skipped else ""

    def _unseen(self, listed: Sequence[ListedTrace]) -> list[ListedTrace]:
        unseen = {trace.trace_id: trace for trace in listed if trace.trace_id not in self._seen}
        self._seen.update(unseen)
        return list(unseen.values())

    def _runs_in_page(self, page: Page) -> Iterator[PulledRun]:
        links = {trace_id: _links(spans, self._settings) for trace_id, spans in page.traces.items()}
        self._index.link({trace_id: keys for trace_id, (keys, _) in links.items()})
        # A run may use an approval that an earlier one recorded, so they go oldest first.
        for trace_id, spans in sorted(page.traces.items(), key=lambda item: span_times(item[1])):
            start_ns, end_ns = span_times(spans)
            if spans and not self._wanted.overlaps(start_ns, end_ns):
                continue
            self._trace_count += 1
            self._reached_ns = max(self._reached_ns, start_ns)
            if links[trace_id][1] or self._may_be_out_of_turn(spans):
                self._put_off[trace_id] = start_ns, trace_id in page.running
            elif spans:
                yield from self._runs_in(page, [trace_id])
            elif trace_id in page.running:
                self.waiting[trace_id] = time.time_ns()
            elif not self._wanted.trace_ids:
                self._skipped[_NO_SPANS] += 1

    def _may_be_out_of_turn(self, spans: Sequence[Span]) -> bool:
        """Whether a policy may need an approval from an earlier turn, which the backend has yet to list."""
        if self._backend.lists_oldest_first or not self._settings.has_policy:
            return False
        return any(conversation_of(span.attributes) for span in spans)

    def _groups(self) -> Iterator[list[list[str]]]:
        """Yield about a page at a time of the traces that were put off, each in a group with its relatives."""
        taken: set[str] = set()
        groups: list[list[str]] = []
        for trace_id in sorted(self._put_off, key=self._put_off.__getitem__):
            if trace_id not in taken:
                groups.append(self._index.linked(trace_id))
                taken.update(groups[-1])
            if sum(map(len, groups)) >= PAGE_TRACES:
                yield groups
                groups = []
        if groups:
            yield groups

    def _download(self, groups: list[list[str]]) -> Page:
        trace_ids = (trace_id for group in groups for trace_id in group)
        listed = [ListedTrace(each, is_running=self._put_off.get(each, (0, False))[1]) for each in trace_ids]
        return download(self._backend, listed)

    def _runs_in(self, page: Page, group: list[str]) -> Iterator[PulledRun]:
        """Read traces together. The first was listed, and the others may be here only to complete a run."""
        traces = sorted((page.traces[trace_id] for trace_id in group), key=span_times)
        all_spans = [span for spans in traces for span in spans]
        found = list(runs_with_spans(all_spans, (), self._settings, self._index.approvals))
        if not found and not self._waits(page, group[:1]):
            self._skipped["with no agent's steps"] += 1
        runs_of = Counter(trace_id for _, spans in found for trace_id in {span.trace_id for span in spans})
        for run, spans in found:
            own = list(dict.fromkeys(span.trace_id for span in spans))
            if not any(each == group[0] or each in self._put_off for each in own) or self._waits(page, own):
                continue
            if _only_grades(run, spans):
                self._skipped["of other evaluators"] += 1
                continue
            may_be_cut = self.is_cut_short or self.unread or self._wanted.trace_ids
            if may_be_cut and run.conversation_id and self._settings.group_by == "conversation":
                run = with_unread(run, [Unread("traces that may be turns of this conversation")])
            span_ids = {None, run.root_span_id, *(step.span_id for step in run.steps)}
            said = (rating for trace_id in own for rating in page.ratings.get(trace_id, ()))
            ratings = [rating for rating in said if runs_of[rating.trace_id] == 1 or rating.span_id in span_ids]
            self.run_count += 1
            # Of several runs in a trace, a rating of the whole trace does not say which one failed.
            certain = [rating for rating in ratings if runs_of[rating.trace_id] == 1 or rating.span_id]
            label = label_of(run, certain, spans)
            yield PulledRun(with_feedback(run, ratings), spans=spans, backend=self._backend, label=label)

    def _waits(self, page: Page, trace_ids: Collection[str]) -> bool:
        """Whether a run may yet grow, going by its latest trace. If so, its traces are noted as waiting."""
        latest = max(trace_ids, key=lambda trace_id: span_times(page.traces[trace_id])[1])
        spans = page.traces[latest]
        # A clock that is far ahead must not make a run wait for ever.
        quiet = abs(time.time_ns() - span_times(spans)[1]) / SECOND_NS
        if quiet >= self._quiet_needed(spans, is_running=latest in page.running):
            return False
        for trace_id in trace_ids:
            self.wait_for(page.traces[trace_id])
        return True

    def _quiet_needed(self, spans: Sequence[Span], *, is_running: bool) -> float:
        """Return the seconds of quiet after which a trace is taken to have ended. The receiver has the same rules."""
        settings, span_ids = self._settings, {None, *(span.span_id for span in spans)}
        # What an evaluator added says nothing of whether the run has ended.
        own = [span for span in spans if not (is_marker(span) or is_evaluator(span.attributes))]
        roots = [span for span in own if not span.parent_id]
        if is_running or any(may_be_lone_call(root) and stops_for_tool(root.attributes) for root in roots):
            return settings.idle_seconds
        if not roots and any(span.parent_id not in span_ids for span in own):
            has_remote_root = any(span.has_remote_parent for span in own)
            return settings.remote_root_seconds if has_remote_root else settings.idle_seconds
        if not self._is_live:
            return 0
        if settings.group_by == "conversation" and any(conversation_of(span.attributes) for span in own):
            return settings.conversation_idle_seconds
        return settings.root_grace_seconds

    def _report(self, page: Page) -> None:
        self.unread.update(page.failures)
        lost: defaultdict[BackendError, list[str]] = defaultdict(list)
        for trace_id, error in page.failures.items():
            lost[error].append(trace_id)
        for error, ids in lost.items():
            which = ids[0] if len(ids) == 1 else f"{ids[0]} to {ids[-1]}"
            self._fail(error, f"Not read: {counted(len(ids), 'trace')} ({which}). The others are still read.")

    def _stop(self, error: BackendError) -> None:
        if not self._trace_count:
            # What comes before the last slash of the address was taken for the server's own path.
            address = self._backend.address
            may_be_name = address.project and address.url.count("/") > 2 and error.status in (200, 404)
            hint = f"If the {self._backend.project_noun}'s name has a slash, write it as %2F. " if may_be_name else ""
            self._fail(error, f"{hint}No trace was read.")
            return
        done = f"Reading stopped after {counted(self._trace_count, 'trace')}"
        self._fail(error, f"{done}, the latest from {iso_time(self._reached_ns)}. The rest were not read.")

    def _fail(self, error: BackendError, loss: str) -> None:
        error.args = (f"{error} {loss}",)
        self._on_problem(error)


def span_times(spans: Sequence[Span]) -> tuple[int, int]:
    """Return when the spans began and ended, leaving out our markers."""
    own = [span for span in spans if not is_marker(span)]
    return min((span.start_ns for span in own), default=0), max((span.end_ns for span in own), default=0)


def _only_grades(run: Trajectory, spans: Sequence[Span]) -> bool:
    """Whether a run is an evaluator's own call to a model. One that runs an agent with tools is kept."""
    roots = [span for span in spans if not span.parent_id]
    is_evaluation = bool(roots) and all(is_evaluator(root.attributes) for root in roots)
    return is_evaluation and not any(step.type == "tool" for step in run.steps)


def _links(spans: Sequence[Span], settings: Settings) -> tuple[set[object], bool]:
    """Return the keys that a trace may share with others, and whether it needs those others in order to be read."""
    keys: set[object] = set()
    answered, continued = set(), set()
    needs_others = False
    for span in spans:
        facts = span_facts(span.attributes)
        answered.add(facts.response_id)
        continued.add(facts.previous_response_id)
        keys.update((key, time_ns // _CALL_NS) for key in facts.call_keys for time_ns in (span.start_ns, span.end_ns))
        if facts.conversation_id and settings.group_by == "conversation":
            keys.add(("conversation", facts.conversation_id))
            needs_others = True
    keys.update(filter(None, answered | continued))
    if any(map(may_be_lone_call, spans)):
        return keys | loop_keys(spans, ()), True
    return keys, needs_others or bool(continued - answered - {None})
