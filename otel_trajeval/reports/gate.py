"""Whether a candidate may ship."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from otel_trajeval.reports.pairing import Pairing, case_of
from otel_trajeval.reports.selection import Run
from otel_trajeval.reports.statistics import Change, Sample
from otel_trajeval.reports.summary import broken_rules
from otel_trajeval.reports.wording import counted, percent, points

# The chances of a false alarm, which together stay under 5%. The second is shared by all scores and rules.
FAILURE_RATE_ALPHA = 0.025
OTHER_ALPHA = 0.01
_TRIALS_TO_SHOW_MENDING = 3


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True, slots=True)
class RuleChange:
    rule: str
    base: int
    """How many runs broke it, as is `candidate`."""
    candidate: int
    new_cases: tuple[str, ...]
    """Where it is newly broken. Empty for a rule that the base breaks now and then, which is held to its rate."""
    rate: Change | None
    explanation: str


def rule_changes(pairing: Pairing) -> tuple[RuleChange, ...]:
    before, after = _breaches(pairing.base), _breaches(pairing.candidate)
    return tuple(
        RuleChange(
            rule,
            len(before[rule]),
            len(after[rule]),
            _new_cases(rule, before[rule], after[rule], pairing),
            pairing.change(partial(_breaking, rule), binary=True),
            next(
                found.explanation for found in (after[rule] or before[rule])[0].verdict.violations if found.rule == rule
            ),
        )
        for rule in sorted(before.keys() | after.keys())
    )


def run_checks(
    pairing: Pairing,
    failure_rate: Change | None,
    scores: Mapping[str, Change],
    rules: Sequence[RuleChange],
    max_unevaluated: float,
) -> Iterator[Check]:
    alpha = OTHER_ALPHA / max(len(scores) + sum(rule.base > 0 for rule in rules), 1)
    yield _violations(rules, alpha)
    yield _failure_rate(failure_rate)
    if scores:
        fallen = [f"{name} by {-score.difference.value:.2f}" for name, score in scores.items() if score.fell(alpha)]
        yield Check("scores", not fallen, f"Fell: {', '.join(fallen)}." if fallen else "None fell beyond noise.")
    shares = _unevaluated(pairing.base), _unevaluated(pairing.candidate)
    yield Check(
        "runs evaluated",
        max(shares) <= max_unevaluated,
        f"Not evaluated: {percent(shares[0])} of the base and {percent(shares[1])} of the candidate. "
        f"The limit is {percent(max_unevaluated)}.",
    )


def _violations(rules: Sequence[RuleChange], alpha: float) -> Check:
    problems = []
    for rule in rules:
        if rule.new_cases:
            problems.append(f"{rule.rule} is newly broken in {counted(len(rule.new_cases), 'case')}.")
        elif rule.rate and rule.rate.rose(alpha):
            problems.append(f"{rule.rule} is broken more often, by {points(rule.rate.difference)}.")
    known = ", ".join(rule.rule for rule in rules if rule.candidate)
    calm = f"The base also breaks {known}, and any difference is within noise." if known else "None is new."
    return Check("hard violations", not problems, " ".join(problems) or calm)


def _failure_rate(rate: Change | None) -> Check:
    if rate is None:
        return Check("failure rate", False, "The two sides have no evaluated runs to compare.")
    detail = f"{percent(rate.base)} to {percent(rate.candidate)}: {points(rate.difference)}."
    return Check("failure rate", not rate.rose(FAILURE_RATE_ALPHA), detail)


def _new_cases(rule: str, before: Sequence[Run], after: Sequence[Run], pairing: Pairing) -> tuple[str, ...]:
    """A breach in a new place is a change only if the known breaches are not down to chance."""
    known = {case_of(run) for run in before}
    if not known <= pairing.cases.keys():
        return ()
    if not all(_is_steady(rule, *pairing.cases[case]) for case in known):
        return ()
    return tuple(sorted({case_of(run) for run in after} - known))


def _is_steady(rule: str, base: Sequence[Run], candidate: Sequence[Run]) -> bool:
    """Every trial breaks the rule, or the candidate has mended the case. Few trials cannot tell mending from luck."""
    before, after = ({rule in broken_rules(run.verdict) for run in side} for side in (base, candidate))
    mended = after == {False} and min(len(base), len(candidate)) >= _TRIALS_TO_SHOW_MENDING
    return before == {True} and (after == {True} or mended)


def _breaches(runs: Sequence[Run]) -> defaultdict[str, list[Run]]:
    breaches = defaultdict(list)
    for run in runs:
        for rule in broken_rules(run.verdict):
            breaches[rule].append(run)
    return breaches


def _breaking(rule: str, runs: Sequence[Run]) -> Sample:
    return [(rule in broken_rules(run.verdict), 1.0) for run in runs]


def _unevaluated(runs: Sequence[Run]) -> float:
    """Out of the runs that were meant to be judged, or sampling would hide a judge that always fails."""
    meant = [run for run in runs if run.verdict.judge.status != "not_sampled"]
    return sum(run.verdict.outcome == "not_evaluated" for run in meant) / max(len(meant), 1)
