"""What the tests of MLflow, Langfuse and Jaeger share: runs to store there, and the command that reads them back."""

import os
import time
from dataclasses import replace

from tests.support.command import json_lines, trajeval
from tests.support.model_server import ModelServer, judgement
from tests.support.paths import ROOT
from tests.support.receiver import encoded
from tests.support.spans import load

DAY_NS = 86400 * 10**9
LOOKUP, REFUND = 5, 10
"""The steps of the refund agent's second look-up, and of its wrong refund."""


def recorded_run(days_ago=1.0, capture="pydantic_ai"):
    """The spans of a wrong refund that a real framework made, as a new trace."""
    spans, _ = load(ROOT / "tests" / "fixtures" / "captures" / capture)
    trace_id = os.urandom(16).hex()
    shift = time.time_ns() - int(days_ago * DAY_NS) - min(span.start_ns for span in spans)
    return [replace(s, trace_id=trace_id, start_ns=s.start_ns + shift, end_ns=s.end_ns + shift) for s in spans]


def printed(command, source, *flags):
    done = trajeval(command, source, "--format", "json", *flags)
    assert done.returncode == 0, done.stderr
    return json_lines(done.stdout)


def diagnosed(source, *flags):
    return printed("diagnose", source, *flags)


def judged(source, *blamed, flags=("--write-back",), **fields):
    """Diagnose with a scripted model that blames these steps."""
    with ModelServer(judgement(*blamed, **fields)) as model:
        return diagnosed(source, "--judge", "openai:scripted", "--judge-url", model.openai_url, *flags)


def assert_same_as_file(address, spans, folder):
    """Check that the backend gives the steps and the verdict that an OTLP file does, and return the verdict."""
    capture = folder / "capture.pb"
    capture.write_bytes(encoded(spans))

    def told(source):
        [run], [verdict] = printed("inspect", source), diagnosed(source)
        steps = [
            [step.get(key) for key in ("type", "name", "span_id", "status", "input", "output")] for step in run["steps"]
        ]
        return steps, {key: verdict[key] for key in ("trace_id", "outcome", "coverage", "warnings", "failure_steps")}

    steps, verdict = told(address)
    from_file = told(capture)
    assert (steps, verdict) == from_file, f"{steps}\n{verdict}\n{from_file}"
    assert (len(steps), verdict["outcome"], verdict["failure_steps"][0]["step_id"]) == (11, "fail", REFUND)
    return verdict
