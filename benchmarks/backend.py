"""Diagnosing the runs in a real Phoenix, beside fetching the same pages and discarding them. Linux only.

Both are timed by the clock, since the work is shared with the server. The variable RUNS sets a smaller size.
Below 3,000, a tenth of the runs is too few pages for the memory to have levelled off.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import requests

from benchmarks.isolation import show_isolated
from benchmarks.measure import Row
from benchmarks.receiver import batches, send, wait
from benchmarks.workload import agent_traces
from otel_trajeval.backends import open_backend
from otel_trajeval.backends.pages import download, search
from otel_trajeval.settings import Settings
from tests.support.servers import PHOENIX, running_phoenix

RUNS = int(os.environ.get("RUNS", 10_000))
STEPS = 9
"""With its root, a trace of 10 spans. The usual 20 would make a database of several gigabytes."""
_ORIGINALS = 10
_FIRST_DAY = datetime(2026, 1, 1, tzinfo=UTC)


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, running_phoenix(folder) as phoenix:
        _fill(Path(folder, "phoenix.db"), phoenix.grpc_address)
        address = f"phoenix+{phoenix.url}/default"
        urls = _pages(address)
        fetching = _fetch(urls)
        seconds, megabytes = _diagnose(address, RUNS)
        _, tenth_megabytes = _diagnose(address, RUNS // 10)
    work = f"Diagnosing {RUNS:,} runs of {STEPS + 1} spans from a backend"
    yield Row(work, seconds, fetching, "s", f"fetching the same pages from {PHOENIX}", at_most=2)
    yield Row("Its peak memory", megabytes, tenth_megabytes, "MB", "a tenth of the runs", at_most=1.2)


def _fill(path: Path, grpc_address: str) -> None:
    """Send a few traces, and copy their rows under new ids. Phoenix would take an hour to store them all."""
    spans = [span for trace in agent_traces(_ORIGINALS, STEPS) for span in trace]
    send(grpc_address, batches(spans))
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        database.row_factory = sqlite3.Row
        wait(lambda: database.execute("SELECT count(*) FROM spans").fetchone()[0] == len(spans))
        traces = [dict(row) for row in database.execute("SELECT * FROM traces")]
        rows = [dict(row) for row in database.execute("SELECT * FROM spans ORDER BY id")]
        database.execute("DELETE FROM spans")
        database.execute("DELETE FROM traces")
        for number in range(RUNS):
            trace = traces[number % _ORIGINALS]
            shift = _start_of(number).replace(tzinfo=None) - datetime.fromisoformat(trace["start_time"])
            trace_rowid = _insert(database, "traces", trace, number, shift)
            for row in (row for row in rows if row["trace_rowid"] == trace["id"]):
                _insert(database, "spans", row | {"trace_rowid": trace_rowid}, number, shift)


def _insert(database: sqlite3.Connection, table: str, row: dict, number: int, shift: timedelta) -> int | None:
    copy = row | {"id": None}
    copy |= {key: f"{number:06x}{row[key][6:]}" for key in ("trace_id", "span_id", "parent_id") if row.get(key)}
    for key in ("start_time", "end_time"):
        copy[key] = (datetime.fromisoformat(row[key]) + shift).isoformat(" ", "microseconds")
    statement = f"INSERT INTO {table} ({', '.join(copy)}) VALUES ({', '.join('?' * len(copy))})"
    return database.execute(statement, list(copy.values())).lastrowid


def _start_of(number: int) -> datetime:
    return _FIRST_DAY + timedelta(minutes=number)


def _pages(address: str) -> list[str]:
    """Return the URLs that reading the project asks for. Finding them also warms the server for both sides."""
    urls: list[str] = []
    with closing(open_backend(address, Settings())) as backend:
        backend.api.session.hooks["response"].append(lambda response, **_: urls.append(response.url))
        for listed in search(backend, None, None):
            download(backend, listed)
    return urls


def _fetch(urls: list[str]) -> float:
    began = time.monotonic()
    with requests.Session() as session:
        for url in urls:
            session.get(url, timeout=600).raise_for_status()
    return time.monotonic() - began


def _diagnose(address: str, runs: int) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of the whole command, on the first so many runs."""
    arguments = ["diagnose", address, "--until", _start_of(runs).isoformat(), "--format", "json"]
    # The command reports its own peak. The one that `wait4` gives would count what it inherited from this process.
    report = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    program = f"{report}; from otel_trajeval.cli.main import main; main()"
    with tempfile.TemporaryFile() as output:
        began = time.monotonic()
        subprocess.run([sys.executable, "-c", program, *arguments], stdout=output, check=True)
        seconds = time.monotonic() - began
        output.seek(0)
        *verdicts, kilobytes = output
    assert len(verdicts) == runs and not any(b'"outcome":"not_evaluated"' in line for line in verdicts)
    return seconds, int(kilobytes) * 1024 / 1e6


if __name__ == "__main__":
    show_isolated("benchmarks.backend", PHOENIX, measure)
