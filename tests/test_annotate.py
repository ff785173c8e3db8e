import time
from dataclasses import replace

import pytest

from otel_trajeval.annotate import annotate, carries_verdict, is_marker, markers, stamp_late, with_revision
from otel_trajeval.model import CATEGORIES, FailureStep, JudgeRun, Origin, Span, SpanEvent, Unchecked, Verdict
from otel_trajeval.otlp import marker_to_readable
from tests.support.backend import Backend
from tests.support.pulling import diagnosed, recorded_run
from tests.support.receiver import encoded
from tests.support.runs import llm, run, tool

EARLIER, LATER = "a" * 32, "b" * 32
SPANS = [
    Span(EARLIER, "1" * 16, None, "refund", 10, 20, {"gen_ai.response.id": "msg_1"}, (SpanEvent("own"),)),
    Span(LATER, "2" * 16, "3" * 16, "chat", 110, 120),
    Span(LATER, "3" * 16, None, "agent", 100, 200),
]
RUN = run(
    tool("issue_refund", span_id="1" * 16, trace_id=EARLIER),
    llm("Done.", span_id="2" * 16, trace_id=LATER),
    trace_id=LATER,
    root_span_id="3" * 16,
    service="shop",
)
WRONG = FailureStep(1, "invented_information", "395 has no source.", "395", "judge")
FAIL = Verdict(
    RUN.id, "fail", "The judge blamed a step.", failure_steps=(WRONG,), scores={"goal": 0.2, "recovery": None}
)


def test_each_marker_lies_within_its_step_in_the_trace_of_that_step():
    summary, blame = markers(RUN, FAIL, SPANS)
    assert (summary.trace_id, summary.parent_id, summary.start_ns, summary.end_ns) == (LATER, "3" * 16, 100, 200)
    assert (blame.trace_id, blame.parent_id, blame.start_ns, blame.end_ns) == (EARLIER, "1" * 16, 10, 20)
    assert blame.attributes["trajeval.agent.service"] == "shop"
    assert [(event.time_ns, event.attributes["gen_ai.response.id"]) for event in blame.events] == [(20, "msg_1")]
    assert [name for name in summary.attributes if ".score." in name] == ["trajeval.score.goal"]
    assert carries_verdict(summary.attributes) and carries_verdict(blame.attributes)


@pytest.mark.parametrize("category", CATEGORIES)
def test_a_marker_reads_in_jaeger(category):
    verdict = replace(FAIL, failure_steps=(replace(WRONG, category=category),))
    for marker in markers(RUN, verdict, SPANS):
        assert len(marker.name) <= 20
        assert not [name for name in marker.attributes if name.startswith("gen_ai.")]


def test_the_chain_and_the_fix_are_in_the_trace():
    said = {"confidence": "low", "severity": "high", "fix": "Look the amount up."}
    summary, blame = markers(RUN, replace(FAIL, failure_steps=(replace(WRONG, role="root_cause"),), **said), SPANS)
    assert {name: summary.attributes[f"trajeval.{name}"] for name in said} == said
    assert blame.attributes["trajeval.failure.role"] == "root_cause"


def test_a_retry_repeats_the_same_ids_and_another_finding_does_not():
    def ids(verdict):
        return [marker.span_id for marker in markers(RUN, verdict, SPANS)]

    assert ids(replace(FAIL, judge=JudgeRun(cost_usd=0.06))) == ids(replace(FAIL, judge=JudgeRun(cached=True)))
    assert len(set(ids(replace(FAIL, failure_steps=(WRONG, WRONG))))) == 3


def test_no_value_passes_2048_bytes_or_holds_an_escape():
    text = "\x1b[2J\ud800" + "退款" * 5000
    verdict = replace(FAIL, root_cause=text, failure_steps=(replace(WRONG, explanation=text, evidence=text),))
    for marker in markers(RUN, verdict, SPANS):
        values = [marker.status_message, *marker.attributes.values(), *marker.events[0].attributes.values()]
        assert 2000 < max(len(str(value).encode()) for value in values) <= 2048
        assert "\x1b" not in "".join(map(str, values))


def test_a_failed_judge_is_told_and_is_no_error_of_the_run():
    [summary] = markers(RUN, Verdict(RUN.id, "not_evaluated", judge=JudgeRun(status="timeout")), SPANS)
    assert (summary.status, summary.events[0].attributes["error.type"]) == ("unset", "timeout")


def test_a_marker_is_filed_as_its_parent_is():
    resource = {"service.name": "shop", "openinference.project.name": "returns", "acme.tenant": "north"}
    origin = Origin({**resource, "trajeval.assembled": True, "process.command_args": ["--key", "k"]})
    spans = [replace(span, origin=origin, attributes={"langfuse.environment": "production"}) for span in SPANS]
    summary, blame = markers(RUN, FAIL, spans)
    for marker in (summary, blame):
        assert marker.origin.resource == dict(marker_to_readable(marker).resource.attributes) == resource
        assert marker.attributes["langfuse.environment"] == "production"


