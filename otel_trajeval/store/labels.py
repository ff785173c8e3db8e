"""People's labels on runs, kept in a store or in a CSV file.

CSV is read as spreadsheets save it, and written so that they run none of it as a formula.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from otel_trajeval.errors import InputError, did_you_mean
from otel_trajeval.model import CATEGORIES, Category, Trajectory, parse
from otel_trajeval.settings import Settings
from otel_trajeval.store.queries import RunKey, by_run, stored_entries, with_trajectories
from otel_trajeval.store.sqlite import transaction
from otel_trajeval.store.verdicts import cipher_of, expired, is_store, opened
from otel_trajeval.util.json import dumps, fingerprint
from otel_trajeval.util.text import decode, one_line, printable

MAX_BYTES = 64 * 1024 * 1024
# Apostrophes are matched too, so that text which starts with one survives the round trip.
_FORMULA = re.compile(r"['\s]*[=+\-@＝＋－＠]")
_MAX_TITLE_ROWS = 50


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Write rows as CSV. It starts with a byte-order mark, without which Excel misreads UTF-8."""
    output = io.StringIO()
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [_escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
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
            if any(cells := [_unescape_formula(cell).strip() for cell in row]):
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
    return decode(data)


@lru_cache(maxsize=1024)
def _escape_formula(text: str) -> str:
    text = printable(text)
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


COLUMNS = ("run", "label", "steps", "category", "note")
EXPORTED_AS = "exported_as"
"""The column that says what a row's label was when it was exported."""
_ALIASES = {"id": "run", "trajectory_id": "run", "trace_id": "run", "step": "steps", "notes": "note"}
_FAILED = {"fail": True, "failed": True, "pass": False, "passed": False}
_WITH_FINGERPRINT = re.compile(r"(.*)@([0-9a-f]{16})", re.DOTALL)
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Label:
    """Whether a run failed, and where, according to a person or a reference judge."""

    trajectory_id: str
    failed: bool
    step_ids: tuple[int, ...] = ()
    """Root cause first."""
    category: Category | None = None
    """The root cause's."""
    note: str = ""
    run: str | None = None
    """The `run` fingerprint, which tells apart runs that share an id. A hand-made file has none."""


def read_labels(path: Path, settings: Settings) -> list[Label]:
    """The labels in a store or a CSV file. A row whose label is blank is skipped."""
    return list(read_tagged_labels(path, settings))


def read_tagged_labels(path: Path, settings: Settings) -> dict[Label, str]:
    """The labels in a store or a CSV file, each with its row's `EXPORTED_AS` cell, or "" if it has none."""
    if not (is_store(path) or path.is_dir()):
        return _read_csv(path)
    cipher = cipher_of(settings)
    with opened(path) as database:
        rows = database.execute(
            "SELECT label FROM labels WHERE EXISTS (SELECT 1 FROM verdicts WHERE verdicts.run = labels.run"
            f" AND verdicts.trajectory_id = labels.trajectory_id AND NOT {expired(database)}) ORDER BY rowid"
        )
        return {parse(Label, cipher.open(sealed)): "" for (sealed,) in rows}


def labelled_runs(stores: Iterable[Path], settings: Settings) -> Iterable[tuple[Trajectory, Label]]:
    """The runs that have a label. One that is in several stores comes once."""
    pairs = (pair for store in stores for pair in _labelled_in(store, settings))
    return {(label.trajectory_id, label.run): (run, label) for run, label in pairs}.values()


def _labelled_in(path: Path, settings: Settings) -> Iterator[tuple[Trajectory, Label]]:
    """Pair each label with its run as it was when it was labelled, since later revisions renumber steps."""
    labels: dict[RunKey, Label] = {(label.trajectory_id, label.run): label for label in read_labels(path, settings)}
    runs = by_run(stored_entries(path, settings, labelled=True))
    labelled = ([entry for entry in entries if entry.key in labels] for entries in runs)
    for entry, trajectory in with_trajectories([entries[-1] for entries in labelled if entries], settings):
        if trajectory:
            yield trajectory, labels[entry.key]


def save_labels(path: Path, labels: Iterable[Label], settings: Settings) -> None:
    """Save the labels in one transaction. Each replaces its run's earlier label."""
    cipher = cipher_of(settings)
    rows = [(label.trajectory_id, label.run, cipher.seal(dumps(label).encode())) for label in labels]
    with opened(path, read_only=False) as database, transaction(database):
        database.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?, ?)", rows)


