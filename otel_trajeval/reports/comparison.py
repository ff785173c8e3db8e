"""How a candidate differs from its base, and its layout for the terminal, Markdown and JUnit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from xml.etree import ElementTree

from otel_trajeval.issues import Decisions
from otel_trajeval.model import Verdict
from otel_trajeval.reports.columns import MEASURES
from otel_trajeval.reports.gate import Check, Pairing, RuleChange, rule_changes, run_checks
from otel_trajeval.reports.issue_changes import PatternChange, issue_changes
from otel_trajeval.reports.layout import OFFLINE_NOTE, Quoted, Section, figure, percent
from otel_trajeval.reports.statistics import Change, Sample, pass_hat_k
from otel_trajeval.reports.summary import dimensions_of, scores_on
from otel_trajeval.store.selection import WeightedVerdict, is_answered, is_offline, weighed
from otel_trajeval.util.text import counted, one_line

MAX_K = 8
_SHOULD_MATCH: Mapping[str, Callable[[Verdict], str | None]] = {
    "judges": lambda verdict: verdict.judge.name,
    "rubrics": lambda verdict: verdict.fingerprints.get("rubric"),
    "policies": lambda verdict: verdict.fingerprints.get("policy"),
    "rule profiles": lambda verdict: verdict.fingerprints.get("rules"),
}


@dataclass(frozen=True, slots=True)
class Tally:
    evaluated: int
    failed: int
    not_evaluated: int


@dataclass(frozen=True, slots=True)
class CaseChange:
    case: str
    base: Tally
    candidate: Tally
    trajectory_id: str
    """A run that failed, and `reason` is its reason."""
    reason: str


@dataclass(frozen=True, slots=True)
class PassHatK:
    k: int
    cases: int
    """Those with at least k evaluated trials on each side."""
    base: float
    candidate: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """The result of `trajeval compare`. `--format json` prints it as it is."""

    passed: bool
    checks: tuple[Check, ...]
    warnings: tuple[str, ...]
    base: Tally
    candidate: Tally
    paired_cases: int
    failure_rate: Change | None
    scores: Mapping[str, Change]
    violations: tuple[RuleChange, ...]
    newly_failing: tuple[CaseChange, ...]
    fixed: tuple[CaseChange, ...]
    patterns: tuple[PatternChange, ...]
    """The issues of both sides, the greatest rise first."""
    pass_hat_k: tuple[PassHatK, ...]
    efficiency: Mapping[str, Change]
    """Among runs that neither failed nor broke a rule, since giving up early is cheap."""
    lower_bound: str | None
    """Where some runs had no model: how many failed at least on each side, and what was not looked for."""


def compare(
    base: Sequence[WeightedVerdict],
    candidate: Sequence[WeightedVerdict],
    *,
    max_unevaluated: float,
    all_read: bool = True,
    decisions: Decisions | None = None,
) -> Comparison:
    base, candidate = [_for_gate(run) for run in base], [_for_gate(run) for run in candidate]
    # A run with a gap in its checks counts in the rates by what was seen of it. Were it left out, only the failures
    # among such runs would count, on both sides, and a rise in them would not show.
    pairing = Pairing.of(weighed(base, is_answered), weighed(candidate, is_answered))
    failure_rate = pairing.change(_failures, binary=True)
    score_changes = {
        name: found for name in dimensions_of(pairing.base) if (found := pairing.change(partial(_scored, name)))
    }
    rules = rule_changes(pairing)
    checks = tuple(run_checks(pairing, failure_rate, score_changes, rules, max_unevaluated))
    if not all_read:
        checks += (Check("input", False, "Some verdicts could not be read, so the comparison is incomplete."),)
    flipped = list(_flipped_cases(pairing))
    patterns, issue_warnings = issue_changes(pairing, decisions or Decisions())
    return Comparison(
        passed=all(check.passed for check in checks),
        checks=checks,
        warnings=(*_warnings(pairing), *issue_warnings),
        base=_tally(base),
        candidate=_tally(candidate),
        paired_cases=len(pairing.cases),
        failure_rate=failure_rate,
        scores=score_changes,
        violations=rules,
        newly_failing=tuple(case for case in flipped if case.candidate.failed),
        fixed=tuple(case for case in flipped if case.base.failed),
        patterns=patterns,
        pass_hat_k=() if pairing.sampled else tuple(_pass_hat_k(pairing)),
        efficiency={name: found for name in MEASURES if (found := pairing.change(partial(_spent, name)))},
        lower_bound=_lower_bound(base, candidate),
    )


def _for_gate(run: WeightedVerdict) -> WeightedVerdict:
    """Take back a `pass` label that would hide a violation, or a run that was not evaluated."""
    if run.label and not run.label.failed and (run.verdict.violations or run.entry.verdict.outcome == "not_evaluated"):
        return run._replace(verdict=run.entry.verdict, label=None)
    return run


def _lower_bound(base: Sequence[WeightedVerdict], candidate: Sequence[WeightedVerdict]) -> str | None:
    if not any(is_offline(run.verdict) for run in (*base, *candidate)):
        return None
    return f"More runs may have failed than were counted. {OFFLINE_NOTE}"


def _failures(runs: Sequence[WeightedVerdict]) -> Sample:
    return [(run.failed, run.weight) for run in runs if run.weight]


def _scored(dimension: str, runs: Sequence[WeightedVerdict]) -> Sample:
    return [(score, weight) for score, weight in zip(*scores_on(dimension, runs), strict=True) if weight]


def _spent(measure: str, runs: Sequence[WeightedVerdict]) -> Sample:
    good = [run for run in runs if run.weight and not (run.failed or run.verdict.violations)]
    return [(value, run.weight) for run in good if (value := MEASURES[measure](run.verdict.efficiency)) is not None]


def _tally(runs: Sequence[WeightedVerdict]) -> Tally:
    not_evaluated = sum(run.verdict.outcome == "not_evaluated" for run in runs)
    return Tally(len(runs) - not_evaluated, sum(run.failed for run in runs), not_evaluated)


def _flipped_cases(pairing: Pairing) -> Iterator[CaseChange]:
    """List the cases that fail on one side only. A run that the judge never saw does not count as a pass."""
    for case, (base, candidate) in pairing.cases.items():
        known = [[run for run in side if run.weight or run.failed] for side in (base, candidate)]
        failed = [[run.verdict for run in side if run.failed] for side in known]
        # A case is not fixed because its rule can no longer be checked.
        unproven = failed[0] and not _tally(candidate).evaluated
        if all(known) and bool(failed[0]) != bool(failed[1]) and not unproven:
            example = (failed[0] or failed[1])[0]
            yield CaseChange(case, _tally(base), _tally(candidate), example.trajectory_id, example.reason)


def _pass_hat_k(pairing: Pairing) -> Iterator[PassHatK]:
    tallies = [(_tally(base), _tally(candidate)) for base, candidate in pairing.cases.values()]
    for k in range(1, MAX_K + 1):
        if enough := [pair for pair in tallies if min(tally.evaluated for tally in pair) >= k]:
            base, candidate = (
                fmean(pass_hat_k(tally.evaluated - tally.failed, tally.evaluated, k) for tally in side)
                for side in zip(*enough, strict=True)
            )
            yield PassHatK(k, len(enough), base, candidate)


def _warnings(pairing: Pairing) -> Iterator[str]:
    sides = pairing.base, pairing.candidate
    for what, read in _SHOULD_MATCH.items():
        before, after = (", ".join(sorted({read(run.verdict) or "none" for run in side})) for side in sides)
        if before != after:
            yield f"The sides had different {what} ({before} against {after}), so a change may not be the agent's."
    if pairing.sampled:
        yield "The judge saw a sample, so rates are weighted estimates, compared without pairing."
    for side, runs in zip(("base", "candidate"), pairing.rest, strict=True):
        if lone := {run.verdict.case_id for run in runs} - {None}:
            yield f"Only the {side} attempted {counted(len(lone), 'case')}, such as {min(map(str, lone))}."
    edited = [
        case
        for case, (base, candidate) in pairing.cases.items()
        if {run.verdict.case_version for run in base} != {run.verdict.case_version for run in candidate}
    ]
    if edited:
        yield f"The case version differs in {counted(len(edited), 'case')}, such as {edited[0]}."
    if any(corrected := [sum(run.corrected for run in side) for side in sides]):
        yield f"Labels corrected {counted(corrected[0], 'run')} of the base and {corrected[1]:,} of the candidate."
    if unchecked := sum(bool(run.verdict.unchecked) for run in pairing.candidate):
        yield f"Some policy checks could not be made in {counted(unchecked, 'run')} of the candidate."


_TOP = 10
_ISSUE_TITLES = {
    "back": "Issues that are back",
    "new": "Issues that are new",
    "gone": "Issues that are gone",
    None: "Other issues that changed",
}


def comparison_sections(comparison: Comparison) -> Iterator[Section]:
    pairing = f"Paired on {counted(comparison.paired_cases, 'case')}." if comparison.paired_cases else "Not paired."
    sides = f"Base: {_runs(comparison.base)}. Candidate: {_runs(comparison.candidate)}. {pairing}"
    yield Section(
        f"The gate {'passed' if comparison.passed else 'failed'}",
        [sides, comparison.lower_bound] if comparison.lower_bound else [sides],
        header=("Check", "Result", "Detail"),
        rows=[(check.name, "ok" if check.passed else "FAILED", Quoted(check.detail)) for check in comparison.checks],
    )
    yield Section("Warnings", [Quoted(warning) for warning in comparison.warnings])
    for change, title in _ISSUE_TITLES.items():
        yield Section(
            title,
            header=(">Base", ">Candidate", "Id", "Issue"),
            rows=[
                (f"{found.base:,}", f"{found.candidate:,}", found.id, _quoted(found.name))
                for found in comparison.patterns
                if found.change == change and (change or found.difference)
            ],
            limit=_TOP,
        )
    yield Section(
        "Policy violations",
        header=(">Base", ">Candidate", "Rule"),
        rows=[
            (f"{rule.base:,}", f"{rule.candidate:,}", _quoted(rule.rule, rule.explanation))
            for rule in sorted(comparison.violations, key=lambda rule: rule.base - rule.candidate)
        ],
        limit=_TOP,
    )
    yield _cases("Newly failing", comparison.newly_failing)
    yield _cases("Fixed", comparison.fixed)
    yield _changes("Scores", comparison.scores)
    if len(comparison.pass_hat_k) > 1:
        yield Section(
            "pass^k: the chance that k trials of a case all pass",
            header=(">k", ">Cases", ">Base", ">Candidate"),
            rows=[
                (str(row.k), f"{row.cases:,}", percent(row.base), percent(row.candidate))
                for row in comparison.pass_hat_k
            ],
        )
    yield _changes("Efficiency of safe, successful runs", comparison.efficiency)


def as_junit(comparison: Comparison) -> str:
    """Write JUnit XML with a test for each of the gate's checks, so that CI shows the gate's result."""
    failures = sum(not check.passed for check in comparison.checks)
    totals = {"tests": str(len(comparison.checks)), "failures": str(failures), "errors": "0"}
    suites = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(suites, "testsuite", {"name": "trajeval compare", **totals})
    worse = [found for found in comparison.patterns if found.difference > 0 or found.change == "back"]
    details = [f"{(found.change or 'more frequent').capitalize()}: {found.name}" for found in worse[:_TOP]]
    details += [f"Newly failing: {case.case}: {case.reason}" for case in comparison.newly_failing]
    for check in comparison.checks:
        test = ElementTree.SubElement(suite, "testcase", classname="trajeval.gate", name=check.name)
        if not check.passed:
            failure = ElementTree.SubElement(test, "failure", message=_xml_line(check.detail))
            failure.text = "\n".join(map(_xml_line, [check.detail, *details]))
    notes = filter(None, (comparison.lower_bound, *comparison.warnings))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(_xml_line, notes))
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(suites, encoding="unicode")}\n'


def _xml_line(text: str) -> str:
    """Make text safe for XML, which forbids U+FFFE and U+FFFF as well as control characters."""
    return one_line(text, 1000).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")


def _quoted(*lines: str) -> list[str]:
    return [Quoted(one_line(line, 200)) for line in lines]


def _runs(tally: Tally) -> str:
    apart = f", and {tally.not_evaluated:,} not evaluated" if tally.not_evaluated else ""
    return f"{tally.failed:,} of {counted(tally.evaluated, 'run')} failed{apart}"


def _cases(title: str, cases: Sequence[CaseChange]) -> Section:
    rows = [
        (
            *(f"{tally.failed}/{tally.evaluated}" for tally in (case.base, case.candidate)),
            _quoted(case.case, one_line(case.reason, 85)),
        )
        for case in cases
    ]
    return Section(
        f"{title}: {counted(len(cases), 'case')}",
        header=(">Base fails", ">Candidate fails", "Case"),
        rows=rows,
        limit=_TOP,
    )


def _changes(title: str, changes: Mapping[str, Change]) -> Section:
    rows = []
    for name, found in changes.items():
        change = found.difference
        value, low, high = (figure(number, signed=True) for number in (change.value, change.low, change.high))
        rows.append((Quoted(name), figure(found.base), figure(found.candidate), value, f"{low} to {high}"))
    return Section(title, header=("Mean", ">Base", ">Candidate", ">Change", ">95% CI"), rows=rows)
