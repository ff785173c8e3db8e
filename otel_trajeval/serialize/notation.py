"""The marks that are ours. Content cannot forge one: it never holds their brackets, and never starts a line."""

import re
from functools import lru_cache

from otel_trajeval.text.safe import clip, printable

LEGEND = """\
Only text in ⟦ ⟧ is ours. All else, and every indented line, is recorded content.
⟦7 tool search, error, retry of 5⟧ opens step 7: its number, type, name or speaker (→ whom it addresses), and status
if not ok. What the step said follows; or its input, then ⟦→⟧ and its result. An empty llm step only called tools.
In long runs ⟦speakers⟧ lists short names. ⟦earlier …⟧ is a previous turn: context, which cannot be blamed.
⟦…⟧ is text that we cut, and ⟦… 3 records⟧ entries that we cut. The agent saw them in full.
⟦as in 4⟧ stands for text that repeats step 4. "input lost" or "output lost" means that the telemetry lacks some of it.
JSON may be shown as TOON: indented keys, and name[N]{columns}: above N rows."""

CUT = "⟦…⟧"
RESULT = "\n ⟦→⟧"
NEWLINE = "\n "
NAME_CHARACTERS = 60

_PLAIN_NAME = re.compile(r"[\w./:@()-]+(?: [\w./:@()-]+){0,3}")
_ASCII_CONTROLS = bytes([*range(9), *range(11, 32), 127])


def mark(text: str) -> str:
    return f"⟦{text}⟧"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def left_out(count: int, noun: str) -> str:
    return mark(f"… {counted(count, noun)}")


def inert(content: str) -> str:
    """Content with our brackets, and every line break but the newline, spelled out."""
    if "\r" in content:
        content = content.replace("\r\n", "\n")
    if content.isascii() and len(content.encode().translate(None, _ASCII_CONTROLS)) == len(content):
        return content
    if not content.replace("\n", "").isprintable():
        content = printable(content)
    return content.replace("⟦", r"\u27e6").replace("⟧", r"\u27e7")


def indented(content: str) -> str:
    return content.replace("\n", NEWLINE)


@lru_cache(maxsize=256)
def name(content: str) -> str:
    """A name for a header. An unusual one is quoted, so that it cannot pass for a status."""
    text = clip(inert(" ".join(content[: NAME_CHARACTERS * 4].split())), NAME_CHARACTERS)
    return text if _PLAIN_NAME.fullmatch(text) else '"{}"'.format(text.replace('"', "'"))
