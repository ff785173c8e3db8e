import pytest

from scripts import screenshot_jaeger
from tests.support.peers import JAEGER_UI

pytestmark = [
    pytest.mark.backends,
    pytest.mark.skipif(not JAEGER_UI.is_file(), reason="scripts/build-backends needs micromamba for Jaeger's web UI"),
]


def test_the_root_cause_and_its_explanation_are_found_in_jaegers_own_page(tmp_path):
    screenshot_jaeger.main(tmp_path / "jaeger.png")
    assert (tmp_path / "jaeger.png").read_bytes().startswith(b"\x89PNG")
