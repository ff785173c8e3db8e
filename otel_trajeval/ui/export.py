"""The page as one read-only file: the same front end, with the answers that the server would give packed inside.

Its scripts compute no figure. They look up an overview that was made here, and match rows by tags that were made here.
"""

import base64
import hashlib
import heapq
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from otel_trajeval.issues import StoreSnapshot
from otel_trajeval.issues.ticket import ticket
from otel_trajeval.model import CATEGORIES, Trajectory
from otel_trajeval.settings import Settings
from otel_trajeval.store import Filter, WeightedVerdict, with_trajectories
from otel_trajeval.store.selection import categories_of
from otel_trajeval.ui.assets import asset, content_policy
from otel_trajeval.ui.overview import choices, overview, statistics
from otel_trajeval.ui.scope import Scope, comparison, keys_of
from otel_trajeval.ui.search import words_of
from otel_trajeval.util.json import dumps
from otel_trajeval.util.text import counted, one_line

MAX_DETAILED_RUNS = 10_000
EXAMPLE_RUNS = 2_000
"""How many runs of a larger export get their steps. It cannot hold them all, so it is better small enough to send."""
MAX_WHOLE_CHARS = 100_000_000
"""Once the steps hold this much text, those of further runs are cut."""
CUT_STEP_CHARS = 600
MAX_OVERVIEW_RUNS = 300_000
"""The overviews under filters sum up this many runs at most. Passing over a run counts as a tenth."""
MAX_OVERVIEWS = 500
_CHUNK_RUNS = 50
_FILTERS = ("service", "agent", "version", "category")
_STYLE = re.compile(r'<link rel="stylesheet" href="static/([\w.-]+)">')
_SCRIPT = re.compile(r'<script src="static/([\w.-]+)"></script>')


def export_page(snapshot: StoreSnapshot, wanted: Filter, settings: Settings) -> str:
    """Render the page for the runs that a filter admits. Trace content enters it only as JSON."""
    page = asset("index.html")
    policy = content_policy(*(" ".join(_hash(asset(name)) for name in tag.findall(page)) for tag in (_SCRIPT, _STYLE)))
    page = re.sub(
        "<meta charset[^>]*>",
        lambda tag: f'{tag[0]}\n<meta http-equiv="Content-Security-Policy" content="{policy}">',
        page,
    )
    place = next(_SCRIPT.finditer(page)).start()
    head = _STYLE.sub(lambda tag: f"<style>{asset(tag[1])}</style>", page[:place])
    scripts = _SCRIPT.sub(lambda tag: f"<script>{asset(tag[1])}</script>", page[place:])
    # With no "<" in it, nothing can end the element or open a comment.
    data = dumps(export_data(snapshot, wanted, settings)).replace("<", "\\u003c")
    return f'{head}<script type="application/json" id="export">{data}</script>\n{scripts}'


def export_data(snapshot: StoreSnapshot, wanted: Filter, settings: Settings) -> dict[str, Any]:
    """Gather all that the export's scripts read."""
    scope = Scope(snapshot.issues(wanted), settings)
    details = _Details(scope, settings)
    rows, words = [], []
    for run in scope.runs:
        row, text = details.rows.get(id(run)) or _listed_only(run, scope)
        row.update(tags=_tags(run, scope), keys=keys_of(run)[1:] if run.superseded else ())
        rows.append(row)
        words.append(f"{text} {run.label.note.lower()}" if run.label else text)
    state = {"stamp": "", "live": False, "store": "", "runs": len(rows), "otlp": None, "model": None, "policy": None}
    return {
        "state": state | {"categories": CATEGORIES, "notice": details.notice()},
        "overviews": dict(_overviews(snapshot, wanted, scope)),
        "markdown": {issue.id: ticket(issue, settings) for issue in scope.issues},
        "rows": _packed(rows),
        "words": _packed(words),
        "chunks": details.chunks,
    }


def _listed_only(run: WeightedVerdict, scope: Scope) -> tuple[dict[str, Any], str]:
    """The row of a run whose details are left out, and the text by which it is found."""
    row = scope.row(run, None)
    row["chunk"] = None
    return row, " ".join((row["id"], row["reason"], *row["rules"])).lower()


def _filter_values(run: WeightedVerdict) -> tuple[tuple[str | None, ...], ...]:
    """A run's values under each of `_FILTERS`."""
    verdict = run.verdict
    return (verdict.service,), (verdict.agent,), (verdict.version,), tuple(categories_of(run))


def _tags(run: WeightedVerdict, scope: Scope) -> list[str]:
    named = [*zip(_FILTERS, _filter_values(run), strict=True), *((name, of(run)) for name, of in scope.facets.items())]
    return [f"{name}={value}" for name, values in named for value in values if value]


