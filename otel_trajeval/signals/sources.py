"""Does a value have a source in what came before it?"""

import re
from collections.abc import Iterator
from typing import Any

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.arithmetic import Arithmetic
from otel_trajeval.signals.figures import NUMBER_WORDS, numbers_in
from otel_trajeval.text.jsontext import dumps, parse_or_none
from otel_trajeval.text.placeholders import PLACEHOLDER
from otel_trajeval.text.similarity import words

# Indexing a huge log costs far more than searching it, until it has been searched this often.
_HUGE = 200_000
_SEARCHES_BEFORE_INDEXING = 100
_PLACEHOLDER = re.compile(rf"{PLACEHOLDER}|\[redacted\]|__redacted__", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+]?[$€£¥]?\d[\d,]{0,20}(?:\.\d{1,12})?", re.ASCII)
_RUN = re.compile(r"\d+|[^\W\d_]+")


class Sources:
    """What the agent has been told so far. Text is indexed only once somebody asks."""

    def __init__(self) -> None:
        self.complete = True
        """False once content was cut or lost. From then on a missing source proves nothing."""
        self._pending: list[tuple[str, bool]] = []
        self._huge: list[str] = []
        self._searches = 0
        self._words: set[str] = set()
        self._numbers: set[float] = set()
        self._arithmetic = Arithmetic()

    def add(self, text: str, *, from_user: bool = False) -> None:
        if len(text) > _HUGE:
            self._huge.append(text)
        elif text:
            self._pending.append((text, from_user))

    def has(self, value: Any) -> bool:
        """Numbers compare by value and may be derived. A text needs each of its words. A list needs each item."""
        return all(self._has_leaf(leaf) for _, leaf in leaves(value))

    def has_number(self, number: float, decimals: int = 2, *, derived: bool = True) -> bool:
        """`decimals` is how finely it was stated. A number derived once may serve as an operand afterwards."""
        self._index()
        number = abs(number)
        if number in self._numbers or number == 0 or self._in_huge(f"{number:.{decimals}f}".rstrip("0").rstrip(".")):
            return True
        if not derived:
            return False
        in_other_unit = number.is_integer() and number > 100 and number / 100 in self._numbers
        if in_other_unit or round(number * 100, 6) in self._numbers or self._arithmetic.gives(number, decimals):
            self._arithmetic.remember(number)
            self._numbers.add(number)
            return True
        return False

    def has_text(self, text: str) -> bool:
        self._index()
        return all(
            word in self._words or all(run in self._words for run in _RUN.findall(word)) or self._in_huge(word)
            for word in words(_PLACEHOLDER.sub(" ", text))
        )

    def _has_leaf(self, value: Any) -> bool:
        if isinstance(value, str):
            if self.has_text(value) and not ("." in value and _NUMERIC.fullmatch(value)):
                return True
            # Digits alone are an identifier, which no sum can explain.
            return bool(_NUMERIC.fullmatch(value)) and self.has_number(
                numbers_in(value)[0], derived=not value.isdigit()
            )
        if isinstance(value, bool) or not isinstance(value, int | float):
            return True
        return self.has_number(float(value)) if abs(value) < 1e15 else self.has_text(str(value))

    def _in_huge(self, needle: str) -> bool:
        if not self._huge:
            return False
        self._searches += 1
        found = any(needle in text or needle.upper() in text or needle.title() in text for text in self._huge)
        if self._searches % _SEARCHES_BEFORE_INDEXING == 0:
            self._pending += [(text, False) for text in self._huge]
            self._huge.clear()
            self._index()
        return found

    def _index(self) -> None:
        for raw, from_user in self._pending:
            text = _unescaped(raw)
            found, numbers = set(words(text)), numbers_in(text)
            self._words |= found
            self._words.update(run for word in found if not word.isalpha() for run in _RUN.findall(word))
            spelt = NUMBER_WORDS.keys() & (found if text.isascii() else found | set(text))
            self._numbers.update(round(number, places) for number in set(numbers) for places in (0, 1, 2, 18))
            self._numbers.update(NUMBER_WORDS[word] for word in spelt)
            self._arithmetic.add(text, numbers, spelt, from_user=from_user)
        self._pending.clear()


def with_sources(trajectory: Trajectory) -> Iterator[tuple[Step, Sources]]:
    """Each step, with what came before it. The one Sources grows as the walk goes on, so ask before moving.

    The model's own words in this run are no source.
    """
    sources = Sources()
    sources.complete = trajectory.coverage == "full"
    for tool in trajectory.tools:
        sources.add(f"{tool.description} {dumps(tool.parameters)}")
    sources.add(trajectory.system)
    sources.add(trajectory.task, from_user=True)
    for step in (*trajectory.earlier_steps, *trajectory.steps):
        if step.type == "llm":
            sources.add(step.input)
        if step.step_id > 0:
            yield step, sources
        if step.output_lost or (step.input_lost and step.type == "llm"):
            sources.complete = False
        if step.type != "llm" or step.step_id < 0:
            sources.add(step.output, from_user=step.type == "user")


def leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Each scalar in a JSON value, with the nearest key above it."""
    pending = [("", value)]
    while pending:
        key, item = pending.pop()
        if isinstance(item, dict):
            pending.extend((str(name), inner) for name, inner in reversed(item.items()))
        elif isinstance(item, list | tuple):
            pending.extend((key, inner) for inner in reversed(item))
        else:
            yield key, item


def _unescaped(text: str) -> str:
    """JSON's escapes hide words: "\\u738b" is 王, and "a\\nb" is two."""
    if "\\" in text and (value := parse_or_none(text)) is not None:
        text = dumps(value)
    return text.replace("\\n", " ").replace("\\t", " ")
