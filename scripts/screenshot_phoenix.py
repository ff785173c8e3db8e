"""Take the picture in docs/guides/phoenix.md.

    python -m tests.support.servers .venv/bin/python -m scripts.screenshot_phoenix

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
        page = browser.new_page(viewport={"width": 1900, "height": 1000})
        page.add_init_script("localStorage.setItem('arize-phoenix-theme', 'light')")
        page.set_default_timeout(120_000)
        page.goto(f"{url}/redirects/spans/{verdict.failure_steps[0].span_id}")
        page.get_by_role("tabpanel", name="Info").get_by_role("button", name="Annotations", exact=True).click()
        page.get_by_role("tabpanel", name="Info").get_by_text("Table", exact=True).click()
        for text in ("trajeval.root_cause", "issue_refund was called with amount 395", "R-77"):
            page.get_by_text(text).locator("visible=true").last.wait_for()
        page.mouse.move(0, 0)
        page.screenshot(path=picture, animations="disabled", clip={"x": 476, "y": 46, "width": 1424, "height": 954})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running_phoenix(folder) as phoenix:
        photograph(phoenix.url, Path(folder), ROOT / "docs" / "images" / "phoenix.png")
