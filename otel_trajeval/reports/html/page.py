"""Builds the HTML report: a template, its style, its scripts and its data, joined into one file."""

import base64
import hashlib
import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.resources import files
from operator import itemgetter
from typing import Any

from jinja2 import Environment, StrictUndefined

from otel_trajeval.issues import Issue, Issues
from otel_trajeval.model import FailureStep, Step, Trajectory, Verdict
from otel_trajeval.reports.layout import OFFLINE_NOTE
from otel_trajeval.reports.summary import MEASURES, broken_rules, dimensions_of, shared_by_all
from otel_trajeval.settings import Settings, trace_link
from otel_trajeval.store import with_trajectories
from otel_trajeval.store.selection import WeightedVerdict, unevaluated_cause
from otel_trajeval.util.json import dumps
from otel_trajeval.util.text import ELLIPSIS, clip, one_line, printable

MAX_STEPS = 300
STEP_CHARS = 600
BLAMED_STEP_CHARS = 2400
_MAX_ITEMS = 50
_WORD = re.compile(r"\w+")
_MAX_GAP = 20
_MAX_TRIES = 1000


def details_of(verdict: Verdict, trajectory: Trajectory | None) -> dict[str, Any]:
    """Describe one run as the page shows it, cut to a bounded size."""
    return {
        "task": _short(trajectory.task) if trajectory else "",
        "reason": _short(verdict.reason),
        "rootCause": _short(verdict.root_cause or ""),
        "fix": _short(verdict.fix or ""),
        "severity": verdict.severity,
        "confidence": verdict.confidence,
        "layers": verdict.layers,
        "failures": [_failure(failure) for failure in verdict.failure_steps],
        "violations": [
            (_short(found.rule), found.step_ids[:10], _short(found.explanation))
            for found in verdict.violations[:_MAX_ITEMS]
        ],
        "unchecked": [(_short(found.rule), _short(found.reason)) for found in verdict.unchecked[:_MAX_ITEMS]],
        "stateDiff": [
            (_short(found.path), _short(dumps(found.expected)), _short(dumps(found.actual)))
            for found in verdict.state_diff[:_MAX_ITEMS]
        ],
        "review": [_short(text) for text in verdict.review_reasons[:_MAX_ITEMS]],
        "observations": [_short(text) for text in verdict.observations[:_MAX_ITEMS]],
        "warnings": [_short(text) for text in verdict.warnings[:_MAX_ITEMS]],
        "stepCount": len(trajectory.steps) if trajectory else None,
        "steps": _steps(trajectory, verdict) if trajectory else [],
    }


def _failure(failure: FailureStep) -> dict[str, Any]:
    return {
        "step": failure.step_id,
        "category": failure.category,
        "role": failure.role,
        "source": failure.source,
        "explanation": _short(failure.explanation),
        "evidence": _short(failure.evidence),
        "verified": failure.verified,
    }


def _steps(trajectory: Trajectory, verdict: Verdict) -> list[dict[str, Any]]:
    """Describe a run's steps. A long run keeps those nearest to its ends and to the blamed steps."""
    quotes = {failure.step_id: failure.evidence for failure in reversed(verdict.failure_steps)}
    steps = trajectory.steps
    if len(steps) > MAX_STEPS:
        anchors = [1, len(steps), *quotes]
        kept = heapq.nsmallest(MAX_STEPS, steps, key=lambda step: min(abs(step.step_id - at) for at in anchors))
        steps = tuple(sorted(kept, key=lambda step: step.step_id))
    requests = defaultdict(list)
    for step in trajectory.tool_steps:
        requests[step.requested_by].append(_short(step.name, 80))
    return [
        _step(step, quotes.get(step.step_id), trajectory.start_ns) | {"requests": requests[step.step_id][:10]}
        for step in steps
    ]


def _step(step: Step, quote: str | None, origin_ns: int | None) -> dict[str, Any]:
    span = None
    if origin_ns and step.start_ns and step.end_ns:
        span = (step.start_ns - origin_ns) // 10**6, (step.end_ns - step.start_ns) // 10**6
    return {
        "id": step.step_id,
        "type": step.type,
        "name": _short(step.name, 80),
        "status": step.status,
        "retryOf": step.retry_of,
        "span": span,
        "input": _excerpt(step.input, quote),
        "output": _excerpt(step.output or step.error or "", quote),
    }


def _excerpt(text: str, quote: str | None) -> list[str]:
    """The text, or for a blamed step, what comes before its quote, the quote, and what follows."""
    if quote is None:
        return [_short(text)]
    start, end = _locate(text, quote)
    if start == end:
        return [_short(text, BLAMED_STEP_CHARS)]
    opening = max(start - STEP_CHARS, 0)
    before = (ELLIPSIS if opening else "") + text[opening:start]
    return [printable(before), _short(text[start:end], BLAMED_STEP_CHARS), _short(text[end:])]


def _locate(text: str, quote: str) -> tuple[int, int]:
    """Find a quote in a step's text. It came from compacted text, so spacing and punctuation may differ."""
    quote = max(quote.split(ELLIPSIS), key=len).strip()
    if (start := text.find(quote)) >= 0:
        return start, start + len(quote)
    words = _WORD.findall(quote)
    for _ in range(_MAX_TRIES if words else 0):
        if (start := text.find(words[0], start + 1)) < 0:
            break
        if end := _end_of(words, text, start):
            return start, end
    return 0, 0


