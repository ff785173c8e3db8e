"""An issue's free text, and masking the words in it that came from runs which are being deleted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from otel_trajeval.util.json import dumps

PURGED = "[purged]"
_WORD = re.compile(r"[^\W_]+")
_JSON_ESCAPE = re.compile(r"\\.")
_FIRST_OF_SENTENCE = re.compile(r'(?:"|[.!?:] )[A-Z][a-z]*(?=,? [a-z])')


@dataclass(frozen=True, slots=True)
class Wording:
    """An issue's free text. It may quote a run, so it is sealed apart, where `purge` can erase it without a key."""

    title: str = ""
    fix: str = ""
    reason: str = ""
    """Why the issue is ignored."""
    merged_titles: tuple[str, ...] = ()
    proposal: str = ""
    """The rule that was last proposed for it, as YAML."""
    is_persons_title: bool = False


@dataclass(frozen=True, slots=True)
class Quotes:
    """The words, in lower case, that issues have from deleted runs alone."""

    names: frozenset[str]
    """Names and numbers, which are masked wherever they are."""
    words: frozenset[str]
    """All the words of runs that were purged by id. They are masked only in what a model wrote."""

    def masked(self, wording: Wording) -> Wording:
        def mask(text: str, *, is_persons: bool = False) -> str:
            def each(match: re.Match[str]) -> str:
                word = match[0].lower()
                is_quoted = (word in self.names and _is_name(match[0])) or (word in self.words and not is_persons)
                return PURGED if is_quoted else match[0]

            return PURGED.join(_WORD.sub(each, part) for part in text.split(PURGED))

        return replace(
            wording,
            title=mask(wording.title, is_persons=wording.is_persons_title),
            fix=mask(wording.fix),
            reason=mask(wording.reason, is_persons=True),
            merged_titles=tuple(map(mask, wording.merged_titles)),
            proposal=wording.proposal if mask(wording.proposal) == wording.proposal else "",
        )


def quotes_in(wordings: Sequence[Wording], *, named: Iterable[str], aged: Iterable[str], kept: Iterable[str]) -> Quotes:
    """Find what the wordings quote. The runs come as JSON: those purged by id, those too old, and those that stay.

    Age takes only names and numbers, since a resolved issue outlives all its runs and needs its title to regress.
    """
    text = dumps([[it.title, it.fix, it.reason, it.proposal, it.merged_titles] for it in wordings])
    written, written_names = _words(text), _names(text)
    names: set[str] = set()
    words: set[str] = set()
    for runs in named, aged:
        for run in runs:
            shared = _words(run) & written
            names |= shared & (written_names | _names(run))
            words |= shared if runs is named else set()
    for run in kept if names or words else ():
        found = _words(run)
        names, words = names - found, words - found
        if not (names or words):
            break
    return Quotes(frozenset(names), frozenset(words))


def _words(json: str) -> set[str]:
    return set(_WORD.findall(_JSON_ESCAPE.sub(" ", json).lower()))


def _names(json: str) -> set[str]:
    text = _FIRST_OF_SENTENCE.sub(" ", _JSON_ESCAPE.sub(". ", json))
    return {word.lower() for word in set(_WORD.findall(text)) if _is_name(word)}


def _is_name(word: str) -> bool:
    """Whether a word has a capital or a digit, or is in a script that has no case."""
    return not (word.isalpha() and word.islower())
