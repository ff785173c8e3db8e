"""Every model call of a run repeats the history. What has been parsed is remembered while the run is read."""

from collections import deque
from typing import Any

from otel_trajeval.ingest.content.messages import Message, parse_messages
from otel_trajeval.ingest.content.values import text_of
from otel_trajeval.text.jsontext import parse_or_none

_THREADS_REMEMBERED = 4
# A reply has this, and its repeat in the next prompt may not.
_NO_FINISH_REASON = {"finish_reason": None}


class Repeats:
    def __init__(self) -> None:
        self.parsed: dict[object, list[Message]] = {}
        """By whatever the messages were parsed from."""
        self.instructions: tuple[Any, list[Message]] = (None, [])
        """The latest system prompt, as recorded and as parsed."""
        self._prompts: deque[tuple[str, list[Message]]] = deque(maxlen=_THREADS_REMEMBERED)
        self._last_reply: tuple[str | None, list[Message]] = (None, [])

    def messages(self, items: list[Any]) -> list[Message]:
        """Like `parse_messages`. Items with no role depend on their neighbours, and are not remembered."""
        for item in items:
            if not isinstance(item, dict) or "role" not in item:
                return parse_messages(items)
        if len(items) == 1:
            self._last_reply = _spelling(items[0]), parse_messages(items)
            return self._last_reply[1]
        messages: list[Message] = []
        for item in items:
            if (key := text_of(item)) is None or key not in self.parsed:
                self.parsed[key] = parse_messages([item])
            messages += self.parsed[key]
        return messages

    def note_prompt(self, json_text: str, messages: list[Message]) -> None:
        self._prompts.appendleft((json_text.removesuffix("]"), messages))

    def extended_prompt(self, json_text: str) -> list[Message] | None:
        """The messages of a prompt that only adds to a recent one. None for any other."""
        for head, known in self._prompts:
            extends = json_text.startswith(",", len(head)) and json_text.startswith(head)
            if extends and (added := parse_or_none("[" + json_text[len(head) + 1 :])) is not None:
                return known + self._added_messages(added)
        return None

    def _added_messages(self, items: list[Any]) -> list[Message]:
        spelling, reply = self._last_reply
        if spelling and items and _spelling(items[0]) == spelling:
            return parse_messages(items[1:], after=reply)
        return parse_messages(items)


def _spelling(item: Any) -> str | None:
    """Replies are compared as text, since Python takes `true` for 1."""
    return text_of(item | _NO_FINISH_REASON) if isinstance(item, dict) else None
