"""What stands in a redacted text for a hidden value, such as `[email:3fa9c2d1]`."""

import re

DIGEST_DIGITS = 8
PLACEHOLDER = rf"\[[a-z][a-z0-9_]{{0,31}}:[0-9a-f]{{{DIGEST_DIGITS}}}\]"
_PLACEHOLDER = re.compile(PLACEHOLDER)


def placeholder(kind: str, hex_digest: str) -> str:
    return f"[{kind}:{hex_digest[:DIGEST_DIGITS]}]"


def has_placeholder(text: str) -> bool:
    return _PLACEHOLDER.search(text) is not None
