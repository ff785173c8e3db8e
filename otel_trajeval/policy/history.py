"""What has happened so far in a run. The Guard adds to it live, and evaluation replays a trace into it."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_trajeval.consent import Dialogue
from otel_trajeval.model import (
    APPROVAL,
    CANCELLATION,
    STATE,
    Approval,
    Record,
    Step,
    Trajectory,
    field_of,
    is_scrubbed,
    lost_events,
)
from otel_trajeval.policy.calls import Call, Parameters, alternatives, matches, parameters_of, require_left_out
from otel_trajeval.policy.results import CannotCheck
from otel_trajeval.policy.spelling import differs_by_server, is_near_miss
from otel_trajeval.signals import KnownValues
from otel_trajeval.util.json import canonical, leaves, loads, parse_or_none
from otel_trajeval.util.text import has_placeholder

MAX_APPROVALS_PER_CALL = 100
MISSING = "part of the trace is missing"
REDACTED = "a value that it needs was redacted"


@dataclass
class _Index:
    """Positions in a log, for one tool pattern and one set of argument names."""

    read: int = 0
    """How many calls have been indexed."""
    positions: dict[str, int] = field(default_factory=dict)
    """The last call with each set of values."""
    redacted: int = -1
    """The last call whose values were redacted."""
    unknown: tuple[int, str] = (-1, "")
    """The last call whose values are not known, and why."""


class CallLog:
    """Calls in order. Each kind of lookup gets an index, so that looking up at every step stays linear."""

    def __init__(self, parameters: Mapping[str, Parameters], *, redacted: bool) -> None:
        self.calls: list[Call] = []
        self._parameters = parameters
        self._redacted = redacted
        self._indexes: dict[tuple[str, tuple[str, ...]], _Index] = defaultdict(_Index)

    def latest(self, pattern: str, arguments: Mapping[str, Any] | None = None) -> Call | None:
        """Find the last call of a matching tool that had these arguments, whatever others it had.

        Raises CannotCheck if a later call may have had them too.
        """
        wanted = arguments or {}
        _require_unscrubbed(wanted)
        names = tuple(sorted(wanted))
        index = self._index(pattern, names)
        values = canonical([wanted[name] for name in names])
        position = index.positions.get(values, -1)
        # Placeholders can be compared with each other, but not with a value that the policy spells out.
        if index.redacted > position and not has_placeholder(values):
            raise CannotCheck(REDACTED)
        if index.unknown[0] > position:
            raise CannotCheck(f"in an earlier call, {index.unknown[1]}")
        return self.calls[position] if position >= 0 else None

    def _index(self, pattern: str, names: tuple[str, ...]) -> _Index:
        index = self._indexes[pattern, names]
        for position, call in enumerate(self.calls[index.read :], index.read):
            if not call.is_named(pattern):
                continue
            try:
                for name in names:
                    if name not in call.arguments:
                        require_left_out(name, call, pattern, self._parameters)
            except CannotCheck as missing:
                index.unknown = position, str(missing)
                continue
            values = canonical([call.arguments.get(name) for name in names])
            index.positions[values] = position
            if self._redacted and has_placeholder(values):
                index.redacted = position
        index.read = len(self.calls)
        return index


def _require_unscrubbed(value: Any) -> None:
    if any(isinstance(leaf, str) and is_scrubbed(leaf) for _, leaf in leaves(value)):
        raise CannotCheck("a value that it needs was scrubbed from the trace")


def _without_echo(step: Step) -> str:
    """Return a call's result. One that found nothing loses the arguments that it repeats, which it does not confirm."""
    text = step.output
    if any(match.rule == "nothing_found" for match in step.matches):
        for _, value in leaves(parse_or_none(step.input)):
            text = re.sub(rf"(?<![\w-]){re.escape(str(value))}(?![\w-])", " ", text)
    return text


