"""Decides whether a value has a source in what the agent was told before it.

A number also counts if it follows from others by arithmetic that a person would do in their head.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, combinations, islice, pairwise
from math import prod
from typing import Any

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.numbers import (
    HEAD,
    days_in,
    figures_in,
    numbers_in,
    rounding_margin,
    roundings,
    spelled_numbers,
)
from otel_trajeval.util.json import dumps, leaves, parse_or_none
from otel_trajeval.util.text import PLACEHOLDER, words

# The more operands are allowed, the more wrong numbers are explained by chance.
_OPERANDS = 200
_FEW = 16
_FEW_FOR_LONG_SUMS = 10
_MOST_TERMS = 6
_KEYED = re.compile(r"""\b([A-Za-z_]{1,30}+)["']?: ?["']?[$€£¥]?(\d{1,12}(?:\.\d{1,6})?)""")
_NUMBER_LIST = re.compile(r"\[((?:\d{1,12}(?:\.\d{1,6})?, ?){1,60}\d{1,12}(?:\.\d{1,6})?)\]")
_QUANTITY = re.compile(r"qty|quantity|count|units|nights|days|hours|seats|passengers|guests", re.IGNORECASE)
_IMPLIED_COUNTS = {
    2: ("both", "twice", " half", "double", "一半"),
    12: ("monthly", "yearly", "annual", "per month", "per year", "每月", "每年"),
}
_NEXT_ROW = re.compile(r"\},\s{0,20}\{")
_MOMENTS = 8
_PERCENT = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d{1,3})?) ?(?:%|percent)")


