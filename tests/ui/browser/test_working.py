"""Labelling, resolving and watching runs arrive, on a receiver's page. Each test has a service of its own."""

import random
import re
import time
import zipfile

import pytest
from playwright.sync_api import expect

from examples.regression.agent import Session, order_for
from otel_trajeval.settings import Settings
from otel_trajeval.store import read_labels
from otel_trajeval.ui import PageServer
from tests.support.command import trajeval
from tests.support.model_server import ModelServer
from tests.support.page import DESKTOP, PHONE, Site, button, fact, tile
from tests.support.receiver import free_port
from tests.support.refund_issue import make_issue
from tests.support.verdicts import failed, make_store, passed, violating

pytestmark = pytest.mark.browser
sizes = pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as running:
        yield running


@pytest.fixture
def service(request):
    return re.sub(r"\W", "-", request.node.name)


def send_careless_refund(site, service, version="1.0"):
    """A run that refunds without looking the order up, which the policy forbids."""
    with site.tracing(service) as provider:
        session = Session(provider.get_tracer("test"), random.Random(0), time.time() - 1, "Refund A-1000.")
        with session.span("invoke_agent", "refunds", {"gen_ai.agent.name": "refunds", "gen_ai.agent.version": version}):
            session.call("issue_refund", {"order_id": "A-1000", "amount": order_for(0)["paid"]}, {"status": "refunded"})
            session.say("It is refunded.")


def queue_up(site, service, *verdicts):
    """Store a run for review with each of these builders, and return their ids in the queue's order."""
    ids = [f"{service}-{place}" for place in range(len(verdicts))]
    fields = {"service": service, "review_reasons": ("The judge was unsure.",)}
    made = [make(ids[place], start_ns=(99 - place) * 10**16, **fields) for place, make in enumerate(verdicts)]
    make_store(site.store, *made)
    return ids


def label_of(site, run_id):
    labels = read_labels(site.store, Settings())
    return next(((it.failed, it.step_ids, it.note) for it in labels if it.trajectory_id == run_id), None)


def test_an_empty_store_says_how_to_send_a_run_and_shows_it_when_it_comes(visit, tmp_path):
    with Site(tmp_path) as site:
        visitor = visit(site.address)
        page = visitor.enter()
        expect(page.locator("main")).to_contain_text(f"OTEL_EXPORTER_OTLP_ENDPOINT=http://{site.http}\n")

        send_careless_refund(site, "first")

        expect(page.locator(".title")).to_contain_text("issue_refund.after")
    expect(page.locator("#connection")).to_have_text("Not connected")
    expect(tile(page, "Runs")).to_have_text("1")
    visitor.excuse("net::ERR_")


def test_the_token_leaves_the_address_and_a_stranger_is_asked_for_it(visit, site, service):
    queue_up(site, service, failed)
    base, token = site.address.split("#token=")
    assert token not in visit(site.address).enter().url
    stranger = visit(f"{base}#/runs?service={service}")
    page = stranger.enter()

    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That token was not accepted.")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")

    expect(page.locator("#total")).to_have_text("1 run")
    stranger.excuse("401")


def test_the_queue_is_worked_from_the_keyboard_and_the_counts_follow(visit, site, service):
    agreed, overturned, caught = queue_up(site, service, failed, failed, passed)
    page = visit(site.address).open("review", service=service)
    shown = page.locator(".run-header code")

    page.keyboard.press("a")
    expect(shown).to_have_text(overturned)
    expect(fact(page, "Waiting")).to_have_text("2")
    page.keyboard.type("nA fair refund")
    page.keyboard.press("Escape")
    page.keyboard.press("p")
    expect(shown).to_have_text(caught)
    page.keyboard.type("s5\n")

    expect(page.locator("h1")).to_have_text("Nothing is waiting for review")
    expect(fact(page, "Agreement with the judge")).to_have_text("33.3% (1 of 3)")
    labels = [label_of(site, name) for name in (agreed, overturned, caught)]
    assert labels == [(True, (7,), ""), (False, (), "A fair refund"), (True, (5,), "")]
    report = site.ask("report", flags=["--service", service])
    page.get_by_role("link", name="Issues").click()
    expect(tile(page, "Failed")).to_have_text(str(report["outcomes"]["fail"]))
    expect(page.locator(".tile").first).to_contain_text(f"{report['corrected']} corrected")


@sizes
def test_the_step_at_fault_is_chosen_with_a_click_and_a_label_can_be_removed(visit, site, service, viewport):
    [name] = queue_up(site, service, passed)
    page = visit(site.address, viewport=viewport).open("run", key=name)

    button(page, "Mark at fault: step 3").click()
    expect(button(page, "Mark at fault: step 3")).to_have_attribute("aria-pressed", "true")
    button(page, "Fail").click()

    expect(page.locator("#label")).to_contain_text("Fail at step 3")
    assert label_of(site, name) == (True, (3,), "")
    button(page, "Remove").click()
    expect(page.locator("#label")).to_have_count(0)
    assert label_of(site, name) is None


