import pytest

from otel_trajeval.live import Arrival, Assembler, closed_traces
from otel_trajeval.settings import AssemblySettings


class Bench:
    """An assembler on a clock that the test moves. Each span's item is its id."""

    def __init__(self, *, settings=None, **options):
        self.now = 0
        self.assembler = Assembler(AssemblySettings(**settings or {}), clock=lambda: self.now, **options)

    def add(self, span_id, trace_id="t", **facts):
        return self.assembler.add(Arrival(trace_id, span_id, **{"is_agent": True} | facts), span_id)

    def root(self, trace_id="t", **facts):
        return self.add("root", trace_id, has_parent=False, **facts)

    def after(self, seconds):
        self.now += seconds
        return self.assembler.take_closed()


@pytest.mark.parametrize(
    ("facts", "wait", "reason"),
    [
        ({"has_parent": False}, 10, "root_ended"),
        ({"has_parent": False, "assembled": True}, 1, "root_ended"),
        ({"remote_parent": True}, 60, "root_ended"),
        ({}, 600, "idle"),
    ],
)
def test_a_trace_waits_as_long_as_its_root_calls_for(facts, wait, reason):
    bench = Bench()
    bench.add("step")
    bench.add("last", **facts)
    assert bench.after(wait - 0.5) == []
    [closed] = bench.after(0.5)
    assert (closed.items, closed.reason, closed.skip) == (["step", "last"], reason, None)


def test_a_sub_agent_waits_for_its_caller():
    bench = Bench()
    bench.add("sub-agent", remote_parent=True)
    assert bench.after(50) == []
    bench.add("step")
    assert bench.after(50) == []
    bench.root()
    [closed] = bench.after(10)
    assert len(closed.items) == 3


def test_a_trace_that_never_goes_quiet_closes_at_its_maximum_age():
    bench = Bench(settings={"max_age_seconds": 1000})
    for number in range(3):
        bench.add(str(number))
        assert bench.after(300) == []
    assert [closed.reason for closed in bench.after(100)] == ["max_age"]


def test_a_live_trace_closes_once_its_root_has_ended_and_nothing_is_running():
    bench = Bench(live=True)
    bench.assembler.start("t", local_root=True)
    bench.assembler.start("t")
    bench.root()
    assert bench.after(100) == []
    bench.add("straggler")
    assert [closed.reason for closed in bench.after(0)] == ["root_ended"]


def test_a_span_is_taken_once_and_a_late_one_closes_as_a_late_part():
    bench = Bench()
    assert [bench.root(), bench.root()] == ["held", "duplicate"]
    bench.after(10)
    assert [bench.root(), bench.add("late"), bench.add("late")] == ["duplicate", "held", "duplicate"]
    assert bench.assembler.add_log("t", "log", size=1) == "held"
    assert bench.after(9) == []
    [closed] = bench.after(1)
    assert (closed.items, closed.is_late, closed.skip) == (["late", "log"], True, None)


def test_an_agent_may_start_in_a_trace_that_closed_without_one():
    bench = Bench()
    bench.root(is_agent=False)
    assert [closed.skip for closed in bench.after(10)] == ["no_agent"]
    assert [bench.root(), bench.add("job")] == ["duplicate", "held"]
    assert [(closed.items, closed.skip) for closed in bench.after(600)] == [(["job"], None)]


def test_a_trace_that_carries_a_verdict_is_not_evaluated():
    bench = Bench()
    bench.root(has_verdict=True)
    assert [closed.skip for closed in bench.after(10)] == ["has_verdict"]


def test_the_record_of_closed_traces_is_bounded(monkeypatch):
    monkeypatch.setattr(closed_traces, "MAX_CLOSED_TRACES", 2)
    bench = Bench()
    for trace_id in "abc":
        bench.root(trace_id)
    bench.after(10)
    assert [bench.root(trace_id) for trace_id in "abc"] == ["held", "duplicate", "duplicate"]


