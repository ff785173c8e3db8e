"""Which tool span ran which of the calls that a model asked for."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from otel_trajeval.ingest.content.envelopes import argument_key


@dataclass(slots=True, eq=False)
class Call:
    """A tool call, as requested or as run."""

    name: str
    id: str | None
    arguments: str | None
    time_ns: int
    """When the model call or the tool's span began."""
    scope: object
    """The agent or tool that it happened in."""
    nesting: int
    """How many tool calls enclose it."""


# From the surest evidence to the weakest: what must match, and how long after the run its request may seem to begin.
_PASSES: tuple[tuple[Callable[[Call], Hashable], float], ...] = (
    (lambda call: call.id and (call.id, call.name, call.scope), 0),
    (lambda call: call.id, 0),
    (lambda call: call.id, math.inf),
    (lambda call: (call.scope, call.name, argument_key(call.arguments)), 0),
    (lambda call: (call.scope, call.name), 0),
    (lambda call: call.name, 0),
    (lambda call: call.name, 1),
)


def pair(runs: Sequence[Call], requests: Sequence[Call]) -> dict[Call, Call]:
    """The request of each run that has one."""
    pairs: dict[Call, Call] = {}
    runs, requests = (sorted(calls, key=attrgetter("time_ns")) for calls in (runs, requests))
    for key, slack in _PASSES:
        if not runs or not requests:
            break
        found = _sweep(runs, requests, key, slack)
        taken = set(found.values())
        runs, requests = [run for run in runs if run not in found], [call for call in requests if call not in taken]
        pairs |= found
    return pairs


def _sweep(
    runs: Sequence[Call], requests: Sequence[Call], key: Callable[[Call], Hashable], slack: float
) -> dict[Call, Call]:
    """Give each run the first matching request of the latest reply before it."""
    replies: defaultdict[Hashable, list[deque[Call]]] = defaultdict(list)
    waiting = deque(requests)
    pairs = {}
    for run in runs:
        while waiting and waiting[0].time_ns - run.time_ns < slack:
            request = waiting.popleft()
            if mark := key(request):
                batches = replies[mark, request.nesting]
                if not batches or batches[-1][0].time_ns != request.time_ns:
                    batches.append(deque())
                batches[-1].append(request)
        if batches := replies[key(run), run.nesting]:
            pairs[run] = batches[-1].popleft()
            if not batches[-1]:
                batches.pop()
    return pairs
