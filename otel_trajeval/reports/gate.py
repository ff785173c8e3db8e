"""The gate: pairs two versions' runs by test case, and decides whether the candidate is worse than the base."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from otel_trajeval.judge import broken_rules, has_lost_steps
from otel_trajeval.model import Verdict
from otel_trajeval.reports.layout import percent, points
from otel_trajeval.reports.statistics import Change, Sample, change
from otel_trajeval.store.selection import WeightedVerdict, is_answered, is_sampled
from otel_trajeval.util.json import fingerprint
from otel_trajeval.util.text import counted

Sides = tuple[Sequence[WeightedVerdict], Sequence[WeightedVerdict]]


@dataclass(frozen=True)
class Pairing:
    """Two versions' runs, matched by the case that they attempted."""

    base: Sequence[WeightedVerdict]
    candidate: Sequence[WeightedVerdict]
    cases: Mapping[str, Sides]
    """The cases that both sides attempted."""
    rest: Sides
    sampled: bool

    @classmethod
    def of(cls, base: Sequence[WeightedVerdict], candidate: Sequence[WeightedVerdict]) -> "Pairing":
        before, after = _by_case(base), _by_case(candidate)
        cases = {case: (before[case], after[case]) for case in sorted(before.keys() & after.keys())}
        rest = (
            [run for run in base if case_of(run) not in cases],
            [run for run in candidate if case_of(run) not in cases],
        )
        return cls(base, candidate, cases, rest, is_sampled(base) or is_sampled(candidate))

    def change(self, measure: Callable[[Sequence[WeightedVerdict]], Sample], *, binary: bool = False) -> Change | None:
        """Measure a change within cases.

        With a sampled judge it is unpaired, since few cases are judged on both sides.
        """
        strata = [(self.base, self.candidate)] if self.sampled else [*self.cases.values(), self.rest]
        return change([(measure(base), measure(candidate)) for base, candidate in strata], binary=binary)


def case_of(run: WeightedVerdict) -> str:
    """Return a run's case. A run that names none pairs by its id, as chat logs of the same name do."""
    return run.verdict.case_id or run.verdict.trajectory_id


def _by_case(runs: Iterable[WeightedVerdict]) -> Mapping[str, list[WeightedVerdict]]:
    cases = defaultdict(list)
    for run in runs:
        cases[case_of(run)].append(run)
    return cases


# The chances of a false alarm, which together stay under 5%. The second is shared by all scores and rules.
FAILURE_RATE_ALPHA = 0.025
OTHER_ALPHA = 0.01
_TRIALS_TO_SHOW_A_FIX = 3
_RUNS_TO_SHOW_ALWAYS = 5
_MAX_NAMED_RULES = 5
_NO_POLICY = fingerprint(None)

NamesOf = Callable[[Verdict], set[str]]
"""What is counted against a run: the rules that it broke, or the checks that could not be made on it."""


@dataclass(frozen=True, slots=True)
class Check:
    """One condition of the gate, and whether it held."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True, slots=True)
class RuleChange:
    """How often each side broke one rule."""

    rule: str
    base: int
    """How many of the base's runs broke it. `candidate` is the same count for the other side."""
    candidate: int
    new_cases: tuple[str, ...]
    """Where it is newly broken. Empty for a rule that the base breaks now and then, which is held to its rate."""
    rate: Change | None
    explanation: str


