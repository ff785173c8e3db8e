import re
import tomllib

import pytest

import otel_trajeval
from scripts import settings_page
from tests.support.backend import eventually
from tests.support.manual import PAGES, Reader, blocks
from tests.support.paths import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_every_command_and_snippet_runs(page, tmp_path):
    with Reader(tmp_path) as reader:
        for language, text in blocks(page):
            if language == "toml":
                assert tomllib.loads(text)
            elif language == "console":
                assert page.name == "backends.md", "only the backends' suite follows console blocks"
            elif language != "text":
                reader.follow(language, text)
        if page == ROOT / "README.md":
            eventually(lambda: any(span.attributes.get("trajeval.outcome") == "fail" for span in reader.backend.spans))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text(encoding="utf-8") == settings_page.page(), "run scripts/settings_page.py"


def test_every_public_name_is_there_and_listed():
    listed = (ROOT / "docs" / "formats.md").read_text(encoding="utf-8")
    for name in otel_trajeval.__all__:
        assert getattr(otel_trajeval, name).__name__ == name
        assert f"`{name}`" in listed
