"""Failed runs grouped by what went wrong at their root cause. No model is asked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from otel_trajeval.model import Verdict
from otel_trajeval.store.selection import WeightedVerdict, root_category
from otel_trajeval.util.text import jaccard, normalise, one_line, words

EVIDENCE_CHARS = 160
_SAME_WORDING = 0.6
# Wordings are compared with only so many of the commonest, which keeps grouping linear.
_MAX_REPRESENTATIVES = 12
# An amount or an order's number differs from run to run, while a status code says what went wrong.
_NUMBER = re.compile(r"(?i)((?:http|status|code|error|errno)\W{0,4}\d{1,4})|(?<![a-z\d])\d+(?:\.\d+)?")


class PatternKey(NamedTuple):
    category: str
    tool: str | None
    """For a step that is not a tool call, the agent that took it."""
    rule: str | None


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """The failed runs of one pattern."""

    kind: PatternKey
    evidence: str | None
    """Normalised. None where the runs share their kind and quote different things."""
    runs: list[WeightedVerdict]

    @property
    def name(self) -> str:
        category, tool, rule = self.kind
        return category.replace("_", " ") + (f" in {tool}" if tool else "") + (f" ({rule})" if rule else "")

    @property
    def weight(self) -> float:
        return sum(run.weight for run in self.runs)

    @property
    def explanation(self) -> str:
        """The explanation that most of the runs give."""
        told = Counter(run.verdict.root_cause or run.verdict.reason for run in self.runs)
        return told.most_common(1)[0][0]


def group_failures(runs: Iterable[WeightedVerdict]) -> list[Group]:
    """Put every failed run in one group, and return the groups from the largest."""
    kinds: dict[PatternKey, dict[str, list[WeightedVerdict]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.failed:
            kind, evidence = _signature(run.verdict)
            kinds[kind][evidence].append(run)
    groups = [group for kind, wordings in kinds.items() for group in _groups(kind, wordings)]
    return sorted(groups, key=lambda group: (-group.weight, -len(group.runs), group.name, group.evidence or ""))


def _signature(verdict: Verdict) -> tuple[PatternKey, str]:
    if not verdict.failure_steps:
        rule = verdict.violations[0].rule if verdict.violations else None
        return PatternKey(root_category(verdict) or "", None, rule), ""
    root = verdict.failure_steps[0]
    # A model step is named after the model, which says nothing of the fault.
    actor = root.agent if root.step_type in ("llm", "user") else root.step_name
    return PatternKey(root.category, actor, root.rule), _wording(root.evidence[: EVIDENCE_CHARS * 3])


@lru_cache(maxsize=4096)
def _wording(evidence: str) -> str:
    return one_line(_NUMBER.sub(lambda match: match[1] or "<number>", normalise(evidence)), EVIDENCE_CHARS)


def _groups(kind: PatternKey, wordings: dict[str, list[WeightedVerdict]]) -> Iterator[Group]:
    """Merge similar wordings into the commonest of them. Runs that are like no other form one last group."""
    merged: dict[str, list[WeightedVerdict]] = {}
    representatives: dict[str, set[str]] = {}
    for wording in sorted(wordings, key=lambda wording: (-len(wordings[wording]), wording)):
        own = set(words(wording))
        target = next((known for known, its in representatives.items() if jaccard(own, its) >= _SAME_WORDING), wording)
        merged.setdefault(target, []).extend(wordings[wording])
        if target == wording and len(representatives) < _MAX_REPRESENTATIVES:
            representatives[wording] = own
    alone = [runs[0] for runs in merged.values() if len(runs) == 1]
    for wording, runs in merged.items():
        if len(runs) > 1 or len(alone) == 1:
            yield Group(kind, wording, runs)
    if len(alone) > 1:
        yield Group(kind, None, alone)
