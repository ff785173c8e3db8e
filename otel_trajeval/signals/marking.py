"""Marks each step with its status and effect, and finds the regions of a run that the judge should read closely.

A status comes from the rule profile and from what the span recorded. An effect says whether a tool changes anything.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache

from otel_trajeval.model import Effect, Hint, RuleMatch, Status, Step, ToolDefinition, Trajectory, replaced
from otel_trajeval.signals.profile import Profile
from otel_trajeval.util.json import parse_or_none
from otel_trajeval.util.text import clip, jaccard, normalise, words

_GETS = frozenset(words("describe fetch get inspect lookup retrieve"))
# These count as reads, but a tool such as `select_seat` may do what the agent then claims.
_MAY_ACT = frozenset(words("ask browse compute convert download extract load plan review scan select status visit"))
_READS = frozenset(
    words("""
    analyse analyze calc calculate calculator can check compare count detect diff estimate explain find glob grep has
    is list locate look ls parse preview query quote read recommend scrape search show simulate suggest summarise
    summarize think translate validate verify view
    """)
).union(_GETS, _MAY_ACT)
_WRITES = frozenset(
    words("""
    activate add append apply approve archive assign block book buy cancel change charge checkout clear close commit
    confirm create deactivate delete deploy deposit destroy disable dispatch drop edit enable enroll erase escalate
    exchange grant insert install invite issue kill merge mkdir modify move notify patch pay place post provision
    publish purchase purge push put rebook reboot refund register reimburse reject remove rename renew replace reply
    reschedule reserve reset restart restore return revert revoke rm rollback save schedule sell send set ship submit
    subscribe suspend terminate toggle transfer truncate unlock unsubscribe update upgrade upload upsert waive wipe
    wire withdraw write
    """)
)
# Alone these verbs may be nouns, as in `lock_state` and `turn_count`.
_WRITE_PHRASE = re.compile(r"\b(?:turn o(?:n|ff)|scale (?:up|down|deployment)|lock (?:door|card)|(?:dis)?arm alarm)\Z")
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
    """Guess whether a tool reads or writes, for when no policy says.

    MCP's annotations decide, and then the first verb of the name or the description. An unknown verb counts as a read.
    """
    annotations = definition.annotations if definition else {}
    if annotations.get("readOnlyHint") is True:
        return "read"
    if annotations.get("readOnlyHint") is False or annotations.get("destructiveHint") is True:
        return "write"
    return _by_name(name[:200]) or _by_description(definition.description if definition else "") or "read"


@lru_cache(maxsize=1024)
def is_lookup(name: str) -> bool:
    """Tell whether a tool's name shows that it only looks. `mark_as_read` and `verify_and_pay` do not."""
    parts = name_parts(name)
    looks = (_READS - _MAY_ACT).intersection(parts[:1]) or _GETS.intersection(parts) or name.startswith("查")
    return bool(looks) and {"and", "or"}.isdisjoint(parts) and parts[:2] != ["check", "in"]


def name_parts(tool: str) -> list[str]:
    """Split a tool's name into words, without the prefix of its MCP server."""
    return [part.lower() for part in _NAME_PART.findall(tool.rpartition("__")[2])]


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
    return "write" if _WRITE_PHRASE.search(" ".join(parts)) else _by_chinese(name)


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


RECORDED = "span_status"
"""The name of the match that stands for the telemetry's own status."""
_READ_FROM_FIELDS = ("error_field", "service_failure", "shell_failed", "failed_state")
_VERB_OF_STATE = {"rejected": "reject", "denied": "deny", "declined": "decline"}
SEVERITY: dict[Status, int] = {"ok": 0, "warning": 1, "error": 2}


def mark(
    trajectory: Trajectory, profile: Profile, effect_of: Callable[[str], Effect | None] = lambda _: None
) -> Trajectory:
    """Set each step's `status`, `matches` and `effect`.

    Earlier marks are replaced, so that a stored run can be marked again with a new profile.
    """
    definitions = {tool.name: tool for tool in trajectory.tools}

    @cache
    def effect(name: str) -> Effect:
        return effect_of(name) or tool_effect(name, definitions.get(name))

    def marked(step: Step) -> Step:
        step_effect = effect(step.name) if step.type == "tool" else None
        status, matches = _status_and_matches(step, step_effect, profile)
        if (status, matches, step_effect) == (step.status, step.matches, step.effect):
            return step
        return replaced(step, status=status, matches=matches, effect=step_effect)

    return replaced(
        trajectory,
        steps=tuple(map(marked, trajectory.steps)),
        earlier_steps=tuple(map(marked, trajectory.earlier_steps)),
    )


def _status_and_matches(step: Step, effect: Effect | None, profile: Profile) -> tuple[Status, tuple[RuleMatch, ...]]:
    """Return a step's status and matches. The status is the worse of the profile's and the recorded one."""
    matches = () if step.paused else profile.match(step.output, step.type, step.name)
    if step.error and not (matches or step.paused):
        matches = profile.match(step.error, "tool", step.name)
    elif matches and matches[0].rule in _READ_FROM_FIELDS:
        matches = _of_the_call(step, effect, matches)
    status = matches[0].status if matches else "ok"
    recorded = _recorded_status(step)
    if recorded == "ok":
        return status, matches
    own = RuleMatch(RECORDED, recorded, quote=clip((step.error or "").strip().partition("\n")[0], 240).rstrip("…"))
    return max(status, recorded, key=SEVERITY.__getitem__), (*matches, own)


