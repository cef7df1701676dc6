"""Judging the kernel of one expert, or of the shared one, by the reference's output."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.accuracy import row_errors
from moe_plugin.audit.fit import fit, same
from moe_plugin.audit.oracle import noise
from moe_plugin.audit.site import Broken, Facts

TOKENS = 16
# Static scales suit only inputs of the size that calibration saw, and we do not know that size.
MAGNITUDES = (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)
UNCLIPPED_MAGNITUDES = (1 / 4, 1.0)
BEND_TOLERANCE = 0.2  # SiLU in place of GELU bends 0.63 times as much, and up in place of gate 0
MOST_DOUBT = BEND_TOLERANCE / 5

Expert = Callable[[Tensor], Tensor]


def may_clip(facts: Facts) -> bool:
    return facts.static_scales or facts.dtype == torch.float16


def compare_expert(
    served: Expert, reference: Expert, width: int, facts: Facts, who: str, what: str
) -> None:
    """Raise `Broken` unless `served`, which is `who`, computes `reference`, which is `what`."""
    tokens = noise(TOKENS // 2, width, seed=2, device=facts.device)
    magnitudes = MAGNITUDES if may_clip(facts) else UNCLIPPED_MAGNITUDES
    x = torch.cat([sign * size * tokens for size in magnitudes for sign in (1, -1)]).to(facts.dtype)
    outputs = list(
        zip(map(served, x.split(TOKENS)), reference(x.float()).split(TOKENS), strict=True)
    )
    judged = outputs if may_clip(facts) else outputs[-1:]
    if not any(_close(*pair, facts.noise) for pair in judged):
        judged = [pair for pair in judged if pair[0].any()] or judged  # small ones may underflow
        error, at = min((float(row_errors(*pair).median()), i) for i, pair in enumerate(judged))
        gain, errors = fit(*judged[at])
        if errors.median() <= facts.noise:
            raise Broken(f"{who} gives {gain:.3g} times {what}", gain)
        raise Broken(
            f"{who} is {error:.0%} off {what}, where rounding explains {facts.noise:.0%}. Its "
            "activation, its weights or their scales are not the model's"
        )
    # The smallest inputs are the least clipped, and show the activation best.
    bends = (_bend(*pair) for pair in outputs if _close(*pair, facts.noise))
    if not same(next((bend for bend, doubt in bends if doubt < MOST_DOUBT), 1), 1, BEND_TOLERANCE):
        raise Broken(
            f"{who} does not follow the activation of {what}. It has another, or gate and up have "
            "changed places"
        )


def _close(got: Tensor, wanted: Tensor, allowed: float) -> bool:
    near = bool(row_errors(got, wanted).median() <= allowed)
    return near and (same(fit(got, wanted).gain, 1.0, allowed / 2) or not wanted.any())


def _bend(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The served activation's bend over the reference's, and the standard error of that.

    For small inputs every gated expert is nearly gate times up, whatever its activation, and
    rounding may explain the rest. That product is the same for x and -x, so the difference between
    their outputs is the activation's alone. Rounding averages out of a fit to it.
    """
    served, right = (torch.sub(*output.double().chunk(2)).flatten() for output in (got, wanted))
    gain = served @ right / (right @ right)
    return float(gain), float((served - gain * right).norm() / right.norm()) / len(right) ** 0.5
