"""Two sets of right and wrong answers to the same problems, and whether the second is worse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.stats import binom

ALPHA = 0.05
POWER = 0.8


@dataclass(frozen=True)
class Paired:
    count: int
    both: int  # right on both sides
    lost: int  # right only with the plugin off
    gained: int  # right only with it on

    @classmethod
    def of(cls, off: Sequence[bool], on: Sequence[bool]) -> Self:
        pairs = list(zip(off, on, strict=True))
        return cls(len(pairs), *map(pairs.count, [(True, True), (True, False), (False, True)]))

    @property
    def off(self) -> float:
        return (self.both + self.lost) / self.count

    @property
    def on(self) -> float:
        return (self.both + self.gained) / self.count

    @property
    def p_value(self) -> float:
        """McNemar's exact test, one-sided: with no drop, each changed answer is a coin toss."""
        return float(binom.sf(self.lost - 1, self.lost + self.gained, 0.5))

    @property
    def dropped(self) -> bool:
        return self.p_value <= ALPHA

    def error(self, score: float) -> float:
        """The standard error of a score, as lm_eval gives it."""
        return math.sqrt(score * (1 - score) / (self.count - 1)) if self.count > 1 else math.nan

    def detectable_drop(self) -> float | None:
        """The smallest fall in score that is found `POWER` of the time. `None` if none would be.

        Rounding alone changes answers both ways, which hides small drops. The rarer direction
        here is taken as the rate of that. A fault then spoils a share of the right answers.
        """
        noise = min(self.lost, self.gained) / self.count

        def surplus(spoilt: float) -> float:
            lose, gain = noise + spoilt * (self.off - noise), noise * (1 - spoilt)
            return power(self.count, lose, gain) - POWER

        return self.off * brentq(surplus, 0, 1) if surplus(1) >= 0 else None


def power(count: int, lose: float, gain: float) -> float:
    """The chance of a significant drop, if each problem is lost or gained with these chances."""
    if lose == 0:
        return 0.0
    changed = np.arange(count + 1)
    most_allowed = binom.isf(ALPHA, changed, 0.5)
    significant = binom.sf(most_allowed, changed, lose / (lose + gain))
    return float(binom.pmf(changed, count, min(lose + gain, 1.0)) @ significant)