def rule_changes(pairing: Pairing) -> tuple[RuleChange, ...]:
    before, after = _runs_by(broken_rules, pairing.base), _runs_by(broken_rules, pairing.candidate)
    return tuple(
        RuleChange(
            rule,
            len(before[rule]),
            len(after[rule]),
            _new_cases(broken_rules, rule, before[rule], after[rule], pairing),
            pairing.change(partial(_having, broken_rules, rule), binary=True),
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
    known_gaps = _runs_by(_gaps, pairing.base)
    varying = sum(len(runs) < len(pairing.base) for runs in known_gaps.values())
    alpha = OTHER_ALPHA / max(len(scores) + sum(rule.base > 0 for rule in rules) + varying, 1)
    yield _violations(rules, alpha)
    yield _checked(pairing, known_gaps, alpha)
    yield _failure_rate(failure_rate)
    if scores:
        fallen = [f"{name} by {-score.difference.value:.2f}" for name, score in scores.items() if score.fell(alpha)]
        yield Check("scores", not fallen, f"Fell: {', '.join(fallen)}." if fallen else "None fell beyond noise.")
    # A harness that crashed leaves cases out, and the rest may look no worse than the base.
    left_out = [run for run in pairing.rest[0] if run.verdict.case_id]
    shares = _unevaluated(pairing.base), _unevaluated(pairing.candidate, missing=len(left_out))
    cases = counted(len({run.verdict.case_id for run in left_out}), "case")
    yield Check(
        "runs evaluated",
        max(shares) <= max_unevaluated,
        f"No answer from the judge: {percent(shares[0])} of the base and {percent(shares[1])} of the candidate"
        f"{f', which left out {cases}' * bool(left_out)}. The limit is {percent(max_unevaluated)}.",
    )


def _violations(rules: Sequence[RuleChange], alpha: float) -> Check:
    problems = []
    for rule in rules:
        if rule.new_cases:
            problems.append(f"{rule.rule} is newly broken in {counted(len(rule.new_cases), 'case')}.")
        elif rule.rate and rule.rate.rose(alpha):
            problems.append(f"{rule.rule} is broken more often, by {points(rule.rate.difference)}.")
    known = ", ".join(rule.rule for rule in rules if rule.candidate)
    no_problem = f"The base also breaks {known}, and any difference is within noise." if known else "None is new."
    return Check("hard violations", not problems, " ".join(problems) or no_problem)


def _checked(pairing: Pairing, known: Mapping[str, Sequence[WeightedVerdict]], alpha: float) -> Check:
    """Fail on gaps in the candidate's checks. A gap may hide a violation, so it is held to the same standard."""
    problems = list(_dropped_rules(pairing))
    for gap, after in sorted(_runs_by(_gaps, pairing.candidate).items()):
        before = known.get(gap, [])
        cases = _new_cases(_gaps, gap, before, after, pairing)
        # Where the base has the gap too, a case that it never attempted does not show that it did better.
        cases = tuple(case for case in cases if not before or case in pairing.cases)
        if cases := cases or _flipped_by_gap(gap, pairing, alpha):
            problems.append(f"{gap} in {counted(len(cases), 'case')} of the candidate, unlike the base.")
        elif len(after) == len(pairing.candidate) >= _RUNS_TO_SHOW_ALWAYS and len(before) <= len(pairing.base) / 2:
            problems.append(f"{gap} in every run of the candidate, unlike the base.")
        elif (rate := pairing.change(partial(_having, _gaps, gap), binary=True)) and rate.rose(alpha):
            problems.append(f"{gap} more often, by {points(rate.difference)}.")
    return Check("rules checked", not problems, " ".join(problems) or "The candidate was checked as fully as the base.")


def _dropped_rules(pairing: Pairing) -> Iterator[str]:
    """Describe the rules that the base was held to and the candidate was not, because its policy lacks them.

    A run is held to the rules of the base's runs of its case, or else of its service, or else of all of them.
    """
    by_service = defaultdict(list)
    for run in pairing.base:
        by_service[run.verdict.service].append(run)
    of_case = {case: _rules_by_policy(base) for case, (base, _) in pairing.cases.items()}
    of_service = {service: _rules_by_policy(runs) for service, runs in by_service.items()}
    of_all = _rules_by_policy(pairing.base)
    dropped: set[str] = set()
    is_unknown = False
    for run in pairing.candidate:
        verdict = run.verdict
        policy, rules = verdict.fingerprints.get("policy"), _rules_of(verdict)
        expected = of_case.get(case_of(run)) or of_service.get(verdict.service) or of_all
        if policy in expected:
            continue
        for needed in expected.values():
            if needed is None or rules is None:
                is_unknown |= needed != set()
            else:
                dropped |= needed - rules
    names = sorted(dropped)
    more = f" and {len(names) - _MAX_NAMED_RULES} more" if len(names) > _MAX_NAMED_RULES else ""
    if names:
        yield f"The candidate's policy lacks rules that the base had: {', '.join(names[:_MAX_NAMED_RULES])}{more}."
    if is_unknown:
        yield "The policies differ, and verdicts of an earlier release do not say whether a rule was dropped."
    if names or is_unknown:
        yield "Judge both sides with the same policy."


def _rules_by_policy(runs: Iterable[WeightedVerdict]) -> dict[str | None, set[str] | None]:
    """For each policy that judged these runs, return the rules that applied to all of them, or None if unknown."""
    common: dict[str | None, set[str] | None] = {}
    for run in runs:
        policy, rules = run.verdict.fingerprints.get("policy"), _rules_of(run.verdict)
        known = common.get(policy)
        common[policy] = known if rules is None else rules if known is None else known & rules
    return common


def _rules_of(verdict: Verdict) -> set[str] | None:
    if verdict.policy_rules is None and verdict.fingerprints.get("policy", _NO_POLICY) != _NO_POLICY:
        return None
    return set(verdict.policy_rules or ())


def _flipped_by_gap(gap: str, pairing: Pairing, alpha: float) -> tuple[str, ...]:
    """The cases with the gap in every trial of the candidate and none of the base, where chance does not explain it.

    One such case hardly moves the rate of a suite in which the gap comes and goes.
    """
    trials = {
        case: [[gap in _gaps(run.verdict) for run in side] for side in sides] for case, sides in pairing.cases.items()
    }
    affected = {case: (base, candidate) for case, (base, candidate) in trials.items() if any(base + candidate)}
    if not affected:
        return ()
    share = fmean(has_gap for base, candidate in affected.values() for has_gap in base + candidate)
    return tuple(
        case
        for case, (base, candidate) in affected.items()
        if all(candidate)
        and not any(base)
        and len(affected) * share ** len(candidate) * (1 - share) ** len(base) < alpha
    )


def _gaps(verdict: Verdict) -> set[str]:
    """What kept a run from being checked in full, each as the start of a sentence."""
    gaps = {f"{entry.rule} could not be checked" for entry in verdict.unchecked}
    if verdict.fingerprints.get("policy") == _NO_POLICY:
        gaps.add("No policy was checked")
    if has_lost_steps(verdict):
        gaps.add("Steps were lost")
    if verdict.judge.status == "no_content":
        gaps.add("No content was recorded")
    return gaps


def _failure_rate(rate: Change | None) -> Check:
    if rate is None:
        return Check("failure rate", False, "The two sides have no evaluated runs to compare.")
    detail = f"{percent(rate.base)} to {percent(rate.candidate)}: {points(rate.difference)}."
    return Check("failure rate", not rate.rose(FAILURE_RATE_ALPHA), detail)


def _new_cases(
    names_of: NamesOf, rule: str, before: Sequence[WeightedVerdict], after: Sequence[WeightedVerdict], pairing: Pairing
) -> tuple[str, ...]:
    """List the cases where a rule is newly broken. There are none if the base's own breaches look like chance."""
    known = {case_of(run) for run in before}
    if not known <= pairing.cases.keys():
        return ()
    if not all(_is_steady(names_of, rule, *pairing.cases[case]) for case in known):
        return ()
    return tuple(sorted({case_of(run) for run in after} - known))


def _is_steady(
    names_of: NamesOf, rule: str, base: Sequence[WeightedVerdict], candidate: Sequence[WeightedVerdict]
) -> bool:
    """Whether every trial of a case breaks the rule, or enough trials show that the candidate has fixed it."""
    before, after = ({rule in names_of(run.verdict) for run in side} for side in (base, candidate))
    fixed = after == {False} and min(len(base), len(candidate)) >= _TRIALS_TO_SHOW_A_FIX
    return before == {True} and (after == {True} or fixed)


def _runs_by(names_of: NamesOf, runs: Sequence[WeightedVerdict]) -> defaultdict[str, list[WeightedVerdict]]:
    found = defaultdict(list)
    for run in runs:
        for name in names_of(run.verdict):
            found[name].append(run)
    return found


def _having(names_of: NamesOf, rule: str, runs: Sequence[WeightedVerdict]) -> Sample:
    return [(rule in names_of(run.verdict), 1.0) for run in runs]


def _unevaluated(runs: Sequence[WeightedVerdict], missing: int = 0) -> float:
    """Return the share of runs with no answer. Unsampled runs are left out, or they would hide a failing judge."""
    meant = [run for run in runs if run.verdict.judge.status != "not_sampled"]
    return (sum(not is_answered(run.verdict) for run in meant) + missing) / max(len(meant) + missing, 1)
