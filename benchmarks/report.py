"""A report over 100,000 stored verdicts, against only reading and parsing them."""

import gc
import io
import random
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson

from benchmarks.measure import Row, cpu_seconds, show
from otel_trajeval.cli.main import app
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.model import CATEGORIES, Evaluation, FailureStep, JudgeRun
from otel_trajeval.model.verdict import DIMENSIONS
from otel_trajeval.settings import Settings
from otel_trajeval.store import Store
from otel_trajeval.store.verdicts import FILE
from tests.support.runs import refund_run

VERDICTS = 100_000
START_SECONDS = 1_797_000_000
WORDS = ("order", "refund", "amount", "policy", "late", "denied", "missing", "address", "invalid", "quota", "empty")


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch)
        fill(store, VERDICTS)
        outputs = {"terminal": [], "JSON": ["--format=json"], "CSV": ["--format=csv"], "HTML": [f"--html={store}/page"]}
        reports = [partial(_report, store, flags) for flags in outputs.values()]
        baseline, *times = cpu_seconds(partial(_read, store), *reports, rounds=3)
    for name, seconds in zip(outputs, times, strict=True):
        yield Row(f"A report on {VERDICTS:,} verdicts, {name}", seconds, baseline, "s", "SQLite and orjson", at_most=10)


def fill(folder: Path, count: int) -> None:
    """Verdicts as a model judge gives them. A quarter fail, on evidence that is seldom the same twice."""
    chance = random.Random(0)
    with RunEvaluator(Settings()) as evaluator:
        sample = evaluator.evaluate(refund_run(amount=39.5, service="support", agent="refunds"))
    with closing(Store(Settings(store=folder))) as store:
        # Filling the store is not what is measured, and 100,000 syncs would take minutes.
        with store._database as database:
            database.execute("PRAGMA synchronous = OFF")
        for number in range(count):
            trace_id = f"{chance.getrandbits(128):032x}"
            verdict = replace(
                sample.verdict,
                trajectory_id=trace_id,
                trace_id=trace_id,
                version=f"1.{number * 5 // count}",
                start_ns=START_SECONDS * 10**9 + number * 10**10,
                scores={dimension: chance.randrange(11) / 10 for dimension in DIMENSIONS},
                judge=JudgeRun("openai:judge", calls=1, input_tokens=4000, output_tokens=300, cost_usd=0.002),
                **(_failure(chance) if chance.random() < 0.25 else {"outcome": "pass", "failure_steps": ()}),
            )
            store.save(Evaluation(sample.trajectory, verdict))


def _failure(chance: random.Random) -> dict[str, object]:
    why = f"The agent went on after {' '.join(chance.sample(WORDS, 5))}."
    evidence = f"{' '.join(chance.sample(WORDS, 4))} for A-{chance.randrange(10_000)}"
    tool = f"tool_{chance.randrange(8)}"
    root = FailureStep(7, chance.choice(CATEGORIES), why, evidence, "judge", step_type="tool", step_name=tool)
    return {"outcome": "fail", "reason": why, "root_cause": why, "failure_steps": (root,)}


def _read(store: Path) -> None:
    """The strictest baseline: it keeps nothing, so it pays for neither memory nor the collector."""
    with closing(sqlite3.connect(store / FILE)) as database:
        for (sealed,) in database.execute("SELECT verdict FROM verdicts"):
            orjson.loads(sealed[1:])  # The first byte says that the rest is not encrypted.


def _report(store: Path, flags: list[str]) -> None:
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")):
        app(["report", str(store), *flags], standalone_mode=False)
    gc.enable()


if __name__ == "__main__":
    show(measure())
