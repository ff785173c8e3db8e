"""Mining 100,000 outputs, up to where a model would be called: redaction, clustering and the record for drift."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

from benchmarks.growth import time_growth
from benchmarks.measure import Row, show
from otel_trajeval.mining import cluster, read_corpus, remember
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import Settings

OUTPUTS = 100_000
STEPS_PER_RUN = 20
_WORDS = ["".join(random.Random(seed).choices("ghijklmnopqrstuvwxyz", k=6)) for seed in range(20_000)]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def templated(rng: random.Random) -> str:
    """One of 300 messages, each time with new ids."""
    wording = " ".join(random.Random(rng.randrange(300)).choices(_WORDS, k=30))
    return f"{wording} at https://api.example.com/{rng.getrandbits(64):x} for order {rng.randrange(10**7, 10**8)}"


def distinct(rng: random.Random) -> str:
    """Eighty words, with the frequencies of natural language."""
    return " ".join(rng.choices(_WORDS, cum_weights=_ZIPF, k=80))


def few_words(rng: random.Random) -> str:
    """No word is rare, which is the worst case for the index."""
    return " ".join(rng.choices(_WORDS[:400], k=80))


def _runs(output: Callable[[random.Random], str], count: int) -> list[Trajectory]:
    rng = random.Random(1)
    return [
        Trajectory(str(run), tuple(Step(n + 1, "tool", "fetch", output=output(rng)) for n in range(STEPS_PER_RUN)))
        for run in range(count // STEPS_PER_RUN)
    ]


def _mine(runs: list[Trajectory]) -> None:
    corpus = read_corpus(runs, Redactor(Settings()))
    remember(corpus, cluster(corpus))


def measure() -> Iterator[Row]:
    for name, output in (("300 kinds", templated), ("all distinct", distinct), ("all distinct, few words", few_words)):
        runs = _runs(output, OUTPUTS)
        small, large = partial(_mine, runs[: len(runs) // 10]), partial(_mine, runs)
        growth = time_growth("The same, against a tenth of them", small, large, rounds=3)
        yield Row(f"Mining {OUTPUTS:,} outputs, {name}", growth.ours / 1000, 60, "s", "a minute", at_most=1)
        yield growth


if __name__ == "__main__":
    show(measure())