class Arithmetic:
    """Derives numbers from those seen so far.

    It keeps a bounded number of recent operands, so that a question costs the same however long the run is.
    """

    def __init__(self) -> None:
        self._recent: dict[float, None] = {}
        self._totals: deque[float] = deque(maxlen=_OPERANDS)
        self._counts: set[float] = set()
        self._digits: set[float] = set()
        self._rates: deque[float] = deque(maxlen=12)
        self._days: deque[int] = deque(maxlen=_MOMENTS)
        self._figures: deque[float] = deque(maxlen=_OPERANDS)
        """The numbers that stand alone, and so are no part of an id or a date."""
        self._rows = 0
        self._over_pages: dict[str, float] = {}
        """Each column's sum, over the results that had it one after another. The empty name counts their rows."""

    @property
    def counts_in_tens(self) -> bool:
        """Whether 10 was stated as a quantity, so that a tenfold value need not be a slipped decimal point."""
        return 10 in self._counts

    def add(self, text: str, *, from_user: bool) -> None:
        for number in numbers_in(text):
            self.remember(number)
            # A stray 10 would explain every slipped decimal point, so it counts only as a stated quantity.
            if number.is_integer() and 1 < number <= (100 if from_user else 9):
                (self._counts if from_user else self._digits).add(number)
            elif 0 < number < 1:
                self._rates.append(number)
        for number in spelled_numbers(text):
            if number > 12:
                self.remember(number)
            if 1 < number <= (100 if from_user else 9):
                self._counts.add(number)
        head = f" {text[:HEAD].lower()}"
        self._counts.update(count for count, cues in _IMPLIED_COUNTS.items() if any(cue in head for cue in cues))
        self._days.extend(days_in(text))
        self._figures.extend(figure.value for figure in figures_in(re.sub('[:,](?!\\d{3})|":', " ", head)))
        if "%" in text or "percent" in text:
            self._rates.extend(float(rate) / 100 for rate in _PERCENT.findall(text))
        self._add_columns(text)

    def remember(self, number: float) -> None:
        """Make a number the most recent operand, and forget the oldest if there are too many."""
        self._recent.pop(number, None)
        self._recent[number] = None
        if len(self._recent) > _OPERANDS:
            del self._recent[next(iter(self._recent))]

    def gives(self, target: float, decimals: int) -> bool:
        """Tell whether the target is a sum, a difference, a total, a mean, a multiple, a percentage or a ratio."""
        operands = [*reversed(self._recent), *self._totals]
        known = {round(operand, 2) for operand in operands}
        margin = rounding_margin(decimals)

        def any_known(values: Iterable[float]) -> bool:
            return any(round(abs(value), 2) in known for value in values)

        def any_target(values: Iterable[float]) -> bool:
            return any(abs(value - target) <= margin for value in values)

        few = [*islice(reversed(self._totals), 6), *islice(reversed(self._recent), _FEW)]
        nights = {gap for gap in _gaps(self._days) if 1 < gap <= 31}
        counts, rates = self._counts, set(self._rates)
        marked_up = [a * (1 + rate) for rate in rates for a in few]
        return (
            any_target((*self._totals, *self._over_pages.values(), self._rows))
            or any_known(b for a in operands if a != target / 2 for b in (target - a, target + a))
            or any_known(a for n in counts | self._digits | nights for a in (target / n, target * n))
            or any(round(a * b, 2) == target for a, b in combinations(few, 2) if 10 not in (a, b))
            or any(target in (round(a * n, 2), round(a / n, 2)) for n in counts | nights for a in marked_up)
            or any_target(a * share for rate in rates for a in few for share in (rate, 1 + rate, 1 - rate))
            or any_known(c for a, b in combinations(few, 2) for c in (target - a - b, target - abs(a - b)))
            or any_known(b for n in counts for a in few for b in (target / n - a, target / n + a, target - n * a))
            or (decimals > 0 and any_target(c for a, b in combinations(filter(None, few), 2) for c in _ratios(a, b)))
        )

    def might_give(self, target: float) -> bool:
        """Tell whether the target is a longer sum of recent numbers, perhaps times a count. That may be chance."""
        few = list(islice(reversed(self._recent), _FEW_FOR_LONG_SUMS))
        sums = {round(sum(terms), 2) for size in range(2, _MOST_TERMS + 1) for terms in combinations(few, size)}
        return any(round(target / count, 2) in sums for count in (1, *self._counts))

    def could_give(self, target: float) -> bool:
        """Tell whether the target sums rows of count times price, or is within reach of a longer calculation.

        A discount, a tax and a share of a year can give almost any amount, so such a one cannot be shown to be made up.
        """
        products = [a * b for a, b in pairwise(self._figures)]
        for totals in (list(accumulate(products[start::2], initial=0.0)) for start in (0, 1)):
            if any(abs(end - begin - target) < 0.01 for begin, end in combinations(totals, 2)):
                return True
        figures, shares = set(self._figures), [1, *(1 + sign * rate for rate in set(self._rates) for sign in (1, -1))]
        priced = (total * price for total in islice(reversed(self._totals), _FEW) for price in figures)
        if any(abs(amount * share - target) < 0.01 for amount in priced for share in shares):
            return True
        small = {figure for figure in figures if figure.is_integer() and 1 < figure <= 31 and len(figures) > 2}
        factors = self._counts | small | {gap for gap in _gaps(self._days) if 1 < gap <= 366}
        if not (factors or self._rates or len(figures) > _FEW_FOR_LONG_SUMS):
            return False
        return target <= sum(figures) * prod(sorted(factors)[-2:]) * (1 + sum(set(self._rates)))

    def _add_columns(self, text: str) -> None:
        """Take the totals and means of values that share a key, as the rows of a result do."""
        columns: dict[str, list[float]] = defaultdict(list)
        for key, number in _KEYED.findall(text):
            columns[key].append(float(number))
        self._totals.extend(sum(map(float, items.split(","))) for items in _NUMBER_LIST.findall(text, 0, HEAD))
        self._add_page(text, {key: sum(values) for key, values in columns.items() if not key.lower().endswith("id")})
        quantities = [values for key, values in columns.items() if _QUANTITY.search(key)]
        self._counts.update(
            count for values in quantities for count in values if count.is_integer() and 1 < count <= 100
        )
        for key, values in columns.items():
            if len(values) > 1 and not key.lower().endswith("id"):
                self._totals.extend([*list(accumulate(values))[1:][-4:], sum(values) / len(values)])
                for counts in quantities[:2]:
                    self._totals.append(sum(value * count for value, count in zip(values, counts, strict=False)))

    def _add_page(self, text: str, sums: dict[str, float]) -> None:
        """Add up columns across pages. A result with the same columns as the one before counts as its next page."""
        if breaks := len(_NEXT_ROW.findall(text)):
            self._rows = breaks + 1
            page = {"": self._rows, **dict(islice(sums.items(), _FEW))}
            earlier = self._over_pages if page.keys() == self._over_pages.keys() else {}
            self._over_pages = {key: earlier.get(key, 0) + value for key, value in page.items()}


