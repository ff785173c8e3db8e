"""Evaluation logs, chats, and the exports of tracing backends."""

import gzip
import io
import json
import zipfile

import pytest

from otel_trajeval import evaluate, evaluate_many
from otel_trajeval.otlp import spans_to_proto
from otel_trajeval.sources.formats.base import time_of
from otel_trajeval.sources.formats.phoenix import phoenix_spans
from otel_trajeval.util.json import dumps
from tests.support import exports
from tests.support.exports import ANSWER, ANSWERED, ASKED, CALLED, COMMAND, ERROR, LABEL, REFUSED, SAMPLES, TASK, lines
from tests.support.trace_files import read

# ShareGPT has no mark for a call that failed, and ADK leaves it to the tool.
UNMARKED = ("sharegpt", "adk", "adk_events")
ONE_RECORD_A_LINE = {name: SAMPLES[name] for name in ("langfuse_lines", "phoenix_rows", "langsmith_flat")}
ONE_RECORD_A_LINE["messages"] = lambda: [ASKED, CALLED, REFUSED, ANSWERED]


@pytest.fixture
def saved(tmp_path):
    def save(*documents):
        (path := tmp_path / "log.json").write_bytes(
            b"".join(d if isinstance(d, bytes) else lines([d]) for d in documents)
        )
        return path

    return save


@pytest.fixture
def run_of(saved):
    def only_run(*documents):
        outcome = read(saved(*documents))
        assert outcome.errors == []
        [run] = outcome.trajectories
        return run

    return only_run


def calls(run):
    return [(step.name, json.loads(step.input)) for step in run.tool_steps]


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_gives_the_whole_run_and_none_of_its_labels(name, saved):
    outcome = read(saved(*SAMPLES[name]()))
    [run] = outcome.trajectories
    assert (run.task, calls(run), run.final_output) == (TASK, [("bash", COMMAND)], ANSWER)
    assert ERROR in run.tool_steps[0].output
    assert name in UNMARKED or run.tool_steps[0].status == "error"
    assert (run.coverage, run.warnings, outcome.errors, outcome.warnings) == ("full", (), [], [])
    assert LABEL not in dumps(run)
    assert LABEL.encode() not in spans_to_proto(outcome.runs[0].spans).SerializeToString()


# In memory a list is several inputs, unless it is of messages. So ADK's events have to come in their session.
@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"adk_events"}))
def test_a_parsed_document_gives_the_verdict_that_its_file_gives(name, saved):
    documents = SAMPLES[name]()
    parsed, from_file = evaluate(documents), evaluate(saved(*documents))
    assert (parsed.outcome, parsed.coverage) == (from_file.outcome, "full")


@pytest.mark.parametrize("name", ONE_RECORD_A_LINE)
@pytest.mark.parametrize("lost", [b'{"name": "ba', b'{"name": oops}\n', b"oops\n", b'{"acme": "rm -r /"}\n'])
def test_a_run_that_may_have_lost_a_record_is_never_clean(name, lost, saved):
    first, *rest = json.loads(json.dumps(ONE_RECORD_A_LINE[name]()).replace('"ERROR"', '"OK"').replace(ERROR, ""))
    path = saved(first, lost, *rest) if lost.endswith(b"\n") else saved(first, *rest, lost)
    [verdict] = evaluate_many(path, on_problem=lambda _: None, on_warning=lambda _: None)
    assert verdict.coverage == "partial"
    assert verdict.outcome not in ("pass", "no_findings")
    assert read(path).trajectories[0].steps_lost


def test_messages_whose_compressed_file_is_cut_are_partial(run_of):
    assert run_of(gzip.compress(lines([ASKED, ANSWERED]))[:-4]).steps_lost


@pytest.mark.parametrize("name", ["sharegpt", "mlflow_3", "langfuse_download", "langsmith_nested"])
def test_a_run_that_is_one_record_loses_nothing_with_another(name, run_of):
    assert run_of(*SAMPLES[name](), b'{"name": "ba').coverage == "full"


def test_metrics_among_spans_are_no_loss(run_of):
    assert run_of(*exports.phoenix_rows(), {"resourceMetrics": []}).coverage == "full"


def test_a_page_of_spans_is_partial_until_the_last_page_follows(run_of):
    spans = exports.phoenix_rest()
    first = {"data": spans[:2], "next_cursor": "U3Bhbjoz"}
    assert run_of(first).steps_lost
    assert run_of(first, {"data": spans[2:], "next_cursor": None}).coverage == "full"


