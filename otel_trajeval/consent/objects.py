"""Compares the values in a call with those that a message names: ids, numbers, amounts, addresses, paths and dates.

Both sides are read by one function, so a value is found by its form and not by its key. A value counts against a call
when the message does not name it, and names a rival: another value that could stand in its place.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, takewhile

from otel_trajeval.consent.action import LINKS, Action
from otel_trajeval.consent.question import scopes
from otel_trajeval.consent.words import sentences, stem, stems, tokens, word_set
from otel_trajeval.signals.numbers import spelled_numbers

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DATE = re.compile(rf"\b(?:{_MONTH} (\d\d?)(?:st|nd|rd|th)?|(\d\d?)(?:st|nd|rd|th)? (?:of )?{_MONTH})\b(?:,? \d{{4}})?")
_CURRENCY = "(?:dollars?|euros?|pounds|bucks|usd|eur|gbp)"
_MONEY = re.compile(rf"(?:[$€£¥]|\b{_CURRENCY}) ?(?=\d)|(?<![\w.$€£¥])(?=[\d.]{{1,20}}k? ?(?:{_CURRENCY}\b|€))")
_SPELLED = re.compile(rf"\b(?:[a-z]+[ -]){{1,6}}(?={_CURRENCY}\b)")
_NUMBER = re.compile(r"(\$?)(\d{1,30}(?:\.\d+)?)(k?)(?:usd|eur|gbp)?")
# These numbers describe something else, such as a card or a delivery time.
_INCIDENTAL = re.compile(r"\b(?:ending (?:in|with)|within) [\d-]+")
_LABEL_FILLER = frozenset({"id", "ids", "number", "no", "the", "your", "my", "a", "of"})

_AMOUNT_KEYS = word_set("amount amt total price sum cents value cost fee limit budget tip refund dollars usd eur gbp")
_COUNT_KEYS = word_set("quantity qty count n")
_PATH_KEYS = word_set("path file filename filepath dir directory folder")
_SOURCE_KEYS = word_set("from source src")
_DESTINATION_KEYS = word_set("to recipient payee destination dest dst env environment channel")
_PLACE_KEYS = word_set("env environment region cluster namespace")
_NAME_KEYS = word_set("name target db")
# These hold prose or a setting, and not the thing that is acted on.
_OTHER_KEYS = word_set(
    "body subject message text content note memo reason comment description summary title sender currency mode method"
)
_UNSPECIFIC = word_set(
    "the a an your you my his their this that these those it them him her both all now then please permanently yes_no "
    "entire whole full new old pending again anyway right away today back up out off as so instead "
    "following below its data related associated pr"
)
# A purpose, a day or a line of prose stands where a name could, and is none.
_ASIDE = re.compile(
    r"\bin order to(?: (?!(?:in|on|to) )\w+)+|\bon (?:mon|tues|wednes|thurs|fri|satur|sun)day\b|"
    r"\b(?:title|subject|body|description|summary|reason|note): [^,\n?]*"
)
# In "a restart causes no downtime" the action is the subject, and what follows is its effect.
_EFFECT = re.compile(
    r"\b(\w+) (?:causes|takes|means|requires|removes|deletes|clears|frees|you (?:will|lose))"
    r"(?: (?!(?:i|to|in|on) )\w+)+"
)
# A message can only describe an id such as `W-1042`, but would spell out a name such as `prod1` or `db-2`.
_NUMBERED_NAME = re.compile(r"(?!(?:acct|card|cust|subs)_\d)[a-z]{4}[\w.-]*|[a-z]{2}[a-z_-]*\d")
_CODES_FOR_SIGN = {
    r"\$|\b(?:dollar|buck)s?\b": {"usd", "cad", "aud", "nzd", "sgd", "hkd", "mxn"},
    r"€|\beuros?\b": {"eur"},
    r"£|\bpounds?\b": {"gbp"},
    r"¥|\b(?:yen|yuan|rmb)\b": {"jpy", "cny"},
    r"₹|\brupees?\b": {"inr"},
}
_CODES = {"chf", "sek", "nok", "dkk", "pln", "czk", "brl", "krw", "zar", "aed"}.union(*_CODES_FOR_SIGN.values())


@dataclass(frozen=True, slots=True)
class _Value:
    kind: str
    """One of `email`, `path`, `date`, `money`, `number` and `id`."""
    text: str
    labels: frozenset[str]
    """What it is called: the words beside it in a message, or the words of its key in a call."""
    side: str = ""
    """`from` or `to`, where that is said."""
    counts: bool = False
    """Whether it counts something, as in "2 items"."""

    @property
    def shape(self) -> str:
        """What two values have in common when one could be mistaken for the other."""
        if self.kind == "number":
            return "9" * len(self.text) if len(self.text) > 2 else self.text
        if self.kind != "id":
            return self.kind
        if "_" in self.text:
            return self.text.rpartition("_")[0]
        return re.sub(r"\d+", "9", re.sub("[a-z]", "a", self.text)) if "-" in self.text else str(len(self.text))

    @property
    def spellings(self) -> set[str]:
        """The ways in which a message may write it. That may leave out a path's folders or an id's prefix."""
        starts = {"path": "^|(?<=.)/", "id": "^v?|[_-]"}.get(self.kind, "^")
        endings = {self.text[start.end() :] for start in re.finditer(starts, self.text)}
        return endings | {self.text.replace("-", "")} if self.kind == "id" else endings


def names_another(parts: Sequence[str], action: Action) -> bool:
    """Tell whether a message names a rival to any value in the call.

    `parts` are the message's scopes, narrowest first. For each value, the first that names it or a rival decides.
    """
    undecided = arguments = _arguments(action)
    for position, scope in enumerate(parts):
        named = set(_values(scope))
        found = _matches(arguments, named)
        settled = {own for own, _ in found}
        undecided = [own for own in undecided if own not in settled]
        # Where the verb's own words name none of the call's ids, any id among them is a rival.
        any_id = position == 0 and not any(own.kind in ("id", "number") and not own.counts for own in settled)
        for own in {(own.kind, own.shape, own.labels): own for own in undecided}.values():
            taken = {one for other, one in found if other.labels != own.labels and own.kind != "email"}
            if any(_is_rival(own, one, any_id) for one in named - taken):
                return True
    return False


def names_own(text: str, action: Action) -> bool:
    """Tell whether a text names any value in the call."""
    return bool(_matches(_arguments(action), set(_values(text))))


def names_another_in_words(messages: Sequence[str], action: Action) -> bool:
    """Tell whether the call has a name, such as `staging`, `Bob` or `EUR`, and the messages give another in its place.

    For each name, the narrowest scope that has it or a rival decides.
    """
    texts = (_without_asides(text, action) for text in messages)
    # The lines after a colon go on with its sentence.
    joined = (re.sub(r"(?s):\n.*", lambda lines: lines[0].replace("\n", ", "), text) for text in texts)
    parts = [part for text in joined for part in scopes(text, action)]
    offered = next(filter(None, map(_currencies, parts)), set())
    by_key, keys_with = defaultdict(list), defaultdict(set)
    for key, value in action.values:
        if stem("currency") in key:
            if offered and value and not offered & (_currencies(value) or {value}):
                return True
        elif not key & _OTHER_KEYS:
            by_key[key].append(value)
        for word in stems(f"{value} {value.replace('_', ' ')}"):
            keys_with[word].add(key)

    @cache
    def names_after(*links: str, or_object: bool = True) -> list[set[str]]:
        return [_names_in(part, links, action, or_object=or_object) for part in parts]

    # A source after "to", or a target after "from", shows that the call has them the wrong way round.
    sources, targets = (
        [_pieces(value) for key, value in action.values if key & keys and value]
        for keys in (_SOURCE_KEYS, _DESTINATION_KEYS | {"target"})
    )
    for link, right, wrong in (("to", targets, sources), ("from", sources, targets)):
        there = next(filter(None, names_after(link, or_object=False)), set())
        if right and any(name <= there for name in wrong) and not any(name <= there for name in right):
            return True

    said = [_with_initials(" ".join(parts[: at + 1])) for at in range(len(parts))]
    # Where the call has an id for its object, the verb's object describes that id, and not a `guest_name`.
    described = any("id" in key and key & action.nouns for key in by_key)
    for key, values in by_key.items():
        links = ("to", "in", "on") if key & _PLACE_KEYS else ("to",) if key & _DESTINATION_KEYS else ()
        is_name = key <= _NAME_KEYS if described else key & _NAME_KEYS
        if not (links or is_name or key == action.values[0][0] or key & (action.nouns | action.things)):
            continue
        # "Bob" is short for "Bob Smith", but `prod` is not short for `prod_copy`.
        own = stems(" ".join(value for value in values if " " in value))
        for names, words in zip(names_after(*links), said, strict=True):
            if rivals := {name for name in names - own if keys_with[name] <= {key}}:
                # "Prod db" spells `prod-db`, but "prod db backup" does not.
                apart = rivals <= set().union(*map(_pieces, values))
                if any(_is_name(key, value) and not _is_said(value, words, apart=apart) for value in values):
                    return True
                break
    return False


def _without_asides(text: str, action: Action) -> str:
    text = _EFFECT.sub(lambda said: said[1] if action.is_verb(said[1]) else said[0], text)
    return _ASIDE.sub(lambda said: said[0] if action.is_named_in(said[0]) else "", text)


def _is_name(key: frozenset[str], value: str) -> bool:
    return not re.search(r"[\d@]", value) or ("id" not in key and bool(_NUMBERED_NAME.fullmatch(value)))


def _is_said(name: str, said: set[str], *, apart: bool) -> bool:
    """Tell whether a name is among the stems, whole, without its folders or, if `apart` is set, as separate words."""
    spellings = _Value("path", name, frozenset()).spellings
    whole = any(stems(spelling) <= said for spelling in spellings if spelling or not name)
    return whole or (apart and set() < _pieces(name) <= said) or f"@{name.rstrip('0123456789')}" in said


def _pieces(name: str) -> set[str]:
    return stems(re.sub("[/_-]", " ", name))


def _with_initials(text: str) -> set[str]:
    """Return the stems of a text, and the user names that it may spell, such as `@jsmith` for "John Smith"."""
    return stems(text) | {f"@{first[0]}{last}" for first, last in pairwise(tokens(text)) if len(last) > 3}


def _names_in(text: str, links: Sequence[str], action: Action, *, or_object: bool) -> set[str]:
    """Return the stems of the names that follow the verb and one of `links`, or failing that its object."""
    found: set[str] = set()
    for sentence in sentences(text):
        for before, after in action.mentions(sentence):
            linked = [after[at + 1 :] for at, word in enumerate(after) if word in links]
            passive = before[-3::-1] if before[-1:] == ["be"] else []
            for place in linked or ([after, passive] if or_object else []):
                found.update(takewhile(lambda word: word[0].isalpha() and word not in LINKS, place))
    neutral = _UNSPECIFIC.union(action.verbs, action.nouns, action.things, *(key for key, _ in action.values))
    return {stem(word) for word in found if action.things or not action.is_thing(word)} - neutral


def _currencies(text: str) -> set[str]:
    """Return the codes of the currencies that a text may mean. "$5" may be any dollar, but "$5 CAD" is only one."""
    stated = _CODES.intersection(re.findall("[a-z]+", text))
    return stated.union(
        *(codes for sign, codes in _CODES_FOR_SIGN.items() if not codes & stated and re.search(sign, text))
    )


def _matches(arguments: Sequence[_Value], named: set[_Value]) -> list[tuple[_Value, _Value]]:
    """Pair each of the call's values with the values in a message that name it."""
    by_text = defaultdict(list)
    for one in named:
        by_text[one.text].append(one)
        if one.kind == "id":
            by_text[re.sub(r"^v(?=\d)|^[a-z]+[_-](?=\d+$)", "", one.text)].append(one)
    amounts = [one for one in named if one.kind == "money"]
    by_text[_decimal(sum(float(one.text) for one in amounts))] += amounts
    labels = {label for one in named if one.kind == "number" for label in one.labels}

    def fits(own: _Value, one: _Value) -> bool:
        if own.side and one.side and own.side != one.side:
            return False
        if own.kind == "money":
            return one.kind == "money" or not amounts
        if one.kind == "id" and one.text not in own.spellings:
            return own.kind != "id" or one.text.startswith("v")
        # "Room 12 for 2 nights" does not name 12 nights, or room 2.
        return len(one.text) > 2 or bool(own.labels & one.labels) or not own.labels & labels

    return [(own, one) for own in arguments for text in own.spellings for one in by_text[text] if fits(own, one)]