def test_a_failure_has_the_error_status_with_its_reason():
    summary, blame = markers(RUN, FAIL, SPANS)
    assert (summary.status, summary.status_message) == ("error", FAIL.root_cause or FAIL.reason)
    assert (blame.status, blame.status_message) == ("error", FAIL.failure_steps[0].explanation)
    assert marker_to_readable(blame).kind.name == "INTERNAL"


def test_markers_old_and_new_are_told_from_annotated_spans():
    old = Span(LATER, "4" * 16, origin=Origin({"service.name": "trajeval"}))
    assert all(map(is_marker, [old, *markers(RUN, FAIL, SPANS)]))
    assert not any(map(is_marker, annotate(RUN, FAIL, SPANS)))


def test_each_revision_has_markers_of_its_own():
    both = [*markers(RUN, FAIL, SPANS), *markers(RUN, replace(FAIL, revision=2), SPANS)]
    assert [marker.attributes["trajeval.revision"] for marker in both] == [1, 1, 2, 2]
    assert len({marker.span_id for marker in both}) == 4


def test_the_summary_names_each_unchecked_rule_once_in_both_deliveries():
    unchecked = tuple(Unchecked(rule, "The result is missing.") for rule in ("within", "approval", "within"))
    verdict = Verdict(RUN.id, "not_evaluated", unchecked=unchecked, revision=3)
    for summary in (next(markers(RUN, verdict, SPANS)), annotate(RUN, verdict, SPANS)[-1]):
        assert summary.attributes["trajeval.unchecked"] == "within, approval"
        assert summary.attributes["trajeval.revision"] == 3


def test_annotating_adds_to_the_originals_and_the_root_cause_keeps_the_attributes():
    verdict = replace(FAIL, failure_steps=(WRONG, replace(WRONG, category="plan_adherence")))
    blamed, untouched, root = annotate(RUN, verdict, SPANS)
    assert untouched is SPANS[1]
    assert root.attributes["trajeval.outcome"] == "fail"
    assert blamed.attributes["trajeval.failure.category"] == "invented_information"
    assert [event.name for event in blamed.events] == ["own", *["gen_ai.evaluation.result"] * 2]
    assert replace(blamed, attributes=SPANS[0].attributes, events=SPANS[0].events) == SPANS[0]


def test_a_run_without_its_root_is_summed_up_under_a_span_that_exists():
    assert next(markers(RUN, FAIL, SPANS[:2])).parent_id == "2" * 16
    assert list(markers(RUN, FAIL, [])) == []


def markers_after(seconds):
    end = time.time_ns() - seconds * 10**9
    return list(markers(RUN, FAIL, [replace(span, start_ns=end - 100, end_ns=end) for span in SPANS]))


@pytest.mark.parametrize(("seconds", "beside_trace"), [(120, True), (120, False), (30 * 86400, False)])
def test_a_late_summary_alone_gets_the_present_time_and_keeps_its_id(seconds, beside_trace):
    made, before = markers_after(seconds), time.time_ns()
    summary, blame = stamp_late(made, beside_trace=beside_trace)
    assert before <= summary.start_ns == summary.end_ns == summary.events[0].time_ns <= time.time_ns()
    assert (summary.span_id, summary.attributes, blame) == (made[0].span_id, made[0].attributes, made[1])


@pytest.mark.parametrize(("seconds", "beside_trace"), [(5, False), (30 * 86400, True)])
def test_a_prompt_verdict_and_a_replayed_trace_keep_their_times(seconds, beside_trace):
    made = markers_after(seconds)
    assert stamp_late(made, beside_trace=beside_trace) == made


def test_a_marker_that_is_renumbered_is_the_marker_of_that_revision():
    renumbered = [with_revision(marker, RUN.id, 3) for marker in markers(RUN, FAIL, SPANS)]
    assert renumbered == list(markers(RUN, replace(FAIL, revision=3), SPANS))


@pytest.mark.parametrize(("emit", "is_stamped"), [("verdicts", True), ("all", False)])
def test_an_exported_verdict_is_of_the_present_unless_its_trace_goes_with_it(emit, is_stamped, tmp_path):
    (tmp_path / "old.pb").write_bytes(encoded(recorded_run(days_ago=3)))
    began = time.time_ns()
    with Backend() as backend:
        diagnosed(tmp_path / "old.pb", "--export", backend.http_url, "--emit", emit)
    assert [summary.start_ns >= began for summary in backend.verdicts] == [is_stamped]


def test_a_repeated_export_gives_a_late_summary_the_same_time(tmp_path):
    (tmp_path / "old.pb").write_bytes(encoded(recorded_run(days_ago=3)))
    with Backend() as backend:
        for _ in range(2):
            diagnosed(tmp_path / "old.pb", "--export", backend.http_url, "--emit", "verdicts")
    first, second = backend.verdicts
    assert first == second
