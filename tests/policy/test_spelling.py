import pytest

from otel_trajeval import Guard, PolicyDenied, evaluate
from otel_trajeval.errors import ConfigError
from otel_trajeval.model import ToolDefinition
from otel_trajeval.policy import load_policy
from tests.support.policies import answer, checked, write_policy
from tests.support.runs import run, tool, user

CAPPED = "{arguments: {litres: {maximum: 20}}}"
FLOOD = tool("water_bed", {"litres": 80}, "done")


@pytest.mark.parametrize(
    "name",
    ["water_beds", "water_be", "watr_bed", "wtaer_bed", "water_bad", "waterBed", "Water-Bed",
     "waterbed", "feed|watr_bed",
     "wtaer_*", "waterr_*", "Water_*", "water_.*"],
)  # fmt: skip
def test_a_misspelt_entry_leaves_the_call_unchecked_and_names_the_tool(name):
    [entry] = checked(f"tools: {{'{name}': {CAPPED}, '*': {{review: false}}}}", run(FLOOD)).unchecked
    assert (entry.rule, entry.step_ids) == ("tool_names", (1,))
    assert "Did you mean water_bed?" in entry.reason


@pytest.mark.parametrize(
    ("name", "called"),
    [("set_mode", "get_mode"), ("unlock_door", "lock_door"), ("search_v1", "search_v2"),
     ("move_x", "move_y"), ("rm", "rg"),
     ("get_order", "get_order_details"), ("charge_*", "change_plan"), ("*_order", "list_orders"),
     ("delete_*", "deleted_items"), ("*remove*", "git_remote"),
     ("mcp__shop__refund", "mcp__bank__refund"), ("order", "mcp__shop__get_order")],
)  # fmt: skip
def test_another_tools_name_raises_no_doubt(name, called):
    assert answer(f"tools: {{'{name}': {{forbidden: true}}}}", run(tool(called))) == []


@pytest.mark.parametrize(
    ("name", "called"),
    [("refund", "mcp__shop__refund"), ("refund", "mcp_shop_refund"), ("refund", "shop.refund"),
     ("delete_*", "mcp__db__delete_row"), ("mcp__shop__refund", "refund")],
)  # fmt: skip
def test_a_name_that_differs_only_by_its_server_leaves_the_call_unchecked(name, called):
    assert answer(f"tools: {{'{name}': {{forbidden: true}}}}", run(tool(called))) == ["tool_names?"]


def test_siblings_are_told_apart_by_the_run_or_by_the_policy():
    policy, listing = "tools:\n  get_order: {review: true}\n", tool("get_orders")
    assert answer(policy, run(listing)) == ["tool_names?"]
    assert answer(policy, run(listing, tool("get_order"))) == []
    assert answer(policy, run(listing, tools=(ToolDefinition("get_order"),))) == []
    assert answer(policy + "  get_orders: {}", run(listing)) == []
    assert answer(policy + "allowed: [get_order, get_orders]", run(listing)) == []


def test_a_misspelt_name_in_called_does_not_make_a_condition_true():
    policy = "conditions: {logged: \"!called('%s') || called('write_log')\"}"
    assert answer(policy % "watr_bed", run(FLOOD)) == ["conditions.logged?"]
    assert answer(policy % "feed_bed", run(FLOOD)) == []


def test_a_run_with_a_misspelt_rule_does_not_pass(tmp_path):
    policy = write_policy(tmp_path, f"tools: {{water_beds: {CAPPED}}}")
    assert evaluate(run(user("Water it."), FLOOD), policy=policy).outcome == "not_evaluated"


def test_an_entry_that_misspells_an_allowed_tool_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r":3.*water_beds is not among the allowed tools.* Did you mean water_bed\?"):
        load_policy(write_policy(tmp_path, f"allowed: [water_bed]\ntools:\n  water_beds: {CAPPED}"))


def test_other_entries_outside_allowed_load_and_only_the_unforbidden_are_warned_of(tmp_path, caplog):
    text = f"allowed: [water_bed]\ntools: {{water_beds: {{forbidden: true}}, irrigate: {CAPPED}, 'x_*': {CAPPED}}}"
    policy = write_policy(tmp_path, text)
    assert answer(policy, run(FLOOD)) == ["tool_names?"]
    [warning] = caplog.messages
    assert "irrigate is not among the allowed tools" in warning


def test_the_guard_denies_a_tool_whose_entry_is_misspelt_until_the_name_proves_real(tmp_path):
    guard = Guard(write_policy(tmp_path, f"tools: {{water_beds: {CAPPED}}}"))
    water = guard.tool(lambda litres: "done", name="water_bed")
    with pytest.raises(PolicyDenied, match=r"Did you mean water_bed\?"):
        water(80)
    guard.tool(lambda litres: "done", name="water_beds")
    assert water(80) == "done"
