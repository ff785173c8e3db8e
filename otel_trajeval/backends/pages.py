"""Downloads a backend's traces, whole and a page at a time, and says exactly what could not be downloaded."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import TypeVar

from otel_trajeval.backends.base import Backend, ListedTrace, Rating
from otel_trajeval.backends.http import BackendError, NotFound
from otel_trajeval.errors import describe
from otel_trajeval.model import Span
from otel_trajeval.util.text import one_line

T = TypeVar("T")

PAGE_TRACES = 100
_MOST_PROJECTS = 30


@dataclass(slots=True)
class Page:
    """Some whole traces, with what people said of them."""

    traces: dict[str, list[Span]] = field(default_factory=dict)
    ratings: dict[str, list[Rating]] = field(default_factory=dict)
    running: set[str] = field(default_factory=set)
    """The traces that the backend says have not ended."""
    failures: dict[str, BackendError] = field(default_factory=dict)
    """Why each trace that could not be downloaded is missing."""


def search(backend: Backend, since_ns: int | None, until_ns: int | None) -> Iterator[Sequence[ListedTrace]]:
    """Yield the pages of a search. Raises BackendError, which names the right projects if this one is wrong."""
    with reading_answers(backend), _naming_projects(backend):
        yield from backend.search(since_ns, until_ns)


def download(backend: Backend, listed: Sequence[ListedTrace]) -> Page:
    """Download the traces. Only a failure that every other page would meet too, such as a wrong key, is raised."""
    return _narrowed(backend, listed, _attempt(backend, listed))


def _attempt(backend: Backend, listed: Sequence[ListedTrace]) -> Page:
    page = Page(running={trace.trace_id for trace in listed if trace.is_running})
    try:
        with reading_answers(backend), _naming_projects(backend):
            _fill(page, backend, listed)
    except BackendError as error:
        if error.status in (401, 403) or isinstance(error, NoSuchProject):
            raise
        page.failures = {trace.trace_id: error for trace in listed}
    return page


def _narrowed(backend: Backend, listed: Sequence[ListedTrace], page: Page) -> Page:
    """Halve a page that failed, so that one trace which we or the server cannot handle does not cost the rest."""
    error = next(iter(page.failures.values()), None)
    if not (error and len(listed) > 1 and (isinstance(error, UnexpectedAnswer) or error.status == 500)):
        return page
    middle = len(listed) // 2
    halves = [(half, _attempt(backend, half)) for half in (listed[:middle], listed[middle:])]
    if error.status == 500 and all(tried.failures for _, tried in halves):
        return page
    page.failures = {}
    for part in (_narrowed(backend, half, tried) for half, tried in halves):
        page.traces |= part.traces
        page.ratings |= part.ratings
        page.failures |= part.failures
    return page


def _fill(page: Page, backend: Backend, listed: Sequence[ListedTrace]) -> None:
    traces = {trace.trace_id: list(trace.spans) for trace in listed}
    if unread := [trace_id for trace_id, spans in traces.items() if not spans]:
        for span in backend.fetch(unread):
            traces.get(span.trace_id, []).append(span)
    ratings: defaultdict[str, list[Rating]] = defaultdict(list)
    if found := {trace_id: spans for trace_id, spans in traces.items() if spans}:
        for rating in backend.ratings(found):
            ratings[rating.trace_id].append(rating)
    page.traces, page.ratings = traces, dict(ratings)


class NoSuchProject(BackendError):
    """The address names a project that the backend lacks, or names none."""


class UnexpectedAnswer(BackendError):
    """The backend's answer does not have the shape that its API promises."""


@contextmanager
def reading_answers(backend: Backend) -> Iterator[None]:
    """Turn the error that an answer of the wrong shape causes in a vendor's code into an `UnexpectedAnswer`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"{backend.title} at {backend.address.url} gave an answer that cannot be read ({describe(error)})"
        raise UnexpectedAnswer(f"{cause}. Check the address, and the server's version.", 200) from None


@contextmanager
def _naming_projects(backend: Backend) -> Iterator[None]:
    noun, project = backend.project_noun, backend.address.project
    if noun and not project:
        raise NoSuchProject(f"{backend.address} names no {noun}. {_choices(backend, list(backend.projects()))}", 404)
    try:
        yield
    except NotFound as error:
        try:
            names = list(backend.projects()) if noun else [project]
        except NotFound:
            names = [project]
        if project in names:
            raise NotFound(f"{error} Check the address, and that the server is a recent {backend.title}.") from None
        lacks = f"{backend.title} at {backend.address.url} has no {noun} named {project}"
        raise NoSuchProject(f"{lacks}. {_choices(backend, names)}", 404) from None


def _choices(backend: Backend, names: list[str]) -> str:
    names.sort(key=lambda name: (-SequenceMatcher(None, name, backend.address.project).ratio(), name))
    shown = ", ".join(one_line(name, 60).replace("/", "%2F") for name in names[:_MOST_PROJECTS])
    more = f" and {len(names) - _MOST_PROJECTS} more" * (len(names) > _MOST_PROJECTS)
    return f"End the address with one of these: {shown}{more}." if names else "It has none yet."


def prefetched(pages: Iterable[T]) -> Iterator[T]:
    """Yield the pages, while a thread downloads the next. It is a daemon, so a rate limit never holds up an exit."""
    unread = iter(pages)

    def start() -> "Future[T | None]":
        coming: Future[T | None] = Future()

        def work() -> None:
            try:
                coming.set_result(next(unread, None))
            except BaseException as error:
                coming.set_exception(error)

        threading.Thread(target=work, name="trajeval-download", daemon=True).start()
        return coming

    coming = start()
    while (page := coming.result()) is not None:
        coming = start()
        yield page
