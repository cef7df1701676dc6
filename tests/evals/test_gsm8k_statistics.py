import math

import numpy as np
import pytest
from scipy.stats import binomtest, sem

from evals.gsm8k.statistics import ALPHA, POWER, Paired, power


def test_counts_scores_and_errors():
    off, on = [True, True, True, False, False], [True, False, False, True, False]
    paired = Paired.of(off, on)
    assert paired == Paired(count=5, both=1, lost=2, gained=1)
    assert (paired.off, paired.on) == (0.6, 0.4)
    assert paired.error(paired.off) == pytest.approx(sem(off))
    assert math.isnan(Paired(1, 1, 0, 0).error(1.0))


@pytest.mark.parametrize(
    ("lost", "gained", "p_value", "dropped"),
    [
        (0, 0, 1.0, False),
        (4, 0, 1 / 16, False),
        (5, 0, 1 / 32, True),
        (6, 1, 8 / 128, False),
        (7, 1, 9 / 256, True),
        (0, 20, 1.0, False),
    ],
)
def test_the_exact_test(lost, gained, p_value, dropped):
    paired = Paired(50, 10, lost, gained)
    assert paired.p_value == pytest.approx(p_value)
    assert paired.dropped == dropped


@pytest.mark.parametrize(("lose", "gain"), [(0.3, 0.0), (0.4, 0.1), (0.2, 0.2), (0.7, 0.3)])
def test_power_is_the_sum_over_every_outcome(lose, gain):
    count, same = 14, max(1 - lose - gain, 0)
    expected = sum(
        math.comb(count, a) * math.comb(count - a, b) * lose**a * gain**b * same ** (count - a - b)
        for a in range(1, count + 1)
        for b in range(count - a + 1)
        if binomtest(a, a + b, alternative="greater").pvalue <= ALPHA
    )
    assert power(count, lose, gain) == pytest.approx(expected)


@pytest.mark.parametrize(
    "paired", [Paired(50, 9, 3, 3), Paired(50, 20, 0, 0), Paired(1319, 1200, 20, 25)]
)
def test_the_detectable_drop_is_detected_as_often_as_promised(paired):
    rng, shape, noise = np.random.default_rng(0), (2000, paired.count), paired.lost / paired.count

    def failures(drop):
        off = rng.random(shape) < paired.off
        flipped = rng.random(shape) < noise / np.where(off, paired.off, 1 - paired.off)
        on = (off ^ flipped) & (rng.random(shape) >= drop / paired.off)
        assert off.mean() - on.mean() == pytest.approx(drop, abs=0.005)
        runs = zip((off & ~on).sum(1), (on & ~off).sum(1), strict=True)
        return np.mean([Paired(paired.count, 0, lost, gained).dropped for lost, gained in runs])

    assert failures(paired.detectable_drop()) == pytest.approx(POWER, abs=0.03)
    assert failures(0.0) <= ALPHA


@pytest.mark.parametrize("paired", [Paired(4, 4, 0, 0), Paired(500, 3, 0, 0), Paired(50, 0, 0, 0)])
def test_too_few_right_answers_detect_nothing(paired):
    assert paired.detectable_drop() is None