def _gaps(moments: Iterable[int]) -> set[int]:
    return {abs(a - b) for a, b in combinations(moments, 2)}


def _ratios(a: float, b: float) -> tuple[float, ...]:
    product = a * b if not (a.is_integer() or b.is_integer()) else 0.0
    shares = a / b, b / a, abs(a - b) / a, abs(a - b) / b
    return product, *shares, *(100 * share for share in shares if share < 1)


# Indexing a huge log costs far more than searching it, until it has been searched this often.
_HUGE = 200_000
_SEARCHES_BEFORE_INDEXING = 100
_LONGEST_NAME = 300
_PLACEHOLDER = re.compile(rf"{PLACEHOLDER}|\[redacted\]|__redacted__", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+]?[$€£¥]?\d[\d,]{0,20}(?:\.\d{1,12})?", re.ASCII)
_UNITS = (0.01, 1e3, 1e4, 1e6, 1e8, 1e9, 1e12)
_MEDIA = re.compile(r"\[(?:image|audio|video|file|document)\]")
_PHONE = re.compile(r"\d(?:[ ().-]{0,2}\d){9,14}", re.ASCII)
_GROUPED = re.compile(r"\b([A-Z\d]{4}(?:[ -][A-Z\d]{4}){2,7})\b( [A-Z\d]{1,3}\b)?", re.ASCII)
_RUN = re.compile(r"\d+|[^\W\d_]+")
# An email address, an absolute path and a plain name. A piece of one names something else.
_NAMES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?<![\w+-])(?<![\w+-]\.)[\w+-]++(?:\.[\w+-]++)*+@[\w-]++(?:\.[\w-]++)*+",
        r"(?<![\w/.])~?(?:/[\w.-]*\w)+",
        r"[a-z\d]++(?:(?:_++|-)[a-z\d]++)*+",
    )
]
# A code still names the same thing inside a longer name, as in "AB-12-fix-login", "INV-2041_final" and "JFK-LAX".
_CODE = re.compile(r"[\w-]*(?:\d{3}|[A-Z]-?\d)[\w-]*|[A-Z]{2,3}")