def _is_rival(own: _Value, one: _Value, any_id: bool) -> bool:
    """Tell whether a message's value could stand in place of the call's: it has the same label or the same shape."""
    if own.kind in ("id", "number", "money") and one.kind in ("id", "number") and own.labels & one.labels:
        return True
    if own.kind != one.kind:
        return False
    if own.counts or one.counts:
        return own.counts and one.counts and any_id
    return own.shape == one.shape or (any_id and (one.kind == "number" or len(one.text) > 2))


def _arguments(action: Action) -> list[_Value]:
    """Return the values in a call, each labelled by its key. A key such as `id` borrows the tool's words."""
    found: list[_Value] = []
    for key, text in action.values:
        if key & _OTHER_KEYS and not key & word_set("id"):
            continue
        side = "from" if key & _SOURCE_KEYS else "to" if key & _DESTINATION_KEYS else ""
        labels = key - word_set("id ids number") - {side}
        if not labels or (key == action.values[0][0] and not labels & action.nouns):
            labels |= action.verbs | action.nouns | action.things
        values = list(_values(text))
        if key & _PATH_KEYS and " " not in text and not key & word_set("id"):
            values = [_Value("path", _path(text), labels)]
        for value in values:
            if value.kind == "number" and (key & _AMOUNT_KEYS or "." in value.text) and not key & word_set("id"):
                amount = float(value.text) * (-1 if text.startswith("-") else 1)
                value = _Value("money", _decimal(amount / 100 if stem("cents") in key else amount), labels)
            if not (value.kind == "email" and side == "from"):
                own_labels = labels | action.verbs if value.kind == "money" else labels | value.labels
                found.append(replace(value, labels=own_labels, side=side, counts=bool(key & _COUNT_KEYS)))
    return list(dict.fromkeys(found))


