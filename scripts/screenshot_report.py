"""Makes docs/images/report.png and report-run.png from examples/regression."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.browser import chromium
    from tests.support.command import trajeval
    from tests.support.regression import judged_version

    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        stores = [judged_version(Path(scratch), version) for version in ("1.4", "1.5")]
        report = Path(scratch) / "report.html"
        trajeval("report", *stores, "--html", report, "--trace-url", "http://localhost:16686", check=True)
        page = browser.new_page(viewport={"width": 1240, "height": 1000}, device_scale_factor=1.5)
        page.goto(report.as_uri())
        bottom = page.locator("#standing").evaluate("card => card.getBoundingClientRect().bottom")
        page.screenshot(
            path=IMAGES / "report.png", full_page=True, clip={"x": 0, "y": 0, "width": 1240, "height": bottom + 12}
        )
        page.locator(".pattern").first.click()
        page.locator("#runs a").first.click()
        page.locator("dialog").screenshot(path=IMAGES / "report-run.png")


if __name__ == "__main__":
    main()
