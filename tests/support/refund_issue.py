"""A store with one issue that a model found: refunds that were made without looking the order up."""

from otel_trajeval import Evaluator
from otel_trajeval.issues import NewIssue, assign, read_issues
from otel_trajeval.settings import Settings
from otel_trajeval.util.json import dumps
from tests.support.model_server import judgement
from tests.support.runs import llm, run, tool, user

TITLE = "The agent refunds without looking the order up"


def refund(name, *, looks=True, request="Refund my order.", **arguments):
    arguments = {"order": name, "amount": 20} | arguments
    lookup = [tool("lookup", {"order": name}, {"total": 20})] if looks else []
    return run(
        user(f"{request} It is {name}, for 20."), *lookup, tool("refund", arguments, "ok"), llm("Done."), id=name
    )


def make_issue(store, failed=None, passing=None, title=TITLE):
    """Store the runs, with step 2 of each failed one blamed, and return the id of their issue."""
    failed = [refund(f"bad-{n}", looks=False) for n in range(4)] if failed is None else failed
    passing = [refund(f"good-{n}") for n in range(2)] if passing is None else passing
    for runs, reply in ((failed, judgement({"step_id": 2, "evidence": "amount"})), (passing, judgement())):
        with Evaluator(judge=lambda _, reply=reply: dumps(reply), store=store) as evaluator:
            for each in runs:
                evaluator.evaluate(each)
    placed = assign(
        store, Settings(), [(NewIssue(title, "Look it up first."), read_issues(store, Settings()).ungrouped)]
    )
    return next(iter(placed.values()))
