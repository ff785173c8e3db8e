"""The files that commands write."""

import os
from pathlib import Path

from otel_trajeval.errors import InputError


def write_file(path: Path, text: str, *, append: bool = False) -> None:
    """A new file is its owner's alone, since it quotes runs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab" if append else "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text.encode())
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}. Choose another path.") from None
