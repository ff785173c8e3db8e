"""The arithmetic of rates, differences and agreement. It knows nothing of verdicts."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import mul
from statistics import NormalDist, fmean

Z_95 = NormalDist().inv_cdf(0.975)

Sample = Sequence[tuple[float, float]]
"""Values, each with a weight above zero."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Distribution:
    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class Change:
    """The difference in a mean between the base and the candidate."""

    base: float
    candidate: float
    difference: Estimate
    standard_error: float

    def rose(self, alpha: float) -> bool:
        """Whether the mean rose by so much that chance would do it with a probability under `alpha`."""
        return self.difference.value > -NormalDist().inv_cdf(alpha) * self.standard_error

    def fell(self, alpha: float) -> bool:
        return self.difference.value < NormalDist().inv_cdf(alpha) * self.standard_error


def mean(sample: Sample) -> float:
    return math.fsum([value * weight for value, weight in sample]) / math.fsum([weight for _, weight in sample])


def proportion(values: Sequence[float], weights: Sequence[float] | None = None) -> Estimate | None:
    """Estimate a share with Wilson's interval, on Kish's effective sample size where the weights differ."""
    weights = [1.0] * len(values) if weights is None else weights
    if not any(weights):
        return None
    share = fmean(values, weights)
    size = sum(weights) ** 2 / sum(map(mul, weights, weights))
    pull = Z_95**2 / size
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0))


def distribution(values: Iterable[float]) -> Distribution | None:
    """Summarise values. Percentiles are by nearest rank, so each is a value that occurred."""
    ordered = sorted(values)
    if not (count := len(ordered)):
        return None
    p50, p90, p99 = (ordered[math.ceil(count * percent / 100) - 1] for percent in (50, 90, 99))
    return Distribution(count, sum(ordered) / count, p50, p90, p99, ordered[-1])


def change(strata: Iterable[tuple[Sample, Sample]], *, binary: bool) -> Change | None:
    """The difference in means, candidate less base, taken within each stratum (a case) and then averaged.

    Strata get Mantel-Haenszel weights. With one run a side this is McNemar's test, and with one stratum the
    two-sample test, so one method serves single trials, repeated trials and runs that have no case.
    """
    paired = [(base, candidate) for base, candidate in strata if base and candidate]
    if not paired:
        return None
    sizes = [len(base) * len(candidate) / (len(base) + len(candidate)) for base, candidate in paired]
    total = sum(sizes)
    base_means: list[tuple[float, float]] = []
    candidate_means: list[tuple[float, float]] = []
    shuffled = observed = largest_pull = 0.0
    for (base, candidate), size in zip(paired, sizes, strict=True):
        spread = _variance([*base, *candidate])
        for side, means in ((base, base_means), (candidate, candidate_means)):
            centre, scale = mean(side), size / total / sum(weight for _, weight in side)
            means.append((centre, size))
            for value, weight in side:
                pull = (weight * scale) ** 2
                shuffled += pull * spread
                observed += pull * (value - centre) ** 2
                largest_pull = max(largest_pull, pull)
    # The variance under shuffled sides holds the false alarms down, and the observed one keeps the interval honest
    # when the sides differ in size and spread. A rate is allowed one flipped run more, as few runs prove little.
    error = math.sqrt(max(shuffled, observed) + (largest_pull if binary else 0.0))
    before, after = mean(base_means), mean(candidate_means)
    # Rounded, or the last bit of two equal means would count as a change when neither side varies.
    difference = round(after - before, 12)
    low, high = difference - Z_95 * error, difference + Z_95 * error
    interval = Estimate(difference, max(low, -1.0), min(high, 1.0)) if binary else Estimate(difference, low, high)
    return Change(before, after, interval, error)


def pass_hat_k(passes: int, trials: int, k: int) -> float:
    """The unbiased estimate of the chance that k fresh trials all pass."""
    return math.comb(passes, k) / math.comb(trials, k)


def cohens_kappa(pairs: Sequence[tuple[Hashable, Hashable]]) -> float | None:
    """Return Cohen's kappa, or None if there are no pairs or both sides always give the same one answer."""
    count = len(pairs)
    firsts, seconds = Counter(first for first, _ in pairs), Counter(second for _, second in pairs)
    by_chance = sum(firsts[answer] * seconds[answer] for answer in firsts)
    if by_chance == count * count:
        return None
    return (count * sum(first == second for first, second in pairs) - by_chance) / (count * count - by_chance)


def _variance(sample: Sample) -> float:
    centre = mean(sample)
    return mean([((value - centre) ** 2, weight) for value, weight in sample]) * len(sample) / (len(sample) - 1)
