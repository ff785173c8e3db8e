"""Judge calls and characters sent for one run, beside strands-agents-evals. Both get the same spans, and a mock model.

The mock finds no failure, so their root-cause stage never runs, and their figures are a lower bound.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.isolation import show_isolated
from benchmarks.measure import Absent, Row
from benchmarks.serializer import MAGENTIC_ONE, NO_MAGENTIC_ONE
from benchmarks.workload import agent_trace
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.ingest import read_chat_log, read_spans
from otel_trajeval.model import Span, Trajectory
from otel_trajeval.settings import Settings
from tests.support.model_server import ModelServer, judgement
from tests.support.servers import Peer, bare_environment

STRANDS = Peer("strands-agents-evals", "1.7.0", ("strands-agents[openai]",))
_NOTHING_EXTERNAL = {"AWS_EC2_METADATA_DISABLED": "true", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}


def measure() -> Iterator[Row | Absent]:
    runs = {"a usual run": agent_trace()}
    if logs := list(MAGENTIC_ONE.glob("*.json")):
        longest = max(logs, key=lambda path: path.stat().st_size)
        [run] = read_chat_log(json.loads(longest.read_bytes()), id=longest.stem)
        runs["the longest Magentic-One run"] = spans_of(run, repeat_history=False)
        runs["the same with its history in every span"] = spans_of(run, repeat_history=True)
    else:
        yield Absent("Judge calls and characters, the longest Magentic-One run", NO_MAGENTIC_ONE)
        runs["a run of 200 steps"] = agent_trace(200)
    for (name, spans), theirs in zip(runs.items(), _their_requests(list(runs.values())), strict=True):
        ours = _our_requests(spans)
        yield Row(f"Judge calls, {name}", len(ours), len(theirs), "a run", str(STRANDS))
        yield Row(f"Characters sent, {name}", _characters(ours), _characters(theirs), "a run", str(STRANDS))


def spans_of(run: Trajectory, *, repeat_history: bool) -> list[Span]:
    """A team's log as a trace, with a model call for each message."""
    *calls, root = agent_trace(2 * len(run.steps))
    history, spans = [_message("user", run.task)], []
    for step, call in zip((step for step in run.steps if step.type != "user"), calls, strict=False):
        said = _message("assistant", step.output or step.input)
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps(history if repeat_history else history[:1]),
            "gen_ai.output.messages": json.dumps([said]),
        }
        spans.append(replace(call, name="chat", attributes=attributes))
        history.append(said)
    return [*spans, root]


def _message(role: str, text: str) -> dict[str, object]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def _our_requests(spans: Sequence[Span]) -> list[dict]:
    with ModelServer(judgement()) as model:
        settings = Settings(judge="openai:mock", judge_url=model.openai_url, judge_api_key="unused")
        [run] = read_spans(spans, [], settings)
        with RunEvaluator(settings) as evaluator:
            assert evaluator.evaluate(run).verdict.judge.status == "ok"
        return model.requests


def _their_requests(runs: Sequence[Sequence[Span]]) -> Iterator[list[dict]]:
    with ModelServer({"errors": []}) as model, tempfile.TemporaryDirectory() as home:
        command = [STRANDS.python, "-I", Path(__file__).with_name("strands_diagnosis.py"), model.openai_url]
        env = bare_environment(home, **_NOTHING_EXTERNAL)
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            for spans in runs:
                earlier = len(model.requests)
                print(json.dumps([_as_they_read(span) for span in spans]), file=peer.stdin, flush=True)
                assert int(peer.stdout.readline()) >= len(spans) - 1, "it did not read every step"
                yield model.requests[earlier:]


def _as_they_read(span: Span) -> dict[str, object]:
    start, end = (datetime.fromtimestamp(ns / 1e9, UTC).isoformat() for ns in (span.start_ns, span.end_ns))
    ids = {"trace_id": span.trace_id, "span_id": span.span_id, "parent_span_id": span.parent_id}
    return ids | {"name": span.name, "start_time": start, "end_time": end, "attributes": span.attributes}


def _characters(requests: Sequence[dict]) -> int:
    """All the text that a model is given: the messages, and the schema of the reply."""
    contents = [message["content"] for request in requests for message in request["messages"]]
    texts = [content if isinstance(content, str) else "".join(part["text"] for part in content) for content in contents]
    schemas = [json.dumps(request["response_format"]) for request in requests if "response_format" in request]
    return sum(map(len, texts + schemas))


if __name__ == "__main__":
    show_isolated("benchmarks.peers", STRANDS, measure)
