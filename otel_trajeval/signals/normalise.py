"""Volatile tokens replaced by placeholders, so that two outputs of one kind look alike."""

import re

# Every alternative starts at the edge of a token, which keeps the search linear.
_VOLATILE = re.compile(
    r"""(?<![A-Za-z0-9_])(?:
      (?P<url>(?:https?|ftp|file|wss?|s3)://[^\s"'<>)\]]+)
    | (?P<uuid>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})
    | (?P<time>\d{4}[-/]\d\d[-/]\d\d(?:[T\ ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?
        | \d\d?:\d\d:\d\d(?:[.,]\d+)?)
    | (?P<path>(?<![/.~-])(?:~|\.\.?)?(?:/[\w.@%+-]+){2,} | [A-Za-z]:(?:\\+[\w.@%+-]+)+)
    | (?P<id>(?i:req|request|trace|span|call|toolu|msg|chatcmpl|run|job|txn|session)[-_](?=[A-Za-z_-]{0,40}\d)[\w-]{4,})
    | (?P<number>\d{5,}(?:\.\d+)?(?![A-Za-z0-9]))
    | (?P<hex>0[xX][0-9a-fA-F]+ | (?=[a-fA-F]*\d)[0-9a-fA-F]{8,}(?![A-Za-z0-9]))
    )""",
    re.VERBOSE | re.ASCII,
)
_LABELLED_ID = re.compile(r"""(?i)((?:request|trace|correlation|reference|ray)[ _-]?id["']?\s?[:=]\s?["']?)[\w-]{6,}""")


def normalise(text: str) -> str:
    """URLs, UUIDs, times, paths, request ids, long numbers and hex become <url>, <uuid> and so on."""
    return _VOLATILE.sub(lambda match: f"<{match.lastgroup}>", _LABELLED_ID.sub(r"\1<id>", text))
