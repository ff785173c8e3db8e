"""Reads what a program holds in memory: messages, SDK spans, parsed documents and paths, in any mix."""

import dataclasses
import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain, groupby, islice
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from pydantic import BaseModel

from otel_trajeval.errors import InputError
from otel_trajeval.ingest import Unread, is_message, with_unread
from otel_trajeval.model import LogRecord, Span, Trajectory
from otel_trajeval.otlp import from_readable
from otel_trajeval.settings import Settings
from otel_trajeval.sources.files import LoadedRun, known_formats
from otel_trajeval.sources.formats import FileContext, Item, read_documents
from otel_trajeval.sources.framing import MAX_DEPTH, TOO_DEEP, Document, ReadProblem, Telemetry
from otel_trajeval.sources.locations import SOURCES, Kinds, OnProblem, OnWarning, Source, open_sources
from otel_trajeval.sources.span_buffer import runs_with_spans
from otel_trajeval.util.json import fingerprint, opens_structure

_UNNAMED = "chat"
_ACCEPTED = "Give a list of messages, SDK spans, a parsed document or a path"
# The roles in LangChain's shorthand for a message, ("user", "Hi").
_PAIR_ROLES = ("system", "developer", "user", "human", "assistant", "ai")


@dataclass(frozen=True, slots=True)
class Objects:
    """The source behind the Python API. `value` is one input, or any iterable of inputs, which is read lazily."""

    value: object
    settings: Settings
    kinds: Kinds = dataclasses.field(default_factory=lambda: SOURCES)
    """The kinds of source that a path or an address may name."""

    def runs(self, on_problem: OnProblem, on_warning: OnWarning) -> Iterator[LoadedRun]:
        for are_paths, inputs in groupby(_inputs(self.value), _is_path):
            if are_paths:
                for source in open_sources(inputs, self.settings, self.kinds):
                    yield from source.runs(on_problem, on_warning)
            else:
                yield from self._in_memory(inputs, on_problem, on_warning)

    def _in_memory(self, inputs: Iterable[object], on_problem: OnProblem, on_warning: OnWarning) -> Iterator[LoadedRun]:
        """Yield the runs in order. Neighbouring spans are read together, since one trace may be spread over them."""
        items = (item for value in inputs for item in _items(value))
        # A record that cannot be read does not part the spans around it, and may have been one of them.
        for are_spans, group in groupby(items, lambda item: isinstance(item, Telemetry | ReadProblem)):
            unread: list[Unread] = []
            spans: list[Span] = []
            logs: list[LogRecord] = []
            for item in group:
                if isinstance(item, Telemetry):
                    spans += item.spans
                    logs += item.logs
                elif isinstance(item, Trajectory):
                    yield LoadedRun(item)
                elif isinstance(item, ReadProblem):
                    on_problem(InputError(f"{item.message}."))
                    unread = [Unread("a record among the spans")]
                else:
                    yield from item.runs(on_problem, on_warning)
            if are_spans and (spans or logs or not unread):
                runs = runs_with_spans(spans, logs, self.settings)
                found = [LoadedRun(with_unread(run, unread), spans=own) for run, own in runs]
                if not found:
                    problem = f"no agent's run is among the {len(spans)} spans"
                    on_problem(InputError(f"{problem}. Check that the agent's framework is instrumented."))
                yield from found


@dataclass(frozen=True, slots=True)
class _MessageList:
    messages: list[Any]


def _inputs(value: object, depth: int = 0) -> Iterator[Any]:
    """Open lists and generators down to single inputs. A list that starts with a message is one conversation."""
    if not _is_collection(value) or depth > MAX_DEPTH:
        yield value
        return
    items = iter(value)  # type: ignore[call-overload]
    first = list(islice(items, 1))
    if first and _looks_like_message(first[0]):
        yield _MessageList([*first, *items])
    elif first and isinstance(value, list | tuple) and any(map(_looks_like_message, value)):
        yield _MessageList(list(value))
    elif first:
        yield from (found for item in chain(first, items) for found in _inputs(item, depth + 1))
    elif depth:
        # An empty conversation among others must not vanish, or the later verdicts would be paired with wrong runs.
        yield _MessageList([])


def _is_collection(value: object) -> bool:
    """Whether the items of a value are its parts. Those of a data frame are only the names of its columns."""
    is_single = isinstance(value, str | bytes | bytearray | Mapping | BaseModel | io.IOBase)
    return isinstance(value, Iterable) and not (is_single or hasattr(value, "columns"))


