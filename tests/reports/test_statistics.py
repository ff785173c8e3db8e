import random
from itertools import combinations
from statistics import fmean

import pytest
from pytest import approx

from otel_trajeval.reports import proportion
from otel_trajeval.reports.statistics import change, cohens_kappa, distribution, pass_hat_k


def evenly(values):
    return [(value, 1.0) for value in values]


@pytest.mark.parametrize(("hits", "size", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)])
def test_a_rate_has_wilsons_interval(hits, size, low, high):
    found = proportion([1] * hits + [0] * (size - hits))

    assert (found.low, found.high) == approx((low, high), abs=1e-4)


def test_scaling_the_weights_buys_no_certainty():
    assert proportion([1, 0, 1], [10, 10, 0]).low == approx(proportion([1, 0]).low)


def test_percentiles_are_values_that_occurred():
    found = distribution(range(100, 0, -1))

    assert (found.p50, found.p90, found.p99, found.max) == (50, 90, 99, 100)


def test_pass_hat_k_is_the_share_of_all_draws_of_k_trials_that_pass():
    trials = [True] * 4 + [False] * 2
    for k in range(1, 7):
        assert pass_hat_k(4, 6, k) == approx(fmean(map(all, combinations(trials, k))))


@pytest.mark.parametrize(
    ("pairs", "kappa"),
    [
        (["yy"] * 20 + ["yn"] * 5 + ["ny"] * 10 + ["nn"] * 15, 0.4),
        (["yy", "nn"], 1),
        (["yn", "ny"], -1),
        (["yy", "yn"], 0),
        (["yn", "yn"], 0),
        (["yy", "yy"], None),
        ([], None),
    ],
)
def test_kappa_and_where_it_is_undefined(pairs, kappa):
    assert cohens_kappa(pairs) == kappa


def test_pairing_removes_the_differences_between_cases():
    base = [number / 40 for number in range(30)]
    candidate = [score + 0.05 for score in base]

    paired = change([(evenly([one]), evenly([two])) for one, two in zip(base, candidate, strict=True)], binary=False)
    unpaired = change([(evenly(base), evenly(candidate))], binary=False)

    assert paired.difference.value == unpaired.difference.value == approx(0.05)
    assert unpaired.difference.low < 0 < paired.difference.low


@pytest.mark.parametrize(
    ("cases", "sizes", "rates"),
    [(40, (1, 1), (0.2, 0.4)), (10, (5, 5), (0.5, 0.5)), (1, (300, 20), (0.02, 0.5)), (1, (15, 200), (0.1, 0.15))],
)
def test_the_interval_covers_the_true_change(cases, sizes, rates):
    chance, covered = random.Random(1), 0
    for _ in range(400):
        strata = [
            [evenly(chance.random() < rate for _ in range(size)) for size, rate in zip(sizes, rates, strict=True)]
            for _ in range(cases)
        ]
        found = change(strata, binary=True).difference
        covered += found.low <= rates[1] - rates[0] <= found.high
    assert covered / 400 >= 0.94
