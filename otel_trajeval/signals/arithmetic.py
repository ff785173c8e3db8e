"""Whether a number follows from others by the sums that a person would do in their head."""

import re
from collections import defaultdict, deque
from itertools import accumulate, combinations, islice

from otel_trajeval.signals.figures import NUMBER_WORDS, number_words_in, numbers_in

# The more operands are allowed, the more wrong numbers are explained by chance.
_OPERANDS = 200
_FEW = 16
_KEYED = re.compile(r"""\b([A-Za-z_]{1,30}+)["']?: ?["']?[$€£¥]?(\d{1,12}(?:\.\d{1,6})?)""")
_QUANTITY = re.compile(r"qty|quantity|count|units|nights|days|hours|seats|passengers|guests", re.IGNORECASE)
_PERCENT = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d{1,3})?) ?(?:%|percent)")


class Arithmetic:
    """Remembers a bounded number of recent operands, so that a question costs the same however long the run."""

    def __init__(self) -> None:
        self._recent: dict[float, None] = {}
        self._totals: deque[float] = deque(maxlen=_OPERANDS)
        self._counts: set[float] = set()
        self._digits: set[float] = set()
        self._rates: deque[float] = deque(maxlen=12)

    @property
    def counts_in_tens(self) -> bool:
        return 10 in self._counts

    def add(self, text: str, *, from_user: bool) -> None:
        for number in numbers_in(text):
            self.remember(number)
            # A stray 10 would explain every slipped decimal point, so it counts only as a stated quantity.
            if number.is_integer() and 1 < number <= (100 if from_user else 9):
                (self._counts if from_user else self._digits).add(number)
            elif 0 < number < 1:
                self._rates.append(number)
        self._counts.update(
            count for count in map(NUMBER_WORDS.__getitem__, number_words_in(text)) if from_user or count < 10
        )
        if "%" in text or "percent" in text:
            self._rates.extend(float(rate) / 100 for rate in _PERCENT.findall(text))
        self._add_columns(text)

    def remember(self, number: float) -> None:
        self._recent.pop(number, None)
        self._recent[number] = None
        if len(self._recent) > _OPERANDS:
            del self._recent[next(iter(self._recent))]

    def gives(self, target: float, decimals: int) -> bool:
        """Sums and differences, a total or mean of like values, a price times a count, a percentage or a ratio."""
        operands = [*reversed(self._recent), *self._totals]
        known = {round(operand, 2) for operand in operands}

        def is_known(*values: float) -> bool:
            return any(round(abs(value), 2) in known for value in values)

        def is_target(*values: float) -> bool:
            return any(abs(value - target) <= 0.51 * 10**-decimals for value in values)

        few = [*islice(reversed(self._totals), 6), *islice(reversed(self._recent), _FEW)]
        return (
            is_target(*self._totals)
            or any(is_known(target - a, target + a) for a in operands if a != target / 2)
            or any(is_known(target / count, target * count) for count in self._counts | self._digits)
            or any(is_target(a * rate, a * (1 + rate), a * (1 - rate)) for rate in set(self._rates) for a in few)
            or any(is_known(target - a - b, target - abs(a - b)) for a, b in combinations(few, 2))
            or any(is_known(target / n - a, target / n + a, target - n * a) for n in self._counts for a in few)
            or (decimals > 0 and any(is_target(*_ratios(a, b)) for a, b in combinations(filter(None, few), 2)))
        )

    def _add_columns(self, text: str) -> None:
        columns: dict[str, list[float]] = defaultdict(list)
        for key, number in _KEYED.findall(text):
            columns[key].append(float(number))
        quantities = [values for key, values in columns.items() if _QUANTITY.search(key)]
        self._counts.update(
            count for values in quantities for count in values if count.is_integer() and 1 < count <= 100
        )
        for key, values in columns.items():
            if len(values) > 1 and not key.lower().endswith("id"):
                self._totals.extend([*list(accumulate(values))[1:][-4:], sum(values) / len(values)])
                for counts in quantities[:2]:
                    self._totals.append(sum(value * count for value, count in zip(values, counts, strict=False)))


def _ratios(a: float, b: float) -> tuple[float, ...]:
    product = a * b if not (a.is_integer() or b.is_integer()) else 0.0
    return product, a / b, b / a, 100 * a / b, 100 * b / a, 100 * abs(a - b) / a, 100 * abs(a - b) / b
