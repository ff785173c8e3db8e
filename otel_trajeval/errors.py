"""Errors that a user can act on. Each message is one line naming the place, the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from traceback import extract_tb


class TrajevalError(Exception):
    """The base of every error raised on purpose."""


class ConfigError(TrajevalError):
    """A setting, rule profile, policy or rubric is wrong. Raised at start-up, never in the path of a span."""


class InputError(TrajevalError):
    """A trace file, chat log, label file or store cannot be read."""


class Unjudged(str):
    """A warning that some of the input gave no verdict, such as a trace that is still running. No gate then passes."""


class Loss(Unjudged):
    """A warning that some of the input could not be read. The Python API raises it as an InputError."""


def describe(error: BaseException) -> str:
    """An error, fit for a log. Another library's message may quote a span, so only its type and place are told."""
    if isinstance(error, TrajevalError):
        return str(error)
    frame = extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, or all of them when none is near."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."
