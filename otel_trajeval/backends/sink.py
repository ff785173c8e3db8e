"""Writes verdicts back to the backends that their runs came from, for `--write-back`."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from otel_trajeval.backends.base import Backend
from otel_trajeval.backends.http import BackendError, NotFound
from otel_trajeval.backends.pages import reading_answers
from otel_trajeval.backends.ratings import PulledRun
from otel_trajeval.backends.registry import open_backend
from otel_trajeval.backends.scores import WriteBack, as_write_back
from otel_trajeval.errors import ConfigError
from otel_trajeval.model import Evaluation
from otel_trajeval.settings import Settings
from otel_trajeval.sources import LoadedRun, OnWarning, is_backend
from otel_trajeval.util.text import counted

KEPT = "kept an earlier verdict in the backend, since a model or a policy gave it. Use the same again to replace it."
_BATCH_RUNS = 50
_BATCH_SECONDS = 2.0
_MOST_FAILURES = 3
"""After this many failed writes in a row the backend is taken to be down, and the rest are only counted."""


def check_writable(locations: Iterable[str], settings: Settings) -> None:
    """Raise ConfigError unless each location is a backend that verdicts can be written to. It makes no request."""
    for location in locations:
        if not is_backend(location):
            cure = "Give an address such as phoenix+http://localhost:6006/shop, or use --export."
            raise ConfigError(
                f"--write-back writes to the backend that a run came from, and a path is no backend. {cure}"
            )
        with closing(open_backend(location, settings)) as backend:
            backend.check_writable()


def write(backend: Backend, verdicts: Sequence[WriteBack]) -> int:
    """Do `Backend.write`, so that any failure is a BackendError."""
    with reading_answers(backend):
        return backend.write(verdicts)


class WriteBackSink:
    """A `Sink` that writes in batches. It gives `on_problem` a line about each run whose verdict was not written."""

    def __init__(self, on_problem: Callable[[str], None], on_warning: OnWarning) -> None:
        self._on_problem, self._on_warning = on_problem, on_warning
        self._backend: Backend | None = None
        self._batch: list[WriteBack] = []
        self._due = 0.0
        self._failures = self._lost = self._written = self._kept = 0

    def write(self, run: LoadedRun, evaluation: Evaluation) -> None:
        verdict = as_write_back(evaluation, run.spans) if isinstance(run, PulledRun) else None
        if not (isinstance(run, PulledRun) and verdict):
            self._lost += 1
            self._on_problem(f"run {run.trajectory.id} came from no backend, so its verdict cannot be written back.")
            return
        if run.backend is not self._backend:
            self._flush()
            run.backend.check_writable()
            self._backend, self._failures = run.backend, 0
        self._batch.append(verdict)
        if len(self._batch) >= _BATCH_RUNS or time.monotonic() >= self._due:
            self._flush()

    def close(self) -> bool:
        self._flush()
        if self._kept:
            self._on_warning(f"{counted(self._kept, 'run')} {KEPT}")
        if self._lost:
            total = counted(self._written + self._kept + self._lost, "verdict")
            self._on_problem(f"{self._written} of {total} were written back. Run the command again to write the rest.")
        return not self._lost

    def _flush(self) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self._send(batch)
        self._due = time.monotonic() + _BATCH_SECONDS

    def _send(self, batch: list[WriteBack]) -> None:
        assert self._backend
        if self._failures >= _MOST_FAILURES:
            self._lost += len(batch)
            return
        try:
            kept = write(self._backend, batch)
        except BackendError as error:
            is_refused = error.status in (401, 403)
            if len(batch) > 1 and not (error.is_transient or is_refused):
                # One trace that has been deleted must not cost the others their verdicts.
                for verdict in batch:
                    self._send([verdict])
                return
            self._lost += len(batch)
            self._failures += _MOST_FAILURES if is_refused else not isinstance(error, NotFound)
            runs = f"run {batch[0].run_id}" + f" and the next {len(batch) - 1}" * (len(batch) > 1)
            rest = " No more will be tried." * (self._failures >= _MOST_FAILURES)
            self._on_problem(f"the verdict on {runs} was not written back: {error}{rest}")
        else:
            self._written += len(batch) - kept
            self._kept += kept
            self._failures = 0
