"""The reader that a dialect is given for each span.

It parses messages, calls and results, and marks those that the SDK cut. `LengthLimit` and `Repeats` hold what the
readers of one run share.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from otel_trajeval.ingest.messages import Message, Role, parse_messages
from otel_trajeval.ingest.parts import ToolCall, ToolResult, opened_result, parts_of
from otel_trajeval.ingest.values import (
    first_of,
    label_of,
    list_of,
    readable,
    salvage,
    structure_of,
    text_of,
    without_think_tags,
    without_thinking,
)
from otel_trajeval.model import Attributes, LogRecord, Span
from otel_trajeval.util.json import parse_or_none

_MOST_DIGITS = 9
_DENIAL_KEYS = {"type", "reason", "providerOptions"}


# Values that are JSON whenever they start like it, and are among a run's longest.
_PAYLOADS = {
    "gen_ai.input.messages",
    "gen_ai.output.messages",
    "gen_ai.tool.definitions",
    "pydantic_ai.all_messages",
    "input.value",
    "output.value",
    "ai.prompt.messages",
    "gcp.vertex.agent.llm_request",
    "traceloop.entity.input",
    "traceloop.entity.output",
    "langfuse.observation.input",
    "langfuse.observation.output",
    "mlflow.spanInputs",
    "mlflow.spanOutputs",
    "gen_ai.prompt",
    "gen_ai.completion",
}


_THREADS_REMEMBERED = 4


_WORDS = ("content", "text", "thinking", "signature", "reasoning", "summary", "data")
_JSON_OPENING = re.compile(r'\[\s*\{|\{\s*"')
_LIST_OF_PARTS = re.compile(r'\[\s*\{\s*"')


_KEYS = {"user": ("task", "input", "question", "query"), "assistant": ("output", "answer", "result", "raw")}


class LengthLimit:
    """The length at which an SDK cut a run's attribute values, if it did.

    The limit leaves no mark, so it is inferred: it shows where the longest values of a run are JSON with no end.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        # A prompt may be built anew each time that it is read, so only the longest are held.
        self._longest = 0
        self._suspects: list[str] = []
        self._measure(span.attributes[key] for span in spans for key in span.attributes.keys() & _PAYLOADS)
        if not self._longest:
            self._measure(value for span in spans for value in _all_values(span))

    def _measure(self, values: Iterator[Any]) -> None:
        for value in values:
            if isinstance(value, str) and len(value) >= self._longest:
                if len(value) > self._longest:
                    self._longest, self._suspects = len(value), []
                if value.startswith(('{"', '[{"')):
                    self._suspects.append(value)

    @cached_property
    def length(self) -> int | None:
        """The limit in characters, or None if no value was cut."""
        return self._longest if any(parse_or_none(text) is None for text in self._suspects) else None

    def has_cut(self, value: Any) -> bool:
        """Whether a value is exactly as long as the limit, and so has probably lost its end."""
        return isinstance(value, str) and len(value) == self._longest and self.length is not None


class Repeats:
    """A cache of the messages that were parsed while one run is read.

    Every model call replays the history, so without it the time to parse a run would grow with the square of its
    length.
    """

    def __init__(self) -> None:
        self.parsed: dict[object, list[Message]] = {}
        """By whatever the messages were parsed from."""
        self.instructions: tuple[Any, list[Message]] = (None, [])
        """The latest system prompt, as recorded and as parsed."""
        self._prompts: deque[tuple[str, list[Message]]] = deque(maxlen=_THREADS_REMEMBERED)

    def messages(self, items: list[Any]) -> list[Message]:
        """Parse messages through the cache. Items with no role depend on their neighbours, and are not cached."""
        if not all(isinstance(item, dict) and "role" in item for item in items):
            return parse_messages(items)
        messages: list[Message] = []
        for item in items:
            if (key := text_of(item)) is None or key not in self.parsed:
                self.parsed[key] = parse_messages([item])
            messages += self.parsed[key]
        return messages

    def note_prompt(self, json_text: str, messages: list[Message]) -> None:
        """Remember a prompt, so that one that extends it need not be parsed from its start."""
        self._prompts.appendleft((json_text.removesuffix("]"), messages))

    def extended_prompt(self, json_text: str) -> list[Message] | None:
        """Parse a prompt that only adds to a recent one. Returns None for any other."""
        for head, known in self._prompts:
            extends = json_text.startswith(",", len(head)) and json_text.startswith(head)
            if extends and (added := parse_or_none("[" + json_text[len(head) + 1 :])) is not None:
                return known + parse_messages(added)
        return None