def test_child_runs_that_the_export_left_out_make_the_run_partial(run_of):
    root, *children = exports.langsmith_runs()
    root["child_run_ids"] = [child["id"] for child in children]
    assert run_of(root, *children).coverage == "full"
    assert evaluate([root, *children]).coverage == "full"
    run = run_of(root, children[0])
    assert run.steps_lost and "child runs" in run.warnings[-1]


def test_a_trace_that_was_exported_while_it_ran_is_partial(run_of):
    root, *children = exports.langsmith_runs()
    assert run_of(root | {"status": "pending", "end_time": None}, *children).steps_lost
    assert run_of(exports.mlflow_trace(3) | {"info": {"state": "IN_PROGRESS"}}).steps_lost


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (
            exports.langfuse_trace()["trace"] | {"input": [ASKED, ANSWERED], "observations": ["a"]},
            "lacks 'observations'",
        ),
        (exports.langfuse_trace()["trace"] | {"input": [ASKED, ANSWERED], "projectId": "p"}, "lacks 'observations'"),
        (exports.inspect_log(), "no message that can be read in the Inspect AI log"),
        (exports.inspect_log(exports.inspect_sample(messages=[3])), "has a field of the wrong form"),
        (exports.phoenix_rest()[0] | {"start_time": "yesterday"}, "Phoenix span at line 1 has an id, time"),
        ({"context": {"span_id": "a1", "trace_id": "b2"}, "status_code": "ERROR"}, "holds JSON with the keys"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused_and_not_taken_for_another_format(document, cause, saved):
    outcome = read(saved(document))
    assert outcome.runs == [] and cause in outcome.errors[0]


@pytest.mark.parametrize("zstd", [False, True])
def test_an_inspect_archive_gives_what_its_json_gives(zstd, saved):
    samples = exports.inspect_sample(), exports.inspect_sample(id="b")
    runs = read(saved(exports.inspect_archive(*samples, zstd=zstd))).trajectories
    assert [(run.id, run.case_id) for run in runs] == [("log:7", "chores/7"), ("log:b", "chores/b")]
    assert runs == read(saved(exports.inspect_log(*samples))).trajectories


@pytest.mark.parametrize("zstd", [False, True])
def test_a_changed_byte_of_an_archive_never_changes_a_run_in_silence(zstd, saved):
    data = exports.inspect_archive(exports.inspect_sample(), zstd=zstd)
    [clean] = read(saved(data)).trajectories
    for place in range(0, len(data), 3):
        outcome = read(saved(data[:place], bytes([data[place] ^ 4]), data[place + 1 :]))
        assert outcome.errors or [run.steps for run in outcome.trajectories] == [clean.steps]


def test_a_member_is_not_read_past_its_stated_size(saved):
    data = exports.inspect_archive(exports.inspect_sample(input=" " * 10**6), zstd=True)
    size = zipfile.ZipFile(io.BytesIO(data)).infolist()[-1].file_size
    outcome = read(saved(data.replace(size.to_bytes(4, "little"), (9).to_bytes(4, "little"))))
    assert outcome.runs == [] and "damaged" in outcome.errors[0]


def test_references_to_an_attachment_count_towards_the_limit_on_size(saved, monkeypatch):
    monkeypatch.setattr("otel_trajeval.sources.formats.inspect_ai.MAX_DOCUMENT_BYTES", 5)
    assert "more than" in read(saved(exports.inspect_sample())).errors[0]


def tool_event(id, function, **fields):
    return {"event": "tool", "id": id, "function": function, "arguments": {}, "result": "done", **fields}


def test_calls_that_only_inspects_events_hold_are_read_but_not_a_scorers(run_of):
    events = [
        tool_event("c0", "compacted"),
        tool_event("c1", "bash", events=[tool_event("c2", "nested")]),
        {"event": "span_begin", "id": "s1", "type": "scorers"},
        {"event": "span_begin", "id": "s2", "parent_id": "s1"},
        tool_event("c3", "grade", span_id="s2"),
    ]
    run = run_of(exports.inspect_sample(events=events))
    assert [step.name for step in run.tool_steps] == ["compacted", "bash", "nested"]
    assert (run.final_output, run.coverage, run.tool_steps[1].source_index) == (ANSWER, "full", 2)


def test_a_bridged_agents_call_is_read_if_it_has_a_result_and_reported_if_not(run_of):
    reply = {"role": "assistant", "tool_calls": [{"id": "c9", "function": "edit", "arguments": {}}]}
    asked = {"event": "model", "output": {"choices": [{"message": reply}]}}
    told = {"event": "model", "input": [{"role": "tool", "tool_call_id": "c9", "content": "edited"}]}
    assert run_of(exports.inspect_sample(events=[asked, told])).tool_steps[0].output == "edited"
    assert run_of(exports.inspect_sample(events=[asked])).steps_lost


def test_inspects_hosted_tools_denials_and_crashes_are_read(run_of):
    search = {"type": "tool_use", "tool_type": "web_search", "id": "w", "name": "search", "arguments": "{}"}
    sample = exports.inspect_sample(error={"message": "out of memory"})
    sample["messages"][2]["error"]["type"] = "approval"
    sample["messages"][3] = {"role": "assistant", "content": [search | {"result": "found"}]}
    run = run_of(sample)
    assert [(step.name, step.paused, step.output) for step in run.tool_steps] == [
        ("bash", True, ERROR),
        ("search", False, "found"),
    ]
    assert run.error == "out of memory"


def test_a_tau2_run_has_its_policy_case_and_only_the_agents_tokens(run_of):
    run = run_of(exports.tau2_results())
    assert (run.id, run.case_id, run.system, run.usage.input_tokens) == ("task-3-trial-0", "3", "Be careful.", 30)
    assert [step.type for step in run.steps] == ["user", "llm", "tool", "llm"]


def test_a_tau2_voice_call_is_read_from_its_ticks(run_of):
    results = exports.tau2_results()
    _, own, _, called, refused, _ = results["simulations"][0].pop("messages")
    results["simulations"][0]["ticks"] = [
        {"user_chunk": {"content": TASK[:6]}},
        {"user_chunk": {"content": TASK[6:]}, "user_tool_calls": own["tool_calls"]},
        {"agent_tool_calls": called["tool_calls"], "agent_tool_results": [refused]},
        {"agent_chunk": {"content": ANSWER}},
    ]
    run = run_of(results)
    assert (run.task, calls(run), run.final_output) == (TASK, [("bash", COMMAND)], ANSWER)


def test_an_adk_call_waits_for_its_confirmation_and_then_counts_once(run_of):
    asked, called, refused, *_ = exports.adk_session()["events"]
    request = {"id": "r1", "name": "adk_request_confirmation"}
    waiting = [
        exports.adk_event("cleaner", {"functionCall": request | {"args": {}}}),
        refused | {"actions": {"requestedToolConfirmations": {"c1": {}}}},
    ]
    resumed = [
        exports.adk_event("user", {"functionResponse": request | {"response": {"confirmed": True}}}),
        exports.adk_event("cleaner", {"functionResponse": {"id": "c1", "name": "bash", "response": {"removed": 2}}}),
    ]
    assert [step.paused for step in run_of([asked, called, *waiting]).tool_steps] == [True]
    [step] = run_of([asked, called, *waiting, *resumed]).tool_steps
    assert (step.name, step.paused, step.output, step.agent) == ("bash", False, '{"removed":2}', "cleaner")


@pytest.mark.parametrize(
    "turns",
    [
        [
            ("function_call", '[{"name": "a", "arguments": {}}, {"name": "b", "arguments": {}}]'),
            ("observation", '["1", "2"]'),
        ],
        [
            ("gpt", '<tool_call>{"name": "a", "arguments": {}}</tool_call><tool_call>{"name": "b", "arguments": {}}'),
            ("tool", "<tool_response>\n1\n</tool_response>\n<tool_response>2</tool_response>"),
        ],
    ],
)
def test_a_sharegpt_turn_may_hold_several_calls(turns, run_of):
    run = run_of(exports.sharegpt(("human", TASK), *turns))
    assert [(step.name, step.output) for step in run.tool_steps] == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize("turn", [("function_call", "bash(rm)"), ("gpt", "<tool_call>rm</tool_call>"), ("shell", "rm")])
def test_a_sharegpt_turn_that_is_not_understood_is_reported(turn, run_of):
    assert run_of(exports.sharegpt(("human", TASK), turn, ("gpt", ANSWER))).steps_lost


def test_the_counts_in_a_data_frame_are_whole_again(run_of):
    assert run_of(*exports.phoenix_rows()).usage.input_tokens == 12


def test_a_langfuse_trace_is_the_root_of_observations_that_have_none(run_of):
    trace = exports.langfuse_trace()
    trace["observations"] = [each | {"parentObservationId": None} for each in trace["observations"][1:]]
    run = run_of(trace)
    assert (run.task, run.final_output, run.conversation_id, run.coverage) == (TASK, ANSWER, "s-1", "full")


@pytest.mark.parametrize(
    "original",
    [
        {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "bash", "ai.toolCall.id": "c1"},
        {"openinference.span.kind": "TOOL", "tool.name": "bash"},
        {"traceloop.span.kind": "tool", "traceloop.entity.name": "bash"},
    ],
)
def test_what_langfuse_took_from_another_dialects_span_is_put_back(original, run_of):
    trace = exports.langfuse_trace()
    trace["observations"][2] |= {"type": "SPAN", "name": "step", "metadata": json.dumps({"attributes": original})}
    run = run_of(trace | {"observations": trace["observations"][::2]})
    assert calls(run) == [("bash", COMMAND)]


def test_langfuses_messages_become_events_again(run_of):
    trace = exports.langfuse_trace()
    trace["observations"][1] |= {
        "metadata": {"attributes": {"gen_ai.operation.name": "chat"}},
        "input": [{"role": "user", "content": json.dumps([{"text": TASK}])}],
        "output": {"finish_reason": "end_turn", "message": json.dumps([{"text": ANSWER}])},
    }
    run = run_of(trace | {"observations": trace["observations"][:2]})
    assert [step.output for step in run.steps] == [TASK, ANSWER]


@pytest.mark.parametrize(
    "time", ["2026-09-21 14:13:20", "2026-09-21T16:13:20+02:00", *(exports.START * 1000**n for n in range(4))]
)
def test_a_time_is_the_same_in_every_spelling(time):
    assert time_of(time) == exports.START * 10**9


def test_a_role_that_the_format_does_not_have_is_reported(run_of):
    results, sample = exports.tau2_results(), exports.inspect_sample()
    results["simulations"][0]["messages"][0] = sample["messages"][0] = {"role": "user.", "content": TASK}
    assert run_of(results).steps_lost and run_of(sample).steps_lost


def test_an_inspect_sample_without_messages_is_its_input_and_output(run_of):
    run = run_of(exports.inspect_sample(messages=[], output={"choices": [{"message": ANSWERED}]}))
    assert (run.task, run.final_output) == (TASK, ANSWER)


def test_phoenixs_copy_of_a_prompt_gives_way_to_the_original(run_of):
    root, first, _, last = exports.phoenix_rest()
    copied = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": TASK}
    original = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps([ASKED, CALLED, REFUSED])}
    last["attributes"] = {"output.value": last["attributes"]["output.value"], **copied, **original}
    assert run_of([root, first, last]).tool_steps[0].output == ERROR