def replace_label(
    path: Path, keys: Sequence[RunKey], label: Label | None, settings: Settings, *, check: Callable[[], None]
) -> None:
    """Put a label, or none, in place of those on a run's revisions.

    `check` is called while no one else can write, and may raise to keep a label that was given meanwhile.
    """
    cipher = cipher_of(settings)
    with opened(path, read_only=False) as database, transaction(database):
        check()
        database.executemany("DELETE FROM labels WHERE trajectory_id = ? AND run = ?", keys)
        if label:
            row = label.trajectory_id, label.run, cipher.seal(dumps(label).encode())
            database.execute("INSERT OR REPLACE INTO labels VALUES (?, ?, ?)", row)


def to_cells(trajectory_id: str, run: str | None, label: Label | None) -> list[str]:
    """A run's cells under COLUMNS. The fingerprint also stops a spreadsheet from taking the id for a number."""
    name = f"{trajectory_id}@{run}" if run else trajectory_id
    if label is None:
        return [name, "", "", "", ""]
    steps = " ".join(map(str, label.step_ids))
    return [name, "fail" if label.failed else "pass", steps, label.category or "", label.note]


def tag_of(label: Label | None) -> str:
    """Name what a label says, in a way that survives a spreadsheet."""
    cells = [" ".join(printable(cell).split()) for cell in to_cells("", None, label)]
    return f"label-{fingerprint(cells)[:8]}"


def parse_run(name: str) -> RunKey:
    """Parse a run's id, with the `@` and fingerprint that exports may add."""
    match = _WITH_FINGERPRINT.fullmatch(name)
    return (match[1], match[2]) if match else (name, None)


def parse_steps(text: str) -> tuple[int, ...]:
    """Parse step numbers such as `7 9`. Raises ValueError."""
    if re.fullmatch(r"\d{1,3},\d{3}", text):
        raise ValueError(f"steps {text} could be one number or two. Part steps with spaces, and use no commas.")
    parts = re.sub(r"[,;]", " ", re.sub(r"[.,]0+$", "", text)).split()
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,8}", part) for part in parts):
        raise ValueError(f"steps is {one_line(text, 40)}. Write step numbers from 1, root cause first, as in 7 9.")
    return tuple(dict.fromkeys(map(int, parts)))


def parse_category(text: str) -> Category | None:
    """Parse a category, whatever its case and spacing. A blank gives None. Raises ValueError."""
    for category in CATEGORIES:
        if category == _word(text):
            return category
    if text:
        raise ValueError(f"unknown category {one_line(text, 40)}. {did_you_mean(_word(text), CATEGORIES)}")
    return None


def _read_csv(path: Path) -> dict[Label, str]:
    rows = read_table(path, lambda cells: {"run", "label"} <= set(_columns(cells)))
    header_line, header = next(rows, (0, []))
    columns = _columns(header)
    if not columns:
        raise InputError(f"{path}: no header row names the columns run and label. Add them, and save it as CSV.")
    if repeated := [name for name in COLUMNS if columns.count(name) > 1]:
        raise InputError(f"{path}:{header_line}: two columns give the {repeated[0]}. Remove or rename one.")
    labels: dict[tuple[str, str | None], Label] = {}
    tags: dict[Label, str] = {}
    for line, cells in rows:
        row = dict(zip(columns, cells, strict=False))
        try:
            label = None if cells == header else _label(row)
            if label and labels.setdefault((label.trajectory_id, label.run), label) != label:
                raise ValueError(f"run {label.trajectory_id} has a different label further up. Keep one.")
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}") from None
        if label:
            tags[label] = row.get(EXPORTED_AS, "")
    return tags


def _label(row: Mapping[str, str]) -> Label | None:
    name, word, steps, category, note = (row.get(column, "") for column in COLUMNS)
    if not (word or steps or category):
        return None
    failed = _FAILED.get(word.lower())
    if failed is None:
        raise ValueError(f"the label is {one_line(word, 40) or 'blank'}. Write fail or pass.")
    if not failed and (steps or category):
        raise ValueError("the label is pass, yet a step or category is blamed. Clear them, or write fail.")
    if not name:
        raise ValueError("the run is blank. Give its id.")
    if _ROUNDED.fullmatch(name):
        raise ValueError(f"a spreadsheet has rounded the run's id to {name}. Format the column as text and retype it.")
    trajectory_id, run = parse_run(name)
    return Label(trajectory_id, failed, parse_steps(steps), parse_category(category), note, run)


def _columns(cells: list[str]) -> list[str]:
    return [_ALIASES.get(word, word) for word in map(_word, cells)]


def _word(text: str) -> str:
    return "_".join(text.lower().replace("-", " ").split())
