"""`trajeval compare` for the terminal, a pull request and a CI server."""

from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

from otel_trajeval.reports.comparison import CaseChange, Comparison, Tally
from otel_trajeval.reports.statistics import Change
from otel_trajeval.reports.views.document import Quoted, Section
from otel_trajeval.reports.wording import counted, figure, percent
from otel_trajeval.text.safe import one_line

_TOP = 10


def comparison_sections(comparison: Comparison) -> Iterator[Section]:
    pairing = f"Paired on {counted(comparison.paired_cases, 'case')}." if comparison.paired_cases else "Not paired."
    yield Section(
        f"The gate {'passed' if comparison.passed else 'failed'}",
        [f"Base: {_runs(comparison.base)}. Candidate: {_runs(comparison.candidate)}. {pairing}"],
        header=("Check", "Result", "Detail"),
        rows=[(check.name, "ok" if check.passed else "FAILED", Quoted(check.detail)) for check in comparison.checks],
    )
    yield Section("Warnings", [Quoted(warning) for warning in comparison.warnings])
    yield Section(
        "Failure patterns that changed",
        header=(">Base", ">Candidate", "Pattern"),
        rows=[
            (f"{found.base:,}", f"{found.candidate:,}", _quoted(found.name, found.explanation, found.evidence or ""))
            for found in comparison.patterns
            if found.difference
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
    """A test for each of the gate's checks, so that the CI server's result is the gate's."""
    failures = sum(not check.passed for check in comparison.checks)
    totals = {"tests": str(len(comparison.checks)), "failures": str(failures), "errors": "0"}
    suites = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(suites, "testsuite", {"name": "trajeval compare", **totals})
    details = [f"More frequent: {found.name}" for found in comparison.patterns[:_TOP] if found.difference > 0]
    details += [f"Newly failing: {case.case}: {case.reason}" for case in comparison.newly_failing]
    for check in comparison.checks:
        test = ElementTree.SubElement(suite, "testcase", classname="trajeval.gate", name=check.name)
        if not check.passed:
            failure = ElementTree.SubElement(test, "failure", message=_xml_line(check.detail))
            failure.text = "\n".join(map(_xml_line, [check.detail, *details]))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(_xml_line, comparison.warnings))
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(suites, encoding="unicode")}\n'


def _xml_line(text: str) -> str:
    """XML forbids two characters beyond the controls."""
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
