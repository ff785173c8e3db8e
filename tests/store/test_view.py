import shutil
import time

from otel_trajeval.settings import Settings
from otel_trajeval.store import StoreView
from otel_trajeval.store.verdicts import FILE
from tests.support.verdicts import make_store, passed, purge


def names(entries):
    return [entry.verdict.trajectory_id for entry in entries]


def test_a_view_follows_writes_and_purges_and_decodes_each_verdict_once(tmp_path):
    store = tmp_path / "store"
    view = StoreView(store, Settings())
    assert view.read() == []

    make_store(store, passed("first"), passed("second"))
    before = view.read()
    make_store(store, passed("third"))
    purge(store, trace_ids=["first"])
    after = view.read()

    assert names(after) == ["second", "third"]
    assert after[0] is before[1]


def test_a_store_that_was_made_anew_is_not_taken_for_the_old_one(tmp_path):
    view = StoreView(make_store(tmp_path / "store", passed("old")), Settings())
    view.read()
    shutil.rmtree(tmp_path / "store")
    make_store(tmp_path / "store", passed("new"))

    assert names(view.read()) == ["new"]


def test_a_store_whose_writer_has_not_yet_made_its_tables_is_empty(tmp_path):
    (tmp_path / FILE).touch()

    assert StoreView(tmp_path, Settings()).read() == []


def test_a_view_is_stale_only_after_a_write(tmp_path, monkeypatch):
    view = StoreView(make_store(tmp_path, passed()), Settings())
    later = time.time_ns() + 5 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    view.read()
    assert not view.is_stale()

    make_store(tmp_path, passed())

    assert view.is_stale()