def test_limits_close_the_oversized_the_heaviest_and_the_oldest():
    bench = Bench(max_bytes=100, settings={"max_trace_bytes": 70, "max_open_traces": 3})
    for trace_id, size in {"huge": 71, "old": 20, "heavy": 60, "new": 30, "newer": 1, "newest": 1}.items():
        bench.add("step", trace_id, size=size)
    closed = [(*closed.trace_ids, closed.reason) for closed in bench.after(0)]
    assert closed == [("huge", "too_large"), ("heavy", "memory"), ("old", "memory")]
    assert (bench.assembler.held_bytes, bench.assembler.open_traces) == (32, 3)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "skip"),
    [
        ({"start_ns": 0, "end_ns": 9 * 10**9}, "copy"),
        ({"start_ns": 0, "end_ns": 9 * 10**9, "has_parent": False}, "copy"),
        ({"start_ns": 0, "end_ns": 10**9}, None),
    ],
)
def test_a_lone_call_is_a_copy_only_of_the_same_call_at_the_same_time(order, other, skip):
    bench = Bench()
    lone = {"start_ns": 2 * 10**9, "end_ns": 3 * 10**9, "has_parent": False}
    for trace_id, facts in [("lone", lone), ("other", other)][::order]:
        bench.add("call", trace_id, call_keys=["msg_1"], **facts)
    assert {closed.trace_ids[0]: closed.skip for closed in bench.after(600)} == {"lone": skip, "other": None}


def test_a_conversation_closes_as_one_run_once_it_is_quiet():
    bench = Bench(by_conversation=True)
    for trace_id in "ab":
        bench.add(f"step-{trace_id}", trace_id)
        bench.root(trace_id, conversation_id="c")
        assert bench.after(500) == []
    bench.assembler.close_whole()
    assert bench.after(0) == []
    [closed] = bench.after(100)
    assert (closed.trace_ids, len(closed.items), closed.reason) == (("a", "b"), 4, "root_ended")
    bench.add("late", "b", conversation_id="c")
    assert [(closed.trace_ids, closed.is_late) for closed in bench.after(10)] == [(("b",), True)]


def test_every_trace_closes_once_among_thousands():
    bench = Bench()
    bench.add("step", "endless")
    closed = []
    for number in range(5000):
        bench.add("step", str(number))
        bench.root(str(number))
        closed += bench.after(0.1)
    closed += bench.after(100)
    assert sorted(each.trace_ids[0] for each in closed) == sorted(["endless", *map(str, range(5000))])


def test_a_root_that_is_known_to_be_open_is_waited_for():
    bench = Bench(live=True)
    bench.assembler.start("t", local_root=True)
    bench.assembler.start("t")
    bench.add("step")
    assert bench.after(3000) == []
    assert [closed.reason for closed in bench.after(600)] == ["still_running"]
    bench.assembler.start("t")
    bench.add("next")
    assert bench.after(3000) == []
    bench.root()
    assert [(closed.items, closed.reason) for closed in bench.after(0)] == [(["next", "root"], "root_ended")]


@pytest.mark.parametrize("limit", [{"settings": {"max_open_traces": 5}}, {"max_bytes": 100}])
def test_traces_without_an_agent_are_evicted_first(limit):
    bench = Bench(**limit)
    bench.add("step", size=50)
    for number in range(100):
        bench.add("query", str(number), is_agent=False, size=10)
    assert {closed.skip for closed in bench.after(0)} == {"no_agent"}
    assert [closed.trace_ids for closed in bench.after(10_000) if not closed.skip] == [("t",)]


def test_traces_without_an_agent_do_not_push_out_the_record_of_an_agent(monkeypatch):
    monkeypatch.setattr(closed_traces, "MAX_CLOSED_TRACES", 4)
    bench = Bench()
    bench.root()
    for number in range(100):
        bench.root(str(number), is_agent=False)
        bench.after(10)
    bench.add("late")
    assert [closed.is_late for closed in bench.after(10)] == [True]


def test_a_trace_that_is_evaluated_elsewhere_is_not_held():
    bench = Bench()
    bench.assembler.remember("t")
    assert [bench.add("step"), bench.add("step"), bench.after(10_000)] == ["late", "duplicate", []]


def test_what_follows_a_dropped_span_is_marked_as_incomplete():
    bench = Bench()
    bench.add("step")
    bench.assembler.lose_span("t")
    bench.root()
    assert [(closed.items, closed.reason) for closed in bench.after(10)] == [(["step"], "memory"), (["root"], "memory")]
