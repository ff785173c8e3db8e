import json
import subprocess
import sys

TRAJEVAL = [sys.executable, "-m", "otel_trajeval"]


def trajeval(*arguments, **options):
    """Run the real command in a process of its own."""
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 180} | options
    return subprocess.run([*TRAJEVAL, *map(str, arguments)], **options)


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]
