"""How many times one tensor is another."""

from typing import NamedTuple

from torch import Tensor

FACTOR_TOLERANCE = 0.01  # 2.5 and 2.446 are 2.2% apart; bfloat16 moves a factor by 0.4% at most
MAX_MISFIT = 0.1  # above the rounding of any format, below the share of one wrong expert


class Fit(NamedTuple):
    """`gain` is the least-squares multiple. `misfit` is what it leaves of the median token."""

    gain: float
    misfit: float

    @property
    def holds(self) -> bool:
        return self.misfit <= MAX_MISFIT


def fit(observed: Tensor, unit: Tensor) -> Fit:
    """Fit [tokens, width] `observed` as a multiple of `unit`, over the tokens that have signal."""
    observed, unit = observed.double(), unit.double()
    gain = (observed * unit).sum() / unit.square().sum()
    sizes = (gain * unit).norm(dim=1)
    misfits = ((observed - gain * unit).norm(dim=1) / sizes)[sizes > 0]
    return Fit(float(gain), float(misfits.median()) if len(misfits) else float("inf"))


def same(measured: float, expected: float, tolerance: float = FACTOR_TOLERANCE) -> bool:
    return abs(measured / expected - 1) <= tolerance
