"""HTML, tables, search results and blobs without their padding."""

import html
import re
import string

from otel_trajeval.serialize.notation import inert, mark

_BLOB_CHARACTERS = 160
_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_ALPHABET_TO_A = bytes.maketrans(_ALPHABET, b"a" * len(_ALPHABET))
_BLOB = re.compile(rf"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{{{_BLOB_CHARACTERS},}}={{0,2}}")
_HTML = re.compile(r"\s*<(?:!doctype html|html|head|body|div|table|ul|p)[\s>]", re.IGNORECASE)
_UNSEEN = re.compile(r"<(script|style|svg)\b.*?(?:</\1>|\Z)|<!--.*?(?:-->|\Z)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(r"<[/!]?([A-Za-z][A-Za-z0-9]*+)([^<>]*+)>")
_TAG_VALUE = re.compile(r'\b(?:href|alt|value)="([^"]+)"')
_INLINE_TAGS = {"a", "b", "i", "u", "em", "strong", "span", "code", "small"}
_TABLE_ROW = re.compile(r"^\|.*\|$", re.MULTILINE)
_BLANK_LINES = re.compile(r"\n(?:[ \t]*\n)+")


def is_binary(text: str) -> bool:
    sample = text[:2000]
    return len(sample) >= _BLOB_CHARACTERS and sample.count("\0") + sample.count("\ufffd") > len(sample) // 10


def blob(length: int) -> str:
    return mark(f"binary, {length} characters")


def without_blobs(text: str) -> str:
    if len(text) < _BLOB_CHARACTERS or b"a" * _BLOB_CHARACTERS not in text.encode().translate(_ALPHABET_TO_A):
        return text
    # Base64 uses most of its alphabet. A long number, a path or a gene sequence does not.
    return _BLOB.sub(lambda run: blob(len(run[0])) if _is_encoded(run[0]) else run[0], text)


def _is_encoded(run: str) -> bool:
    return len(set(run)) > 45 or (len(run) > 1000 and len(set(run)) >= 16)


def page_text(text: str) -> str:
    """What a reader of an HTML page sees, with its links. Any other text is returned as it is."""
    if not _HTML.match(text):
        return text
    seen = inert(html.unescape(_TAG.sub(_tag_text, _UNSEEN.sub("", text))))
    lines = (" ".join(line.split()) for line in seen.split("\n"))
    return mark("text of HTML") + "\n".join(filter(None, lines))


def _tag_text(tag: re.Match[str]) -> str:
    name = tag[1].lower()
    values = "".join(f"({value}) " for value in _TAG_VALUE.findall(tag[2]))
    if name in ("td", "th"):
        return "|" if tag[0][1] == "/" else ""
    return values if name in _INLINE_TAGS else f"\n{values}"


def tighten(text: str) -> str:
    """Drop blank lines, and the padding and rules of tables."""
    if "|\n|" in text:
        text = _TABLE_ROW.sub(_tight_row, text)
    return _BLANK_LINES.sub("\n", text)


def _tight_row(row: re.Match[str]) -> str:
    is_rule = "---" in row[0] and not row[0].strip("|: -")
    return "" if is_rule else "|".join(cell.strip() for cell in row[0].split("|"))
