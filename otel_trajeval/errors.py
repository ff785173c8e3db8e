"""Errors that a user can act on. Each message is one line naming the place, the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches


class TrajevalError(Exception):
    """The base of every error raised on purpose."""


class ConfigError(TrajevalError):
    """A setting, rule profile, policy or rubric is wrong. Raised at start-up, never in the path of a span."""


class InputError(TrajevalError):
    """A trace file, chat log, label file or store cannot be read."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or all of them when none is near."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."