def test_a_save_that_fails_says_so_and_keeps_what_was_typed(visit, site, service):
    [name] = queue_up(site, service, failed)
    visitor = visit(site.address)
    page = visitor.open("review", service=service)
    page.get_by_label("Note").fill("Worth keeping")

    visitor.context.set_offline(True)
    button(page, "Pass").click()

    expect(page.locator(".problem:not(:empty)")).to_have_text("Not saved. The server could not be reached.")
    expect(page.get_by_label("Note")).to_have_value("Worth keeping")
    visitor.context.set_offline(False)
    button(page, "Pass").click()
    expect(fact(page, "Labelled")).to_have_text("1")
    assert label_of(site, name) == (False, (), "Worth keeping")
    visitor.excuse("net::ERR_INTERNET_DISCONNECTED")


def test_a_slip_in_the_queue_is_mended_by_going_back(visit, site, service):
    first, second, _ = queue_up(site, service, failed, failed, failed)
    page = visit(site.address).open("review", service=service)
    page.keyboard.press("p")
    expect(page.locator(".run-header code")).to_have_text(second)

    page.keyboard.press("k")
    expect(page.locator("#label")).to_contain_text("Pass")
    page.locator("#step-3 .who b").first.click()
    page.keyboard.press("f")

    expect(page.locator(".run-header code")).to_have_text(second)
    assert label_of(site, first) == (True, (3,), "")


@pytest.mark.parametrize("is_new_tab", [False, True])
def test_a_note_and_its_place_outlast_a_restart_of_the_server(visit, tmp_path, is_new_tab):
    settings, listen = Settings(store=make_store(tmp_path, failed("one"))), f"127.0.0.1:{free_port()}"
    with PageServer(settings, listen) as server:
        visitor = visit(server.url)
        page = visitor.enter()
        page.goto(f"{visitor.base}#/run?key=one")
        page.get_by_label("Note").fill("Worth keeping")

    with PageServer(settings, listen) as server:
        expect(page.locator("h1")).to_have_text("This page needs its token")
        (visitor.context.new_page() if is_new_tab else page).goto(server.url)
        expect(page.get_by_label("Note")).to_have_value("Worth keeping")
        with page.expect_event("dialog") as asked:
            page.close(run_before_unload=True)
        asked.value.accept()
    visitor.excuse("Failed to load resource")


def test_a_note_outlasts_a_revision_of_its_run(visit, site, service):
    make_store(site.store, failed(service, run="early", service=service))
    page = visit(site.address).open("review", service=service, queue="all")
    page.locator("textarea").fill("Worth keeping")

    make_store(site.store, failed(service, run="late", service=service, revision=2))

    expect(fact(page, "Revision")).to_have_text("2")
    expect(page.locator("textarea")).to_have_value("Worth keeping")


def test_a_run_that_is_purged_leaves_the_screen(visit, site, service):
    name, _ = queue_up(site, service, failed, failed)
    visitor = visit(site.address)
    page = visitor.open("run", key=name)

    assert trajeval("purge", site.store, "--trace", name).returncode == 0

    expect(page.locator("main")).to_contain_text("may have expired, or have been purged")
    expect(page.locator(".step")).to_have_count(0)
    visitor.excuse("404")


def test_of_two_people_labelling_one_run_the_second_is_told_and_loses_nothing(visit, site, service):
    [name] = queue_up(site, service, failed)
    slow = visit(site.address)
    mine, theirs = slow.open("run", key=name), visit(site.address).open("run", key=name)
    mine.get_by_label("Note").fill("Mine")
    theirs.get_by_label("Note").fill("Theirs")
    button(theirs, "Pass").click()
    expect(mine.locator("#label")).to_contain_text("Theirs")

    button(mine, "Fail").click()

    expect(mine.get_by_text("Theirs is Pass: Theirs")).to_be_visible()
    expect(mine.get_by_label("Note")).to_have_value("Mine")
    assert label_of(site, name) == (False, (), "Theirs")
    button(mine, "Fail").click()
    expect(mine.locator("#label")).to_contain_text("Fail: Mine")
    slow.excuse("409")


def test_a_run_that_arrives_disturbs_neither_typing_nor_reading(visit, site, service):
    queue_up(site, service, failed)
    page = visit(site.address, viewport={"width": 1280, "height": 600}).open("review", service=service)
    reading = page.locator(".run-header code").inner_text()
    page.keyboard.type("nHalf a tought")
    for _ in "ought":
        page.keyboard.press("ArrowLeft")
    page.evaluate("scrollTo(0, 150)")

    make_store(site.store, failed(service=service, review_reasons=("Unsure.",), start_ns=10**18))

    expect(fact(page, "Waiting")).to_have_text("2")
    assert (page.locator(".run-header code").inner_text(), page.evaluate("scrollY")) == (reading, 150)
    page.keyboard.type("h")
    expect(page.get_by_label("Note")).to_have_value("Half a thought")


