"""How many characters each text gets: the tiered waterfall of LiteTrajEval's Algorithm 1."""

from collections.abc import Sequence
from typing import NamedTuple

from otel_trajeval.model import Status

FLOORS: dict[Status, int] = {"ok": 60, "warning": 100, "error": 160}

# Floors rise with the room until they take this much of it. With fixed floors, one long error would reduce
# every other step to a line, and the cause of a failure is usually in a step that looked fine.
_FLOORS_SHARE = 0.9


class Claim(NamedTuple):
    length: int
    status: Status = "ok"
    weight: float = 1.0

    @property
    def floor(self) -> float:
        return FLOORS[self.status] * self.weight


def allocate(claims: Sequence[Claim], room: int) -> list[int]:
    """Floors hold where they fit, and otherwise shrink together. Above them, the lowest tier is cut first."""
    sizes = [claim.length for claim in claims]
    if sum(sizes) <= room:
        return sizes
    floors = _floors(claims, max(room, 0))
    for status in FLOORS:
        tier = [index for index, claim in enumerate(claims) if claim.status == status]
        excess = sum(sizes) - room
        if excess <= 0:
            break
        spare = [sizes[index] - floors[index] for index in tier]
        weights = [claims[index].weight for index in tier]
        level = _level(spare, weights, max(sum(spare) - excess, 0))
        for index, most, weight in zip(tier, spare, weights, strict=True):
            sizes[index] = floors[index] + int(min(most, level * weight))
    return sizes


def _floors(claims: Sequence[Claim], room: int) -> list[int]:
    lengths, floors = [claim.length for claim in claims], [claim.floor for claim in claims]
    scale = max(_level(lengths, floors, room * _FLOORS_SHARE), min(_level(lengths, floors, room), 1.0))
    return [int(min(length, floor * scale)) for length, floor in zip(lengths, floors, strict=True)]


def _level(lengths: Sequence[int], weights: Sequence[float], room: float) -> float:
    """The highest level at which the lengths fit the room, each being cut to the level times its weight."""
    remaining = sum(weights)
    for length, weight in sorted(zip(lengths, weights, strict=True), key=lambda pair: pair[0] / pair[1]):
        if length / weight * remaining > room:
            return room / remaining
        room, remaining = room - length, remaining - weight
    return float("inf")
