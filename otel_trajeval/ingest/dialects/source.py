"""One span as a dialect sees it, with the means to read values that may have been cut."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from otel_trajeval.ingest.content.envelopes import opened_result, possible_envelope
from otel_trajeval.ingest.content.messages import Message, parse_messages
from otel_trajeval.ingest.content.parts import ToolCall, ToolResult, parts_of
from otel_trajeval.ingest.content.repair import readable, salvage
from otel_trajeval.ingest.content.thinking import without_thinking
from otel_trajeval.ingest.content.values import label_of, list_of, structure_of, text_of
from otel_trajeval.ingest.dialects.indexed import indexed
from otel_trajeval.ingest.dialects.length_limit import LengthLimit
from otel_trajeval.ingest.dialects.repeats import Repeats
from otel_trajeval.traces.span import Attributes, LogRecord, Span

_WORDS = ("content", "text", "thinking", "signature", "reasoning", "summary", "data")
_JSON_OPENING = re.compile(r'\[\s*\{|\{\s*"')
_LIST_OF_PARTS = re.compile(r'\[\s*\{\s*"')


@dataclass(slots=True)
class Source:
    span: Span
    attributes: Attributes
    """The span's own, and those that the GenAI conventions allow to be on a details event instead."""
    events: Sequence[LogRecord]
    """The span's `gen_ai.*` events or log records, in order."""
    limit: LengthLimit
    """The run's, as are `repeats`."""
    repeats: Repeats
    cut: bool = False
    """Something that was read had lost its tail."""
    lost_head: bool = False
    """A flattened list had lost its first attributes."""

    @property
    def dropped_attributes(self) -> bool:
        """Jaeger and the console exporter do not keep the span's own count."""
        return self.span.dropped_attributes > 0 or self.lost_head

    def structure(self, value: Any) -> tuple[Any, bool]:
        """A JSON object or array, salvaged if need be, and whether it was cut. None for other text."""
        parsed = structure_of(value)
        if parsed is None and isinstance(value, str) and _JSON_OPENING.match(value):
            self.cut = True
            return salvage(value), True
        return parsed, False

    def messages(self, value: Any) -> list[Message]:
        """A list of messages, or a single one, given as JSON text or as structure."""
        items, cut = self.structure(value)
        if isinstance(items, list) and not cut:
            return self.repeats.messages(items)
        return self.salvaged_messages(items, cut)

    def salvaged_messages(self, items: Any, cut: bool, *, is_prompt: bool = False) -> list[Message]:
        """Messages found inside a value. If that was cut, the last message is marked as incomplete."""
        items = [items] if isinstance(items, dict) else list_of(items)
        if not cut:
            return self.repeats.messages(items)
        messages = self.repeats.messages(items[:-1])
        kept = [_without_unknown_part(item, opens_prompt=is_prompt and not messages) for item in items[-1:]]
        last = parse_messages(kept)
        return [*messages, *last[:-1], *map(_incomplete, last[-1:])]

    def history(self, value: Any) -> list[Message]:
        """Like `messages`, for a prompt that probably extends an earlier one."""
        if not isinstance(value, str) or not value.endswith("]"):
            return self.messages(value)
        messages = self.repeats.extended_prompt(value) or self.messages(value)
        if not self.cut:
            self.repeats.note_prompt(value, messages)
            self.limit.note_whole(value)
        return messages

    def flattened(self, prefix: str, label: str, build: Callable[[str, Attributes], Any]) -> list[Message]:
        """Messages recorded as attributes such as `prefix.3.role`. Each is read as by `message`."""
        items = indexed(self.attributes, prefix)
        if len(items) > 1 and not any(key.startswith(f"{prefix}0.") for key in self.attributes):
            self.lost_head = True
        return [message for fields in items for message in self.message(label, fields, build)]

    def message(self, label: str, fields: Attributes, build: Callable[[str, Attributes], Any]) -> list[Message]:
        """A message recorded as loose fields, which `build` makes into a dict the first time that a run shows them."""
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
        """A system prompt, given as plain text or as parts."""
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
        """`unwrap` takes the arguments out of a framework's envelope."""
        cut = self.limit.has_cut(arguments)
        if unwrap and (envelope := self._maybe_cut(arguments, cut)) is not None:
            arguments = unwrap(envelope)
        text = text_of(arguments)
        return ToolCall(label_of(name) or "", text and without_thinking(readable(text)), label_of(id), cut)

    def result(self, value: Any, unwrap: Callable[[Any], Any] | None = None) -> ToolResult:
        """`unwrap` takes the result out of an envelope of the dialect's own. The common ones are opened anyway."""
        cut = self.limit.has_cut(value)
        parsed = self._maybe_cut(value, cut) if cut or unwrap else possible_envelope(value)
        if unwrap and parsed is not None:
            value = parsed = unwrap(parsed)
        result = opened_result(value, parsed)
        return result._replace(cut=True) if cut else result

    def _maybe_cut(self, value: Any, cut: bool) -> Any:
        return self.structure(value)[0] if cut else structure_of(value)

    def _with_cut_marked(self, message: Message) -> Message:
        calls = tuple(call._replace(cut=self.limit.has_cut(call.arguments)) for call in message.calls)
        marked = message._replace(calls=calls, lost=message.lost or self.limit.has_cut(message.text))
        return _incomplete(message) if marked == message else marked


def _without_unknown_part(item: Any, opens_prompt: bool) -> Any:
    """Some producers write a part's type last. Cut off from it, a model's text could be its private thinking."""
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
    if message.results:
        return message._replace(results=(*message.results[:-1], message.results[-1]._replace(cut=True)))
    if not message.calls:
        return message._replace(lost=True)
    last = message.calls[-1]
    kept = (last._replace(cut=True),) if last.name or last.id else ()
    return message._replace(calls=message.calls[:-1] + kept, lost=not kept)
