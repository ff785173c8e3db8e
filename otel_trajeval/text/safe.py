"""Trace content made safe to encode and to show, and cut to size."""

import re

ELLIPSIS = "…"
_SURROGATE = re.compile("[\ud800-\udfff]")
# Control characters other than tab and newline, and the marks that reorder text on screen.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which re2, orjson, protobuf and SQLite all refuse."""
    if not text.isascii():
        # Encoding finds out several times faster than the regex.
        try:
            text.encode()
        except UnicodeEncodeError:
            return _SURROGATE.sub("\ufffd", text)
    return text


def printable(text: str) -> str:
    """Spell out control characters, so that content cannot drive a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], well_formed(text))


def clip(text: str, limit: int) -> str:
    """At most `limit` characters, with an ellipsis where something was cut."""
    return text if len(text) <= limit else text[: max(limit - 1, 0)] + ELLIPSIS[:limit]


def clip_bytes(text: str, limit: int) -> str:
    """At most `limit` bytes of UTF-8, with an ellipsis where something was cut."""
    data = well_formed(text[: limit + 1]).encode()
    if len(data) <= limit:
        return data.decode()
    return data[: limit - len(ELLIPSIS.encode())].decode(errors="ignore") + ELLIPSIS


def one_line(text: str, limit: int) -> str:
    """A printable single line of at most `limit` characters."""
    # Only the head can show, so a huge text is not scanned whole.
    head = text[: limit * 16]
    line = printable(" ".join(head.split()))
    return clip(line + ELLIPSIS if len(head) < len(text) else line, limit)


def escape_json_controls(json_text: str) -> str:
    """Escape the control characters that JSON allows raw, and that terminals and line splitters act on."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", json_text)
