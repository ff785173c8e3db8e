"""Step headers, and the folding of quiet steps where there are too many for the budget."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import groupby

from otel_trajeval.model import Step
from otel_trajeval.serialize.notation import CUT, RESULT, counted, mark, name

_INITIAL = re.compile(r"→|[A-Z]|(?<![^\W_])[^\W_]")
_MAX_SHORT_NAMES = 12
_FOLD_LINE = 60
_CONTENT_OF_A_KEPT_STEP = 120
_STEPS_AT_THE_END = 6


def label(step: Step) -> str:
    """The type, and who acted. A model's name is left out where an agent's is known."""
    if step.type in ("tool", "retrieval", "guardrail"):
        who = " by ".join(name(text) for text in (step.name, step.agent if step.depth else None) if text)
    else:
        speaker = (step.name or step.agent) if step.type != "llm" else (step.agent or step.name)
        who = name(speaker) if speaker and speaker not in (step.type, "assistant") else ""
    return f"{step.type} {who}".rstrip() + (f"→{name(step.recipient)}" if step.recipient else "")


def short_names(steps: Sequence[Step]) -> dict[str, str]:
    """Initials for the speakers that recur. Tools keep their names, which are evidence."""
    counts = Counter(label(step) for step in steps if step.type not in ("tool", "user"))
    names: dict[str, str] = {}
    for full, count in counts.most_common(_MAX_SHORT_NAMES):
        initials = "".join(_INITIAL.findall(full.partition(" ")[2]))[:5].upper()
        if count > 2 and initials:
            names[full] = f"{initials}~{len(names)}" if initials in names.values() else initials
    return names


def header(step: Step, short: Mapping[str, str]) -> str:
    who = label(step)
    facts = [f"{step.step_id if step.step_id > 0 else 'earlier'} {short.get(who, who)}"]
    if step.status != "ok":
        facts.append(step.status)
    if step.retry_of is not None and step.retry_of > 0:
        facts.append(f"retry of {step.retry_of}")
    if step.paused:
        facts.append("paused for approval")
    if step.input_lost:
        facts.append("input lost")
    if step.output_lost:
        facts.append("output lost")
    return mark(", ".join(facts))


def least_room(step: Step, heading: str) -> int:
    """What a step takes with all its content cut."""
    has_output = bool(step.output or step.error)
    return len(heading) + 1 + (len(CUT) + 1) * (bool(step.input) + has_output) + len(RESULT) * bool(step.input)


def fold(steps: Sequence[Step], short: Mapping[str, str], room: int, wanted: Set[int]) -> Iterator[Step | str]:
    """The steps that matter most and fit the room, with one line for each run of the others."""
    kept: set[int] = set()
    room -= _FOLD_LINE
    for index in sorted(range(len(steps)), key=lambda index: _rank(steps, index, wanted)):
        opens_a_gap = index - 1 not in kept and index + 1 not in kept
        room -= least_room(steps[index], header(steps[index], short)) + _FOLD_LINE * opens_a_gap
        if room < 0:
            break
        room -= _CONTENT_OF_A_KEPT_STEP
        kept.add(index)
    for is_kept, run in groupby(enumerate(steps), key=lambda pair: pair[0] in kept):
        members = [step for _, step in run]
        yield from members if is_kept else [_fold_line(members)]


def _rank(steps: Sequence[Step], index: int, wanted: Set[int]) -> tuple[int, int]:
    step, from_the_end = steps[index], len(steps) - 1 - index
    reasons = (
        from_the_end == 0 or index == 0,
        step.step_id in wanted,
        from_the_end < _STEPS_AT_THE_END,
        step.status == "error",
        step.status == "warning",
        step.type == "user",
        step.effect == "write",
        True,
    )
    return reasons.index(True), min(2 * index + 1, from_the_end)


def _fold_line(steps: Sequence[Step]) -> str:
    first, last = steps[0].step_id, steps[-1].step_id
    which = f"steps {first}-{last}" if first > 0 else counted(len(steps), "earlier step")
    flagged = sum(step.status != "ok" for step in steps)
    return mark(f"{which} folded, {f'{flagged} not' if flagged else 'all'} ok")