class KnownValues:
    """The words and numbers that the agent has been told so far.

    Text is indexed on the first question that needs it, because most runs never ask.
    """

    def __init__(self) -> None:
        self.complete = True
        """False once content was cut or lost. From then on a missing source proves nothing."""
        self.has_media = False
        """Whether the agent was shown an image or a file, from which it may have read a value."""
        self._texts: list[tuple[str, bool]] = []
        self._read_by = {"words": 0, "names": 0, "numbers": 0, "arithmetic": 0}
        self._huge: list[str] = []
        self._searches = 0
        self._words: set[str] = set()
        self._names: set[str] = set()
        self._names_with: dict[str, list[str]] = defaultdict(list)
        """The names that have each piece, so that a value is looked for in only a few."""
        self._numbers: set[float] = set()
        self._tenfold: set[float] = set()
        """Each stated fraction with its decimal point moved one place to the right."""
        self._unscaled: list[float] = []
        self._scaled: set[float] = set()
        self._arithmetic = Arithmetic()

    def add(self, text: str, *, from_user: bool = False) -> None:
        if len(text) > _HUGE:
            self._huge.append(text)
        elif text:
            self._texts.append((text, from_user))
            self.has_media = self.has_media or shows_media(text)

    def has(self, value: Any) -> bool:
        """Tell whether a JSON value has a source.

        Numbers compare by value and may be derived. A text needs a source for each word, and a list for each item.
        A name that was only seen inside a longer one, as `prod` is in `prod-copy`, has none.
        """
        return all(self._has_leaf(leaf) for _, leaf in leaves(value))

    def has_number(self, number: float, decimals: int = 2, *, derived: bool = True) -> bool:
        """Tell whether a number was stated or, if `derived` is set, follows from others.

        `decimals` is how finely it was stated. A number that was derived once may serve as an operand afterwards.
        """
        number = abs(number)
        if number == 0 or self._in_huge(f"{number:f}".rstrip("0").rstrip(".")):
            return True
        for text, _ in self._unread("numbers"):
            stated = {*numbers_in(text), *spelled_numbers(text)}
            self._unscaled += stated
            self._tenfold.update(round(value * 10, 6) for value in stated if value % 1)
            self._numbers.update(stated, *(roundings(value) for value in stated if value % 1))
        if number in self._numbers or not derived:
            return number in self._numbers
        self._read_operands()
        # Among many numbers some sum gives 395 by chance. Beside 39.5, a slipped point is the likelier story.
        if number in self._tenfold and not self._arithmetic.counts_in_tens:
            return False
        # Money is often stored in cents.
        in_other_unit = any(other > 1 and other in self._numbers for other in (round(number * 100, 6), number / 100))
        if in_other_unit or self._arithmetic.gives(number, decimals):
            self._arithmetic.remember(number)
            self._numbers.add(number)
            return True
        return False

    def might_have_number(self, number: float) -> bool:
        """Tell whether a number that `has_number` denied may be a total of several steps, and so is not blamed."""
        return abs(number) not in self._tenfold and self._arithmetic.might_give(abs(number))

    def could_be_worked_out(self, number: float) -> bool:
        """Tell whether a number that `has_number` denied may still come from arithmetic too long to retrace."""
        return abs(number) not in self._tenfold and (
            self.might_have_number(number) or self._arithmetic.could_give(number)
        )

    def has_scaled(self, number: float, decimals: int, scale: float) -> bool:
        """Tell whether a source rounds to "1.2 million" or "35%". Tables often count in thousands or millions."""
        if self.has_number(round(number * scale, 6), decimals + 2 if scale < 1 else 0):
            return True
        for value in self._unscaled:
            self._scaled.update(*(roundings(value / unit) for unit in _UNITS if 0.1 <= value / unit < 1e5))
        self._unscaled.clear()
        return number in self._scaled

    def has_text(self, text: str) -> bool:
        """Tell whether every word of a text has a source. Redaction placeholders need none."""
        return all(map(self._has_word, words(_PLACEHOLDER.sub(" ", text))))

    def _read_operands(self) -> None:
        for text, from_user in self._unread("arithmetic"):
            self._arithmetic.add(text, from_user=from_user)

    def _has_word(self, word: str) -> bool:
        if word in self._words or self._in_huge(word):
            return True
        for text, _ in self._unread("words"):
            found = set(words(text))
            self._words.update(found, *(_RUN.findall(token) for token in found if not token.isalpha()))
            # People type an IBAN in groups. The short one at its end may be the next word instead.
            for groups, last in _GROUPED.findall(text, 0, HEAD):
                self._words.update("".join(words(number)) for number in (groups, groups + last))
            # An unbroken run of digits may be an id, in which every digit counts.
            self._words.update(_phone_key(phone) for phone in _PHONE.findall(text, 0, HEAD) if not phone.isdigit())
        if len(word) <= 13 and _PHONE.fullmatch(word) and _phone_key(word) in self._words:
            return True
        return word in self._words or all(run in self._words for run in _RUN.findall(word))

    def _is_fragment(self, value: str) -> bool:
        name = value.lower().rstrip("/")
        if len(name) > _LONGEST_NAME or _CODE.fullmatch(value) or not any(kind.fullmatch(name) for kind in _NAMES):
            return False
        for text, _ in self._unread("names"):
            # Underscores around a name may be Markdown's emphasis.
            found = {one for kind in _NAMES for each in kind.findall(text.lower()) for one in (each, each.strip("_"))}
            for other in found - self._names:
                self._names.add(other)
                for piece in _pieces(other):
                    self._names_with[piece].append(other)
        if name in self._names or self._in_huge(name):
            return False
        fewest = min((self._names_with.get(piece, []) for piece in _pieces(name)), key=len, default=[])
        return any(name in other for other in fewest)

    def _has_leaf(self, value: Any) -> bool:
        if isinstance(value, str):
            if not (_NUMERIC.fullmatch(value) and (numbers := numbers_in(value))):
                return self.has_text(value) and not self._is_fragment(value)
            # Digits alone may be an identifier, which no sum can explain.
            if value.lstrip("+").isdigit():
                return self.has_text(value) or (len(value) < 16 and self.has_number(numbers[0], derived=len(value) < 5))
            return self.has_number(numbers[0])
        if isinstance(value, bool) or not isinstance(value, int | float):
            return True
        return self.has_number(float(value)) if abs(value) < 1e15 else self.has_text(dumps(value))

    def _in_huge(self, needle: str) -> bool:
        if not self._huge:
            return False
        self._searches += 1
        spellings = {needle, needle.upper(), needle.title()}
        found = any(spelling in text for text in self._huge for spelling in spellings)
        if self._searches % _SEARCHES_BEFORE_INDEXING == 0:
            self._texts += [(text, False) for text in self._huge]
            self._huge.clear()
        return found

    def _unread(self, index: str) -> list[tuple[str, bool]]:
        """Return the texts that an index has not yet read, each with whether the user wrote it."""
        start, self._read_by[index] = self._read_by[index], len(self._texts)
        return [(_unescaped(text), from_user) for text, from_user in self._texts[start:]]


