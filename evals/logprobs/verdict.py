"""How far apart the logprobs are, and how far they may be.

Limits are on the mean: where two experts nearly tie, any change in rounding moves a single token's
logprob a long way, in stock vLLM too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import EvalError
from .served import Served

TOLERANCE = 0.15  # nats; wide enough for FP8
ROUNDING = 1e-4  # what float32 alone may give
ORACLE_RATIO = 1.5  # how much further from transformers than stock vLLM the plugin may be
DECODE_RATIO = 3.0  # looser, as each side samples different tokens


@dataclass(frozen=True)
class Row:
    name: str
    errors: np.ndarray  # absolute, per token
    limit: float | None = None  # on their mean

    @property
    def mean(self) -> float:
        return float(self.errors.mean())

    @property
    def passes(self) -> bool:
        return self.limit is None or self.mean <= self.limit  # NaN fails


def compare(off: Served, on: Served, oracle: list[float] | None, tolerance: float) -> list[Row]:
    if off["tokens"] != on["tokens"]:
        raise EvalError("the servers split the texts into different tokens. Is it the same model?")
    between = _errors(on["prefill"], off["prefill"])
    limit: float | None = tolerance
    against_oracle = []
    if oracle is not None:
        stock = Row("off against transformers", _errors(off["prefill"], oracle))
        allowed = min(tolerance, ORACLE_RATIO * stock.mean + ROUNDING)
        ours = Row("on against transformers", _errors(on["prefill"], oracle), allowed)
        against_oracle = [stock, ours]
        if ORACLE_RATIO * ours.mean + ROUNDING < stock.mean:
            limit = None  # the plugin has repaired the model, and should differ from stock

    stock_decode = Row("off, decode against prefill", _errors(off["decode"], off["rescored"]))
    noise = max(stock_decode.mean, float(between.mean()))
    allowed = min(tolerance, DECODE_RATIO * noise + ROUNDING)
    return [
        Row("on against off", between, limit),
        *against_oracle,
        stock_decode,
        Row("on, decode against prefill", _errors(on["decode"], on["rescored"]), allowed),
    ]


def report(rows: Sequence[Row]) -> str:
    titles = "".join(f"{title:>10}" for title in ("tokens", "mean", "99%", "largest", "limit"))
    lines = [f"{'Difference in logprob':28}{titles}"]
    for row in rows:
        figures = [row.mean, np.quantile(row.errors, 0.99), row.errors.max(), row.limit]
        cells = "".join(f"{figure:10.3g}" for figure in figures if figure is not None)
        lines.append(f"{row.name:28}{len(row.errors):10}{cells}")
    if failed := [row.name for row in rows if not row.passes]:
        verdict = f"FAILED: the mean is over its limit for: {'; '.join(failed)}."
    elif rows[0].limit is None:
        verdict = "PASSED: the plugin agrees with transformers better than stock vLLM does."
    else:
        verdict = "PASSED: every mean is within its limit."
    return "\n".join([*lines, "", verdict])


def _errors(first: Sequence[float], second: Sequence[float]) -> np.ndarray:
    return np.array([abs(a - b) for a, b in zip(first, second, strict=True)])
