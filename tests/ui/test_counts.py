"""Every count that the page shows, live or exported, is the command's for the same filter."""

import json
import random
from dataclasses import replace

import pytest

from otel_trajeval.model import JudgeRun, Violation
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, save_labels
from otel_trajeval.ui.live_store import LiveStore
from tests.support.command import json_lines, trajeval
from tests.support.page_api import exported, serving, unpacked
from tests.support.verdicts import failed, make_store, passed, sampled, unchecked, unevaluated, violating

START_NS = 1_790_000_000 * 10**9
FILTERS = [
    {},
    {"version": "1.10"},
    {"agent": "billing", "version": "1.9"},
    {"service": "shop"},
    {"category": "policy_violation"},
    {"category": "invented_information", "agent": "refunds"},
    {"since": "2026-09-23", "until": "2026-09-25"},
    {"judge": "offline"},
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Runs of every kind: sampled, judged twice, with no time, labelled, and breaking a rule after another cause."""
    chance, verdicts = random.Random(0), []
    kinds = [
        *(passed, failed, unevaluated, unchecked),
        lambda name: violating("cap", name),
        lambda name: failed(name, violations=(Violation("consent", (5,)), Violation("cap", (3,)))),
        lambda name: sampled(failed(name), 0.25, drawn=chance.random() < 0.4),
    ]
    for number in range(120):
        verdict = replace(
            chance.choice(kinds)(f"run-{number}"),
            service="shop",
            agent=chance.choice(["billing", "refunds"]),
            version=chance.choice(["1.9", "1.10", None]),
            start_ns=START_NS + number * 4000 * 10**9 if number % 10 else None,
            review_reasons=("The judge was unsure.",) * (number % 4 == 0),
        )
        if number % 7 == 0:
            verdicts.append(replace(verdict, judge=JudgeRun(), fingerprints=verdict.fingerprints | {"evaluation": "0"}))
        verdicts.append(verdict)
    folder = make_store(tmp_path_factory.mktemp("store"), *verdicts)
    labels = [Label(each.trajectory_id, chance.random() < 0.5, run=each.fingerprints["run"]) for each in verdicts[::3]]
    save_labels(folder, labels, Settings())
    return folder


@pytest.fixture(scope="module")
def page(store):
    with serving(store) as client:
        yield client


@pytest.fixture(scope="module")
def export(store, tmp_path_factory):
    file = tmp_path_factory.mktemp("export") / "report.html"
    trajeval("report", store, "--html", file)
    return exported(file.read_text(encoding="utf-8"))


def printed(*command, wanted):
    return json_lines(
        trajeval(*command, "--format=json", *(f"--{name}={value}" for name, value in wanted.items())).stdout
    )


@pytest.mark.parametrize("wanted", FILTERS, ids=str)
def test_the_overview_is_what_the_commands_print(store, page, wanted):
    [report], [agreement] = (printed(name, store, wanted=wanted) for name in ("report", "calibrate"))
    issues, patterns = printed("issues", "list", store, wanted=wanted), report.pop("patterns")
    del agreement["disagreements"]

    shown = page.get("overview", **wanted)

    figures = shown["summary"] | page.get("statistics", **wanted)
    assert figures == report | {"versions": figures["versions"]} and report["runs"]
    fields = ("id", "title", "state", "severity", "fix", "runs")
    assert [[each[name] for name in fields] for each in shown["issues"]] == [
        [each[name] for name in fields] for each in issues
    ]
    trends = {each["id"]: (each["rate"], each["trend"], each["by_period"]) for each in patterns}
    assert all(trends[each["id"]] == (each["rate"], each["trend"], each["by_period"]) for each in shown["issues"])
    # The command also counts the labels on runs that the filter leaves out.
    assert shown["review"]["agreement"] | {"unmatched": 0} == agreement | {"unmatched": 0}
    chart = shown["chart"]
    assert sum(each["fail"] + each["not_evaluated"] + each["ok"] for each in chart["periods"]) == (
        report["runs"] - chart["untimed"]
    )


@pytest.mark.parametrize("wanted", FILTERS, ids=str)
def test_each_count_leads_to_a_list_of_that_many_runs(store, page, wanted):
    shown = page.get("overview", **wanted)
    summary, review = shown["summary"], shown["review"]
    counts = {
        **{("outcome", name): count for name, count in summary["outcomes"].items()},
        **{("rule", name): count for name, count in summary["violations"].items()},
        **{("unchecked", name): count for name, count in summary["unchecked"].items()},
        ("issue", "ungrouped"): summary["ungrouped"],
        ("time", "none"): shown["chart"]["untimed"],
        ("review", "marked"): summary["needs_review"],
        ("review", "corrected"): summary["corrected"],
        ("review", "waiting"): review["waiting"],
        ("review", "labelled"): review["labelled"],
    }

    assert {facet: page.get("runs", limit=0, **wanted, **dict([facet]))["total"] for facet in counts} == counts
    for period in shown["chart"]["periods"][:: 1 if wanted == {} else 100]:
        narrowed = wanted | {"since": period["since"], "until": period["until"], "time": "known"}
        assert page.get("runs", outcome="fail", limit=0, **narrowed)["total"] == period["fail"]
    for issue in printed("issues", "list", store, wanted=wanted):
        assert sorted(page.ids(issue=issue["id"], **wanted)) == sorted(issue["run_ids"])


def test_an_age_is_summed_up_once_and_not_at_each_request(store):
    live = LiveStore(Settings(store=store))

    assert live.answer("overview", {"since": "7d"}) is live.answer("overview", {"since": "7d"})


def test_versions_are_in_natural_order_with_the_commands_rates(store, page):
    versions = page.get("statistics")["versions"]

    assert page.get("overview")["choices"]["version"] == [each["version"] for each in versions] == ["1.9", "1.10"]
    for each in versions:
        [report] = printed("report", store, wanted={"version": each["version"]})
        assert (each["runs"], each["fail"]) == (report["runs"], report["outcomes"]["fail"])
        assert each["failure_rate"] == pytest.approx(report["failure_rate"])


@pytest.mark.parametrize("wanted", FILTERS[:6], ids=str)
def test_the_export_has_the_live_pages_figures_and_rows(page, export, wanted):
    key = json.dumps([wanted.get(name) for name in ("service", "agent", "version", "category")], separators=(",", ":"))
    tags = {f"{name}={value}" for name, value in wanted.items()}

    live = page.get("overview", **wanted) | {"statistics": page.get("statistics", **wanted)}
    assert unpacked(export["overviews"][key]) | {"choices": 0} == live | {"choices": 0}
    assert [row["id"] for row in unpacked(export["rows"]) if tags <= set(row["tags"])] == page.ids(**wanted)