def _overviews(snapshot: StoreSnapshot, wanted: Filter, scope: Scope) -> Iterator[tuple[str, str]]:
    """The overview under each combination of filters that has runs, the simplest first, as far as the limits allow."""
    offered = choices(scope.issues)
    unfiltered: tuple[str | None, ...] = (None,) * len(_FILTERS)
    sizes = Counter({unfiltered: 0})
    for values, count in Counter(map(_filter_values, scope.runs)).items():
        sizes.update(dict.fromkeys(product(*({None, *each} for each in values)), count))

    def figures(narrower: Filter) -> str:
        issues = scope.issues if narrower == wanted else snapshot.issues(narrower)
        return _packed(overview(issues, snapshot, narrower) | {"choices": offered, "statistics": statistics(issues)})

    made = {unfiltered: figures(wanted)}
    work = 0
    for chosen in sorted(sizes, key=lambda chosen: (-chosen.count(None), -sizes[chosen], dumps(chosen))):
        # A filter that leaves out no further run has the same figures.
        wider = ((*chosen[:place], None, *chosen[place + 1 :]) for place in range(len(chosen)))
        if same := next((other for other in wider if other in made and sizes[other] == sizes[chosen]), None):
            made[chosen] = made[same]
        elif len(made) < MAX_OVERVIEWS and work < MAX_OVERVIEW_RUNS:
            work += sizes[chosen] + len(snapshot.entries) // 10
            given: dict[str, Any] = {name: value for name, value in zip(_FILTERS, chosen, strict=True) if value}
            made[chosen] = figures(replace(wanted, **given))
    return ((dumps(chosen), packed) for chosen, packed in made.items())


class _Details:
    """The runs that can be opened, packed a few together so that the browser unpacks only those that are read."""

    def __init__(self, scope: Scope, settings: Settings) -> None:
        self._scope, self._settings = scope, settings
        self._room, self._cut_runs = MAX_WHOLE_CHARS, 0
        self.chunks: list[str] = []
        self.rows: dict[int, tuple[dict[str, Any], str]] = {}
        """For each of these runs by `id`, its row and its searchable words."""
        chosen = self._chosen()
        self._included = set(map(id, chosen))
        for start in range(0, len(chosen), _CHUNK_RUNS):
            self._add_chunk(chosen[start : start + _CHUNK_RUNS])

    def notice(self) -> str | None:
        sentences = []
        if left_out := len(self._scope.runs) - len(self.rows):
            sentences.append(
                f"This file lists {counted(left_out, 'run')} without the steps, "
                "and search sees only their ids, reasons and rules."
            )
        if self._cut_runs:
            sentences.append(f"This file cuts the long steps of {counted(self._cut_runs, 'run')}.")
        cure = "Every count is complete, and `trajeval ui STORE` shows every run whole."
        return " ".join([*sentences, cure]) if sentences else None

    def _chosen(self) -> list[WeightedVerdict]:
        """The runs by their claim to room. Issues take turns, so that a rare one has examples too."""
        turns: Counter[object] = Counter()

        def claim(run: WeightedVerdict) -> tuple[bool, int]:
            kind = run.failed and tuple(self._scope.issues.of_run[run.entry.key][:1])
            turns[kind] += 1
            return not run.failed, turns[kind]

        runs = self._scope.runs
        return heapq.nsmallest(len(runs) if len(runs) <= MAX_DETAILED_RUNS else EXAMPLE_RUNS, runs, key=claim)

    def _add_chunk(self, runs: Sequence[WeightedVerdict]) -> None:
        twins = {id(run): twin for run in runs if id(twin := self._scope.passing(run)) in self._included and twin}
        entries = {id(run.entry): run.entry for run in (*runs, *twins.values())}
        read = {id(entry): found for entry, found in with_trajectories(entries.values(), self._settings)}
        chunk = {}
        for run in runs:
            trajectory, twin = read[id(run.entry)], twins.get(id(run))
            details = self._scope.details(run, trajectory)
            other = twin and read[id(twin.entry)]
            details["compare"] = comparison(trajectory, twin, other) if trajectory and twin and other else None
            details["passing"] = details["compare"] and details["passing"]
            if trajectory:
                self._fit(details, run, trajectory)
            else:
                details["omitted"] = "This verdict came without steps. `trajeval diagnose --store DIR` keeps them."
            chunk[details["row"]["key"]] = details
            words = " ".join(sorted(words_of(run.entry.verdict, trajectory)))
            self.rows[id(run)] = details["row"] | {"chunk": len(self.chunks)}, words
        self.chunks.append(_packed(chunk))

    def _fit(self, details: dict[str, Any], run: WeightedVerdict, trajectory: Trajectory) -> None:
        """Cut a run's steps if there is no room for them, but never a blamed step or the final answer."""
        steps = [*details["trajectory"]["earlier_steps"], *details["trajectory"]["steps"]]
        size = sum(len(step["input"]) + len(step["output"]) for step in steps)
        if size <= self._room:
            self._room -= size
            return
        blamed = {found.step_id for verdict in (run.verdict, run.entry.verdict) for found in verdict.failure_steps}
        blamed.update(step_id for violation in run.verdict.violations for step_id in violation.step_ids)
        for step, field in product(steps, ("input", "output")):
            text = step[field]
            if len(text) > CUT_STEP_CHARS and step["step_id"] not in blamed and text != trajectory.final_output:
                step["cut"] += len(text) - CUT_STEP_CHARS
                step[field] = f"{text[:CUT_STEP_CHARS]}… [{counted(len(text) - CUT_STEP_CHARS, 'character')} left out]"
        if cut := sum(step["cut"] for step in steps):
            self._cut_runs += 1
            details["omitted"] = (
                f"This file leaves out {counted(cut, 'character')} of this run. To read it whole, run `trajeval ui` on "
                f"the store {one_line(run.entry.source.name, 80)}, and search for {one_line(trajectory.id, 80)}."
            )


def _packed(value: object) -> str:
    return base64.b64encode(zlib.compress(dumps(value).encode(), level=3)).decode()


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
