"""Evaluates recorded runs through the providers' batch APIs, for `trajeval diagnose --batch`."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from otel_trajeval.errors import InputError
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.inputs import EVERY_RUN, read_runs, with_labels_saved
from otel_trajeval.issues.accepted import AcceptedList
from otel_trajeval.llm.batch import BatchClient, Deferred, check_has_batches
from otel_trajeval.llm.journal import Journal
from otel_trajeval.model import Evaluation
from otel_trajeval.pipeline import PreparedRun
from otel_trajeval.settings import Settings
from otel_trajeval.sources import LoadedRun, OnProblem, OnWarning, RunFilter

RUNS_AT_ONCE = 5000
"""The runs are held in memory while their batches are under way, so a larger input is taken in parts."""


class BatchEvaluator(RunEvaluator):
    """Reads and evaluates runs as `Evaluator` does, with the judge's calls gathered into batches.

    Args:
        settings: The settings, with those of each service.
        on_problem: Takes each input that cannot be read, and each failure of the store.
        on_warning: Takes a line about each skipped input, and about each batch.

    Raises:
        ConfigError: A setting is wrong, or no model is named, or a judge's provider has no batch API.
        InputError: The journal of batches cannot be opened.
    """

    def __init__(self, settings: Settings, *, on_problem: OnProblem, on_warning: OnWarning) -> None:
        judged = [own for own in map(settings.for_service, (None, *settings.services)) if own.uses_model]
        for own in judged or [settings]:
            check_has_batches(own)
        super().__init__(settings, on_store_error=lambda line: on_problem(InputError(line)))
        self._on_problem, self._on_warning = on_problem, on_warning
        try:
            self._journal = Journal(settings.data_dir)
        except InputError:
            super().close()
            raise
        assert self._limits
        self._batch_clients = {
            config: BatchClient(config.settings, self._limits, self._journal, on_warning) for config in self._clients
        }
        self._clients.update(self._batch_clients)
        self._accepted = self._store and AcceptedList(self._store.connection, settings, is_fixed=True)

    def read(self, runs: object, wanted: RunFilter = EVERY_RUN) -> Iterator[LoadedRun]:
        return read_runs(runs, self._settings, self._on_problem, self._on_warning, wanted)

    def evaluations(self, runs: Iterable[LoadedRun]) -> Iterator[tuple[LoadedRun, Evaluation]]:
        """Yield each run with its evaluation, in order."""
        unread = iter(runs)
        while part := list(islice(unread, RUNS_AT_ONCE)):
            prepared = [self._prepare_recorded(run.trajectory, run.verdicts) for run in part]
            try:
                evaluations = self._conclude_all(prepared)
            except sqlite3.Error as error:
                raise InputError(f"{self._journal.path}: {error}. Check the disk, and run the command again.") from None
            yield from with_labels_saved(zip(part, evaluations, strict=True), self._settings, self._on_problem)

    def close(self) -> None:
        super().close()
        self._journal.close()

    def _conclude_all(self, runs: Sequence[PreparedRun]) -> list[Evaluation]:
        """Conclude the runs in rounds, since a reply may lead to another request, as it does for a second look."""
        done: dict[int, Evaluation] = {}
        while len(done) < len(runs):
            for index, prepared in enumerate(runs):
                if index not in done:
                    with suppress(Deferred):
                        done[index] = self.conclude(prepared)
            for client in self._batch_clients.values():
                client.send()
            for client in self._batch_clients.values():
                client.wait()
        return [done[index] for index in range(len(runs))]
