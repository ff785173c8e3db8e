"""Logs of messages: OpenAI's and Anthropic's, τ-bench runs, and the histories of agent teams.

Only the keys named here are read, so a data set's answers never reach a trajectory.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from otel_trajeval.ingest.chat_logs.teams import is_team_log, read_team_log
from otel_trajeval.ingest.chat_logs.transcript import trajectory_from_messages
from otel_trajeval.ingest.content.messages import parse_messages
from otel_trajeval.ingest.content.values import first_of, label_of, list_of, mapping_of
from otel_trajeval.model import Trajectory, Usage

_MESSAGE_LISTS = ("messages", "traj", "history", "chat_history", "conversation", "trajectory", "input", "contents")
_CONTENT_KEYS = frozenset({"content", "parts", "tool_calls", "function_call"})
_ROLELESS_TYPES = frozenset({"reasoning", "human", "ai", "system", "tool"})


def read_chat_log(document: Any, *, id: str) -> list[Trajectory] | None:
    """The runs in a list of messages, an object that holds one, or a list of either. None for anything else."""
    if (run := _read_run(document, id)) is not None:
        return [run]
    if not isinstance(document, list):
        return None
    runs = [_read_run(item, id if len(document) == 1 else f"{id}:{number}") for number, item in enumerate(document, 1)]
    return [run for run in runs if run is not None] or None


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("role"), str):
        return not _CONTENT_KEYS.isdisjoint(value)
    kind = value.get("type")
    if not isinstance(kind, str):
        return False
    return kind.endswith(("_call", "_call_output")) or (
        kind in _ROLELESS_TYPES and not {"content", "data", "summary"}.isdisjoint(value)
    )


def is_exchange(document: Any) -> bool:
    """One request to a model with its response, as a proxy logs them."""
    return isinstance(document, dict) and isinstance(document.get("response"), dict)


def continues(later: Trajectory, earlier: Trajectory) -> bool:
    """Whether one exchange replays all of another, and goes on."""
    return len(later.steps) > len(earlier.steps) and all(
        (old.type, old.input) == (new.type, new.input) and (old.output_lost or old.output == new.output)
        for old, new in zip(earlier.steps, later.steps, strict=False)
    )


def _read_run(document: Any, id: str) -> Trajectory | None:
    log = document if isinstance(document, dict) else {"messages": document}
    request = _body(log.get("request")) or log
    response = _body(log.get("response")) or log
    asked, replies = _message_list(request), _replies(response)
    if not asked and replies and isinstance(request.get("input"), str):
        asked = [{"role": "user", "content": request["input"]}]
    if not asked:
        return None
    if is_team_log(log, asked):
        return read_team_log(log, asked, id=id)
    system = parse_messages([{"role": "system", "content": first_of(request, ("system", "instructions")) or ""}])
    # A system prompt that stands beside the list is not one of its messages, and has no position.
    run = trajectory_from_messages(
        parse_messages([*asked, *replies], numbered=True),
        id=id,
        system="".join(message.text for message in system),
        tools=list_of(first_of(request, ("tools", "functions"))),
    )
    return _named(replace(run, usage=_usage(mapping_of(response.get("usage")))), log) if run.steps else None


def _body(value: Any) -> Mapping[str, Any]:
    """Batch files and HTTP logs wrap what was sent in `body`."""
    wrapper = mapping_of(value)
    return mapping_of(wrapper.get("body")) or wrapper


def _message_list(request: Mapping[str, Any]) -> list[Any]:
    for key in _MESSAGE_LISTS:
        items = request.get(key)
        if isinstance(items, list) and sum(map(is_message, items)) * 2 >= len(items) > 0:
            return items
    return []


def _replies(response: Mapping[str, Any]) -> list[Any]:
    if choices := list_of(response.get("choices")):
        return [mapping_of(choices[0]).get("message")]
    if is_message(response):
        return [response]
    output = response.get("output")
    return [item for item in output if is_message(item)] if isinstance(output, list) else []


def _usage(usage: Mapping[str, Any]) -> Usage:
    def total(*keys: str) -> int:
        return sum(count for key in keys if isinstance(count := usage.get(key), int))

    # Anthropic counts cached tokens apart.
    cached = total("cache_read_input_tokens", "cache_creation_input_tokens")
    return Usage(
        total("prompt_tokens") or total("input_tokens") + cached, total("completion_tokens") or total("output_tokens")
    )


def _named(run: Trajectory, log: Mapping[str, Any]) -> Trajectory:
    task, trial = label_of(log.get("task_id")), label_of(log.get("trial"))
    if task is None:
        return replace(run, case_id=label_of(log.get("case_id")))
    return replace(run, id=f"task-{task}-trial-{trial}" if trial else f"task-{task}", case_id=task)
