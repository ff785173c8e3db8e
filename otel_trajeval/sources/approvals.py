"""Brings an approval that is in a trace with no run, such as the approver's own request, to the runs that it is for."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from otel_trajeval.ingest import outline, records_in
from otel_trajeval.ingest.trajectory import conversation_in
from otel_trajeval.model import APPROVAL, Record, Span, Trajectory

MAX_CONVERSATIONS = 100_000


def approves(span: Span) -> bool:
    return any(event.name == APPROVAL for event in span.events)


class LoneApprovals:
    """The approvals of traces that hold no run, for the latest conversations that have any."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, dict[str, list[Record]]] = OrderedDict()
        """By conversation, and then by trace, since a trace may be read again."""

    def add(self, spans: Sequence[Span]) -> None:
        """Take in the spans of one trace."""
        if any(map(approves, spans)) and (conversation := conversation_in(node.span for node in outline(spans))):
            approvals = [record for record in records_in(spans) if record.name == APPROVAL]
            self._records.setdefault(conversation, {})[spans[0].trace_id] = approvals
            if len(self._records) > MAX_CONVERSATIONS:
                self._records.popitem(last=False)

    def given_to(self, run: Trajectory) -> Trajectory:
        """Add those of a run's conversation that came before it ended. Earlier runs' uses of them still count."""
        records = (record for trace in self._records.get(run.conversation_id or "", {}).values() for record in trace)
        earlier = [each for each in records if (each.time_ns or 0) <= (run.end_ns or 0) and each not in run.records]
        return replace(run, records=(*earlier, *run.records)) if earlier else run
