"""Verdicts, stores and fleets written in a line or two."""

from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from otel_trajeval.issues import Decisions, find_issues
from otel_trajeval.issues.erasure import purge_store
from otel_trajeval.model import Evaluation, FailureStep, JudgeRun, Unchecked, Verdict, Violation
from otel_trajeval.reports import Filter, select
from otel_trajeval.settings import Settings
from otel_trajeval.store import Entry, Store, read_entries, stored_runs
from otel_trajeval.util.json import dumps, fingerprint
from tests.support.runs import refund_run

MODEL = JudgeRun("openai:judge", calls=1, input_tokens=1000, output_tokens=100, cost_usd=0.01)
_numbers = count()


def passed(name=None, *, run=None, evaluation="first", **fields):
    name = name or f"run-{next(_numbers)}"
    prints = {"run": fingerprint(run or name), "evaluation": evaluation}
    return Verdict(**{"trajectory_id": name, "outcome": "pass", "judge": MODEL, "fingerprints": prints} | fields)


def failed(name=None, *, step=7, evidence='"amount": 395.0', tool="issue_refund", category=None, **fields):
    why = "The amount has no source."
    root = FailureStep(
        step, category or "invented_information", why, evidence, "judge", step_type="tool", step_name=tool
    )
    return passed(name, **{"outcome": "fail", "reason": why, "root_cause": why, "failure_steps": (root,)} | fields)


def violating(rule, name=None, **fields):
    return failed(
        name, category="policy_violation", violations=(Violation(rule, (7,), "It is over the limit."),), **fields
    )


def detected(rule="loop", name=None, **fields):
    """A failure that a detector found."""
    verdict = failed(name, **fields)
    return replace(verdict, failure_steps=(replace(verdict.failure_steps[0], source="offline", rule=rule),))


def unevaluated(name=None, **fields):
    return passed(name, outcome="not_evaluated", judge=replace(MODEL, status="timeout"), **fields)


def unchecked(name=None, *, rule="cap", **fields):
    gaps = {"outcome": "not_evaluated", "unchecked": (Unchecked(rule, "the result has no total"),)}
    return passed(name, **gaps | fields)


def sampled(verdict, rate, *, drawn):
    """The verdict as it would be from a judge that samples. Undrawn, its failure goes unseen."""
    if drawn:
        return replace(verdict, judge=replace(MODEL, sample_rate=rate))
    judge = JudgeRun(MODEL.name, "not_sampled", sample_rate=rate)
    return passed(verdict.trajectory_id, outcome="no_findings", judge=judge, case_id=verdict.case_id)


def purge(store, **which):
    return purge_store(store, Settings(), **which).verdicts


def as_runs(verdicts, **wanted):
    return select([Entry(verdict, 0, Path()) for verdict in verdicts], Filter(**wanted))


def issues_of(verdicts, **wanted):
    return find_issues(as_runs(verdicts, **wanted), Decisions())


def make_store(folder, *verdicts, **settings):
    """Each verdict is an Evaluation, or is given the usual refund run."""
    with closing(Store(Settings(store=folder, **settings))) as store:
        for found in verdicts:
            if isinstance(found, Verdict):
                found = Evaluation(refund_run(id=found.trajectory_id, trace_id=found.trace_id), found)
            store.save(found)
    return folder


def make_lines(path, *verdicts):
    path.write_text("".join(dumps(verdict) + "\n" for verdict in verdicts), encoding="utf-8")
    return path


def read_runs(*paths, key=None, **wanted):
    def refuse(error):
        raise error

    return select(read_entries(paths, Settings(encryption_key=key), refuse), Filter(**wanted))


def stored_trajectories(path, settings):
    return (trajectory for trajectory, _ in stored_runs(path, settings))


def bytes_in(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())
