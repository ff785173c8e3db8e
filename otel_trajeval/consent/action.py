"""What a tool call does, in the words that a conversation would use for it."""

import re
from collections.abc import Iterator
from typing import Any

from otel_trajeval.consent.words import plain, stem, stems, tokens, word_set
from otel_trajeval.util.json import leaves

# The verb in a tool's name, and the other words by which people ask for it.
_SYNONYMS = {
    "cancel": "void terminate unsubscribe",
    "refund reimburse": "repay",
    "return": "",
    "exchange swap replace": "switch upgrade change",
    "set": "change modify update switch",
    "change modify update edit amend": "exchange switch adjust replace swap upgrade reschedule rename",
    "reschedule rebook": "move change",
    "delete remove erase purge drop wipe rm": "clear destroy",
    "send mail notify forward reply": "email message",
    "pay charge": "bill",
    "transfer wire": "move send",
    "book reserve schedule": "",
    "buy purchase checkout": "place",
    "add create": "open save",
    "publish post": "share",
    "deploy": "release ship",
    "close deactivate disable suspend": "terminate block",
    "restart reboot": "",
    "reset": "",
    "sell": "",
}
_VERBS = {name: word_set(f"{names} {others}") for names, others in _SYNONYMS.items() for name in word_set(names)}
# These say little without their object, as in `issue_refund`.
_LIGHT_VERBS = word_set("issue process make create submit do run execute initiate place start request perform apply")
_UNDOING = word_set("cancel refund reimburse return exchange swap replace delete remove close")
_EDITING = word_set("change modify update edit amend set")
_BOOKED = word_set("event meeting appointment booking reservation")
_THINGS = {
    name: group
    for group in map(
        word_set,
        [
            "order purchase",
            "subscription membership plan",
            "account profile user",
            "booking reservation flight trip ticket hotel room appointment meeting event",
            "address",
            "payment card",
            "password",
            "file document folder directory",
            "email message mail",
            "database table",
        ],
    )
    for name in group
}
LINKS = frozenset({"to", "for", "from", "on", "in", "at", "of", "with", "and", "will", "is"})
"""Words that end a verb's direct object."""
_KEEPING = word_set("keep leave")
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MAX_VALUE_CHARS = 1000


class Action:
    """A tool call as stems of words: its verbs, the kind of thing that it acts on, and its arguments."""

    def __init__(self, tool: str, arguments: Any) -> None:
        name = [stem(word) for word in _name_words(tool)]
        known = [word for word in name if word in _VERBS and word not in _LIGHT_VERBS]
        if known and (name[0] in _VERBS or name[0] in _LIGHT_VERBS or name[-1] == known[0]):
            self.verbs = _VERBS[known[0]]
        elif name and name[0] in _LIGHT_VERBS:
            self.verbs = frozenset(name).union(*(_VERBS.get(word, ()) for word in name))
        else:
            self.verbs = frozenset(name[:1] + [word for word in name if word not in _THINGS])
        if name and name[0] in word_set("create add make") and name[-1] in _BOOKED:
            self.verbs |= _VERBS["book"]
        self.undoes = bool(known) and known[0] in _UNDOING
        """Whether not wanting a thing any more is a reason for it."""
        self._edited = name[-1] if known and known[0] in _EDITING else ""
        self.nouns = frozenset(name)
        self.things = frozenset().union(*(_THINGS.get(word, ()) for word in name))
        self.values = [
            (frozenset(map(stem, _name_words(key))), plain(str(value)[:_MAX_VALUE_CHARS]))
            for key, value in leaves(arguments)
            if isinstance(value, str | int | float) and not isinstance(value, bool)
        ]
        """Each argument, as the words of its key and its plain text."""
        values = " ".join(value for _, value in self.values)
        self.words = stems(f"{values} {values.replace('_', ' ')}")
        """The words of its arguments."""
        self.payment = {
            word
            for key, value in self.values
            if key & word_set("payment method card")
            for word in stems(value.replace("_", " "))
        }
        """The words of the arguments that say how to pay."""

    def is_verb(self, word: str) -> bool:
        return stem(word) in self.verbs

    def is_any_verb(self, word: str) -> bool:
        return self.is_verb(word) or self.is_other_verb(word)

    def is_other_verb(self, word: str) -> bool:
        return (stem(word) in _VERBS or stem(word) in _KEEPING) and stem(word) not in self.verbs | self.nouns

    def is_thing(self, word: str) -> bool:
        return stem(word) in _THINGS or stem(word) in self.nouns

    def mentions(self, text: str) -> Iterator[tuple[list[str], list[str]]]:
        """Yield the words before and after each use of its verb, unless that use is about another kind of thing."""
        found = tokens(text)
        for position, word in enumerate(found):
            if self.is_verb(word):
                after = found[position + 1 : position + 40]
                if not self._is_for_another_thing(after):
                    yield found[max(position - 40, 0) : position], after

    def is_named_in(self, text: str) -> bool:
        return any(self.mentions(text))

    def may_carry_out(self, text: str) -> bool:
        """Tell whether this is a general edit of a thing for which the text has another verb.

        `modify_items` may be how one cancels some items, and `update_booking` how one reschedules a booking.
        """
        found = tokens(text)
        return any(
            self.is_other_verb(word) and stem(word) not in _KEEPING and self._edited in map(stem, found[at : at + 5])
            for at, word in enumerate(found)
        )

    def _is_for_another_thing(self, after: list[str]) -> bool:
        """Tell whether the verb has another kind of object, as "cancel your subscription" has for `cancel_order`."""
        for position, word in enumerate(after[:4]):
            if word in LINKS or not self.things:
                break
            if stem(word) in _THINGS:
                listed = after[position:] if "and" in after else after[position : position + 2]
                return not (self.things | self.words) & set(map(stem, listed))
        return False


def _name_words(name: str) -> list[str]:
    name = name[:200].rpartition("__")[2]
    return [part.lower() for part in _NAME_PART.findall(name if name.isascii() else plain(name))]
