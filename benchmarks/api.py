"""What `evaluate()` costs in a program that has already called it, beside starting the command for the same run."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Row, cpu_seconds, middle_round, show
from benchmarks.workload import agent_trace
from otel_trajeval import evaluate
from otel_trajeval.otlp import spans_to_proto
from otel_trajeval.otlp.json import request_to_json

ROUNDS, CALLS_A_ROUND = 9, 5


def measure() -> Row:
    document = request_to_json(spans_to_proto(agent_trace()))
    evaluate(document)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        path.write_text(json.dumps(document), encoding="utf-8")
        ours, baseline = middle_round(
            (*cpu_seconds(lambda: evaluate(document), rounds=CALLS_A_ROUND), command_seconds("diagnose", str(path)))
            for _ in range(ROUNDS)
        )
    work = "`evaluate()` on a usual run, offline, after the first call"
    return Row(work, ours * 1000, baseline * 1000, "ms", "one `trajeval diagnose` process", at_most=0.02)


def command_seconds(*arguments: str) -> float:
    """The CPU time of one `trajeval` process."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "otel_trajeval", *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    show([measure()])
