import pytest

from tests.support.backend import Backend


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend
