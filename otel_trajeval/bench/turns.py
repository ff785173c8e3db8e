"""A conversation as production sends it: one trace for each turn."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from otel_trajeval.model import Step, Trajectory


def split_turns(whole: Trajectory) -> Iterator[tuple[int, Trajectory]]:
    """Each turn, with how many steps came before it. A last message that nobody answered makes no trace."""
    steps = whole.steps
    starts = [at for at in range(1, len(steps)) if steps[at].type == "user" and steps[at - 1].type != "user"]
    for number, (start, end) in enumerate(pairwise([0, *starts, len(steps)]), 1):
        own = steps[start:end]
        if all(step.type == "user" for step in own):
            continue
        before = (*whole.earlier_steps, *steps[:start])
        yield start, replace(
            whole,
            id=f"{whole.id}-turn-{number}",
            conversation_id=whole.conversation_id or whole.id,
            task=own[0].output if own[0].type == "user" else whole.task,
            final_output=own[-1].output if own[-1].type == "llm" else "",
            steps=tuple(_moved(step, start) for step in own),
            earlier_steps=tuple(
                replace(step, step_id=step_id, retry_of=None, requested_by=None)
                for step_id, step in enumerate(before, -len(before))
            ),
        )  # fmt: skip


def _moved(step: Step, by: int) -> Step:
    def within(step_id: int | None) -> int | None:
        return step_id - by if step_id and step_id > by else None

    return replace(
        step, step_id=step.step_id - by, retry_of=within(step.retry_of), requested_by=within(step.requested_by)
    )