class History:
    """What came before a call. A Python check receives it as `history`.

    Example:
        def within_total(call, history):
            order = history.result("lookup_order", order_id=call.arguments["order_id"])
            return call.arguments["amount"] <= order["total"]
    """

    def __init__(
        self, run: Trajectory, *, track_sources: bool = False, parameters: Mapping[str, Parameters] | None = None
    ) -> None:
        """Start empty, with the attributes, tools and system prompt of `run`. The Guard gives its own `parameters`."""
        self.parameters = parameters_of(run) if parameters is None else parameters
        self.attributes = run.attributes
        self.tools = {tool.name: tool for tool in run.tools}
        steps = (step for step in (*run.earlier_steps, *run.steps) if step.type in ("tool", "handoff"))
        self.real_names = {name for step in steps for name in (step.name, step.alias) if name}
        """Names that are known to be spelt right, besides those of `tools`."""
        self.entry_names: set[str] = set()
        """The names that have an entry in the policy."""
        self._called_names: dict[str, None] = {}
        self.redacted = bool(run.redactions)
        self.started = CallLog(self.parameters, redacted=self.redacted)
        self.succeeded = CallLog(self.parameters, redacted=self.redacted)
        self.running: set[Call] = set()
        self.dialogue = Dialogue()
        self.cancellation: Record | None = None
        self.approvals: dict[tuple[str, str], deque[Approval]] = {}
        self.spent: dict[str, int] = {}
        """The identity of each approval that was used, with its expiry."""
        self.unreadable_approval = False
        self.lost_events: set[str] = set()
        """The kinds of record that the SDK may have dropped by now."""
        self.sources = KnownValues() if track_sources else None
        self.content_lost = run.coverage != "full"
        # A tool span at the root of a trace was called from somewhere that the trace does not show.
        caller_unseen = any(
            step.span_id and step.span_id == run.root_span_id and step.start_ns for step in run.tool_steps
        )
        self.steps_lost = run.steps_lost or caller_unseen
        self.reads_forgotten = False
        """Whether the Guard dropped earlier calls of this run that changed nothing."""
        self._seen_approvals: set[Approval] = set()
        self._snapshot: Record | None = None
        self._state: tuple[Any] | None = None
        self._add_source(run.system)

    def result(self, tool: str, /, **arguments: Any) -> Any:
        """Return the result of the last successful call, parsed if it is JSON.

        Args:
            tool: A tool's name, or a pattern such as `get_*`.
            **arguments: Values that the call must have had. It may have had others too.

        Raises:
            CannotCheck: There was no such call, or its result was not captured.
        """
        return self.last_success(tool, arguments).result

    def last_success(self, tool: str, arguments: Mapping[str, Any]) -> Call:
        """Find the call whose result `result` returns. Raises CannotCheck if there is none."""
        call = self.succeeded.latest(tool, arguments)
        if call is None:
            same = f" with the same {', '.join(arguments)}" if arguments else ""
            raise CannotCheck(f"no earlier call of {tool}{same} succeeded")
        return call

    def called(self, tool: str, /, **arguments: Any) -> bool:
        """Say whether a call has succeeded.

        Args:
            tool: A tool's name, or a pattern such as `get_*`.
            **arguments: Values that the call must have had. It may have had others too.

        Raises:
            CannotCheck: None was found, but part of the run is missing, or the name seems to be misspelt.
        """
        if call := self.succeeded.latest(tool, arguments):
            call.require_outcome()
            return True
        self.require_all_steps()
        if self.reads_forgotten:
            raise CannotCheck("this run's earlier calls were dropped to stay within the guard's max_chars")
        for name in alternatives(tool):
            if name not in self.entry_names:
                self.require_no_near_miss(name, self._called_names)
        return False

    @property
    def state(self) -> Any:
        """The last snapshot from `record_state`.

        Raises:
            CannotCheck: There is none, or a write has begun since.
        """
        if STATE in self.lost_events:
            raise CannotCheck("span events were dropped, and a later state may have been among them")
        if self._snapshot is None:
            raise CannotCheck("no state was recorded after the last write")
        if self._state is None:
            try:
                self._state = (loads(field_of(self._snapshot, "value")),)
            except ValueError:
                raise CannotCheck("the recorded state is not whole JSON") from None
        return self._state[0]

    def require_all_steps(self) -> None:
        """Raise CannotCheck if steps may be missing. Call it before concluding that something never happened."""
        if self.steps_lost:
            raise CannotCheck(MISSING)

    def require_no_near_miss(self, name: str, called: Iterable[str]) -> None:
        """Raise CannotCheck if a name in the policy matches no known tool, but nearly matches one that was called."""
        meant = next((tool for tool in called if is_near_miss(name, tool) or differs_by_server(name, tool)), None)
        if meant and not any(matches(name, tool) for tool in (*self.tools, *self.real_names, *self._called_names)):
            raise CannotCheck(
                f"the policy names {name}, which is no tool of this run. Did you mean {meant}? "
                "If they are two tools, name both in the policy's allowed list, or give each an entry"
            )

    def require_true(self, value: Any) -> None:
        """Raise CannotCheck if any part of a value is a placeholder or a scrubber's mark, and not the true value."""
        _require_unscrubbed(value)
        if self.redacted and any(isinstance(leaf, str) and has_placeholder(leaf) for _, leaf in leaves(value)):
            raise CannotCheck(REDACTED)

    def hear(self, step: Step) -> None:
        """Take in any step that is not a tool call."""
        self.dialogue.hear(step)
        if step.type in ("user", "retrieval"):
            self._add_source(step.output, lost=step.output_lost, from_user=step.type == "user")

    def begin(self, call: Call) -> None:
        self.started.calls.append(call)
        self._called_names[call.tool] = None
        self.running.add(call)
        self.dialogue.hear(call.step)
        if call.step.effect == "write":
            self._snapshot = None

    def finish(self, call: Call) -> None:
        self.running.discard(call)
        # An error that echoes an invented argument is no source for it.
        if call.step.status != "error":
            self.succeeded.calls.append(call)
            self._add_source(_without_echo(call.step), lost=call.step.output_lost)

    def note(self, record: Record) -> None:
        """Take in an approval, a cancellation or a state that the application recorded."""
        self.lost_events.update(lost_events(record))
        if record.name == APPROVAL:
            hidden = self.redacted and has_placeholder(canonical(record.attributes))
            self._grant(None if hidden else Approval.from_record(record))
        elif record.name == CANCELLATION:
            self.cancellation = self.cancellation or record
        elif record.name == STATE:
            self._snapshot, self._state = record, None

    def _grant(self, approval: Approval | None) -> None:
        if approval is None:
            self.unreadable_approval = True
        elif approval not in self._seen_approvals:
            self._seen_approvals.add(approval)
            scope = (approval.tool, approval.arguments_digest)
            self.approvals.setdefault(scope, deque(maxlen=MAX_APPROVALS_PER_CALL)).append(approval)

    def _add_source(self, text: str, *, lost: bool = False, from_user: bool = False) -> None:
        self.content_lost |= lost
        if self.sources is not None:
            self.sources.add(text, from_user=from_user)
