import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.page import Visitor

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens an address in a browser of its own, and afterwards requires that the page had no problem."""
    visitors = []

    def opener(address, **options):
        visitors.append(Visitor(browser, address, **options))
        return visitors[-1]

    yield opener
    for visitor in visitors:
        visitor.context.close()
    assert [problem for visitor in visitors for problem in visitor.problems] == []