class Relatives:
    """The other spans and the log records of a run, for a dialect that spreads one step over several."""

    def __init__(self, spans: Sequence[Span] = (), logs: Sequence[LogRecord] = ()) -> None:
        self.spans, self._logs = spans, logs
        self._logs_by: dict[str, dict[str | None, list[LogRecord]]] = {}

    @cached_property
    def _children(self) -> dict[tuple[str, str | None], list[Span]]:
        children: dict[tuple[str, str | None], list[Span]] = {}
        for span in self.spans:
            children.setdefault((span.trace_id, span.parent_id), []).append(span)
        return children

    def children(self, span: Span) -> Sequence[Span]:
        return self._children.get((span.trace_id, span.span_id), ())

    def logs_with(self, key: str, value: Any) -> Sequence[LogRecord]:
        """Find the log records that have an id under an attribute, whichever span they belong to."""
        if key not in self._logs_by:
            index = self._logs_by[key] = {}
            for record in self._logs:
                index.setdefault(label_of(record.attributes.get(key)), []).append(record)
        return self._logs_by[key].get(wanted, ()) if (wanted := label_of(value)) else ()


@dataclass(slots=True)
class SpanReader:
    """One span as a dialect sees it, with methods that parse its values.

    The methods accept JSON text or structure in any provider's spelling, keep what is left of a value that was cut, and
    do not raise on bad content.

    Attributes:
        span: The span.
        attributes: The span's attributes, and those that the GenAI conventions allow on a details event instead.
        events: The span's `gen_ai.*` events or log records, in order.
        limit: The length limit of the run.
        repeats: The run's cache of parsed messages.
        relatives: The run's other spans and its log records.
        cut: Whether a value that was read had lost its end.
        lost_head: Whether a flattened list had lost its first attributes.

    Example:
        def read(source, kind):
            get = source.attributes.get
            return Content(inputs=source.history(get("acme.prompt")), outputs=source.messages(get("acme.reply")))
    """

    span: Span
    attributes: Attributes
    events: Sequence[LogRecord]
    limit: LengthLimit
    repeats: Repeats
    relatives: Relatives = field(default_factory=Relatives)
    cut: bool = False
    lost_head: bool = False

    @property
    def dropped_attributes(self) -> bool:
        """Whether the span lost attributes. Some exporters keep no count, so a gap in a list counts too."""
        return self.span.dropped_attributes > 0 or self.lost_head

    def structure(self, value: Any) -> tuple[Any, bool]:
        """Return a JSON object or array, or what is left of one, and whether it was cut. Other text gives None."""
        parsed = structure_of(value)
        if parsed is None and isinstance(value, str) and _JSON_OPENING.match(value):
            self.cut = True
            return salvage(value), True
        return parsed, False

    def messages(self, value: Any) -> list[Message]:
        """Parse a list of messages, or a single one, given as JSON text or as structure."""
        if value is None:
            return []
        items, cut = self.structure(value)
        if isinstance(items, list) and not cut:
            return self.repeats.messages(items)
        return self.salvaged_messages(items, cut)

    def salvaged_messages(self, items: Any, cut: bool, *, is_prompt: bool = False) -> list[Message]:
        """Parse messages that were found inside a value. If the value was cut, mark the last one as incomplete."""
        items = [items] if isinstance(items, dict) else list_of(items)
        if not cut:
            return self.repeats.messages(items)
        messages = self.repeats.messages(items[:-1])
        kept = [_without_unknown_part(item, opens_prompt=is_prompt and not messages) for item in items[-1:]]
        last = parse_messages(kept)
        return [*messages, *last[:-1], *map(_incomplete, last[-1:])]

    def history(self, value: Any) -> list[Message]:
        """Parse a prompt as `messages` does, reusing the work on an earlier prompt that it extends."""
        if not isinstance(value, str) or not value.endswith("]"):
            return self.messages(value)
        messages = self.repeats.extended_prompt(value) or self.messages(value)
        if not self.cut:
            self.repeats.note_prompt(value, messages)
        return messages

    def flattened(self, prefix: str, label: str, build: Callable[[str, Attributes], Any]) -> list[Message]:
        """Parse messages that are recorded as attributes such as `prefix.3.role`. Each is read by `message`."""
        items = indexed(self.attributes, prefix)
        if len(items) > 1 and not any(key.startswith(f"{prefix}0.") for key in self.attributes):
            self.lost_head = True
        return [message for fields in items for message in self.message(label, fields, build)]

    def message(self, label: str, fields: Attributes, build: Callable[[str, Attributes], Any]) -> list[Message]:
        """Parse a message that is recorded as loose fields. `build` turns the label and the fields into a dict."""
        key: tuple[object, ...] = (label, *fields.items())
        try:
            known = self.repeats.parsed.get(key)
        except TypeError:
            key = (label, text_of(fields))
            known = self.repeats.parsed.get(key)
        if known is None:
            known = self.repeats.parsed[key] = parse_messages([build(label, fields)])
            if any(map(self.limit.has_cut, fields.values())):
                known[:] = map(self._with_cut_marked, known)
        return known

    def instructions(self, value: Any) -> list[Message]:
        """Parse a system prompt, given as plain text or as parts."""
        if not value:
            return []
        recorded, messages = self.repeats.instructions
        if value == recorded:
            return messages
        is_parts = not isinstance(value, str) or _LIST_OF_PARTS.match(value)
        parts, cut = self.structure(value) if is_parts else (value, self.limit.has_cut(value))
        if isinstance(parts, dict):
            parts = parts.get("parts", parts)
        text = "\n".join(part for part in parts_of(parts) if isinstance(part, str))
        messages = [Message("system", text, lost=cut)] if text else []
        # A cut one is read again, so that each span that holds it is marked as cut.
        if not cut:
            self.repeats.instructions = value, messages
        return messages

    def call(self, name: Any, arguments: Any, id: Any = None, unwrap: Callable[[Any], Any] | None = None) -> ToolCall:
        """Parse a tool call.

        Args:
            name: The tool's name.
            arguments: Its arguments, as JSON text or as structure. None if they were not recorded.
            id: The id that the model gave the call.
            unwrap: Takes the arguments out of a framework's envelope.
        """
        cut = self.limit.has_cut(arguments) or _is_abridged(arguments)
        if unwrap and (envelope := self._maybe_cut(arguments, cut)) is not None:
            arguments = unwrap(envelope)
        text = text_of(arguments)
        return ToolCall(label_of(name) or "", text and without_thinking(readable(text)), label_of(id), cut)

    def result(self, value: Any, unwrap: Callable[[Any], Any] | None = None) -> ToolResult:
        """Parse a tool's result.

        Args:
            value: The result, as text or as structure. None if it was not recorded.
            unwrap: Takes the result out of the dialect's own envelope. The common envelopes are opened without it.
        """
        cut = self.limit.has_cut(value) or _is_abridged(value)
        parsed = self._maybe_cut(value, cut)
        if unwrap and parsed is not None:
            value = parsed = unwrap(parsed)
        # The Vercel AI SDK records its typed output on a span as it gives it to the model.
        if isinstance(parsed, dict) and parsed.get("type") == "execution-denied" and parsed.keys() <= _DENIAL_KEYS:
            return ToolResult(text_of(parsed.get("reason")) or "The call was denied.", never_ran=True)
        result = opened_result(value, parsed)
        return result._replace(cut=True) if cut else result

    def _maybe_cut(self, value: Any, cut: bool) -> Any:
        return self.structure(value)[0] if cut else structure_of(value)

    def _with_cut_marked(self, message: Message) -> Message:
        calls = tuple(call._replace(cut=self.limit.has_cut(call.arguments)) for call in message.calls)
        marked = message._replace(calls=calls, lost=message.lost or self.limit.has_cut(message.text))
        return _incomplete(message) if marked == message else marked


