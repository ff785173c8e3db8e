import pytest

from otel_trajeval.model import Evaluation, ToolDefinition
from tests.support.command import trajeval
from tests.support.page_api import serving
from tests.support.runs import llm, refund_run, run, tool, user
from tests.support.verdicts import failed, make_store, passed, purge, violating


def test_what_other_writers_do_appears_without_a_restart(tmp_path):
    store = tmp_path / "store"
    with serving(store) as page:
        stamps = [page.get("state")["stamp"], page.get("state")["stamp"]]
        assert (page.get("overview")["issues"], page.ids(q="teapot")) == ([], [])

        make_store(store, violating("cap", "first"), passed("second"))
        stamps.append(page.get("state")["stamp"])
        [issue] = page.get("overview")["issues"]
        assert page.ids(q="teapot") == ["first", "second"]

        trajeval("issues", "resolve", store, issue["id"])
        assert page.get("issue", id=issue["id"])["state"] == "resolved"

        purge(store, trace_ids=["first"])
        assert page.ids(q="teapot") == ["second"]
        assert "purged" in page.send("GET", "api/run?key=first").json()["error"]
    assert stamps[0] == stamps[1] != stamps[2]


def test_a_link_names_its_run_through_revisions_and_shared_ids(tmp_path):
    make_store(tmp_path, passed("chat", run="one"), failed("chat", run="two"), passed("trace", run="early"))
    with serving(tmp_path) as page:
        one, two, early = (row["key"] for row in page.get("runs")["runs"])
        make_store(tmp_path, failed("newest", start_ns=10**18), failed("trace", run="late", revision=2))

        assert [page.get("run", key=key)["row"]["outcome"] for key in (one, two, early)] == ["pass", "fail", "fail"]
        assert page.get("run", key=two)["passing"] == one
        assert "2 runs have the id" in page.send("GET", "api/run?key=chat").json()["error"]


def test_lists_are_paged_newest_first_with_untimed_runs_last(tmp_path):
    make_store(tmp_path, passed("untimed"), *(passed(f"at-{hour}", start_ns=hour * 10**13) for hour in (2, 1, 3)))
    with serving(tmp_path) as page:
        pages = [page.get("runs", offset=offset, limit=3) for offset in (0, 3)]

    assert [[row["id"] for row in each["runs"]] for each in pages] == [["at-3", "at-2", "at-1"], ["untimed"]]
    assert pages[1]["total"] == 4


@pytest.fixture(scope="module")
def searchable(tmp_path_factory):
    offered = (ToolDefinition("get_order_details"),)
    caller = run(user("Où est ma commande? 我的订单在哪里"), tool("get_order_details", {"id": "#W-17"}), tools=offered)
    other = run(user("Hello"), llm("filler " * 2000 + "needle"), tools=offered, system="Use get_order_details.")
    verdicts = Evaluation(caller, passed("caller")), Evaluation(other, violating("refund_cap", "other"))
    with serving(make_store(tmp_path_factory.mktemp("store"), *verdicts)) as page:
        page.label("caller", failed=False, note="Checked by Support")
        yield page


@pytest.mark.parametrize(
    ("text", "found"),
    [
        *((text, ["caller"]) for text in ("get_order_details", "ORDER_det", '"w-17"', "OÙ", "订单", "support w-17")),
        *((text, ["other"]) for text in ("refund_cap", "needle", "hello needle")),
        ("needle get_order", []),
    ],
)
def test_search_finds_calls_rules_text_and_notes_but_not_tools_that_were_only_offered(searchable, text, found):
    assert searchable.ids(q=text) == found


def test_a_run_is_whole_with_its_quote_located_as_a_browser_counts(tmp_path):
    log = "😀 noise " * 50_000 + "disk  is\nfull" + " noise" * 1000
    trajectory = run(*[llm("thinking")] * 400, tool("build", result=log), earlier=[user("Before")], system="Be brief.")
    make_store(tmp_path, Evaluation(trajectory, failed("long", step=401, evidence="disk is full", trace_id="ab" * 16)))
    with serving(tmp_path, trace_url="http://localhost:16686") as page:
        shown = page.get("run", key="long")

    *_, step = steps = shown["trajectory"]["steps"]
    assert (len(steps), step["output"], shown["trajectory"]["earlier_steps"][0]["output"]) == (401, log, "Before")
    units = log.encode("utf-16-le")[2 * step["quote"]["start"] : 2 * step["quote"]["end"]]
    assert units.decode("utf-16-le") == "disk  is\nfull"
    assert shown["trace_url"] == f"http://localhost:16686/trace/{'ab' * 16}"


def test_a_passing_run_of_the_same_case_differs_first_in_what_it_did(tmp_path):
    good = refund_run(amount=39.5)
    reworded = run(user("Refund my teapot."), *good.steps[1:])
    make_store(
        tmp_path,
        failed("bad", case_id="teapot"),
        Evaluation(reworded, passed("good", case_id="teapot")),
        passed("other case", case_id="kettle", start_ns=10**18),
        failed("alone"),
    )
    with serving(tmp_path) as page:
        difference = page.get("compare", key="bad")

        assert difference == {"key": page.get("run", key="bad")["passing"], "step": 7, "other_step": 7}
        assert page.get("run", key=difference["key"])["row"]["id"] == "good"
        assert page.get("run", key="alone")["passing"] is None