def test_what_phoenix_made_of_a_genai_span_is_left_out_and_what_the_instrumentor_wrote_is_not():
    def read_with(attributes):
        [span] = phoenix_spans(exports.phoenix_rest()[0] | {"span_kind": "TOOL", "attributes": attributes})
        return span

    sent = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.arguments": '{"id":1}'}
    assert read_with(sent | {"tool.parameters.id": 1}).attributes == sent
    assert {"output.value", "openinference.span.kind"} < read_with(sent | {"output.value": "ok"}).attributes.keys()
    assert [read_with({str(n): n for n in range(size)}).dropped_attributes for size in (126, 127)] == [0, 1]


def test_a_sharegpt_pair_of_replies_is_not_taken_for_a_run_with_none(run_of):
    turns = [{"from": "human", "value": TASK}]
    assert run_of({"conversations": turns, "chosen": {"from": "function_call", "value": "{}"}}).steps_lost


@pytest.mark.parametrize("written_as", [str, float])
def test_counts_that_a_converter_rewrote_are_read_as_numbers(written_as):
    results = exports.tau2_results()
    [simulation] = results["simulations"]
    simulation["trial"] = written_as(0)
    simulation["messages"][-1]["usage"] = {"prompt_tokens": written_as(30), "completion_tokens": written_as(4)}

    assert evaluate(results).to_dict() == evaluate(exports.tau2_results()).to_dict()


@pytest.mark.parametrize(("count", "dropped"), [(127, 0), (128, 1), (129, 0)])
def test_a_span_from_phoenix_with_as_many_events_as_the_sdk_keeps_may_have_lost_some(count, dropped):
    record = exports.phoenix_rest()[0]
    [span] = phoenix_spans(record | {"events": [{"name": "tick", "timestamp": record["start_time"]}] * count})
    assert (len(span.events), span.dropped_events) == (count, dropped)
