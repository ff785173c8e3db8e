import base64
import json
import random

import pytest

from otel_trajeval.serialize import Stages, serialize
from tests.support.runs import llm, run, tool, user


def shown(result, budget=50_000, task="Look it up.", **options):
    return serialize(run(user(task), tool("get", {}, result)), budget=budget, **options).steps[2].partition("⟦→⟧ ")[2]


def test_uniform_records_become_a_table_and_uneven_ones_stay_json():
    assert shown([{"sku": "A", "price": 1.5}, {"sku": "B", "price": 2}]) == "[2]{sku,price}:\n   A,1.5\n   B,2"
    assert shown({"a": [[1], {"b": {"c": 2}}]}) == '{"a":[[1],{"b":{"c":2}}]}'


@pytest.mark.parametrize(
    "literal", ["123456789012345678901234567890", "0.12345678901234567890123", "1e400", "NaN", "-Infinity", '"007"']
)
def test_no_value_is_altered(literal):
    assert literal in shown(f'{{"value": {literal}, "other": 1}}')


def test_both_values_of_a_repeated_key_stay():
    assert shown('{"total": 39, "total": 395}') == '{"total": 39, "total": 395}'


def test_escaped_chinese_becomes_readable():
    assert shown(json.dumps({"状态": "已取消"})) == '"状态": 已取消'


def test_json_inside_prose_is_compacted():
    assert shown('Found:\n{\n    "count": 3\n}\nDone.').split() == ["Found:", "count:", "3", "Done."]


@pytest.mark.parametrize("depth", [40, 300, 900, 100_000])
def test_deep_json_is_survived(depth):
    assert shown("[" * depth + "]" * depth).startswith("[[[")


def test_a_table_loses_its_padding():
    assert shown("| sku   | price |\n|-------|-------|\n| A 1   |  1.50 |") == "|sku|price|\n |A 1|1.50|"


def test_a_page_keeps_its_text_and_links():
    page = f'<html><script>{"track();" * 600}</script><h1>Fees &amp; terms</h1><a href="/pay">Pay $5</a></html>'

    assert shown(page) == "⟦… HTML tags and scripts⟧Fees & terms\n (/pay) Pay $5"
    assert "track();" in shown(page, whole={2})
    assert serialize(run(user("Read it."), tool("get", {}, page)), budget=50_000).cut == {2}


def test_a_short_page_and_a_models_own_keep_their_markup():
    page = '<html><form action="/pay"><script>total = price - tax</script></form></html>'

    assert shown(page) == page
    assert "price - tax" in serialize(run(user("Write it."), llm(page + "<p>Thanks.</p>" * 400)), budget=50_000).text


def test_binary_data_becomes_a_placeholder_and_a_long_number_does_not():
    data = random.Random(1).randbytes(3000)

    assert shown({"image": base64.b64encode(data).decode()}) == "image: ⟦binary, 4000 characters⟧"
    assert shown(data.decode(errors="replace")).startswith("⟦binary")
    assert shown("1234567890" * 30) == "1234567890" * 30


def test_a_log_loses_its_repeats_and_keeps_the_odd_line():
    lines = [f"INFO request {number} status {500 if number == 77 else 200}" for number in range(200)]

    assert shown("\n".join(lines)).split("\n ") == [
        lines[0],
        "⟦… 76 similar lines⟧",
        lines[77],
        "⟦… 121 similar lines⟧",
        lines[199],
    ]


def test_a_deep_stack_trace_keeps_both_ends():
    frames = "".join(f'\n  File "app.py", line {number}, in f{number}\n    call()' for number in range(40))

    text = shown(f"Traceback (most recent call last):{frames}\nKeyError: 'total'")

    assert "⟦… 34 frames⟧" in text
    assert "in f0" in text
    assert text.endswith("in f39\n     call()\n KeyError: 'total'")


@pytest.mark.parametrize("stages", [Stages(), Stages(compaction=False)])
def test_the_error_in_the_middle_of_a_huge_log_survives(stages):
    lines = [f"12:00:00 INFO worker {number:x} took job {number * 7919:x}" for number in range(100_000)]
    lines[61_234] = "12:00:01 ERROR disk quota exceeded on volume 7"

    assert lines[61_234] in shown("\n".join(lines), budget=4000, stages=stages)


def test_records_are_cut_whole_and_counted_and_the_one_used_later_stays():
    items = [{"id": f"SKU{number:04}", "colour": "red", "price": number + 0.5} for number in range(500)]
    trajectory = run(
        user("Order a mug."),
        tool("list_items", {}, {"items": items, "status": "partial"}),
        tool("order", {"id": "SKU0377"}, "done"),
        llm("Ordered."),
    )

    block = serialize(trajectory, budget=1000).steps[2]

    assert "items[500]{id,colour,price}:" in block
    assert "SKU0377,red,377.5" in block
    assert "status: partial" in block
    left_out = sum(int(mark.split()[0]) for mark in block.split("⟦… ")[1:])
    assert left_out + block.count(",red,") == 500
