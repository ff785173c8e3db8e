import pytest

from otel_trajeval.serialize import Stages, serialize
from tests.support.runs import llm, run, tool, user

OPENING = "The warehouse in Leeds has answered the question about this shipment. "
FACT = "The parcel weighs 12.5 kg and is insured for the whole of the journey by road. "
CLOSING = "It will leave the depot on the first lorry that has room for the pallet."


def second(first, again, **options):
    return serialize(run(tool("get", {}, first), tool("get", {}, again)), budget=5000, **options).steps[2]


def test_an_exact_repeat_refers_to_the_earlier_step():
    assert second(OPENING + FACT, OPENING + FACT).endswith("⟦→⟧ ⟦as in 1⟧")
    assert "as in" not in second(OPENING + FACT, OPENING + FACT, stages=Stages(deduplication=False))


def test_a_near_verbatim_passage_refers_to_the_earlier_step():
    again = "Here is what the carrier had to say about it this time. " + FACT.replace("the whole", '"whole"') + CLOSING

    assert second(OPENING + FACT + CLOSING, again).endswith("this time. ⟦as in 1⟧")


@pytest.mark.parametrize(
    ("old", "new"), [("12.5", "125"), ("12.5", "-12.5"), ("12.5", "12,5"), ("is ", "is not "), ("insured", "uninsured")]
)
def test_a_changed_number_or_a_negation_is_never_hidden(old, new):
    changed = FACT.replace(old, new)

    block = second(OPENING + FACT + CLOSING, OPENING + changed + CLOSING)

    assert block.endswith(changed + "⟦as in 1⟧")


def test_chinese_repeats_are_found_and_a_negation_stays():
    common = "仓库已经回复了关于这批货物运输安排的全部问题并且确认了收货地址和联系人的电话号码没有变化。" * 2

    block = second("第一次查询。" + common * 2 + "订单已付款。", "第二次查询。" + common * 2 + "订单未付款。")

    assert "⟦as in 1⟧" in block
    assert block.endswith("订单未付款。")


def test_a_user_and_a_proposal_are_always_shown_in_their_own_words():
    offer = OPENING + FACT
    trajectory = run(
        user(CLOSING), llm(offer), user(CLOSING), llm(offer), user("yes"), tool("ship", {}, "ok", effect="write")
    )

    assert "⟦as in" not in serialize(trajectory, budget=5000).text


def charges(odd):
    return "\n".join(f"INFO charged account {1000 + n} amount {odd if n == 25 else 100 + n}" for n in range(50))


def test_a_change_in_lines_that_were_folded_is_not_called_a_repeat():
    assert "similar lines" in second(charges(125), charges(521))
    assert second(charges(125), charges(125)).endswith("⟦→⟧ ⟦as in 1⟧")


def test_a_number_far_larger_than_its_neighbours_is_not_folded():
    assert "amount 9999" in second(charges(125), charges(9999))


def test_a_string_that_became_a_number_is_not_called_a_repeat():
    record = {"account": "x" * 70}
    assert "limit: 100" in second(record | {"limit": "100"}, record | {"limit": 100})
