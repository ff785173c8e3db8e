"""Concludes prepared runs, and saves each verdict together with the spans that carry it."""

import queue
from collections.abc import Mapping, Sequence
from dataclasses import replace

from otel_trajeval.evaluator import Evaluator
from otel_trajeval.model import Compliance, Evaluation, JudgeRun, OfflineFindings, Trajectory, Verdict
from otel_trajeval.pipeline import Case
from otel_trajeval.receiver.complaints import complain, describe, logger
from otel_trajeval.receiver.evaluation.backlog import Backlog, Job
from otel_trajeval.receiver.evaluation.material import Outline, read_material
from otel_trajeval.receiver.evaluation.worker import Failure, Prepared
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.receiver.notes import notes_by_part
from otel_trajeval.receiver.spool import Offer, Part, Spool, SpoolError
from otel_trajeval.receiver.spool.format import span_key
from otel_trajeval.settings import Settings
from otel_trajeval.text.safe import one_line
from otel_trajeval.traces.annotator import annotate, markers
from otel_trajeval.traces.envelopes import TRACES
from otel_trajeval.traces.otlp import spans_to_proto
from otel_trajeval.traces.span import Span


class Judging:
    def __init__(
        self, settings: Settings, evaluator: Evaluator, spool: Spool, backlog: Backlog, metrics: Metrics
    ) -> None:
        self._settings, self._evaluator = settings, evaluator
        self._spool, self._backlog, self._metrics = spool, backlog, metrics
        self._for_model: queue.SimpleQueue[tuple[Job, Prepared]] = queue.SimpleQueue()
        metrics.waiting_runs.set_function(lambda: len(backlog))
        metrics.queue_age.labels("evaluation").set_function(backlog.age)

    def take(self, job: Job, result: Prepared | Failure) -> None:
        """Never waits for the model."""
        if isinstance(result, Failure):
            self._conclude(job, self._given_up(job, result))
        elif not (any(case.prompt for case in result.cases) and self._backlog.may_ask_model(job)):
            self._conclude(job, result)
        elif self._backlog.seat(job):
            self._for_model.put((job, result))

    def ask_model(self) -> None:
        """The whole life of a thread."""
        while True:
            self._conclude(*self._for_model.get(), judge=True)

    def _conclude(self, job: Job, prepared: Prepared, *, judge: bool = False) -> None:
        try:
            evaluations = [
                self._evaluator.conclude(case, judge=judge and self._backlog.may_ask_model(job))
                for case in prepared.cases
            ]
            self._deliver(job, evaluations, prepared.outlines)
        except SpoolError:
            raise
        except Exception as error:
            complain(f"trace {job.trace_ids[0]} got no verdict: {describe(error)}. Please report it.", kind="conclude")
            self._metrics.skipped.labels("error").inc()
            self._spool.settle(job.parts, judged=job.trace_ids)
        self._backlog.finish(job)

    def _deliver(self, job: Job, evaluations: Sequence[Evaluation], outlines: Sequence[Outline]) -> None:
        offer, notes = None, None
        if evaluations and self._settings.forward:
            spans = [outline.as_span() for outline in outlines]
            offer = _marker_offer(evaluations, spans)
            notes = _notes(evaluations, spans, outlines) if self._settings.delivery == "annotate" else None
        self._spool.settle(job.parts, judged=job.trace_ids, markers=offer, notes=notes)
        for evaluation in evaluations:
            self._report(evaluation.verdict)
        if not evaluations:
            self._metrics.skipped.labels("no_run" if outlines else "abandoned").inc()

    def _given_up(self, job: Job, failure: Failure) -> Prepared:
        """A case with no steps, which ends as `not_evaluated`, on the last of the run's spans to arrive."""
        self._metrics.worker_failures.labels(failure.cause).inc()
        complain(f"trace {job.trace_ids[0]} was not evaluated: {failure.detail}.", kind=f"worker {failure.cause}")
        for part in sorted(job.parts, reverse=True):
            [material] = read_material(self._spool.reader, [[part]])
            for span in material.spans[-1:]:
                service = str(span.origin.resource.get("service.name", "")) or None
                run = Trajectory(part.trace_id, trace_id=part.trace_id, service=service, coverage="structure_only")
                judge = JudgeRun(self._settings.for_service(service).judge, "given_up", error=failure.detail)
                case = Case(replace(run, redactions={}), Compliance(), OfflineFindings(), judge, {})
                return Prepared([case], list(material.outlines.values()))
        return Prepared([], [])

    def _report(self, verdict: Verdict) -> None:
        self._metrics.count_verdict(verdict)
        if verdict.judge.failed:
            complain(f"the judge gave no verdict on some runs: {verdict.judge.status}. See their trajeval.reason.")
        if not self._settings.forward:
            blamed = "".join(f" at step {step.step_id}, {step.category}" for step in verdict.failure_steps[:1])
            logger.info("trace %s: %s%s", one_line(verdict.trace_id or "", 32), verdict.outcome, blamed)


def _marker_offer(evaluations: Sequence[Evaluation], spans: Sequence[Span]) -> Offer:
    request = spans_to_proto(span for found in evaluations for span in markers(found.trajectory, found.verdict, spans))
    keys = [span_key(span) for _, _, items in TRACES.walk(request) for span in items]
    return Offer(TRACES, request.SerializeToString(), len(keys), keys)


def _notes(evaluations: Sequence[Evaluation], spans: list[Span], outlines: Sequence[Outline]) -> Mapping[Part, bytes]:
    annotated = spans
    for found in evaluations:
        annotated = annotate(found.trajectory, found.verdict, annotated)
    return notes_by_part(spans, annotated, [outline.batch_id for outline in outlines])
