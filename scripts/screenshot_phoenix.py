"""Take the picture in docs/phoenix.md: python -m tests.support.servers .venv/bin/python -m scripts.screenshot_phoenix

A LangGraph agent is traced into a real Phoenix, and its verdict is written back. Needs Chromium.
"""

import tempfile
from pathlib import Path

from otel_trajeval import evaluate_many
from tests.support.browser import chromium
from tests.support.paths import ROOT
from tests.support.phoenix import Project
from tests.support.servers import running_phoenix


def photograph(url: str, folder: Path, picture: Path) -> None:
    project = Project(url, "shop")
    project.run_agent(folder, 395.0)
    [verdict] = evaluate_many(project.address, write_back=True)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1480, "height": 760}, color_scheme="light")
        page.set_default_timeout(120_000)
        page.goto(f"{url}/redirects/spans/{verdict.failure_steps[0].span_id}")
        page.get_by_text("invented_information").first.wait_for()
        page.screenshot(path=picture)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running_phoenix(folder) as phoenix:
        photograph(phoenix.url, Path(folder), ROOT / "docs" / "images" / "phoenix.png")
