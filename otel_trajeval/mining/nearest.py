"""Finds a near-duplicate among many sets of tokens, without comparing with each."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

from otel_trajeval.text.similarity import jaccard

THRESHOLD = 0.7

# These keep a search's cost constant. Past them, a near-duplicate with no rare token may be missed.
_SETS_PER_TOKEN = 16
_COMPARISONS = 6

Tokens = frozenset[str]


class NearestIndex:
    """Two sets this alike must share one of their rarest tokens, so only those are indexed."""

    def __init__(self, population: Iterable[Tokens]) -> None:
        counts = Counter(chain.from_iterable(population))
        by_rarity = sorted(sorted(counts), key=counts.__getitem__)
        self._rank = {token: rank for rank, token in enumerate(by_rarity, 1)}
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        self._sets: list[Tokens] = []
        self._exact: dict[Tokens, int] = {}

    def add(self, tokens: Tokens) -> None:
        """Sets are numbered from 0, in the order of adding. Each must be one of the population."""
        for rank in self._rarest(tokens):
            if len(holders := self._holders[rank]) < _SETS_PER_TOKEN:
                holders.append(len(self._sets))
        self._exact.setdefault(tokens, len(self._sets))
        self._sets.append(tokens)

    def find(self, tokens: Tokens) -> int | None:
        if tokens in self._exact:
            return self._exact[tokens]
        shared = Counter(chain.from_iterable(filter(None, map(self._holders.get, self._rarest(tokens)))))
        likeliest = sorted(shared, key=shared.__getitem__, reverse=True)[:_COMPARISONS]
        return next((number for number in likeliest if jaccard(tokens, self._sets[number]) >= THRESHOLD), None)

    def _rarest(self, tokens: Tokens) -> list[int]:
        known = sorted(filter(None, map(self._rank.get, tokens)))
        # Unknown tokens are the rarest of all, and use up their places.
        return known[: max(len(known) - math.ceil(round(THRESHOLD * len(tokens), 6)) + 1, 0)]