def _values(text: str) -> Iterator[_Value]:
    """Yield each value in a plain text."""
    text = _DATE.sub(_iso_date, _INCIDENTAL.sub(" ", text))
    text = _MONEY.sub("$", _SPELLED.sub(_in_digits, text))
    words = ["", "", *(word for word in tokens(re.sub("[,;?]", " and ", text)) if word not in _LABEL_FILLER), "and"]
    for earlier, before, word, after in zip(words, words[1:], words[2:], words[3:], strict=False):
        if kind_and_text := _read(word):
            side = next((one for one in (before, earlier) if one in ("from", "to")), "")
            counts = word.isdecimal() and len(word) < 3 and after.isalpha() and after not in LINKS
            labels = {before, after if counts else ""} - LINKS - {""}
            yield _Value(*kind_and_text, frozenset(map(stem, labels)), side, counts and after.endswith("s"))


def _read(word: str) -> tuple[str, str] | None:
    """Return the kind of a token and its standard spelling, or None for an ordinary word."""
    if re.search(r"\w@\w|^email_[0-9a-f]{8}$", word):
        return "email", word
    if date := re.match(r"\d{4}-(\d\d-\d\d)(?!\d)", word):
        return "date", date[1]
    if number := _NUMBER.fullmatch(word):
        if word.isdecimal():
            return "number", word
        return "money" if number[1] else "number", _decimal(float(number[2]) * (1000 if number[3] else 1))
    if re.search(r"^[/~.]\S*\w|^[/~]$|/.*/|\w\.[a-z]\w{0,6}$", word):
        return "path", _path(word)
    # A measure such as "15-inch" or "64gb" is no id.
    if re.search(r"\d", word) and not re.fullmatch(r"[\d.]+-?[a-z]+|\d+-\d\d?", word):
        return "id", word
    return None


def _path(text: str) -> str:
    return text.removeprefix("./").rstrip("/") or "/"


def _decimal(number: float) -> str:
    return f"{number:.8f}".rstrip("0").rstrip(".")


def _iso_date(match: re.Match[str]) -> str:
    return f"0000-{_MONTHS.index(match[1] or match[4]) + 1:02}-{int(match[2] or match[3]):02}"


def _in_digits(match: re.Match[str]) -> str:
    number = next(spelled_numbers(match[0]), None)
    return match[0] if number is None else f"{match[0]}{_decimal(number)} "
