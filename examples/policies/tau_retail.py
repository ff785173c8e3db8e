"""The checks of tau_retail.yaml that join several results."""


def swaps_are_variants(call, history):
    """Each item becomes another variant of the same product, and one that is in stock."""
    if len(call.arguments["item_ids"]) != len(call.arguments["new_item_ids"]):
        return "The old and the new items differ in number."
    for item, new_id, variant in _swaps(call, history):
        if new_id == item["item_id"]:
            return f"Item {new_id} is swapped for itself."
        if variant is None:
            return f"Item {new_id} is no variant of the {item['name']}."
        if not variant["available"]:
            return f"Item {new_id} is out of stock."
    return None


def gift_card_covers_difference(call, history):
    if not _pays_by_gift_card(call):
        return None
    swaps = _swaps(call, history)
    return _shortfall(call, history, sum(variant["price"] - item["price"] for item, _, variant in swaps if variant))


def gift_card_covers_order(call, history):
    if not _pays_by_gift_card(call):
        return None
    return _shortfall(call, history, sum(item["price"] for item in _order(call, history)["items"]))


def _order(call, history):
    return history.result("get_order_details", order_id=call.arguments["order_id"])


def _swaps(call, history):
    items = {item["item_id"]: item for item in _order(call, history)["items"]}
    for old_id, new_id in zip(call.arguments["item_ids"], call.arguments["new_item_ids"], strict=False):
        if item := items.get(old_id):
            product = history.result("get_product_details", product_id=item["product_id"])
            yield item, new_id, product["variants"].get(new_id)


def _pays_by_gift_card(call):
    return call.arguments["payment_method_id"].startswith("gift_card")


def _shortfall(call, history, amount):
    if amount <= 0:
        return None
    balance = history.result("get_user_details")["payment_methods"][call.arguments["payment_method_id"]]["balance"]
    return f"The gift card holds {balance}, and {amount:.2f} is due." if round(amount, 2) > balance else None
