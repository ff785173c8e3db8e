"""Regions around warnings and errors, to draw the judge's eye."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from otel_trajeval.model import Hint, Step, Trajectory
from otel_trajeval.signals.normalise import normalise
from otel_trajeval.signals.status import SEVERITY
from otel_trajeval.text.similarity import jaccard, words

MAX_REGION = 10
SIMILAR = 0.7
_REACH = 8
_FINGERPRINT_CHARACTERS = 400


def find_hints(marked: Trajectory) -> tuple[Hint, ...]:
    """Errors first, then in order. An anchor inside an earlier region of the same rules adds no hint of its own."""
    regions = _Regions(marked.steps)
    covered: set[tuple[int, tuple[str, ...]]] = set()
    hints = []
    for step in sorted((step for step in marked.steps if step.status != "ok"), key=lambda step: -SEVERITY[step.status]):
        rules = tuple(match.rule for match in step.matches)
        if (step.step_id, rules) in covered:
            continue
        region = regions.around(step)
        covered.update((step_id, rules) for step_id in region)
        categories = dict.fromkeys(category for match in step.matches for category in match.categories)
        hints.append(Hint(step.step_id, region, rules, tuple(categories)))
    return tuple(hints)


class _Regions:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._fingerprint = cache(lambda step_id: _fingerprint_of(steps[step_id - 1]))
        self._by_tool: dict[str, list[int]] = defaultdict(list)
        self._by_input: dict[tuple[str, str], list[int]] = defaultdict(list)
        for step in steps:
            if step.type == "tool":
                self._by_tool[step.name].append(step.step_id)
            if step.input:
                self._by_input[step.name, step.input].append(step.step_id)

    def around(self, anchor: Step) -> tuple[int, ...]:
        region: set[int] = set()
        for step_id in self._related(anchor):
            if 0 < step_id <= len(self._steps):
                region.add(step_id)
            if len(region) == MAX_REGION:
                break
        return tuple(sorted(region))

    def _related(self, anchor: Step) -> Iterator[int]:
        """The closest relations come first, since the region is capped."""
        here = anchor.step_id
        yield from (here, here - 1, here + 1)
        yield from _nearest(self._by_input.get((anchor.name, anchor.input), ()), here, 4)
        if anchor.type == "tool":
            yield from (near for near in _nearest(self._by_tool[anchor.name], here, 1) if abs(near - here) <= _REACH)
        for step in self._steps[max(here - 1 - _REACH, 0) : here + _REACH]:
            if (
                step.type == anchor.type
                and jaccard(self._fingerprint(here), self._fingerprint(step.step_id)) >= SIMILAR
            ):
                yield step.step_id


def _fingerprint_of(step: Step) -> frozenset[str]:
    heads = (text[:_FINGERPRINT_CHARACTERS] for text in (step.input, step.output or step.error or ""))
    return frozenset(words(normalise(" ".join(heads))))


def _nearest(step_ids: Sequence[int], here: int, each_side: int) -> Sequence[int]:
    position = bisect_left(step_ids, here)
    return step_ids[max(position - each_side, 0) : position + each_side + 1]