def test_a_run_that_arrives_leaves_a_list_where_it_was(visit, site, service):
    queue_up(site, service, *[passed] * 40)
    page = visit(site.address).open("runs", service=service)
    page.locator(".title").nth(30).focus()
    link, place = page.locator(":focus").get_attribute("href"), page.locator(":focus").bounding_box()["y"]

    send_careless_refund(site, service)

    expect(page.locator("#total")).to_have_text("41 runs")
    expect(page.locator(":focus")).to_have_attribute("href", link)
    assert page.locator(":focus").bounding_box()["y"] == pytest.approx(place, abs=1)


@sizes
def test_a_resolved_issue_comes_back_with_a_later_run(visit, site, service, viewport):
    page = visit(site.address, viewport=viewport).open("issues", service=service)
    send_careless_refund(site, service, "1.9")
    expect(tile(page, "Runs")).to_have_text("1")
    page.locator(".title").click()

    button(page, "Resolve").click()
    page.keyboard.type("1.10\n")

    expect(page.locator("#standing")).to_contain_text("Resolved")
    issue = page.locator("#standing code").inner_text()
    assert [it["state"] for it in site.ask("issues", "list") if it["id"] == issue] == ["resolved"]
    send_careless_refund(site, service, "1.10")
    expect(page.locator("#standing")).to_contain_text("Regressed")


def test_issues_are_renamed_ignored_reopened_and_merged_and_a_run_is_moved(visit, site, service):
    rules = {f"{service}-{place}": rule for place, rule in enumerate(["cap", "cap", "cap", "order"])}
    make_store(site.store, *(violating(rule, name, service=service) for name, rule in rules.items()))
    page = visit(site.address).open("issues", service=service)
    page.locator(".title").first.click()

    button(page, "Rename").click()
    page.get_by_label("Title").fill("Refunds are too large")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Refunds are too large")
    button(page, "Ignore").click()
    page.keyboard.type("Goodwill\n")
    expect(page.get_by_text("Ignored: Goodwill")).to_be_visible()
    button(page, "Reopen").click()
    expect(page.locator("#standing")).to_contain_text("Open")
    with page.expect_download() as download:
        button(page, "Download regression cases").click()
    assert any(name.endswith(".py") for name in zipfile.ZipFile(download.value.path()).namelist())

    page.locator(".title").first.click()
    page.get_by_label("The issue to move it to").select_option(index=1)
    button(page, "Move").click()
    page.locator(".issue-links a", has_text="order").click()
    expect(page.locator("#total")).to_have_text("2 runs")
    button(page, "Merge").click()
    page.get_by_label("Merge into").select_option(label="Refunds are too large")
    button(page, "Merge the issue").click()

    expect(page.locator("h1")).to_have_text("Refunds are too large")
    expect(page.locator("#total")).to_have_text("4 runs")
    assert [it["runs"] for it in site.ask("issues", "list") if it["title"] == "Refunds are too large"] == [4]


def test_a_failure_in_no_issue_is_listed_and_can_begin_one(visit, site, service):
    queue_up(site, service, failed)
    page = visit(site.address).open("issues", service=service)

    page.get_by_role("link", name="1 failed run").click()
    page.locator(".run-row .title").click()
    page.get_by_label("The issue to move it to").select_option(label="A new issue")
    page.get_by_label("The new issue's title").fill("Amounts are made up")
    button(page, "Move").click()

    expect(fact(page, "Issue")).to_have_text("Amounts are made up")


def test_a_model_groups_failures_on_a_click(visit, tmp_path):
    group = {"existing": "", "title": "Amounts are invented", "fix": "", "severity": "low", "failures": [1]}
    with ModelServer({"issues": [group]}) as model:
        settings = Settings(store=make_store(tmp_path, failed()), judge="openai:m", judge_url=model.openai_url)
        with PageServer(settings, "127.0.0.1:0") as server:
            page = visit(server.url).enter()

            button(page, "Group them with openai:m").click()

            expect(page.locator(".title")).to_have_text("Amounts are invented")
            page.close()


def test_a_proposed_rule_is_shown_and_changes_the_policy_only_once_accepted(visit, tmp_path):
    issue, policy = make_issue(store := tmp_path / "store"), tmp_path / "policy.yaml"
    policy.write_text("max_depth: 9\n")
    with ModelServer({"reasoning": "", "rule": "tools: {refund: {after: [lookup]}}", "question": ""}) as model:
        settings = Settings(store=store, policy=policy, judge="openai:m", judge_url=model.openai_url)
        with PageServer(settings, "127.0.0.1:0") as server:
            page = visit(server.url).open("issue", id=issue)

            button(page, "Propose a rule with openai:m").click()

            expect(page.locator(".diff")).to_contain_text("lookup")
            assert "lookup" not in policy.read_text()
            page.get_by_role("button", name="Accept into").click()
            expect(page.locator(".diff")).to_have_count(0)
            assert "lookup" in policy.read_text()
            page.close()
