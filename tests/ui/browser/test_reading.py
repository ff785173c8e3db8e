"""Reading the page. Each promise holds both for a receiver's live page and for the export of the same store."""

import json
import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from examples.support_desk.agent import RUNS, record
from otel_trajeval.model import Answer, Evaluation, FailureStep, StateDifference, Unchecked
from otel_trajeval.reports.layout import percent
from otel_trajeval.settings import Settings
from otel_trajeval.ui import PageServer
from tests.support.backend import eventually
from tests.support.command import trajeval
from tests.support.hostile import hostile_evaluation
from tests.support.page import DESKTOP, PHONE, Site, button, fact, tile
from tests.support.runs import llm, refund_run, run, tool, user
from tests.support.verdicts import failed, make_store, passed, sampled, unevaluated

pytestmark = pytest.mark.browser
ARABIC = "أريد استرداد ثمن الطلب A-1042!"
LONG_ANSWER = "It is a long story. " * 200 + "The answer is 42."


def told_run():
    rows = json.dumps([{"id": 12345678901234567890 + n, "total": 39.5} for n in range(60)])
    trajectory = run(
        user("Who won, and by how much?"),
        llm("Look up the scores.", agent="Planner", recipient="Searcher"),
        tool("get_scores", {"year": 1998}, rows, agent="Searcher"),
        llm(LONG_ANSWER, agent="Planner"),
        earlier=[user("I follow the cup."), llm("So do I.")],
        id="told",
        system="Be exact.",
    )
    chain = (
        FailureStep(3, "misread_output", "It took the wrong row.", "12345678901234567949", "judge", role="root_cause"),
        FailureStep(4, "invented_information", "So the answer is wrong.", "answer is 42", "judge", role="symptom"),
    )
    verdict = failed(
        "told",
        failure_steps=chain,
        fix="Ask for one row.",
        answers=(Answer("Was the user answered?", "no", (4,)),),
        unchecked=(Unchecked("cap", "the result has no total"),),
        state_diff=(StateDifference("state.winner", "France", "Brazil"),),
        warnings=("A span was lost.",),
        trace_id="ab" * 16,
        service="lab",
    )
    return Evaluation(trajectory, verdict)


