"""The worked example in examples/regression, run as its documentation says."""

import subprocess
import sys

from tests.support.command import trajeval
from tests.support.paths import EXAMPLES

EXAMPLE = EXAMPLES / "regression"


def judged_version(folder, version):
    """Run a version of the agent, and return the store of its verdicts."""
    spans, store = folder / f"{version}.jsonl", folder / version
    subprocess.run([sys.executable, EXAMPLE / "agent.py", version, spans], check=True)
    result = trajeval("diagnose", spans, "--policy", EXAMPLE / "policy.yaml", "--store", store)
    assert result.returncode == 0, result.stderr
    return store
