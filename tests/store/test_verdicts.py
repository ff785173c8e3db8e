import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.model import Evaluation, ToolDefinition
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, Store, read_labels, save_labels, stored_runs, verdicts
from otel_trajeval.store.sqlite import DAY_NS
from otel_trajeval.store.verdicts import FILE
from tests.support.runs import refund_run
from tests.support.verdicts import bytes_in, failed, make_store, passed, purge, read_runs, stored_trajectories


def sql(store, statement, *values):
    with closing(sqlite3.connect(store / FILE, isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def age(store, name, days):
    sql(store, "UPDATE verdicts SET stored_ns = stored_ns - ? WHERE trajectory_id = ?", days * DAY_NS, name)


def label_of(verdict, note=""):
    return Label(verdict.trajectory_id, True, note=note, run=verdict.fingerprints["run"])


def test_a_verdict_and_its_run_come_back_whole(tmp_path):
    trajectory = refund_run(system="Be careful.", tools=(ToolDefinition("issue_refund", parameters={"a": 2**70}),))
    verdict = failed("run-1")
    make_store(tmp_path, Evaluation(trajectory, verdict))

    assert list(stored_trajectories(tmp_path, Settings())) == [trajectory]
    with closing(Store(Settings(store=tmp_path))) as store:
        assert store.find("run-1", **verdict.fingerprints) == verdict
        assert store.find("run-1", **verdict.fingerprints | {"evaluation": "other"}) is None
        assert store.find("run-1", **verdict.fingerprints | {"run": "other"}) is None


def test_a_run_keeps_one_verdict_for_each_evaluation_and_its_evidence_once(tmp_path):
    make_store(tmp_path, passed("a"), failed("a"), passed("a", evaluation="second"), passed("b"))

    assert sql(tmp_path, "SELECT trajectory_id, evaluation FROM verdicts ORDER BY id") == [
        ("a", "first"),
        ("a", "second"),
        ("b", "first"),
    ]
    assert sql(tmp_path, "SELECT count(*) FROM evidence") == [(3,)]  # two runs and the setup that they share
    assert [run.id for run in stored_trajectories(tmp_path, Settings())] == ["a", "b"]


def test_a_verdict_that_is_brought_forward_comes_last_among_its_runs(tmp_path):
    first, second = failed("a"), passed("a", evaluation="second")
    with closing(Store(Settings(store=make_store(tmp_path, first, second)))) as store:
        store.bring_forward("a", **first.fingerprints)

    assert [found for _, found in stored_runs(tmp_path, Settings())] == [(second, first)]


def test_only_the_owner_can_read_a_store(tmp_path):
    with closing(Store(Settings(store=tmp_path / "store"))) as store:
        store.save(Evaluation(refund_run(), passed()))
        paths = [tmp_path / "store", *(tmp_path / "store").iterdir()]
        assert len(paths) == 4
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths)


def test_a_key_seals_quotes_notes_and_evidence(tmp_path):
    verdict, settings = failed("a", evidence="the quote"), Settings(encryption_key="right")
    make_store(tmp_path, verdict, encryption_key="right")
    save_labels(tmp_path, [label_of(verdict, "the note")], settings)

    zstd_frame = b"\x28\xb5\x2f\xfd"
    assert not any(text in bytes_in(tmp_path) for text in (b"the quote", b"the note", zstd_frame))
    assert read_runs(tmp_path, key="right")[0].verdict == verdict
    assert read_labels(tmp_path, settings)[0].note == "the note"


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_sealed_store_is_neither_read_nor_added_to_without_its_key(tmp_path, key):
    make_store(tmp_path, passed(), encryption_key="right")

    with pytest.raises(InputError, match="TRAJEVAL_ENCRYPTION_KEY"):
        read_runs(tmp_path, key=key)
    with pytest.raises(ConfigError, match="TRAJEVAL_ENCRYPTION_KEY"):
        Store(Settings(store=tmp_path, encryption_key=key))


def test_evidence_that_does_not_match_its_digest_is_refused(tmp_path):
    make_store(tmp_path, passed())
    sql(tmp_path, "UPDATE evidence SET content = (SELECT max(content) FROM evidence)")

    with pytest.raises(InputError, match="does not match its digest"):
        list(stored_trajectories(tmp_path, Settings()))


def test_an_expired_verdict_is_hidden_at_once_and_deleted_by_the_next_writer(tmp_path):
    make_store(tmp_path, failed("old", evidence="stale quote"), passed("ran long ago", start_ns=1))
    age(tmp_path, "old", 31)

    assert [run.verdict.trajectory_id for run in read_runs(tmp_path)] == ["ran long ago"]
    make_store(tmp_path)
    assert b"stale quote" not in bytes_in(tmp_path)


def test_the_verdicts_on_a_run_come_oldest_first(tmp_path):
    first, second, namesake = failed("a"), passed("a", evaluation="second"), passed("a", run="other")
    make_store(tmp_path, first, namesake, second, passed("b"))

    with closing(Store(Settings(store=tmp_path))) as store:
        assert store.verdicts_on("a") == [first, namesake, second]
        assert store.verdicts_on("a", run=first.fingerprints["run"]) == [first, second]
        age(tmp_path, "a", 31)
        assert store.verdicts_on("a") == []


def test_the_default_retention_never_shortens_a_chosen_one(tmp_path):
    make_store(tmp_path, passed("a"), retention_days=365)
    age(tmp_path, "a", 100)

    assert len(read_runs(make_store(tmp_path))) == 1
    assert read_runs(make_store(tmp_path, retention_days=30)) == []


def test_a_labelled_run_outlives_the_default_retention_until_it_is_purged(tmp_path):
    kept, namesake = failed("chat", run="one"), failed("chat", run="two")
    make_store(tmp_path, kept, namesake, passed("other"))
    save_labels(tmp_path, [label_of(kept)], Settings())
    age(tmp_path, "chat", 400)

    assert purge(tmp_path, trace_ids=["other"]) == 2
    assert [run.verdict for run in read_runs(make_store(tmp_path))] == [kept]
    assert len(list(stored_trajectories(tmp_path, Settings()))) == len(read_labels(tmp_path, Settings())) == 1

    assert purge(tmp_path, before_ns=time.time_ns()) == 1
    assert sql(tmp_path, "SELECT 1 FROM labels UNION SELECT 1 FROM evidence") == []


def test_a_label_keeps_the_later_revisions_of_its_run(tmp_path):
    first, second = passed("a", trace_id="a"), failed("a", trace_id="a", run="grown", revision=2)
    make_store(tmp_path, first, second)
    save_labels(tmp_path, [label_of(first)], Settings())
    age(tmp_path, "a", 31)

    assert [run.verdict for run in read_runs(make_store(tmp_path))] == [second]


@pytest.mark.parametrize("days", [7, 30])
def test_no_retention_deletes_a_label(tmp_path, days):
    make_store(tmp_path, failed("a"), passed("b"), retention_days=days)
    save_labels(tmp_path, [label_of(failed("a"))], Settings())
    age(tmp_path, "a", 31)
    age(tmp_path, "b", 31)

    assert [run.verdict for run in read_runs(make_store(tmp_path, retention_days=days))] == [failed("a")]
    assert read_labels(tmp_path, Settings()) == [label_of(failed("a"))]


def test_an_idle_writer_still_enforces_retention(tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "SWEEP_SECONDS", 0.01)
    make_store(tmp_path, passed("a"))
    with closing(Store(Settings(store=tmp_path))):
        age(tmp_path, "a", 31)
        deadline = time.monotonic() + 60
        while sql(tmp_path, "SELECT 1 FROM evidence") and time.monotonic() < deadline:
            time.sleep(0.02)
    assert sql(tmp_path, "SELECT 1 FROM evidence") == []


def test_purged_bytes_leave_the_file_and_its_log_while_a_writer_is_open(tmp_path):
    doomed = failed("doomed-run", evidence="doomed quote " * 500, trace_id="ab" * 16)
    with closing(Store(Settings(store=tmp_path))) as store:
        store.save(Evaluation(refund_run(id="doomed-run", trace_id="ab" * 16), doomed))
        save_labels(tmp_path, [label_of(doomed, "doomed note")], Settings())
        evidence = sql(tmp_path, "SELECT content FROM evidence JOIN verdicts ON digest = trajectory_digest")[0][0]
        for number in range(60):
            store.save(Evaluation(refund_run(id=f"kept-{number}"), passed(f"kept-{number}")))
        assert b"doomed" in bytes_in(tmp_path)
        assert evidence[-40:] in bytes_in(tmp_path)

        assert purge(tmp_path, trace_ids=["ab" * 16]) == 1

        assert not any(trace in bytes_in(tmp_path) for trace in (b"doomed", b"ab" * 16, evidence[-40:]))
        store.save(Evaluation(refund_run(), passed()))
    assert len(list(stored_trajectories(tmp_path, Settings()))) == 61


def test_a_conversation_is_purged_by_any_of_its_traces(tmp_path):
    trajectory = refund_run(trace_id="last")
    trajectory = replace(trajectory, steps=(replace(trajectory.steps[0], trace_id="first"), *trajectory.steps[1:]))
    make_store(tmp_path, Evaluation(trajectory, passed()), encryption_key="not needed to purge")

    assert purge(tmp_path, trace_ids=["first"]) == 1


def test_reading_sees_whole_runs_while_several_threads_write(tmp_path):
    with closing(Store(Settings(store=tmp_path))) as store, ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(store.save, Evaluation(refund_run(id=f"r{n}"), passed(f"r{n}"))) for n in range(80)]
        while not all(save.done() for save in saves):
            assert all(len(run.steps) == 8 for run in stored_trajectories(tmp_path, Settings()))
    assert len(read_runs(tmp_path)) == 80
