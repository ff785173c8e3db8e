"""CSV as spreadsheets save it, and CSV that they can open without running any of it."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.text.safe import printable

MAX_BYTES = 64 * 1024 * 1024
# Apostrophes are matched too, so that text which starts with one survives the round trip.
_FORMULA = re.compile(r"['\s]*[=+\-@＝＋－＠]")
_MAX_TITLE_ROWS = 50


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Starts with the byte-order mark without which Excel misreads UTF-8."""
    output = io.StringIO()
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [_defused(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return "\ufeff" + output.getvalue()


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it that are not empty, each with its line. Nothing if there is no header."""
    lines = list(io.StringIO(_read_text(path), newline=""))
    for skipped, line in enumerate(lines[:_MAX_TITLE_ROWS]):
        for delimiter in ",;\t|":
            if is_header(next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])):
                return _rows(path, lines[skipped:], skipped, delimiter)
    return iter(())


def _rows(path: Path, lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Strict, or one open quote would silently swallow every row below it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if any(cells := [_restored(cell).strip() for cell in row]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV ({error}). Check the quotes in this row.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES >> 20} MiB. Split it.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        # What Excel's plain "CSV" means on a Western Windows.
        return data.decode("cp1252", errors="replace")


@lru_cache(maxsize=1024)
def _defused(text: str) -> str:
    text = printable(text)
    return f"'{text}" if _FORMULA.match(text) else text


def _restored(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