def _is_path(value: object) -> bool:
    if isinstance(value, str):
        return bool(value) and "\0" not in value and (not opens_structure(value) or os.path.exists(value))  # noqa: PTH110
    return isinstance(value, os.PathLike)


def _is_pair(value: Any) -> bool:
    match value:
        case [str(role), _]:
            return role in _PAIR_ROLES
    return False


def _looks_like_message(value: object) -> bool:
    fields = dict(value) if isinstance(value, BaseModel | Mapping) else {}
    return _is_pair(value) or is_message(fields)


def _items(value: object) -> Iterable[Item | Source]:
    if isinstance(value, ReadableSpan):
        if value.end_time is None:
            return [ReadProblem("broken", "a span has not ended, so steps may still come. Evaluate the run after it")]
        return [Telemetry([from_readable(value)])]
    if isinstance(value, Span):
        return [Telemetry([value])]
    if isinstance(value, LogRecord):
        return [Telemetry(logs=[value])]
    if isinstance(value, Trajectory | Source):
        return [value]
    if isinstance(value, str) and opens_structure(value):
        return [ReadProblem("foreign", "the input is JSON text, and a str is taken as a path. Parse it first")]
    if not isinstance(value, _MessageList | Mapping | BaseModel):
        return [ReadProblem("foreign", f"the input is {_described(value)}, which holds no run. {_ACCEPTED}")]
    try:
        return _read_document(_document(value))
    except InputError as error:
        return [ReadProblem("broken", str(error))]


def _read_document(document: Any) -> list[Item]:
    problems: list[ReadProblem] = []
    items = list(read_documents([Document(document)], FileContext(_UNNAMED, problems.append)))
    read: list[Item] = []
    for item in (*problems, *items):
        if isinstance(item, ReadProblem) and item.kind == "foreign":
            item = ReadProblem("foreign", f"the input {item.message}. {known_formats()}")
        read.append(_named(item) if isinstance(item, Trajectory) and item.id == _UNNAMED else item)
    return read


def _named(run: Trajectory) -> Trajectory:
    """Give a conversation an id that is the same each time, and that differs between runs, as sampling needs.

    Only the run's shape is hashed, because a hash of its text or its case would let a redacted value be guessed.
    """
    shape = [(step.type, step.name, len(step.input), len(step.output)) for step in run.steps]
    name = f"{_UNNAMED}-{fingerprint(shape)[:8]}"
    return replace(run, id=f"{name}:{run.case_id}" if run.case_id else name)


def _document(value: Any) -> Any:
    if isinstance(value, _MessageList):
        return _messages(value.messages)
    fields = dict(value)
    if _is_collection(fields.get("messages")):
        return _plain({**fields, "messages": None}) | {"messages": _messages(fields["messages"])}
    return _plain(fields)


def _messages(items: Iterable[Any]) -> list[Any]:
    """Return the messages as JSON values. A whole response stands for its messages, and anything else is refused."""
    messages: list[Any] = []
    for number, item in enumerate(items, 1):
        message = _plain({"role": item[0], "content": item[1]} if _is_pair(item) else item)
        match message:
            case {"object": "chat.completion", "choices": [{"message": {**reply}} as choice, *_]}:
                messages.append({"finish_reason": choice.get("finish_reason"), **reply})
            case {"object": "response", "output": [*output]}:
                messages += output
            case {"role": _} | {"type": _} | {"parts": _}:
                # pandas fills with NaN the keys that a message lacks.
                messages.append({key: value for key, value in message.items() if not _is_nan(value)})
            case _:
                problem = f"message {number} is {_described(item)}, with no role"
                raise InputError(f"{problem}. Give a dict or an SDK's message")
    return messages


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _plain(value: Any, depth: int = 0) -> Any:
    """Return the JSON value that an object stands for.

    Models are read field by field. Their own serializers warn about the values that SDKs leave unvalidated.
    """
    if depth > MAX_DEPTH:
        raise InputError(f"the input {TOO_DEEP}")
    if isinstance(value, Enum):
        return _plain(value.value, depth + 1)
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | BaseModel):
        return {str(key): _plain(item, depth + 1) for key, item in dict(value).items()}
    return [_plain(item, depth + 1) for item in value] if _is_collection(value) else str(value)


def _described(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"