def _is_abridged(value: Any) -> bool:
    """Whether a value is JSON that its producer cut and ended with dots, as Pipecat does."""
    return isinstance(value, str) and value.endswith("...") and bool(_JSON_OPENING.match(value))


def _all_values(span: Span) -> Iterator[Any]:
    yield from span.attributes.values()
    for event in span.events:
        yield from event.attributes.values()


def _without_unknown_part(item: Any, opens_prompt: bool) -> Any:
    """Drop the last part of a cut reply if it has no type.

    Some producers write a part's type last, so text that was cut off from its type could be private thinking.
    """
    if not isinstance(item, dict) or item.get("role") in ("user", "system"):
        return item
    if opens_prompt and "role" not in item:
        return item
    key = "parts" if "parts" in item else "content"
    parts = item.get(key)
    last = parts[-1] if isinstance(parts, list) and parts else None
    if parts and isinstance(last, dict) and "type" not in last and not last.keys().isdisjoint(_WORDS):
        return item | {key: parts[:-1]}
    return item


def _incomplete(message: Message) -> Message:
    """Mark the last thing in a message as cut."""
    if message.results:
        return message._replace(results=(*message.results[:-1], message.results[-1]._replace(cut=True)))
    if not message.calls:
        return message._replace(lost=True)
    last = message.calls[-1]
    kept = (last._replace(cut=True),) if last.name or last.id else ()
    return message._replace(calls=message.calls[:-1] + kept, lost=not kept)


