"""Which attempt a step repeats."""

import re
from collections.abc import Iterator, Sequence

from otel_trajeval.ingest.steps.drafts import Draft
from otel_trajeval.text.jsontext import canonical, parse_or_none

# Rule profiles decide later what counts as a failure. This only has to tell a second try from a second look.
_TROUBLE = re.compile(
    r"(?:error|exception)s?\b(?!['\"]?: ?(?:null|none|false|0|\[\]|\"\"))|\bfail(?:ed|ure)\b|\btimeout\b|rate.limit"
)
_TROUBLE_STEMS = ("error", "exception", "fail", "timeout", "limit")
"""Each match of `_TROUBLE` holds one, and these are ten times quicker to look for."""
_TROUBLE_PHRASES = (
    *("traceback", "timed out", "unavailable", "too many requests", "try again", "not found", "denied", "refused"),
    *("错误", "失败", "超时"),
)
_HEAD = 160


def retried_positions(drafts: Sequence[Draft]) -> Iterator[tuple[int, int]]:
    """Pairs of positions: a retry, and the attempt that went wrong before it.

    A retry repeats the arguments, or is the very next tool call and goes to the same tool. Polling is not retrying.
    """
    troubled: dict[tuple[str | None, str], dict[str, int]] = {}
    last_use = {(draft.agent, draft.name): draft for draft in drafts}
    last_tool: int | None = None
    failed_replies: dict[str | None, int] = {}
    for position, draft in enumerate(drafts):
        if draft.type == "llm":
            if (failed := failed_replies.pop(draft.agent, None)) is not None:
                yield position, failed
            if draft.failed:
                failed_replies[draft.agent] = position
        elif draft.type in ("tool", "retrieval"):
            tool = draft.agent, draft.name
            attempts = troubled.setdefault(tool, {})
            if attempts and (earlier := _take_attempt(attempts, draft, drafts, last_tool)) is not None:
                yield position, earlier
            if draft is not last_use[tool] and _went_wrong(draft):
                attempts[_arguments(draft)] = position
            last_tool = position


def _went_wrong(draft: Draft) -> bool:
    head = draft.output[:_HEAD].lower()
    if draft.failed or any(map(head.__contains__, _TROUBLE_PHRASES)):
        return True
    return any(map(head.__contains__, _TROUBLE_STEMS)) and _TROUBLE.search(head) is not None


def _take_attempt(attempts: dict[str, int], draft: Draft, drafts: Sequence[Draft], last: int | None) -> int | None:
    key = _arguments(draft)
    if key not in attempts and last is not None and attempts.get(previous := _arguments(drafts[last])) == last:
        key = previous
    if key not in attempts or (draft.requester and draft.requester is drafts[attempts[key]].requester):
        return None
    return attempts.pop(key)


def _arguments(draft: Draft) -> str:
    try:
        return canonical(parse_or_none(draft.input) or draft.input)
    except RecursionError:
        return draft.input
