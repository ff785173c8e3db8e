"""Two versions' runs, matched by the case that they attempted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from otel_trajeval.reports.selection import Run, is_sampled
from otel_trajeval.reports.statistics import Change, Sample, change

Sides = tuple[Sequence[Run], Sequence[Run]]


@dataclass(frozen=True)
class Pairing:
    base: Sequence[Run]
    candidate: Sequence[Run]
    cases: Mapping[str, Sides]
    """The cases that both sides attempted."""
    rest: Sides
    sampled: bool

    @classmethod
    def of(cls, base: Sequence[Run], candidate: Sequence[Run]) -> "Pairing":
        before, after = _by_case(base), _by_case(candidate)
        cases = {case: (before[case], after[case]) for case in sorted(before.keys() & after.keys())}
        rest = (
            [run for run in base if case_of(run) not in cases],
            [run for run in candidate if case_of(run) not in cases],
        )
        return cls(base, candidate, cases, rest, is_sampled(base) or is_sampled(candidate))

    def change(self, measure: Callable[[Sequence[Run]], Sample], *, binary: bool = False) -> Change | None:
        """Within cases, unless the judge sampled: the cases judged on both sides would then be a skewed few."""
        strata = [(self.base, self.candidate)] if self.sampled else [*self.cases.values(), self.rest]
        return change([(measure(base), measure(candidate)) for base, candidate in strata], binary=binary)


def case_of(run: Run) -> str:
    """A run that names no case pairs by its id, as chat logs of the same name do."""
    return run.verdict.case_id or run.verdict.trajectory_id


def _by_case(runs: Iterable[Run]) -> Mapping[str, list[Run]]:
    cases = defaultdict(list)
    for run in runs:
        cases[case_of(run)].append(run)
    return cases
