"""The JSON documents in a text: one, one per line, or several printed one after another. Read as they come."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from otel_trajeval.ingest.files.items import MAX_DOCUMENT_BYTES, TOO_DEEP, TOO_LARGE, Flaw, Unreadable
from otel_trajeval.text.jsontext import loads
from otel_trajeval.text.safe import well_formed

_SPACE = re.compile(r"[\s\ufeff]*")
_OPENING = re.compile(r'\{\s*(?:["}]|$)|\[\s*+(?:[\[\]{"]|[\d\s,.]*+\]?\s*$)')
# The console exporter's first line can follow a prompt that the application left open.
_CONSOLE_SECOND_LINE = ('    "name": ', '    "body": ')
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]{0,12}\s*")


@dataclass(frozen=True, slots=True)
class Document:
    value: Any
    line: int


class _Lines:
    """Lines with one of look-ahead."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self.number = 0
        self.next = self._read()

    def take(self) -> str:
        line, self.next = self.next, self._read()
        self.number += 1
        return line

    def skip_blank(self) -> None:
        while self.next.isspace():
            self.take()

    def _read(self) -> str:
        line = self._text.readline(MAX_DOCUMENT_BYTES + 1)
        if len(line) > MAX_DOCUMENT_BYTES:
            raise Unreadable(TOO_LARGE)
        return line


def documents(text: IO[str]) -> Iterator[Document | Flaw]:
    lines = _Lines(text)
    lines.skip_blank()
    while lines.next:
        yield from _next_documents(lines)
        lines.skip_blank()


def _next_documents(lines: _Lines) -> Iterable[Document | Flaw]:
    """What starts on the next line. Not a generator, so that a long line is freed before its document is read."""
    # Files that were joined keep their byte-order marks.
    block, number = lines.take().lstrip("\ufeff \t"), lines.number
    if block.endswith("{\n") and not _OPENING.match(block) and lines.next.startswith(_CONSOLE_SECOND_LINE):
        block = "{\n"
    if not _OPENING.match(block):
        return [Flaw("text", f"line {number} is not JSON")]
    whole = _parsed(block, number)
    return _spread_over_lines(block, number, lines) if whole is None else [whole]


def _spread_over_lines(block: str, number: int, lines: _Lines) -> Iterator[Document | Flaw]:
    # An indented document ends at the first bracket in the margin. Any other goes on until the next begins.
    for endings in (("}", "]"), ()):
        block = _extended(block, lines, endings)
        if (whole := _parsed(block, number)) is not None:
            yield whole
            return
    lines.skip_blank()
    # A writer that died within a document and began again has left a sound one after it.
    head, _, tail = block.rpartition("\n{") if block.startswith("{") else ("", "", "")
    sound = _parsed("{" + tail, number + head.count("\n") + 1) if head else None
    yield from _one_by_one((head if sound else block).rstrip(), number, is_last=not (sound or lines.next))
    if sound:
        yield sound


def _extended(block: str, lines: _Lines, endings: tuple[str, ...]) -> str:
    parts, size, last = [block], len(block), block.rstrip()
    while lines.next and (last.endswith(("[", ",", ":")) or not lines.next.startswith("{")):
        parts.append(lines.take())
        last = parts[-1].rstrip() or last
        size += len(parts[-1])
        if size > MAX_DOCUMENT_BYTES:
            raise Unreadable(TOO_LARGE)
        if parts[-1].startswith(endings):
            break
    return "".join(parts)


def _parsed(block: str, number: int) -> Document | Flaw | None:
    try:
        value = loads(block)
    except ValueError:
        return None
    return _checked(Document(value, number), block)


def _checked(document: Document, source: str) -> Document | Flaw:
    if well_formed(source) != source:
        return Flaw("broken", f"the JSON at line {document.line} is not UTF-8. Save the file as UTF-8")
    return document


def _one_by_one(block: str, number: int, *, is_last: bool) -> Iterator[Document | Flaw]:
    """The slow way, which finds documents that share a line, and the place of a mistake."""
    decoder, start, line = json.JSONDecoder(), 0, number
    while start < len(block):
        try:
            value, end = decoder.raw_decode(block, start)
        except json.JSONDecodeError as error:
            yield _flaw(error, number + error.lineno - 1, is_last=is_last)
            return
        except RecursionError:
            yield Flaw("broken", f"the JSON at line {line} {TOO_DEEP}")
            return
        except ValueError:
            yield Flaw("broken", f"the JSON at line {line} has a number of thousands of digits. Check what wrote it")
            return
        yield _checked(Document(value, line), block[start:end])
        space = _SPACE.match(block, end)
        end = space.end() if space else end
        start, line = end, line + block.count("\n", start, end)


def _flaw(error: json.JSONDecodeError, line: int, *, is_last: bool) -> Flaw:
    ran_out = error.msg.startswith("Unterminated") or _UNFINISHED_TOKEN.fullmatch(error.doc, error.pos)
    if ran_out and is_last and not error.msg.startswith("Extra"):
        return Flaw("cut", f"the JSON is cut off at line {line}")
    cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return Flaw("broken", f"line {line}, column {error.colno} is not valid JSON ({cause}). Mend it or export it again")