def _end_of(words: list[str], text: str, position: int) -> int | None:
    """Where the words end, if each follows closely on the last."""
    for word in words:
        if (found := text.find(word, position, position + _MAX_GAP + len(word))) < 0:
            return None
        position = found + len(word)
    return position


def _short(text: str, limit: int = STEP_CHARS) -> str:
    text = clip(text, limit)
    return text if text.isprintable() else printable(text.replace("\r\n", "\n"))


MAX_DETAILED_RUNS = 10_000
# A larger report cannot show every run, so it is better small enough to send.
EXAMPLE_RUNS = 2_000
CHUNK_RUNS = 100
COLUMNS = (
    *("id", "time", "outcome", "weight", "service", "agent", "version", "case", "reason", "review", "rules"),
    *("judge", "status", "cause", "sampleRate", "judgeCost", "scores", "measures", "trace"),
    *("pattern", "task", "detail"),
)


def page_data(runs: Sequence[WeightedVerdict], groups: Sequence[Issue], settings: Settings) -> dict[str, Any]:
    """Build what the scripts read: a short row for every run, and details that are unpacked on opening a run."""
    dimensions = dimensions_of(runs)
    patterns = {id(run): number for number, group in enumerate(groups) for run in group.runs}
    chunks, placed = _details(_detailed(runs, groups), settings)
    return {
        "traceUrl": (trace_link(settings.trace_url, "\0") or "").replace("%00", "{trace_id}") or None,
        "offlineNote": OFFLINE_NOTE,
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


def _pattern(issue: Issue) -> dict[str, Any]:
    first = issue.diagnosis(issue.runs[0])
    return {
        "category": first.category,
        "tool": first.tool and one_line(first.tool, 80),
        "rule": issue.record.rule and one_line(issue.record.rule, 80),
        "evidence": shared_by_all(issue, "evidence"),
        "explanation": one_line(issue.title, 240),
    }


def _row(run: WeightedVerdict, dimensions: Sequence[str]) -> tuple[Any, ...]:
    verdict, judge = run.verdict, run.verdict.judge
    cause = unevaluated_cause(verdict) if verdict.outcome == "not_evaluated" else None
    return (
        *(verdict.trajectory_id, verdict.start_ns and verdict.start_ns // 10**6, verdict.outcome, run.weight),
        *(verdict.service, verdict.agent, verdict.version, verdict.case_id),
        one_line(verdict.reason, 200) if verdict.outcome in ("fail", "not_evaluated") else "",
        bool(verdict.review_reasons),
        sorted(broken_rules(verdict)),
        *(judge.name, judge.status, cause, judge.sample_rate, judge.cost_usd),
        [verdict.scores.get(dimension) for dimension in dimensions],
        [measure(verdict.efficiency) for measure in MEASURES.values()],
        True if verdict.trace_id == verdict.trajectory_id else verdict.trace_id,
    )


def _detailed(runs: Sequence[WeightedVerdict], groups: Sequence[Issue]) -> Sequence[WeightedVerdict]:
    """Choose the runs that get details. Past the limit, patterns take turns, so that a rare one is shown too."""
    if len(runs) <= MAX_DETAILED_RUNS:
        return runs
    turns = ((turn, run) for group in groups for turn, run in enumerate(_newest(group.runs, EXAMPLE_RUNS)))
    failed = [run for _, run in heapq.nsmallest(EXAMPLE_RUNS, turns, key=itemgetter(0))]
    return failed + _newest((run for run in runs if not run.failed), EXAMPLE_RUNS - len(failed))


def _newest(runs: Iterable[WeightedVerdict], count: int) -> list[WeightedVerdict]:
    return heapq.nlargest(count, runs, key=lambda run: run.verdict.start_ns or 0)


def _details(chosen: Sequence[WeightedVerdict], settings: Settings) -> tuple[list[str], dict[int, tuple[str, int]]]:
    """The packed chunks, and for each entry its task and its place in them."""
    chunks, placed, pending = [], {}, []
    for place, (entry, trajectory) in enumerate(with_trajectories([run.entry for run in chosen], settings)):
        placed[id(entry)] = one_line(trajectory.task, 140) if trajectory else "", place
        pending.append(details_of(entry.verdict, trajectory))
        if len(pending) == CHUNK_RUNS or place == len(chosen) - 1:
            chunks.append(base64.b64encode(zlib.compress(dumps(pending).encode(), level=3)).decode())
            pending = []
    return chunks, placed


# They share one scope, and each uses only those before it.
SCRIPTS = ("dom.js", "figures.js", "charts.js", "overview.js", "run.js", "main.js")


def render_page(issues: Issues, settings: Settings) -> str:
    """Render the page. Trace content enters only as JSON, and the scripts write it only as text nodes."""
    style, script = _source("report.css"), "\n".join(map(_source, SCRIPTS))
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(_source("report.html"))
    return template.render(
        policy=f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        style=style,
        script=script,
        # With no "<" in it, nothing can end the element or open a comment.
        data=dumps(page_data(issues.runs, [issue for issue in issues if issue.runs], settings)).replace("<", "\\u003c"),
    )


def _source(name: str) -> str:
    return files("otel_trajeval.reports.html").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
