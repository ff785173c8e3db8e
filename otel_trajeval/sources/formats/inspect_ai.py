"""Inspect AI's logs: `.json`, and `.eval`, which is a zip with a member for each sample.

A sample's `messages` are the conversation as it ended. The calls of sub-agents, and those that compaction removed, are
only among its `events`, and are put back from there. What its scorers did is left out.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from otel_trajeval.ingest.chat import trajectory_from_messages
from otel_trajeval.ingest.messages import Message
from otel_trajeval.ingest.parts import ToolResult, result_text
from otel_trajeval.ingest.values import label_of, list_of, mapping_of, text_of
from otel_trajeval.model import Trajectory, Usage
from otel_trajeval.sources.formats.base import FileContext, FileFormat, Item, has_keys, run_reader
from otel_trajeval.sources.formats.conversations import messages_at, total, unknown_role, unread_message
from otel_trajeval.sources.framing import MAX_DOCUMENT_BYTES, TOO_LARGE, Document, ReadProblem, UnreadableFile

_Fields = Mapping[str, Any]

_HEADERS = ("_journal/start.json", "header.json")
_SAMPLE = re.compile(r"samples/.*_epoch_\d+\.json", re.DOTALL)
_ATTACHMENT = re.compile(r"(?:attachment|tc)://(.*)")
_MEDIA = ("image", "audio", "video", "document")
_SCORING = ("scorer", "scorers")
_CALL_KEYS = ("id", "function", "arguments")
_UNANSWERED = "a model's request for a tool that is outside the sample's messages and has no result"


def _matches(value: Any) -> bool:
    is_log = has_keys(value, "eval") and has_keys(value["eval"], "task", "model")
    return is_log or has_keys(value, "id", "epoch", "target", "messages")


def _runs(record: _Fields, name: str, task: str | None = None) -> Iterator[Trajectory]:
    """Read a whole log, or one sample."""
    is_log = "eval" in record
    for sample in (record.get("samples") or ()) if is_log else [record]:
        yield _run(sample, name, label_of(record["eval"]["task"]) if is_log else task)


def _read_archive(documents: Iterable[Document], file: FileContext) -> Iterator[Item]:
    task, samples = None, 0
    for document in documents:
        if document.member in _HEADERS:
            task = label_of(mapping_of(mapping_of(document.value).get("eval")).get("task"))
        elif _SAMPLE.fullmatch(document.member):
            samples += 1
            yield from run_reader("Inspect AI sample", partial(_runs, task=task))([document], file)
        elif document.member.endswith("/sample.json"):
            yield ReadProblem("broken", f"the sample {document.place} is in chunks. Give the log before chunking")
    if not samples:
        yield ReadProblem("foreign", "holds an Inspect AI log with no samples")


INSPECT_JSON = FileFormat("an Inspect AI log", _matches, run_reader("Inspect AI log", _runs))
INSPECT_EVAL = FileFormat(
    INSPECT_JSON.name, lambda names: any(name in _HEADERS for name in names), _read_archive, scope="zip"
)


def _run(sample: _Fields, name: str, task: str | None) -> Trajectory:
    # The first version of the format kept events and attachments under `transcript`.
    transcript = mapping_of(sample.get("transcript"))
    attachments = _Attachments(sample.get("attachments") or transcript.get("content") or {})
    events = list(_before_scoring(sample.get("events") or transcript.get("events") or ()))
    items = _conversation(sample)
    missing = _missing_calls(items, events, mapping_of(sample.get("events_data")).get("messages") or ())
    messages: list[Message] = []
    for index in range(-1, len(items)):
        placed = [(index + 1, items[index])] if index >= 0 else []
        for position, item in (*placed, *((None, item) for item in missing[index])):
            messages += [item] if isinstance(item, Message) else _messages(attachments.resolved(item), position)
    # A retried sample keeps only its last attempt's messages, though the earlier calls took effect.
    retried = (event for retry in sample.get("error_retries") or () for event in retry.get("events") or ())
    if any(event.get("event") == "tool" for event in retried):
        messages.append(unread_message("an earlier attempt at the sample"))
    replies = [mapping_of(event.get("output")) for event in events if event.get("event") == "model"]
    offered = [tool for event in events if event.get("event") == "model" for tool in list_of(event.get("tools"))]
    counts = [reply.get("usage") for reply in replies] or list(mapping_of(sample.get("model_usage")).values())
    cached = total(counts, "input_tokens_cache_read", "input_tokens_cache_write")
    case, epoch = label_of(sample["id"]), sample.get("epoch", 1)
    id = f"{name}:{case}" if epoch == 1 else f"{name}:{case}:epoch-{epoch}"
    return replace(
        trajectory_from_messages(messages, id=id, tools=attachments.resolved(_distinct(offered))),
        case_id=f"{task}/{case}" if task else case,
        usage=Usage(total(counts, "input_tokens") + cached, total(counts, "output_tokens")),
        error=text_of(mapping_of(sample.get("error")).get("message")),
    )


def _conversation(sample: _Fields) -> list[_Fields]:
    """Return a sample's messages. A solver that calls the model itself may leave only the input and the output."""
    given = sample["messages"] or sample["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    choices = mapping_of(sample.get("output")).get("choices")
    is_answered = any(item.get("role") == "assistant" for item in items)
    return [*items, choices[0]["message"]] if choices and not is_answered else items


def _distinct(tools: Iterable[_Fields]) -> list[_Fields]:
    return list({tool["name"]: tool for tool in tools}.values())


class _Attachments:
    """The long texts of a sample, which its other fields refer to. Many references to one count towards the limit."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts, self._size = texts, 0

    def resolved(self, value: Any) -> Any:
        """Return the value with each reference replaced by its text, or by None where that is missing."""
        if isinstance(value, list):
            return [self.resolved(item) for item in value]
        if isinstance(value, dict):
            is_media = value.get("type") in _MEDIA and isinstance(value.get(value["type"]), str)
            return value if is_media else {key: self.resolved(item) for key, item in value.items()}
        if not isinstance(value, str) or not (reference := _ATTACHMENT.fullmatch(value)):
            return value
        text = self._texts.get(reference[1])
        self._size += len(text or "")
        if self._size > MAX_DOCUMENT_BYTES:
            raise UnreadableFile(TOO_LARGE)
        return text


def _messages(item: _Fields, position: int | None) -> list[Message]:
    if item.get("role") == "tool":
        return [Message("tool", results=(_result(item),), position=position)]
    if unknown := unknown_role(item):
        return unknown
    content = item.get("content")
    calls = [
        {"id": call.get("id"), "name": call["function"], "arguments": call.get("arguments")}
        for call in item.get("tool_calls") or ()
    ]
    parts = [part for block in content for part in _parts(block)] if isinstance(content, list) else content
    return messages_at(position, {"role": item["role"], "content": parts, "tool_calls": calls})


def _parts(block: Any) -> list[Any]:
    """Split a provider's own tool, which is one block here, into its call and its result."""
    if not has_keys(block, "tool_type"):
        return [block]
    call = {"type": "tool_use", "id": block["id"], "name": block["name"], "input": block["arguments"]}
    outcome = {"content": block.get("error") or block.get("result"), "is_error": bool(block.get("error"))}
    return [call, {"type": "tool_result", "tool_use_id": block["id"], **outcome}]


def _result(item: _Fields) -> ToolResult:
    error, content = mapping_of(item.get("error")), item.get("content")
    if isinstance(content, list):
        content = [
            {"type": "text", "text": f"[{block['type']}]"} if mapping_of(block).get("type") in _MEDIA else block
            for block in content
        ]
    said = result_text(content)
    text = "\n".join(filter(None, (text_of(error.get("message")), said))) or said
    is_denied = error.get("type") == "approval"
    call_id, name = label_of(item.get("tool_call_id")), label_of(item.get("function"))
    return ToolResult(text, call_id, name, is_error=bool(error) and not is_denied, never_ran=is_denied)


def _before_scoring(events: Iterable[_Fields]) -> Iterator[_Fields]:
    """Yield the events that are not a scorer's. Older logs mark scorers by steps, and nest a tool's events in it."""
    scoring_spans: set[str] = set()
    in_scoring_step = False
    for event in events:
        is_scorer = event.get("type") in _SCORING
        if event.get("event") == "span_begin" and (is_scorer or event.get("parent_id") in scoring_spans):
            scoring_spans.add(event["id"])
        elif event.get("event") == "step" and is_scorer:
            in_scoring_step = event.get("action") == "begin"
        elif not in_scoring_step and event.get("span_id") not in scoring_spans:
            yield event
            yield from _before_scoring(event.get("events") or ())


def _missing_calls(
    items: Sequence[_Fields], events: Sequence[_Fields], pooled: Iterable[_Fields]
) -> defaultdict[int, list[Any]]:
    """Find the calls that only the events hold, as messages, by the index of the message after which they belong.

    That is the last message known to come before them.
    """
    index_of = {item["id"]: index for index, item in enumerate(items) if item.get("id")}
    shown: Counter[str] = Counter()
    for index, item in enumerate(items):
        for call in item.get("tool_calls") or ():
            shown[call["id"]] += 1
            index_of.setdefault(call["id"], index)
    known = {*shown, *(event["id"] for event in events if event.get("event") == "tool")}
    prompts = (item for event in events if event.get("event") == "model" for item in event.get("input") or ())
    results = {item.get("tool_call_id"): item for item in (*pooled, *prompts) if item.get("role") == "tool"}
    missing: defaultdict[int, list[Any]] = defaultdict(list)
    last = next((index for index, item in enumerate(items) if item.get("role") == "assistant"), len(items)) - 1
    for event in events:
        if event.get("event") == "tool" and shown[event["id"]]:
            shown[event["id"]] -= 1
            last = max(last, index_of[event["id"]])
        elif event.get("event") == "tool":
            outcome = {"role": "tool", "tool_call_id": event["id"], "content": event.get("result")}
            missing[last] += [_request(event), {**outcome, "error": event.get("error")}]
        elif event.get("event") == "model":
            choices = mapping_of(event.get("output")).get("choices")
            reply = choices[0]["message"] if choices else {}
            last = max(last, index_of.get(reply.get("id"), last))
            # An agent that runs outside Inspect, behind its bridge, leaves no tool events.
            for call in reply.get("tool_calls") or ():
                if call["id"] not in known:
                    known.add(call["id"])
                    result = results.get(call["id"])
                    missing[last] += [_request(call), result] if result else [unread_message(_UNANSWERED)]
    return missing


def _request(call: _Fields) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [{key: call.get(key) for key in _CALL_KEYS}]}
