"""The files behind the paths that a user gives."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from otel_trajeval.text.safe import printable, well_formed

STDIN = Path("-")
_DATA_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".otlp"})
_COMPRESSED_SUFFIXES = frozenset({".gz", ".zst", ".zstd"})


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    in_folder: bool = False

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else printable(str(self.path))

    @property
    def stem(self) -> str:
        return "stdin" if self.path == STDIN else well_formed(self._uncompressed.stem)

    @property
    def must_be_data(self) -> bool:
        """Whether it is a mistake if it cannot be parsed. A folder may hold licences and notes too."""
        return not self.in_folder or self._uncompressed.suffix.lower() in _DATA_SUFFIXES

    @property
    def _uncompressed(self) -> Path:
        return self.path.with_suffix("") if self.path.suffix.lower() in _COMPRESSED_SUFFIXES else self.path

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return nullcontext(sys.stdin.buffer) if self.path == STDIN else self.path.open("rb")


def files_in(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[InputFile]:
    """At any depth, in natural order, without hidden files, pipes or links to folders."""
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = _visible(folders)
        paths = (Path(parent, name) for name in _visible(names))
        yield from (InputFile(path, in_folder=True) for path in paths if os.path.isfile(path))  # noqa: PTH113


def _visible(names: list[str]) -> list[str]:
    shown = (name for name in names if not name.startswith("."))
    return sorted(shown, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))