def with_sources(trajectory: Trajectory) -> Iterator[tuple[Step, KnownValues]]:
    """Yield each step with the values known before it. The model's own words in this run are no source.

    The same `KnownValues` is yielded each time and grows, so query it before taking the next step.
    """
    sources = KnownValues()
    sources.complete = not has_unplaced_loss(trajectory)
    for tool in trajectory.tools:
        sources.add(f"{tool.description} {dumps(tool.parameters)}")
    sources.add(trajectory.system)
    sources.add(trajectory.task, from_user=True)
    for step in (*trajectory.earlier_steps, *trajectory.steps):
        if step.type == "llm":
            sources.add(step.input)
        if step.step_id > 0:
            yield step, sources
        if step.type != "llm" or step.step_id < 0:
            sources.add(step.output, from_user=step.type == "user")
            sources.complete &= not step.output_lost


def shows_media(text: str) -> bool:
    """Tell whether the text stands in for an image or a file, whose content the trace does not hold."""
    return _MEDIA.search(text) is not None


def has_unplaced_loss(trajectory: Trajectory) -> bool:
    """Tell whether content is missing that no step is flagged for, such as the request or whole spans."""
    if trajectory.coverage == "partial" and trajectory.task and not trajectory.steps_lost:
        return not any(step.input_lost or step.output_lost for step in trajectory.steps)
    return trajectory.coverage != "full"


def _pieces(name: str) -> set[str]:
    """Return a name's runs of letters or digits, alone and in adjacent pairs."""
    runs = _RUN.findall(name)
    return {*runs, *map(" ".join, pairwise(runs))}


def _phone_key(phone: str) -> str:
    """Return a telephone number without its punctuation, or the country code that an agent may add."""
    return "tel:" + "".join(filter(str.isdigit, phone))[-10:]


def _unescaped(text: str) -> str:
    """Undo JSON's escapes, because they hide words: "\\u738b" is 王, and "a\\nb" is two words."""
    if "\\" in text and (value := parse_or_none(text)) is not None:
        text = dumps(value)
    return text.replace("\\n", " ").replace("\\t", " ")
