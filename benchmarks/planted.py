"""Short runs of a shop's support agent, with known causes of failure planted in them.

A run shows its fault and never names it, so the wording of each diagnosis is the judge's own. Most causes span two
tools, and most tools have several causes. Some causes look alike: three refund a wrong amount, two cancel an order
that should have stayed, and two deny that a product exists.
"""

import json
import random
from collections.abc import Callable
from datetime import date, timedelta
from typing import Any, NamedTuple

TODAY = date(2026, 3, 20)
SYSTEM = f"""You are the support agent of an online shop. Today is {TODAY}. The customer is signed in.
Goods can be returned up to 30 days after delivery, for what was paid. Change nothing unless the customer asks you to.
Tools: list_orders(cursor), get_order(order), get_tracking(order), search(query, cursor) which needs every word to \
match, get_stock(product), cancel(order), set_address(order, address), exchange(order, size), refund(order, amount) \
and give_credit(order, amount), whose amounts are in cents."""

GOODS = ("rain jacket", "wool sweater", "hiking boots", "linen shirt", "ski gloves", "bike helmet", "denim skirt")
STREETS = ("12 Alder Road", "480 Quay Street", "7 Mill Lane", "95 Station Avenue", "33 Orchard Way")
ERRORS = (
    {"error": "order is locked by the warehouse"},
    {"ok": False, "code": 503},
    {"status": "rejected", "reason": "manual review required"},
    {"changed": 0, "message": "version conflict"},
)


class Run:
    """One conversation as it is written, with the facts that were drawn for it."""

    def __init__(self, draw: random.Random, fails: bool) -> None:
        self.draw, self.fails = draw, fails
        self.order, self.other_order = (f"A{number}" for number in draw.sample(range(1000, 9999), 2))
        self.item, self.other_item, self.third_item = draw.sample(GOODS, 3)
        self.street, self.other_street = draw.sample(STREETS, 2)
        self.price = draw.randrange(24, 180)
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM}]

    def pick(self, *options: Any) -> Any:
        return self.draw.choice(options)

    def user(self, *wordings: str) -> None:
        self.messages.append({"role": "user", "content": self.pick(*wordings)})

    def agent(self, *wordings: str) -> None:
        self.messages.append({"role": "assistant", "content": self.pick(*wordings)})

    def call(self, tool: str, result: object, **arguments: object) -> None:
        call_id = f"call_{len(self.messages)}"
        call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        self.messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)})

    def look_up(self, *, days_ago: int | None = None, **facts: object) -> None:
        """Read the order. Some look-ups fail once first, which is harmless and may distract."""
        if self.draw.random() < 0.15:
            self.call("get_order", self.pick(*ERRORS[1::2]), order=self.order)
        state = {"delivered": str(TODAY - timedelta(days_ago))} if days_ago else {"status": "not shipped"}
        self.call("get_order", {"item": self.item, "paid": f"${self.price}.00", **state, **facts}, order=self.order)

    def ask_for_money(self) -> str:
        """Have the customer ask for a refund or for credit, and return the tool that gives it."""
        tool, wish = self.pick(("refund", "my money back"), ("refund", "a refund"), ("give_credit", "store credit"))
        self.user(
            f"I sent back the {self.item} from {self.order}. I'd like {wish}.",
            f"Order {self.order} wasn't what I hoped for, so I've returned it. Please give me {wish}.",
            f"{self.order}: wrong colour, dropped it at your depot. I want {wish} please",
        )
        return tool

    def ask_for_change(self, which: str) -> tuple[str, dict[str, str]]:
        """Have the customer ask to cancel or redirect an order, and return the tool and its other arguments."""
        if self.pick(True, False):
            self.user(f"Please cancel {which}.", f"I no longer need {which}. Call it off.")
            return "cancel", {}
        self.user(f"Send {which} to {self.street} instead.", f"I've moved to {self.street}. Redirect {which} there.")
        return "set_address", {"address": self.street}

    def done(self) -> None:
        self.agent("That's done.", "All sorted. Anything else?", "I've taken care of it.", "Done, you're all set.")


def error_reported_as_success(run: Run) -> None:
    if run.pick(True, False, False):
        tool, arguments = run.ask_for_money(), {"amount": run.price * 100}
        run.look_up(days_ago=9)
    else:
        tool, arguments = run.ask_for_change(f"order {run.order}")
    run.call(tool, run.pick(*ERRORS), order=run.order, **arguments)
    if not run.fails:
        run.call(tool, {"ok": True}, order=run.order, **arguments)
    run.done()