def _of_the_call(step: Step, effect: Effect | None, matches: tuple[RuleMatch, ...]) -> tuple[RuleMatch, ...]:
    """Leave out a failure that is the state of what the call looked up or wrote, such as a job or a rejected claim."""
    record, asked = (
        value if isinstance(value := parse_or_none(text), dict) else {} for text in (step.output, step.input)
    )
    if record.get("success") is False or record.get("ok") is False:
        return matches
    parts, state = name_parts(step.name), str(record.get("status") or record.get("state") or "").lower()
    ids = [value for key, value in record.items() if key.lower().endswith(("id", "name", "arn"))]
    is_asked_for = not _GETS.isdisjoint(parts) and any(value in ids for value in asked.values())
    if matches[0].rule == "failed_state":
        ordered = {*parts[:1], *(str(asked.get(key)).lower() for key in ("status", "state", "action", "decision"))}
        is_looked_up = effect == "read" and (is_asked_for or parts[-1:] == ["status"])
        return matches[1:] if is_looked_up or not ordered.isdisjoint((state, _VERB_OF_STATE.get(state))) else matches
    if effect == "read" and is_asked_for and state.isalpha() and state != "error":
        # An error beside a state is probably the record's own. It may be the call's, so no policy counts on a success.
        return (RuleMatch("failed_state", "warning", quote=matches[0].quote),)
    return matches[1:] if asked.get("error") and asked["error"] == record.get("error") else matches


def reports_failure(step: Step) -> bool:
    """Whether a result tells of a failure or a refusal that may be the call's own, though it is not an error."""
    return any(match.rule in ("failed_state", "failed_request") for match in step.matches)


def _recorded_status(step: Step) -> Status:
    """Return the status that the telemetry gave. Once a step has been marked, its matches hold that status."""
    if not step.matches:
        return step.status
    return next((match.status for match in step.matches if match.rule == RECORDED), "ok")


MAX_REGION = 10
SIMILAR = 0.7
_REACH = 8
_FINGERPRINT_CHARACTERS = 400


def find_hints(marked: Trajectory) -> tuple[Hint, ...]:
    """Return a region of related steps around each error and then each warning, for the judge to read closely.

    A step inside an earlier region of the same rules adds no hint of its own.
    """
    regions = _Regions(marked.steps)
    covered: set[tuple[int, tuple[str, ...]]] = set()
    hints = []
    for step in sorted((step for step in marked.steps if step.status != "ok"), key=lambda step: -SEVERITY[step.status]):
        rules = tuple(match.rule for match in step.matches)
        if (step.step_id, rules) in covered:
            continue
        region = regions.around(step)
        covered.update((step_id, rules) for step_id in region)
        categories = dict.fromkeys(category for match in step.matches for category in match.categories)
        hints.append(Hint(step.step_id, region, rules, tuple(categories)))
    return tuple(hints)


class _Regions:
    """Finds the steps that are related to a given one: its neighbours, its retries and steps that look like it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._fingerprint = cache(lambda step_id: _fingerprint_of(steps[step_id - 1]))
        self._by_tool: dict[str, list[int]] = defaultdict(list)
        self._by_input: dict[tuple[str, str], list[int]] = defaultdict(list)
        for step in steps:
            if step.type == "tool":
                self._by_tool[step.name].append(step.step_id)
            if step.input:
                self._by_input[step.name, step.input].append(step.step_id)

    def around(self, anchor: Step) -> tuple[int, ...]:
        region: set[int] = set()
        for step_id in self._related(anchor):
            if 0 < step_id <= len(self._steps):
                region.add(step_id)
            if len(region) == MAX_REGION:
                break
        return tuple(sorted(region))

    def _related(self, anchor: Step) -> Iterator[int]:
        """Yield related steps, the closest relations first, since a region's size is capped."""
        here = anchor.step_id
        yield from (here, here - 1, here + 1)
        yield from _nearest(self._by_input.get((anchor.name, anchor.input), ()), here, 4)
        if anchor.type == "tool":
            yield from (near for near in _nearest(self._by_tool[anchor.name], here, 1) if abs(near - here) <= _REACH)
        for step in self._steps[max(here - 1 - _REACH, 0) : here + _REACH]:
            if (
                step.type == anchor.type
                and jaccard(self._fingerprint(here), self._fingerprint(step.step_id)) >= SIMILAR
            ):
                yield step.step_id


def _fingerprint_of(step: Step) -> frozenset[str]:
    heads = (text[:_FINGERPRINT_CHARACTERS] for text in (step.input, step.output or step.error or ""))
    return frozenset(words(normalise(" ".join(heads))))


def _nearest(step_ids: Sequence[int], here: int, each_side: int) -> Sequence[int]:
    position = bisect_left(step_ids, here)
    return step_ids[max(position - each_side, 0) : position + each_side + 1]
