"""The parts that the processor and the receiver share, wired together on a clock that the test moves."""

import json

from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.live import Arrival, Assembler, Revisions, joined, pack
from otel_trajeval.model import LogRecord, Trace
from otel_trajeval.settings import load_settings
from tests.support.spans import asks, chat, said, told

POLICY = """
tools:
  issue_refund:
    effect: write
    after: [lookup_order]
    arguments:
      amount: {maximum: 100}
  delete_account:
    forbidden: true
"""


class Entrance:
    def __init__(self, folder, *, live=False, policy=POLICY, **settings):
        (folder / "policy.yaml").write_text(policy)
        self.settings = load_settings(policy=folder / "policy.yaml", **settings)
        self.evaluator = RunEvaluator(self.settings)
        self.now, self.live, self.records = 0, live, {}
        self.restart()

    def restart(self):
        by_conversation = self.settings.group_by == "conversation"
        self.assembler = Assembler(
            self.settings, clock=lambda: self.now, live=self.live, by_conversation=by_conversation
        )
        self.revisions = Revisions(1 << 20, max_trace_bytes=self.settings.max_trace_bytes)
        for trace_id, record in self.records.items():
            self.assembler.recall(trace_id, self.revisions.restore(trace_id, record))

    def send(self, *spans, wait=700):
        """The verdicts that follow."""
        for each in spans:
            if isinstance(each, LogRecord):
                self.assembler.add_log(each.trace_id, each, size=100, record=lambda each=each: each)
                continue
            arrival = Arrival.of(
                each.trace_id,
                each.span_id,
                each.parent_id,
                each.attributes,
                event_names=[event.name for event in each.events],
                remote_parent=each.has_remote_parent,
                start_ns=each.start_ns,
                end_ns=each.end_ns,
                size=100,
                scope=each.origin.scope_name,
                events=lambda each=each: each.events,
            )
            self.assembler.add(arrival, each)
        self.now += wait
        self.evaluations = []
        for closed in self.assembler.take_closed():
            if not closed.skip:
                self.revisions.begin(closed, lambda earlier, closed=closed: self.evaluate(closed, earlier))
        return [evaluation.verdict for evaluation in self.evaluations]

    def evaluate(self, closed, earlier):
        logs = tuple(item for item in closed.items if isinstance(item, LogRecord))
        spans = tuple(item for item in closed.items if not isinstance(item, LogRecord))
        trace = joined(Trace(spans, logs, closed.reason), earlier)
        runs = self.evaluator.prepare_trace(self.evaluator.read_closed(trace), earlier)
        found = list(map(self.evaluator.conclude, runs))
        record = self.revisions.finish(closed.trace_ids, [each.verdict for each in found], pack(trace))
        self.records |= dict.fromkeys(Revisions.traces_of(record), record)
        self.evaluations += found


def responses_loop(amount):
    turns = [
        ([said("user", "Please refund order A-1.")], asks(("c0", "lookup_order", {"order_id": "A-1"}))),
        ([told("c0", json.dumps({"total": 39.5}))], asks(("c1", "issue_refund", {"amount": amount}))),
        ([told("c1", "ok")], said("assistant", "Done.")),
    ]
    for number, (prompt, reply) in enumerate(turns):
        ids = {"gen_ai.response.id": f"resp_{number}"}
        ids |= {"gen_ai.request.previous_response_id": f"resp_{number - 1}"} if number else {}
        yield chat(number * 30, None, prompt, reply, ids, trace="abc"[number])
