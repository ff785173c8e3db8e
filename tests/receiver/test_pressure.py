"""When evaluation cannot keep up or cannot be done, it is what gives way."""

import os
import time
from contextlib import closing
from dataclasses import replace

from benchmarks.workload import agent_trace
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.live import Closed, Revisions
from otel_trajeval.model import span as names
from otel_trajeval.otlp import TRACES
from otel_trajeval.receiver.approvals import ApprovalTracker
from otel_trajeval.receiver.backlog import Backlog, Job
from otel_trajeval.receiver.jobs import JobFailure
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.receiver.scheduler import JudgeQueue, VerdictWriter
from otel_trajeval.receiver.spool import IncomingRequest, Spool, TracePart
from otel_trajeval.settings import Settings
from tests.support.backend import eventually
from tests.support.model_server import ModelServer
from tests.support.receiver import Receiver, encoded, ids

TRACE_ID = "a" * 32


def job(waited=0, parts=(), **fields):
    return Job((TRACE_ID,), list(parts), 100, "root_ended", time.monotonic() - waited, **fields)


def heavy_trace(seed):
    *steps, root = agent_trace(1, seed=seed)
    return [*steps, replace(root, attributes={**root.attributes, "noise": os.urandom(20_000)})]


def test_when_evaluation_is_stuck_the_oldest_held_traces_leave_unjudged_and_make_room(tmp_path, backend):
    (tmp_path / "stuck.py").write_text("import time\n\ndef check(run):\n    time.sleep(600)\n")
    (tmp_path / "policy.yaml").write_text("python: [stuck.py:check]")
    traces = [heavy_trace(seed) for seed in range(8)]
    flags = ("--forward", backend.grpc_url, "--delivery", "annotate", "--policy", tmp_path / "policy.yaml")
    limits = {"max_spool_bytes": 100_000, "max_hold_seconds": 500, "worker_timeout_seconds": 500}
    with Receiver(tmp_path, *flags, **limits) as receiver:
        for trace in traces:
            eventually(lambda trace=trace: receiver.post(encoded(trace)).ok)
        eventually(lambda: receiver.metric("spool_bytes") < 80_000)
        left = int(receiver.metric("skipped_traces_total", reason="abandoned"))
        assert 0 < left < len(traces)
        eventually(lambda: ids(backend.spans) == ids(span for trace in traces[:left] for span in trace))
    assert backend.verdicts == []


def test_a_run_that_has_waited_too_long_for_the_model_costs_no_call_and_still_gets_a_verdict(tmp_path, backend):
    with ModelServer() as model:
        flags = ("--forward", backend.grpc_url, "--judge", "openai:scripted", "--judge-url", model.openai_url)
        with Receiver(tmp_path, *flags, judge_backlog_seconds=0) as receiver:
            receiver.send(agent_trace(3, seed=1))
            [verdict] = eventually(lambda: backend.verdicts)
            eventually(lambda: receiver.metric("judgements_total", status="given_up") == 1)
    assert (verdict.attributes[names.OUTCOME], model.requests) == ("not_evaluated", [])


def test_a_run_that_was_put_off_comes_back_when_its_time_is_up_though_the_models_queue_is_full():
    backlog = Backlog(Settings(judge_backlog_seconds=900))
    while backlog.reserve_judge_slot(job()):
        pass
    overdue = job(waited=901)
    assert not backlog.reserve_judge_slot(overdue)
    assert backlog.take() == [overdue]
    assert (backlog.may_ask_model(overdue), backlog.may_ask_model(job(waited=600))) == (False, True)


def test_after_a_crash_a_run_is_read_alone_so_that_it_is_not_blamed_for_another():
    backlog, jobs = Backlog(Settings()), [job(3, crashes=1), job(2), job(1)]
    backlog.put_back(jobs)
    assert [backlog.take(), backlog.take()] == [jobs[:1], jobs[1:]]


def test_a_run_that_cannot_be_read_even_to_give_it_up_leaves_the_spool(tmp_path):
    settings = Settings(data_dir=tmp_path)
    backlog, unreadable = Backlog(settings), job(parts=[TracePart(1, TRACE_ID)])
    backlog.add(unreadable)
    with closing(Spool(tmp_path, settings)) as spool, RunEvaluator(settings) as evaluator:
        spool.add(IncomingRequest(TRACES, b"\xff", 1, trace_ids=[TRACE_ID], forward=False))
        revisions = Revisions(1 << 20, max_trace_bytes=settings.max_trace_bytes)
        revisions.begin(Closed((TRACE_ID,), unreadable.parts, 1, "root_ended", None), lambda _: None)
        writer = VerdictWriter(settings, spool, backlog, revisions, ApprovalTracker(None), Metrics(), lambda _: None)
        judge_queue = JudgeQueue(
            settings, evaluator, spool, backlog, Metrics(), lambda *finished: writer.save([finished])
        )
        judge_queue.take(unreadable, JobFailure("crash", "it crashed"))
        assert (spool.reader.used_bytes(), len(backlog)) == (0, 0)
