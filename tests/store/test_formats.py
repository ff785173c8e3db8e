"""Files that a release wrote. They are never made again: every later release must read them whole."""

import json
import shutil

import pytest

from otel_trajeval.settings import Settings
from otel_trajeval.store.labels import read_labels
from otel_trajeval.text.jsontext import dumps
from tests.support.command import json_lines
from tests.support.paths import FIXTURES
from tests.support.verdicts import make_store, passed, read_runs, stored_trajectories

FORMATS = FIXTURES / "formats"


def holds(value, written):
    """Whether a value has everything that was written. A later release may add fields."""
    if isinstance(written, dict):
        return all(key in value and holds(value[key], item) for key, item in written.items())
    if isinstance(written, list):
        return len(value) == len(written) and all(map(holds, value, written))
    return value == written


def matches(values, sample):
    return holds(json.loads(dumps(list(values))), json_lines((FORMATS / sample).read_text(encoding="utf-8")))


@pytest.mark.parametrize(("name", "key"), [("store-1", None), ("store-1-encrypted", "sample key")])
def test_a_store_of_format_1_opens_whole_and_takes_more(tmp_path, name, key):
    store, settings = shutil.copytree(FORMATS / name, tmp_path / name), Settings(encryption_key=key)

    assert matches((run.verdict for run in read_runs(store, key=key)), "verdicts-1.jsonl")
    assert matches(stored_trajectories(store, settings), "trajectories-1.jsonl")
    assert read_labels(store, settings) == read_labels(FORMATS / "labels-1.csv", settings)
    assert len(read_runs(make_store(store, passed(), encryption_key=key), key=key)) == 3


def test_verdict_lines_of_format_1_are_read_whole():
    assert matches((run.verdict for run in read_runs(FORMATS / "verdicts-1.jsonl")), "verdicts-1.jsonl")


def test_labels_of_format_1_are_read_whole():
    blamed, fine = read_labels(FORMATS / "labels-1.csv", Settings())

    assert (blamed.step_ids, blamed.category, blamed.note) == ((7,), "invented_information", "=ten times the total")
    assert (fine.trajectory_id, fine.failed, fine.note) == ("007", False, "Très bien")
