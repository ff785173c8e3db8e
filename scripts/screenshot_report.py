"""Makes docs/images/report.png and report-run.png: the live page on examples/support_desk.

The page takes its type from the system. These were made with Inter and JetBrains Mono installed.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"


def take(page, name: str, down_to: str) -> None:
    box = page.locator(down_to).bounding_box()
    clip = {"x": 0, "y": 0, "width": page.viewport_size["width"], "height": box["y"] + box["height"] + 16}
    page.screenshot(path=IMAGES / name, clip=clip)


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from otel_trajeval.settings import Settings
    from otel_trajeval.ui import PageServer
    from tests.support.browser import chromium
    from tests.support.command import trajeval
    from tests.support.page import POLICY, Visitor

    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        spans, store = Path(scratch) / "spans.jsonl", Path(scratch) / "store"
        subprocess.run([sys.executable, "-m", "examples.support_desk.agent", spans], cwd=ROOT, check=True)
        trajeval("diagnose", spans, "--policy", POLICY, "--store", store, check=True)
        with PageServer(Settings(store=store, trace_url="http://localhost:16686"), "127.0.0.1:0") as server:
            page = Visitor(
                browser, server.url, viewport={"width": 1240, "height": 1100}, device_scale_factor=1.5
            ).enter()
            page.get_by_text("Live", exact=True).wait_for()
            take(page, "report.png", down_to=".card.flush")
            page.locator(".title").first.click()
            page.locator(".run-row .title").first.click()
            page.locator(".step").first.wait_for()
            page.mouse.move(0, 0)
            take(page, "report-run.png", down_to=".conversation")


if __name__ == "__main__":
    main()
