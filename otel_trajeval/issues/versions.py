"""The order of an agent's versions: 1.10 follows 1.9, a release follows its candidates, and git hashes have none."""

import re
from functools import lru_cache
from typing import NamedTuple

# About one short hash in 27 has no letter. A date, or a part of a dotted number, is no such hash.
_HASH = r"(?=\d*[a-f])[0-9a-f]{6,}|(?<!\.)(?!20\d\d[01]\d[0-3]\d)\d{7,}(?!\.)"
_BUILD = re.compile(rf"\+.*|(?<![a-z0-9])g?(?:{_HASH})(?![a-z0-9])", re.DOTALL)
_NUMBERED = re.compile(r"(\D*)(\d{1,30}(?:[._-]\d{1,30})*)(.*)", re.DOTALL)
_STAGES = {"dev": -4, "snapshot": -4, "a": -3, "alpha": -3, "b": -2, "beta": -2, "pre": -1, "preview": -1, "rc": -1}


class VersionKey(NamedTuple):
    series: str
    """The text before the first number, without a final `v`."""
    release: tuple[int, ...]
    """Empty if the version has no number."""
    stage: int
    """Below 0 for a pre-release."""
    rest: tuple[tuple[str, int], ...]
    build: str
    """A hash, or what follows a plus sign. It tells versions apart, and says nothing of their order."""


@lru_cache(maxsize=4096)
def version_key(version: str) -> VersionKey:
    """Return the key by which versions sort.

    Example:
        sorted(["1.10", "v1.9", "1.10-rc1"], key=version_key) == ["v1.9", "1.10-rc1", "1.10"]
    """
    text = version.strip().lower()
    build, text = "".join(_BUILD.findall(text)), _BUILD.sub("", text)
    if not (numbered := _NUMBERED.fullmatch(text)):
        return VersionKey(text, (), 0, (), build)
    release = [int(number) for number in re.findall(r"\d+", numbered[2])]
    while len(release) > 1 and not release[-1]:
        release.pop()
    rest = tuple(
        ("", int(part)) if part.isdecimal() else (part, 0) for part in re.findall(r"\d{1,30}|[^\W\d_]+", numbered[3])
    )
    stage = _STAGES.get(rest[0][0], 0) if rest else 0
    return VersionKey(numbered[1].removesuffix("v"), tuple(release), stage, rest, build)


def is_at_least(version: str, other: str) -> bool | None:
    """Whether a version is the other or a later one. None where their names do not tell."""
    ours, theirs = version_key(version), version_key(other)
    if ours[:-1] == theirs[:-1]:
        # A hash is often cut short.
        return (
            True
            if ours.build.startswith(theirs.build) or (ours.build and theirs.build.startswith(ours.build))
            else None
        )
    return ours > theirs if ours.release and theirs.release and ours.series == theirs.series else None
