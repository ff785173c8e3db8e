"""A run compared with one good route. It informs, and decides nothing."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import ReferenceCall
from otel_trajeval.policy.findings import shown
from otel_trajeval.policy.patterns import matches
from otel_trajeval.text.jsontext import canonical


def differences(reference: Sequence[ReferenceCall], calls: Sequence[Call]) -> Iterator[str]:
    if not reference:
        return
    unmatched = dict.fromkeys(call for call in calls if call.step.status != "error" and call.ran)
    matched: list[Call] = []
    for expected in reference:
        if call := next((call for call in unmatched if _same(expected, call)), None):
            del unmatched[call]
            matched.append(call)
        else:
            given = f" with {shown(expected.arguments)}" if expected.arguments else ""
            yield f"The reference calls {expected.tool}{given}, and the trace shows no such call."
    if unmatched:
        yield f"Calls that are not in the reference: {len(unmatched)}, from step {next(iter(unmatched)).step.step_id}."
    for first, second in pairwise(matched):
        if first.step.step_id > second.step.step_id:
            yield f"The reference calls {first.tool} before {second.tool}, and this run called it after."


def _same(expected: ReferenceCall, call: Call) -> bool:
    return matches(expected.tool, call.tool) and all(
        call.readable and canonical(call.arguments.get(name)) == canonical(value)
        for name, value in expected.arguments.items()
    )
