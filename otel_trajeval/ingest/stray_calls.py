"""Find the calls that are recorded outside a run's messages: in an agent span's output, or beside a log's messages.

Such a record mostly repeats the run's steps. Nothing says where another call would belong among them, so it is only
reported.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import Any

from otel_trajeval.ingest.agent_signs import words_of
from otel_trajeval.ingest.drafts import Draft
from otel_trajeval.ingest.duplicates import is_same_tool
from otel_trajeval.ingest.messages import langchain_type, parse_messages
from otel_trajeval.ingest.parts import ToolCall, argument_key, tool_call
from otel_trajeval.ingest.unread import ARGUMENT_KEYS, called_name
from otel_trajeval.ingest.values import mapping_of
from otel_trajeval.model import Step

_NOT_EVENTS = re.compile(
    r"(?:expect|ref(?:erence|s?$)|gold|ground$|truth|gt$|label|answers?$|target|reward|solution|ideal|oracle|correct$"
    r"|criteri|rubric|assert|grad(?:er|ing)|chosen|rejected|required|desired|forbidden|baseline|example|demo|shot"
    r"|plan(?:s|ned)?$|suggested|proposed|available|allowed|definition|declaration|schema|specs?$)"
)
_OFFERS = ("tools", "functions", "toolConfig", "tool_choice")
_MARKS_A_CALL = re.compile(r"(?:call|tool_?use|function|invocation)s?\b|intermediate_?steps", re.IGNORECASE)
_MARKS_A_STEP = re.compile(r"tool|call|(?<!trans)action|step|trace(?!_?id)|traj|event|history", re.IGNORECASE)
_KEYS_OF_A_CALL = frozenset({"function", *ARGUMENT_KEYS})
_OUTCOME_KEYS = ("result", "output", "response", "observation")
_EARLIER_TURNS = ("history", "chat_history")


@lru_cache(maxsize=1024)
def may_hold_events(key: object, last_turn: bool = False) -> bool:
    """Whether a key may hold what happened, as opposed to a data set's answers, examples, a plan or an offer."""
    is_earlier = last_turn and key in _EARLIER_TURNS
    return not (is_earlier or key in _OFFERS or any(map(_NOT_EVENTS.match, words_of(str(key)))))


class KnownCalls:
    """The calls among a run's steps, to compare other records with."""

    def __init__(self, steps: Iterable[Step | Draft]) -> None:
        self._by_name: defaultdict[str, list[Step | Draft]] = defaultdict(list)
        self._ids: set[tuple[str, str | None]] = set()
        self._arguments: dict[str, set[str | None]] = {}
        for step in steps:
            for name in filter(None, (step.name, step.alias)) if step.type not in ("llm", "user") else ():
                self._by_name[name].append(step)
                self._ids.add((name, step.call_id))

    def misses(self, value: Any, *, last_turn: bool = False) -> bool:
        """Whether a value records a call that is no step. With `last_turn`, only since the user last spoke."""
        return not all(self._has(name, fields) for name, fields in _calls_in(value, last_turn, self._by_name))

    def _has(self, name: str, fields: Mapping[str, Any]) -> bool:
        if isinstance(id := fields.get("id"), str) and (name, id) in self._ids:
            return True
        call = tool_call({**fields, "name": name})
        names = (each for each in self._by_name if is_same_tool(each, call.name, over_mcp=True))
        return any((call.id and (each, call.id) in self._ids) or self._was_given(each, call) for each in names)

    def _was_given(self, name: str, call: ToolCall) -> bool:
        """Whether a tool had these arguments, as far as both records have any."""
        if name not in self._arguments:
            inputs = (None if step.input_lost else step.input or None for step in self._by_name[name])
            self._arguments[name] = set(map(argument_key, inputs))
        return call.arguments == "{}" or not self._arguments[name].isdisjoint((None, argument_key(call.arguments)))


def _calls_in(value: Any, last_turn: bool, tools: Container[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each call at any depth of a value, with its name. Arguments and results are data, and are skipped."""
    pending = [("", value)]
    for key, item in pending:
        if isinstance(item, list):
            pending += [(key, inner) for inner in (takewhile(_is_not_users, reversed(item)) if last_turn else item)]
        elif not isinstance(item, dict) or ("tool" in (item.get("role"), item.get("type")) and "content" in item):
            continue
        elif not _KEYS_OF_A_CALL.isdisjoint(item) and (name := _recorded_name(key, item, tools)):
            yield name, item
        else:
            for inner_key, inner in item.items():
                if inner and isinstance(inner, (dict, list)) and may_hold_events(inner_key, last_turn):
                    pending.append((inner_key, inner))


def _recorded_name(key: str, item: Mapping[str, Any], tools: Container[str]) -> str | None:
    """Return the tool's name, if an object is a call.

    A guardrail or a job has a name, parameters and a result too, so the name or a key must point to the agent's work.
    """
    if isinstance(function := item.get("function"), dict):
        return called_name(function)
    if not (name := called_name(item)):
        return None
    has_outcome = not item.keys().isdisjoint(_OUTCOME_KEYS) and not item.keys() >= {"name", "input"}
    is_step = has_outcome and (name in tools or _MARKS_A_STEP.search(f"{key} {list(item)} {item.get('type')}"))
    return name if is_step or _MARKS_A_CALL.search(f"{key} {item.get('type')}") else None


def _is_not_users(item: Any) -> bool:
    """Whether an item is anything but a person's message. Some providers give a tool's result the user's role."""
    if not isinstance(item, dict) or (item.get("role") or langchain_type(item)) not in ("user", "human"):
        return True
    if isinstance(mapping_of(item.get("kwargs") or item.get("data") or item).get("content"), str):
        return False
    return any(message.results for message in parse_messages([item]))
