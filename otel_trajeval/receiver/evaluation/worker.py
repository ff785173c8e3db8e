"""What runs in a worker process: from the spool to cases that are ready for the judge.

It is sent a bundle of jobs and answers for the first, then for one more each time that it is sent None.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from otel_trajeval.errors import TrajevalError
from otel_trajeval.evaluator import Evaluator
from otel_trajeval.ingest.runs import read_trace
from otel_trajeval.pipeline import Case
from otel_trajeval.receiver.complaints import describe
from otel_trajeval.receiver.evaluation.backlog import Job
from otel_trajeval.receiver.evaluation.material import Material, Outline, read_material
from otel_trajeval.receiver.spool import SpoolReader
from otel_trajeval.settings import Settings
from otel_trajeval.traces.span import Trace

_PR_SET_PDEATHSIG = 1
_ONLY_FOR_CONCLUDING = {"store": None, "judge_cache": False, "max_usd_per_day": None, "max_tokens_per_day": None}


@dataclass(frozen=True)
class Prepared:
    cases: list[Case]
    outlines: list[Outline]


@dataclass(frozen=True)
class Failure:
    cause: str
    """For the counter."""
    detail: str
    """For the verdict and the log."""


def work(pipe: Connection, spool: Path, settings: Settings) -> None:
    _die_with_parent_alone()
    with suppress(EOFError, ConnectionError):
        try:
            reader, evaluator = (
                SpoolReader(spool, settings),
                Evaluator(settings.model_copy(update=_ONLY_FOR_CONCLUDING)),
            )
        except TrajevalError as error:
            pipe.send(str(error))
            return
        pipe.send(None)
        pending: deque[tuple[Job, Material]] = deque()
        while True:
            if jobs := pipe.recv():
                pending = deque(zip(jobs, read_material(reader, [job.parts for job in jobs]), strict=True))
            pipe.send(_prepare(*pending.popleft(), evaluator, settings))


def _prepare(job: Job, material: Material, evaluator: Evaluator, settings: Settings) -> Prepared | Failure:
    if not material.is_whole:
        return Failure("abandoned", "its spans had left the spool, to make room")
    try:
        runs = read_trace(Trace(tuple(material.spans), tuple(material.logs), job.reason), settings)
        return Prepared([evaluator.prepare(run) for run in runs], list(material.outlines.values()))
    except Exception as error:
        return Failure("error", f"reading it raised {describe(error)}")


def _die_with_parent_alone() -> None:
    """Ctrl-C and systemd signal the whole group, while the parent still needs its workers to drain."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        # This works even while the worker is stuck in native code, where the thread below could not run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_after_parent, daemon=True).start()


def _exit_after_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
