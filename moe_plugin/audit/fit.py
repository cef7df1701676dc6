"""How many times one tensor is another, and how far each token is from that."""

from typing import NamedTuple

import torch
from torch import Tensor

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
    return Fit(gain, errors(observed, gain * unit))


def errors(observed: Tensor, expected: Tensor) -> Tensor:
    """Each token's error over its size. Zero where both are zero, and infinite if not finite."""
    distance = (observed.double() - expected.double()).norm(dim=1)
    relative = (distance / expected.double().norm(dim=1)).nan_to_num(torch.inf, torch.inf)
    return relative.masked_fill(distance == 0, 0)


def same(measured: float, expected: float, tolerance: float = FACTOR_TOLERANCE) -> bool:
    return abs(measured - expected) <= tolerance * abs(expected)