def special_runs():
    steps = [llm(f"Thought {number}.") for number in range(1, 3001)]
    steps[1499] = tool("build", result="noise " * 3000 + "disk is full" + " noise" * 3000)
    pair = {"case_id": "teapot", "service": "lab"}
    return [
        told_run(),
        Evaluation(run(*steps, id="long"), failed("long", step=1500, evidence="disk is full", service="lab")),
        Evaluation(run(user(ARABIC), llm("Done."), id="arabic"), passed("arabic", service="lab")),
        Evaluation(refund_run(id="wrong"), failed("wrong", **pair)),
        Evaluation(refund_run(39.5, id="right"), passed("right", **pair)),
        hostile_evaluation(),
        unevaluated(service="lab"),
        *(sampled((passed if n % 6 else failed)(service="big"), 0.5, drawn=True) for n in range(12)),
    ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site, special = Site(tmp_path_factory.mktemp("site")), special_runs()
    make_store(site.store, *special)
    with site:
        with site.tracing() as provider:
            record(provider)
        eventually(lambda: site.stored_runs() == RUNS + len(special), timeout=180)
        site.export = site.folder / "report.html"
        trajeval("report", site.store, "--html", site.export, "--trace-url", "http://localhost:16686")
        yield site


@pytest.fixture(params=["live", "export"])
def address(request, site):
    return site.address if request.param == "live" else site.export.as_uri()


@pytest.fixture
def reader(visit, address):
    return visit(address)


def runs(count):
    return f"{count:,} run{'s' * (count != 1)}"


@pytest.mark.parametrize("scope", [{}, {"version": "1.10"}, {"category": "policy_violation"}])
def test_every_count_is_the_commands(reader, site, scope):
    report = site.ask("report", flags=[f"--{name}={value}" for name, value in scope.items()])

    page = reader.open("issues", **scope)

    shown = [int(tile(page, name).inner_text()) for name in ("Runs", "Failed", "Not evaluated", "To review")]
    outcomes = report["outcomes"]
    assert shown == [report["runs"], outcomes["fail"], outcomes["not_evaluated"], report["needs_review"]]
    issues = page.locator(".issue-row").evaluate_all(
        "rows => rows.map(row => [row.dataset.key, row.querySelector('.count strong').textContent])"
    )
    assert dict(issues) == {issue["id"]: str(issue["count"]) for issue in report["patterns"]}
    tile(page, "Failed").click()
    expect(page.locator("#total")).to_have_text(runs(outcomes["fail"]))
    for rule, count in report["violations"].items():
        page.get_by_label("Rule", exact=True).select_option(rule)
        expect(page.locator("#total")).to_have_text(runs(count))


def test_a_sampled_rate_is_the_commands(reader, site):
    rate = site.ask("report", flags=["--service=big"])["failure_rate"]

    said = reader.open("issues", service="big").locator(".tile.fail small").inner_text()

    assert re.findall(r"[\d.]+%(?! CI)", said) == [percent(rate[part]) for part in ("value", "low", "high")]


def test_an_issue_has_its_fix_and_its_runs(reader, site):
    issue = site.ask("issues", "list")[0]
    page = reader.open("issues")

    page.locator(".title").first.click()

    expect(page.locator("h1")).to_have_text(issue["title"])
    expect(page.locator(".fix p")).to_have_text(issue["fix"])
    expect(page.locator(".run-row")).to_have_count(issue["runs"])
    with page.expect_download() as download:
        button(page, "Download a ticket").click()
    assert issue["id"] in download.value.path().read_text()


def test_the_chart_accounts_for_every_run(reader, site):
    page = reader.open("issues")
    titles = page.locator(".columns a").evaluate_all("columns => columns.map(column => column.title)")
    charted = [int(re.search(r"of (\d+) run", title)[1]) for title in titles]
    untimed = site.ask("report")["runs"] - RUNS

    assert sum(charted) == RUNS
    page.locator(".columns a").last.click()
    expect(page.locator("#total")).to_have_text(runs(charted[-1]))
    page.go_back()
    page.locator(".chart p", has_text="with no time").get_by_role("link").click()
    expect(page.locator("#total")).to_have_text(runs(untimed))


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_filters_and_search_are_in_the_address_and_back_undoes_each(visit, address, viewport):
    page = visit(address, viewport=viewport).open("runs")
    total, search = page.locator("#total"), page.get_by_label("Search runs")
    everything = total.inner_text()
    page.get_by_label("Outcome").select_option("fail")
    expect(total).not_to_have_text(everything)
    failures = total.inner_text()

    search.press_sequentially("get_scores")
    expect(total).to_have_text("1 run")
    page.reload()
    expect(search).to_have_value("get_scores")
    page.locator(".title").click()
    expect(page.locator("h1")).to_have_text("Who won, and by how much?")

    for count, typed, outcome in ("1 run", "get_scores", "fail"), (failures, "", "fail"), (everything, "", ""):
        page.go_back()
        expect(total).to_have_text(count)
        expect(search).to_have_value(typed)
        expect(page.get_by_label("Outcome")).to_have_value(outcome)


def test_search_finds_rules_and_versions_are_in_their_order(reader, site):
    broken = site.ask("report")["violations"]["issue_refund.after"]

    page = reader.open("runs", q="issue_refund.after")

    expect(page.locator("#total")).to_have_text(runs(broken))
    versions = page.get_by_label("Version").locator("option").all_inner_texts()
    assert versions.index("1.9") < versions.index("1.10")


def test_the_run_whose_id_is_searched_for_comes_first(visit, tmp_path):
    store = make_store(tmp_path / "store", passed("log:31", start_ns=2 * 10**18), passed("log:3", start_ns=10**18))
    trajeval("report", store, "--html", tmp_path / "report.html")

    with PageServer(Settings(store=store), "127.0.0.1:0") as server:
        for address in (tmp_path / "report.html").as_uri(), server.url:
            page = visit(address).open("runs", q="log:3")
            expect(page.locator(".when bdi")).to_have_text(["log:3", "log:31"])
            page.close()


def test_runs_are_gone_through_by_keyboard_and_back_returns_to_the_same_place(reader):
    page = reader.open("runs", service="support-desk")
    button(page, "Older").click()
    expect(page.locator("footer small")).to_have_text(f"51 to 100 of {RUNS}")
    for key in "j" * 30:
        page.keyboard.press(key)
    link, top = page.locator(":focus").get_attribute("href"), page.evaluate("scrollY")

    page.keyboard.press("Enter")
    first = page.locator(".run-header code").inner_text()
    page.keyboard.press("j")
    expect(page.locator(".run-header code")).not_to_have_text(first)
    page.go_back()
    page.go_back()

    expect(page.locator(":focus")).to_have_attribute("href", link)
    assert page.evaluate("scrollY") == top > 0


def test_a_run_reads_as_a_conversation_with_all_that_was_found(reader):
    page = reader.open("run", key="told")

    expect(page.get_by_text("I follow the cup.")).to_be_visible()
    assert page.locator("#step-2 .who").inner_text().split()[:3] == ["Planner", "to", "Searcher"]
    assert page.locator("#step-3 .who").inner_text().split()[:3] == ["Searcher", "calls", "get_scores"]
    assert page.locator(".chain a").all_inner_texts() == ["Root cause: step 3", "Symptom: step 4"]
    assert page.locator("mark").all_inner_texts() == ["12345678901234567949", "answer is 42"]
    for text in "Ask for one row.", "Was the user answered?", "the result has no total", "A span was lost.", "Brazil":
        expect(page.locator(".panels")).to_contain_text(text)
    expect(fact(page, "Trace").get_by_role("link")).to_have_attribute("href", re.compile(f"16686/.*{'ab' * 16}"))


def test_every_text_can_be_read_whole_and_all_open_at_once(reader):
    page = reader.open("run", key="told")
    expect(page.get_by_text("Be exact.")).to_be_hidden()
    expect(page.locator("#step-4 .text")).not_to_have_text(LONG_ANSWER)

    page.keyboard.press("o")

    expect(page.locator("#step-4 .text")).to_have_text(LONG_ANSWER)
    expect(page.get_by_text("Be exact.")).to_be_visible()
    # Laying JSON out must not round its numbers, or move the mark.
    assert json.loads(page.locator("#step-3 .text").last.inner_text()) == json.loads(
        told_run().trajectory.step(3).output
    )
    expect(page.locator("#step-3 mark")).to_have_text("12345678901234567949")


def test_a_run_of_thousands_of_steps_shows_what_matters_and_links_to_any_step(reader):
    page = reader.open("run", key="long")
    assert page.locator(".step").count() < 50

    page.keyboard.press("r")
    expect(page.locator("#step-1500 mark")).to_be_in_viewport()
    page = reader.open("run", key="long", step=2222)
    expect(page.get_by_text("Thought 2222.")).to_be_in_viewport()
    page.keyboard.press("o")
    expect(page.locator(".step")).to_have_count(3000)


def test_a_passing_run_is_shown_beside_with_the_first_difference_marked(reader):
    page = reader.open("run", key="wrong")

    button(page, "Compare with a pass").click()

    expect(page.locator("#difference")).to_contain_text("first differ at step 7")
    expect(page.get_by_role("link", name="The passing run")).to_have_count(2)
    mine, theirs = page.locator(".differs").all()
    assert ("395.0" in mine.inner_text(), "39.5" in theirs.inner_text()) == (True, True)
    assert mine.bounding_box()["y"] == theirs.bounding_box()["y"]


def test_a_link_to_a_run_that_is_gone_says_so(reader):
    page = reader.open("run", key="purged")

    expect(page.get_by_role("alert")).to_contain_text("purged")
    reader.excuse("404")


def test_right_to_left_text_is_laid_out_from_the_right(reader):
    page = reader.open("run", key="arabic")

    for part, direction in ("h1", "rtl"), ("#step-1 .text", "rtl"), ("#step-2 .text", "ltr"):
        expect(page.locator(part)).to_have_css("direction", direction)


def test_markup_in_a_trace_is_shown_and_never_run(reader):
    page = reader.open("runs", q="document.title")
    scripts = page.locator("script").count()

    def is_shown_as_text():
        expect(page.locator("main")).to_contain_text("<b id=made>")
        assert (page.locator("#made").count(), page.locator("script").count()) == (0, scripts)

    is_shown_as_text()
    page.locator(".title").click()
    page.locator("#step-2").wait_for()
    is_shown_as_text()
    page.locator(".issue-links a").first.click()
    page.locator("#standing").wait_for()
    is_shown_as_text()
    for screen in "issues", "statistics":
        reader.open(screen)
        is_shown_as_text()


def test_an_export_says_what_it_left_out(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("otel_trajeval.ui.export.MAX_WHOLE_CHARS", 1000)
    huge = run(user("Build it."), tool("build", result="noise " * 2000), llm("Built."), id="huge")
    store = make_store(tmp_path / "store", Evaluation(huge, passed("huge")))
    trajeval("report", store, "--html", tmp_path / "report.html")

    page = visit((tmp_path / "report.html").as_uri()).open("run", key="huge")

    expect(page.locator("#step-2 .who")).to_contain_text(re.compile(r"[\d,]+ characters left out"))
    expect(page.locator(".notice")).to_contain_text("trajeval")
    expect(page.locator("#step-3")).to_contain_text("Built.")


def test_the_export_offers_no_way_to_change_anything(visit, site):
    reader = visit(site.export.as_uri())
    issue = site.ask("issues", "list")[0]["id"]

    assert reader.open("review").locator("main :is(textarea, input, .fault, .choices)").count() == 0
    assert reader.open("issue", id=issue).locator("main button").all_inner_texts() == ["Download a ticket"]


def test_the_exports_commands_have_a_place_for_the_store(visit, site):
    expect(visit(site.export.as_uri()).open("issues").locator("footer code")).to_contain_text("issues group STORE ")


def test_the_theme_follows_the_system_until_it_is_switched(reader):
    def background(scheme):
        reader.page.emulate_media(color_scheme=scheme)
        return reader.page.evaluate("getComputedStyle(document.body).backgroundColor")

    reader.open("issues")
    light, dark = background("light"), background("dark")
    reader.page.locator("#theme").click()
    reader.page.reload()

    assert background("dark") == light != dark


@pytest.mark.parametrize(("theme", "viewport"), [("light", DESKTOP), ("dark", DESKTOP), ("light", PHONE)])
def test_every_screen_fits_and_has_no_serious_fault_of_accessibility(visit, site, address, theme, viewport):
    reader = visit(address, color_scheme=theme, viewport=viewport)
    screens = [
        *[("issues", {}), ("issue", {"id": site.ask("issues", "list")[0]["id"]}), ("runs", {"service": "lab"})],
        *[("run", {"key": "told"}), ("run", {"key": "wrong", "compare": 1}), ("review", {}), ("statistics", {})],
    ]
    for screen, params in screens:
        page = reader.open(screen, **params)

        found = Axe().run(page).response["violations"]
        serious = [fault for fault in found if fault["impact"] in ("serious", "critical")]
        assert [(screen, fault["id"], fault["nodes"][0]["html"]) for fault in serious] == []
        assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"], screen


def test_a_phone_shows_each_issues_trend_and_whole_title(visit, address):
    row = visit(address, viewport=PHONE).open("issues").locator(".issue-row", has_text="within_paid")

    expect(row.locator(".spark")).to_be_visible()
    expect(row.locator(".trend")).to_have_text("Rising")
    assert row.locator(".title").evaluate(
        "it => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight"
    )
