"""Which units of a text fill its allowance: maximal marginal relevance, LiteTrajEval's equation 3."""

import heapq
import math
from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, groupby, repeat

from otel_trajeval.serialize.anchors import Anchor, Anchors
from otel_trajeval.serialize.notation import CUT, left_out
from otel_trajeval.serialize.parts import Kind, Part
from otel_trajeval.serialize.units import SHORT, Opening, Record, Structured, head, tail
from otel_trajeval.text.similarity import jaccard, words

LAMBDA = 0.6

# What a unit gains, on a scale where the best match with the anchor is 1.
_QUOTED = 4.0
_FIRST = 1.2
_FIELD = 1.5
_LAST = 0.6
_SIGNAL = 0.35
_REFERENCE = 0.3
_NEAR_AN_END = 0.4

_DISCOUNT = 0.2
_MOSTLY = 0.6
_NEW_WORDS = 7
_LETTERS_PER_WORD = 20
_MIN_HEAD = 12
_MIN_FRAGMENT = 40
_MIN_NOTES = 80
_RECENT_PICKS = 24
_MAX_MISFITS = 12


def cut_middle(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    room = size - len(CUT)
    return head(text, room - room // 2) + CUT + tail(text, room // 2)


def select(part: Part, size: int, anchors: Anchors) -> str:
    """At most `size` characters of the part, in their order, with each gap marked. `size` has room for one mark."""
    units = part.units
    if size < (_MIN_NOTES if part.kind is Kind.NOTES and not part.quotes else _MIN_HEAD):
        return CUT
    gap = len(left_out(len(units), "record")) if any(isinstance(unit, Record) for unit in units) else len(CUT)
    # A record is shown whole unless it is quoted. Where none fits, there is nothing to weigh.
    has_choice = part.quotes or any(len(unit) <= size - gap or not isinstance(unit, Structured) for unit in units)
    shown = _chosen(part, size - gap, gap, anchors) if has_choice else {}
    return _joined(units, shown) if shown else head("".join(units), size - len(CUT)) + CUT


def _chosen(part: Part, room: int, gap: int, anchors: Anchors) -> dict[int, str]:
    """What is shown of each unit, by its place. Every further gap takes `gap` of the room."""
    units = part.units
    bags = [set(words(unit)) for unit in units]
    scores = _relevance(part, bags, anchors.of(part, set().union(*bags)))
    openings = _openings(units)
    shown: dict[int, str] = {}
    misfits = 0
    for index in _by_marginal_relevance(scores, bags, shown.keys()):
        if index in shown or isinstance(units[index], Opening):
            continue
        needed = [place for place in (*openings.get(index, ()), index) if place not in shown]
        left = room - gap * _new_gaps(needed, shown.keys(), len(units)) - sum(len(units[place]) for place in needed)
        if left >= 0:
            shown.update((place, units[place]) for place in needed)
            room = left
        elif (space := left + len(units[index])) >= _MIN_FRAGMENT and _may_divide(units[index], scores[index]):
            shown.update((place, units[place]) for place in needed)
            shown[index] = _fragment(units[index], space, part.quotes)
            break
        elif (misfits := misfits + 1) > _MAX_MISFITS:
            break
    return shown


def _openings(units: Sequence[str]) -> dict[int, tuple[int, ...]]:
    """For each record, the openings that it lies under."""
    found = {}
    stack: list[int] = []
    for index, unit in enumerate(units):
        if isinstance(unit, Structured):
            del stack[unit.depth :]
            found[index] = tuple(stack)
            if isinstance(unit, Opening):
                stack.append(index)
    return found


def _new_gaps(places: Sequence[int], shown: Set[int], count: int) -> int:
    """How many more gaps there are once the places, in ascending order, are shown too."""
    return sum(
        (place > 0 and place - 1 not in shown and place - 1 not in places)
        + (place + 1 < count and place + 1 not in shown)
        - 1
        for place in places
    )


def _may_divide(unit: str, score: float) -> bool:
    return not isinstance(unit, Record) or score >= _QUOTED


def _relevance(part: Part, bags: Sequence[Set[str]], anchor: Anchor) -> list[float]:
    units, weights = part.units, anchor.weights
    overlaps = [
        math.fsum(map(weights.__getitem__, weights.keys() & bag)) / math.sqrt(len(unit) + 60)
        for unit, bag in zip(units, bags, strict=True)
    ]
    best = max(overlaps) or 1.0
    scores = []
    for index, (unit, bag) in enumerate(zip(units, bags, strict=True)):
        news = min(len(bag - anchor.asked) + 1, _NEW_WORDS) / _NEW_WORDS if anchor.asked else 1.0
        score = overlaps[index] / best * news + _NEAR_AN_END * abs(1 - 2 * index / len(units))
        if not anchor.signals.isdisjoint(bag):
            score += _SIGNAL
        if anchor.shown_nearby and len(bag & anchor.shown_nearby) > _MOSTLY * len(bag):
            score *= _DISCOUNT
        elif isinstance(unit, Record):
            score += _FIELD * (unit.depth <= 1 and len(unit) <= SHORT)
        elif index == 0 and part.kind is not Kind.NOTES:
            score += _FIRST
        elif unit.startswith("⟦as in"):
            score = _REFERENCE
        elif unit in anchor.boilerplate or _is_address(unit):
            score *= _DISCOUNT
        elif index == len(units) - 1:
            score += _LAST
        scores.append(score)
    for index in _quoted(units, part.quotes):
        scores[index] += _QUOTED
    return scores


def _is_address(unit: str) -> bool:
    """Whether it is mostly a URL or a path, whose pieces match the anchor by accident."""
    return ("://" in unit or "%2" in unit or unit.startswith("/")) and unit.count(" ") * _LETTERS_PER_WORD < len(unit)


def _quoted(units: Sequence[str], quotes: Sequence[str]) -> Iterator[int]:
    text = "".join(units) if quotes else ""
    for quote in quotes:
        if (start := text.find(quote)) >= 0:
            for index, end in enumerate(accumulate(map(len, units))):
                if end > start and end - len(units[index]) < start + len(quote):
                    yield index


def _by_marginal_relevance(scores: Sequence[float], bags: Sequence[Set[str]], taken: Set[int]) -> Iterator[int]:
    """Lazy greedy order: a unit's worth only falls as others are taken, so only the best needs weighing again."""
    heap = [(-LAMBDA * score, index, 0, 0.0) for index, score in enumerate(scores)]
    heapq.heapify(heap)
    picks: list[Set[str]] = []
    while heap:
        _, index, compared, likeness = heapq.heappop(heap)
        if compared < len(picks):
            recent = picks[max(compared, len(picks) - _RECENT_PICKS) :]
            likeness = max(likeness, *map(jaccard, repeat(bags[index]), recent))
            heapq.heappush(heap, ((1 - LAMBDA) * likeness - LAMBDA * scores[index], index, len(picks), likeness))
            continue
        yield index
        if index in taken:
            picks.append(bags[index])


def _fragment(unit: str, size: int, quotes: Sequence[str]) -> str:
    room = size - len(CUT)
    for quote in quotes:
        start = unit.find(quote)
        if start > 0 and start + len(quote) > room:
            return CUT + head(tail(unit, len(unit) - start), room - len(CUT)) + CUT
    return head(unit, room) + CUT


def _joined(units: Sequence[str], shown: dict[int, str]) -> str:
    pieces: list[str] = []
    for is_shown, run in groupby(range(len(units)), key=shown.__contains__):
        if is_shown:
            text = "".join(shown[index] for index in run)
            pieces.append(text.lstrip(" ") if pieces else text)
        else:
            hidden = [units[index] for index in run]
            records = sum(isinstance(unit, Record) for unit in hidden)
            gap = left_out(records, "record") if records else CUT
            pieces.append("".join(hidden) if sum(map(len, hidden)) <= len(gap) else gap)
    return "".join(pieces).replace(CUT + CUT, CUT).replace(CUT + CUT, CUT)
