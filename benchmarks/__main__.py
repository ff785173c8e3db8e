"""Runs the benchmarks, each in a process of its own, and prints one table. A missed target is a row, not an error."""

import argparse
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.measure import HEADER, Absent

TOPICS = (
    "processor",
    "wake_up",
    "receiver",
    "phoenix",
    "backend",
    "rules",
    "serializer",
    "ingest",
    "api",
    "scaling",
    "mining",
    "report",
    "page",
    "peers",
)
NEED_LINUX = ("wake_up", "receiver", "phoenix", "backend", "peers")


def hardware() -> str:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].lstrip("\t: ")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{os.cpu_count()} cores of {processor}, {memory:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}. The load average at the start was {os.getloadavg()[0]:.1f}."
    )


def run(topic: str) -> bool:
    """Print the topic's rows. Returns False if it broke."""
    if topic in NEED_LINUX and sys.platform != "linux":
        print(Absent(topic, "needs Linux"))
        return True
    command = [sys.executable, "-X", "utf8", "-m", f"benchmarks.{topic}"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout:
            if line.rstrip() not in HEADER.splitlines():
                print(line, end="", flush=True)
    if process.returncode:
        print(Absent(f"The rest of {topic}", f"it ended with code {process.returncode}"), flush=True)
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"By default all: {', '.join(TOPICS)}.")
    topics = parser.parse_args().topics or TOPICS
    if unknown := [topic for topic in topics if topic not in TOPICS]:
        parser.error(f"there is no topic {unknown[0]!r}. Choose from {', '.join(TOPICS)}")
    began = time.monotonic()
    print(f"{hardware()}\n\n{HEADER}", flush=True)
    finished = [run(topic) for topic in topics]
    print(f"\nIt took {(time.monotonic() - began) / 60:.1f} minutes.")
    return 0 if all(finished) else 1


if __name__ == "__main__":
    sys.exit(main())
