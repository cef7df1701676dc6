"""How many times one tensor is another, and how far each token is from that."""

from typing import NamedTuple

from torch import Tensor

from moe_kernels.accuracy import row_errors

FACTOR_TOLERANCE = 0.01  # 2.5 and 2.446 are 2.2% apart; bfloat16 moves a factor by 0.4% at most
PLAIN_NOISE = 0.03  # the error that 16-bit rounding may give a token; it is usually near 0.005


class Fit(NamedTuple):
    """`gain` is the multiple, and `errors` is the share of each token that it leaves."""

    gain: float
    errors: Tensor

    @property
    def holds(self) -> bool:
        return float(self.errors.max()) <= PLAIN_NOISE


def fit(observed: Tensor, unit: Tensor) -> Fit:
    """Fit [tokens, width] `observed` as a multiple of `unit`. A few wrong tokens do not move it."""
    observed, unit = observed.double(), unit.double()
    gain = float(((observed * unit).sum(1) / unit.square().sum(1)).nanmedian())
    return Fit(gain, row_errors(observed, gain * unit))


def same(measured: float, expected: float, tolerance: float = FACTOR_TOLERANCE) -> bool:
    return abs(measured - expected) <= tolerance * abs(expected)
