import pytest

from tests.support.servers import running_phoenix


@pytest.fixture(scope="session")
def phoenix(tmp_path_factory):
    with running_phoenix(str(tmp_path_factory.mktemp("phoenix"))) as running:
        yield running