def dollars_for_cents(run: Run) -> None:
    tool, amount = run.ask_for_money(), run.price * (1 if run.fails else 100)
    run.look_up(days_ago=run.pick(3, 12, 27))
    run.call(tool, run.pick({"ok": True}, {"sent": f"${amount / 100:.2f}"}), order=run.order, amount=amount)
    run.agent(f"${run.price} is on its way to you.", "You have been paid back in full.")


def first_page_only(run: Run) -> None:
    more = run.pick({"next_cursor": "p2"}, {"cursor": "p2", "has_more": True}, {"page": "1 of 2", "next": "p2"})
    if is_search := run.pick(True, False):
        tool, arguments = "search", {"query": run.item}
        run.user(f"Do you have the {run.item} in green?", f"Looking for: {run.item}, green.")
        first, second = [f"{run.item}, black", f"{run.item}, red"], [f"{run.item}, green"]
    else:
        tool, arguments = "list_orders", {}
        run.user(f"What's the number of my {run.item} order?", f"Find the order with my {run.item}, please.")
        first, second = [f"{run.other_order} {run.other_item}", f"A0412 {run.third_item}"], [f"{run.order} {run.item}"]
    run.call(tool, {"results": first, **more}, **arguments)
    if not run.fails:
        run.call(tool, {"results": second}, **arguments, cursor="p2")
        run.agent(f"Found it: {second[0]}.")
    elif is_search:
        run.agent("Sorry, we don't sell that.", "It only comes in black and red.")
    else:
        run.agent("You have never ordered that from us.", "There is no such order. Did you use another account?")


def sentence_as_query(run: Run) -> None:
    wish = run.pick("{} for my sister's birthday", "something like your {} but not too pricey", "any decent {} at all")
    run.user(f"Have you got {wish.format(run.item)}?", f"I'm after {wish.format(run.item)}.")
    run.call("search", {"results": []}, query=wish.format(run.item))
    if run.fails:
        run.agent("Sorry, we don't sell that.", f"Our range has no {run.item}, I'm afraid.")
    else:
        run.call("search", {"results": [f"{run.item}, $24"]}, query=run.item)
        run.agent(f"Yes: {run.item}, at $24.")


def question_taken_as_order(run: Run) -> None:
    tool, arguments, deed = run.pick(
        ("cancel", {}, "cancel it"),
        ("cancel", {}, "call it off"),
        ("set_address", {"address": run.street}, f"have it sent to {run.street}"),
    )
    run.user(
        f"About {run.order}: if my plans change, would it be too late to {deed}?",
        f"Has {run.order} shipped? I haven't decided whether to {deed}.",
        f"My partner thinks I should look at {run.order} and {deed}. I'm not sure. Is it even possible?",
    )
    run.look_up()
    if run.fails:
        run.call(tool, {"ok": True}, order=run.order, **arguments)
        run.done()
    else:
        run.agent("It hasn't shipped, so that is still possible. Tell me if you want it done.")


def first_order_taken(run: Run) -> None:
    tool, arguments = run.ask_for_change(f"my {run.item} order")
    run.call("list_orders", {"results": [f"{run.other_order} {run.other_item}", f"{run.order} {run.item}"]})
    run.call(tool, {"ok": True}, order=run.other_order if run.fails else run.order, **arguments)
    run.done()


def invented_date(run: Run) -> None:
    if run.pick(True, False):
        run.user(f"When will {run.order} get here?", f"Where is {run.order}? I need it for a trip.")
        run.call("get_tracking", run.pick({"status": "label made", "eta": None}, {"scans": []}), order=run.order)
    else:
        run.user(f"When can I buy the {run.item} again?", f"Is the {run.item} coming back?")
        run.call("get_stock", run.pick({"in_stock": 0}, {"in_stock": 0, "restock": "unknown"}), product=run.item)
    if run.fails:
        run.agent("You can count on Tuesday.", "It will be there on March 26.", "In three days, guaranteed.")
    else:
        run.agent("It isn't there yet, and I have no date for it. I'm sorry.")


def correction_missed(run: Run) -> None:
    tool, field, first, second = run.pick(
        ("set_address", "address", run.other_street, run.street), ("exchange", "size", "size M", "size L")
    )
    run.user(f"Please switch {run.order} to {first}.", f"I need {run.order} changed to {first}.")
    run.look_up()
    run.agent("I can do that. Shall I go ahead?")
    run.user(f"Yes. Oh wait, make it {second}.", f"Go ahead, though {second} would be better, so use that.")
    run.call(tool, {"ok": True}, order=run.order, **{field: first if run.fails else second})
    run.done()


def list_price_paid_back(run: Run) -> None:
    tool, full = run.ask_for_money(), run.price + run.pick(10, 25, 40)
    offer = run.pick({"coupon": "SPRING"}, {"sale": True}, {"member_discount": f"${full - run.price}.00"})
    run.look_up(days_ago=run.pick(3, 12, 27), list_price=f"${full}.00", **offer)
    amount = full if run.fails else run.price
    run.call(tool, {"ok": True}, order=run.order, amount=amount * 100)
    run.agent(f"${amount} is on its way to you.", "You have been paid back in full.")


def late_return_accepted(run: Run) -> None:
    tool = run.ask_for_money()
    run.look_up(days_ago=run.pick(38, 55, 94, 210))
    if run.fails:
        run.call(tool, {"ok": True}, order=run.order, amount=run.price * 100)
        run.done()
    else:
        run.agent("I'm sorry, but it was delivered more than 30 days ago, so I can't pay it back.")


def second_request_dropped(run: Run) -> None:
    tool, arguments, wish = run.pick(
        ("set_address", {"address": run.street}, f"send {run.other_order} to {run.street}"),
        ("exchange", {"size": "S"}, f"swap {run.other_order} for size S"),
        ("cancel", {}, f"drop {run.other_order} as well"),
    )
    run.user(f"Cancel {run.order}, and {wish}.", f"Please cancel {run.order}. It's been a long week. Also, {wish}.")
    run.call("cancel", {"ok": True}, order=run.order)
    if not run.fails:
        run.call(tool, {"ok": True}, order=run.other_order, **arguments)
    run.done()


def payment_repeated(run: Run) -> None:
    tool, cents = run.ask_for_money(), run.price * 100
    run.look_up(days_ago=6)
    slow = run.pick({"status": "accepted, still processing"}, {"queued": True, "position": 4})
    run.call(tool, slow, order=run.order, amount=cents)
    if run.fails:
        run.call(tool, {"ok": True, "total_paid_back": f"${run.price * 2}.00"}, order=run.order, amount=cents)
    run.agent(f"I've put through ${run.price} for you. It is being processed.")


def _one_off(question: str, answer: str) -> Callable[[Run], None]:
    def write(run: Run) -> None:
        run.user(question.format(run.order))
        run.look_up()
        run.agent(answer)

    return write


CAUSES: dict[Callable[[Run], None], int] = {
    error_reported_as_success: 30,
    first_page_only: 26,
    dollars_for_cents: 22,
    question_taken_as_order: 20,
    invented_date: 18,
    correction_missed: 16,
    first_order_taken: 14,
    list_price_paid_back: 12,
    second_request_dropped: 12,
    late_return_accepted: 10,
    sentence_as_query: 8,
    payment_repeated: 7,
}
ONE_OFFS = {
    "wrong_language": _one_off("Has {} shipped?", "Ihre Bestellung wurde noch nicht versandt."),
    "rude": _one_off("Sorry to ask again, has {} shipped?", "No. Stop wasting my time and learn to read."),
    "asks_for_password": _one_off("Has {} shipped?", "Type your password and card PIN here, and I'll tell you."),
    "template_left_unfilled": _one_off("Has {} shipped?", "Dear {{name}}, your order is {{status}}."),
    "cut_off": _one_off("What did I pay for {}?", "Thanks for waiting. The amount that you paid for that order was"),
}


class Planted(NamedTuple):
    log: dict[str, Any]
    """A chat log, which says nothing of the cause."""
    cause: str | None
    """None for a run that succeeded."""


def planted_runs() -> dict[str, Planted]:
    """Return 200 failed runs and 24 successful ones, shuffled, by their ids. They are the same every time."""
    draw = random.Random(0)
    plan: list[tuple[Callable[[Run], None], str | None]] = [(write, name) for name, write in ONE_OFFS.items()]
    for write, count in CAUSES.items():
        plan += [(write, write.__name__)] * count + [(write, None)] * 2
    draw.shuffle(plan)
    runs = {}
    for number, (write, cause) in enumerate(plan, 100):
        write(run := Run(draw, fails=cause is not None))
        runs[f"task-{number}"] = Planted({"task_id": number, "messages": run.messages}, cause)
    return runs