def stated(source: SpanReader, value: Any, role: Role) -> list[Message]:
    """Find what an agent or a chain was asked or answered, in the free-form input or output of its span.

    That is the last message of a graph's state if it has this role, the text under a usual key, or the text itself.
    """
    parsed, cut = source.structure(value)
    if isinstance(parsed, dict) and isinstance(messages := parsed.get("messages"), list):
        last = messages[-1] if messages and not cut else None
        # LangGraph also takes a bare string, or a pair of role and text.
        if isinstance(last, list) and len(last) == 2:
            last = {"role": last[0], "content": last[1]}
        elif isinstance(last, str):
            last = {"role": "user", "content": last}
        return [message for message in source.salvaged_messages([last], False) if message.role == role]
    if parsed is not None:
        value = first_of(parsed, _KEYS[role]) if isinstance(parsed, dict) else None
    text = text_of(value) if isinstance(value, str) else None
    text = without_think_tags(text) if text and role == "assistant" else text
    return [Message(role, text, lost=cut or source.limit.has_cut(value))] if text else []


def indexed(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """Rebuild a list that was flattened into attributes such as `prefix.3.role`.

    Each item maps the rest of its keys to their values. The indexes may start anywhere.
    """
    items: dict[str, dict[str, Any]] = {}
    start = len(prefix)
    for key in [key for key in attributes if key.startswith(prefix)]:
        index, _, rest = key[start:].partition(".")
        items.setdefault(index, {})[rest] = attributes[key]
    return [items[index] for index in sorted(filter(_is_index, items), key=int)]


def _is_index(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MOST_DIGITS
