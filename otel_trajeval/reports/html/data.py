"""What the page's scripts read: a short row for every run, and details that are unpacked when a run is opened."""

import base64
import heapq
import zlib
from collections.abc import Sequence
from typing import Any

from otel_trajeval.reports.html.details import details_of
from otel_trajeval.reports.patterns import Group
from otel_trajeval.reports.selection import Run
from otel_trajeval.reports.summary import MEASURES, broken_rules
from otel_trajeval.settings import Settings
from otel_trajeval.store.reading import with_trajectories
from otel_trajeval.text.jsontext import dumps
from otel_trajeval.text.safe import one_line

MAX_DETAILED_RUNS = 10_000
CHUNK_RUNS = 100
COLUMNS = (
    *("id", "time", "outcome", "weight", "service", "agent", "version", "case", "reason", "review", "rules"),
    *("judge", "status", "sampleRate", "judgeCost", "scores", "measures", "pattern", "task", "detail"),
)


def page_data(runs: Sequence[Run], groups: Sequence[Group], settings: Settings) -> dict[str, Any]:
    dimensions = list(dict.fromkeys(dimension for run in runs for dimension in run.verdict.scores))
    patterns = {id(run): number for number, group in enumerate(groups) for run in group.runs}
    chunks, placed = _details(runs, settings)
    return {
        "traceUrl": settings.trace_url,
        "dimensions": dimensions,
        "measures": list(MEASURES),
        "patterns": [_pattern(group) for group in groups],
        "columns": COLUMNS,
        "runs": [
            (*_row(run, dimensions), patterns.get(id(run)), *placed.get(id(run.entry), ("", None))) for run in runs
        ],
        "chunkRuns": CHUNK_RUNS,
        "chunks": chunks,
    }


def _pattern(group: Group) -> dict[str, Any]:
    return {
        "category": group.kind.category,
        "tool": group.kind.tool and one_line(group.kind.tool, 80),
        "rule": group.kind.rule and one_line(group.kind.rule, 80),
        "evidence": group.evidence,
        "explanation": one_line(group.explanation, 240),
    }


def _row(run: Run, dimensions: Sequence[str]) -> tuple[Any, ...]:
    verdict, judge = run.verdict, run.verdict.judge
    return (
        *(verdict.trajectory_id, verdict.start_ns and verdict.start_ns // 10**6, verdict.outcome, run.weight),
        *(verdict.service, verdict.agent, verdict.version, verdict.case_id),
        one_line(verdict.reason, 200) if verdict.outcome in ("fail", "not_evaluated") else "",
        bool(verdict.review_reasons),
        sorted(broken_rules(verdict)),
        *(judge.name, judge.status, judge.sample_rate, judge.cost_usd),
        [verdict.scores.get(dimension) for dimension in dimensions],
        [measure(verdict.efficiency) for measure in MEASURES.values()],
    )


def _details(runs: Sequence[Run], settings: Settings) -> tuple[list[str], dict[int, tuple[str, int]]]:
    """The packed chunks, and for each entry its task and its place in them. Failed and recent runs get one first."""
    chosen = heapq.nlargest(MAX_DETAILED_RUNS, runs, key=lambda run: (run.failed, run.verdict.start_ns or 0))
    chunks, placed, pending = [], {}, []
    for place, (entry, trajectory) in enumerate(with_trajectories([run.entry for run in chosen], settings)):
        placed[id(entry)] = one_line(trajectory.task, 140) if trajectory else "", place
        pending.append(details_of(entry.verdict, trajectory))
        if len(pending) == CHUNK_RUNS or place == len(chosen) - 1:
            chunks.append(base64.b64encode(zlib.compress(dumps(pending).encode(), level=3)).decode())
            pending = []
    return chunks, placed
