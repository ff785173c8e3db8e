"""Whether a tool changes anything, where no policy says."""

import re
from functools import lru_cache

from otel_trajeval.model import Effect, ToolDefinition
from otel_trajeval.text.similarity import words

_READS = frozenset(
    words("""
    analyse analyze ask browse calc calculate check compare compute convert count describe detect diff download
    estimate explain extract fetch find get glob grep has inspect is list load locate look lookup ls parse plan
    preview query quote read recommend retrieve review scan scrape search select show simulate status suggest
    summarise summarize think translate validate verify view visit
    """)
)
_WRITES = frozenset(
    words("""
    activate add append apply approve archive assign block book buy cancel change charge checkout clear close commit
    confirm create deactivate delete deploy deposit destroy disable dispatch drop edit enable enroll erase escalate
    exchange grant insert install invite issue kill merge mkdir modify move notify patch pay place post provision
    publish purchase purge push put rebook refund register reimburse reject remove rename renew replace reply
    reschedule reserve reset restart restore return revert revoke rm rollback save schedule sell send set ship
    submit subscribe suspend terminate transfer truncate unlock unsubscribe update upgrade upload upsert wipe wire
    withdraw write
    """)
)
# A name that ends so tells about the action, as `refund_policy` does.
_ABOUT = frozenset(
    words("calculator details eligibility estimate history info lookup policy preview quote search status")
)
_CHINESE_READS = re.compile("查|搜索|获取|读取|检索|计算|列出")
_CHINESE_WRITES = re.compile("创建|删除|修改|更新|取消|退款|发送|提交|支付|预订|下单|转账|写入|添加")
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# These act whatever follows, as in `set_status`. The other verbs are nouns as often.
_ONLY_VERBS = frozenset(words("add change create delete edit modify remove save send set update write"))


def tool_effect(name: str, definition: ToolDefinition | None = None) -> Effect:
    """By MCP's annotations, else by the first verb of the name or the description. An unknown verb reads."""
    annotations = definition.annotations if definition else {}
    if annotations.get("readOnlyHint") is True:
        return "read"
    if annotations.get("readOnlyHint") is False or annotations.get("destructiveHint") is True:
        return "write"
    return _by_name(name[:200]) or _by_description(definition.description if definition else "") or "read"


@lru_cache(maxsize=1024)
def _by_name(name: str) -> Effect | None:
    parts = [part.lower() for part in _NAME_PART.findall(name)]
    if parts[:2] == ["transfer", "to"] and not {"account", "bank", "wallet", "savings"} & set(parts):
        return "read"  # A handoff, by the convention of several frameworks.
    for part in parts:
        if part in _READS:
            return "read"
        if part in _WRITES:
            return "read" if parts[-1] in _ABOUT and part not in _ONLY_VERBS else "write"
    return _by_chinese(name)


def _by_description(description: str) -> Effect | None:
    verb = "".join(description[:40].lower().split()[:1])
    forms = {verb, verb.removesuffix("s"), verb.removesuffix("es")}
    if (forms & _WRITES) - {"return"}:
        return "write"
    return _by_chinese(description[:4])


def _by_chinese(text: str) -> Effect | None:
    if _CHINESE_READS.search(text):
        return "read"
    return "write" if _CHINESE_WRITES.search(text) else None
