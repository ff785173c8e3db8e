"""Take the picture in docs/guides/mlflow.md: python -m scripts.screenshot_mlflow [PNG]

The refund agent is traced into a real MLflow by its autolog, and the verdict is written back. Needs Chromium.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.frameworks.traced_agents import environment
from tests.support.browser import chromium
from tests.support.paths import ROOT
from tests.support.peers import REFUND_POLICY
from tests.support.pulling import diagnosed
from tests.support.refund_model import refund_model
from tests.support.servers import MLFLOW, running_mlflow

WIDTH, HEIGHT = 1900, 680
TRACE_PANEL = {"x": 216, "y": 8, "width": 1176, "height": HEIGHT - 16}


def diagnosed_trace(url):
    env = {name: value for name, value in environment(url, url).items() if not name.startswith("OTEL_")}
    with refund_model() as model:
        agent = [MLFLOW.python, "-m", "tests.frameworks.traced_agents", "mlflow", "loop", model]
        subprocess.run(agent, env=env | {"MLFLOW_EXPERIMENT_NAME": "shop"}, cwd=ROOT, check=True)
    [verdict] = diagnosed(f"mlflow+{url}/shop", "--policy", REFUND_POLICY, "--write-back")
    return verdict["trace_id"]


def photograph(browser, url, trace_url, path):
    page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}, device_scale_factor=1.5)
    page.set_default_timeout(60_000)
    page.route("**/*", lambda route: route.continue_() if route.request.url.startswith(url) else route.abort())
    # Its assistant would have the server look for models and programs on this machine.
    page.route(re.compile(r"/mlflow/(assistant/|ui-telemetry)"), lambda route: route.abort())
    page.goto(trace_url)
    page.get_by_text("issue_refund", exact=True).first.click()
    page.locator("button", has_text="Assess").last.click()
    # The arrow that opens the rationale has no name, and is left of the value.
    value = page.get_by_text("policy_violation").last.bounding_box()
    page.mouse.click(value["x"] - 20, value["y"] + value["height"] / 2)
    page.wait_for_timeout(2000)
    page.screenshot(path=path, clip=TRACE_PANEL)


def main(path):
    assert MLFLOW.install()
    with tempfile.TemporaryDirectory() as folder, running_mlflow(folder) as url, chromium() as browser:
        photograph(browser, url, f"{url}/#/experiments/1/traces?selectedEvaluationId=tr-{diagnosed_trace(url)}", path)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs" / "images" / "mlflow.png")
