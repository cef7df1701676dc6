"""Finding the `Routing` that describes a router, and the tokens whose choice rounding decides."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import MAX_EXPERTS, MAX_TOP_K, Routing, reference
from moe_kernels.accuracy import dense_weights
from moe_kernels.config import SCORING_FUNCS
from moe_plugin.audit.fit import fit

EXACT = 1e-3
FAST_MATH = 2.0**-11  # a GPU's approximate sigmoid is this far off, in float32 too


class Rule(NamedTuple):
    """`exact` is false if `routing` chooses the same experts but weighs them otherwise."""

    routing: Routing
    exact: bool


def find_rule(
    logits: Tensor,
    wanted: Tensor,
    top_k: int,
    groups: Iterable[tuple[int, int]],
    biases: Iterable[Tensor],
    tolerance: float = EXACT,
) -> Rule | None:
    """The routing that turns float32 `logits` into the `wanted` dense weights.

    It tries every scoring function, with and without renormalizing, with each of `groups` (how
    many there are and how many are kept) or none, and with each of `biases` or none.
    """
    width, chooses_alike = logits.shape[1], None
    if width > MAX_EXPERTS or top_k >= MAX_TOP_K:
        return None
    groupings = [pair for pair in dict.fromkeys(groups) if usable(*pair, width, top_k)]
    for bias, grouping, scoring in itertools.product(
        [*biases, None], [*groupings, (1, 1)], SCORING_FUNCS
    ):
        routing = Routing(top_k, *grouping, scoring, False, None, bias)
        weights, ids = reference.grouped_topk(logits, routing)
        alike = ((dense_weights(weights, ids, wanted.shape[1]) != 0) == (wanted != 0)).all(1)
        if int((~alike).sum()) > 1:  # float32 may decide one token either way
            continue
        chooses_alike = chooses_alike or Rule(routing, exact=False)
        for renormalize in (True, False):
            unit = weights / weights.sum(1, keepdim=True) if renormalize else weights
            gain, errors = fit(wanted[alike], dense_weights(unit, ids, wanted.shape[1])[alike])
            if errors.max() <= tolerance:
                return Rule(
                    replace(routing, renormalize=renormalize, routed_scaling_factor=gain), True
                )
    return chooses_alike


def usable(count: int, kept: int, num_experts: int, top_k: int) -> bool:
    """Whether these groups narrow the choice, and leave enough experts."""
    fits = 0 < kept < count < num_experts and num_experts % count == 0
    return fits and kept * num_experts // count >= top_k


def firmness(logits: Tensor, routing: Routing, bias_dtype: torch.dtype = torch.float32) -> Tensor:
    """For each token, its closest call over what rounding may move. Above 1, it cannot flip.

    A router may compute its scores in the type of `logits`, and add the bias in `bias_dtype`.
    """
    scores, bias = (
        reference.score(logits.float(), routing.scoring_func),
        routing.e_score_correction_bias,
    )
    keys = scores if bias is None else scores + bias.float()
    doubt = scores * max(torch.finfo(logits.dtype).eps / 2, FAST_MATH)
    doubt = doubt + keys.abs() * torch.finfo(bias_dtype).eps + torch.finfo(torch.float32).tiny
    count, kept = routing.num_expert_group, routing.topk_group
    best, places = keys.unflatten(1, (count, -1)).topk(1 if bias is None or count == 1 else 2)
    group_doubt = doubt.unflatten(1, (count, -1)).gather(2, places).sum(2)
    of_groups, chosen = _closest_call(best.sum(2), group_doubt, kept)
    allowed = torch.zeros_like(group_doubt, dtype=torch.bool).scatter(1, chosen, True)
    keys = keys.masked_fill(~allowed.repeat_interleave(keys.shape[1] // count, 1), -torch.inf)
    return torch.minimum(of_groups, _closest_call(keys, doubt, routing.top_k)[0])


def _closest_call(keys: Tensor, doubt: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The gap after each row's best `count` keys over its doubt, and those keys' places."""
    best, places = keys.topk(min(count + 1, keys.shape[1]))
    if count >= keys.shape[1]:
        return torch.full_like(keys[:, 0], torch.inf), places
    gap = best[:, -2] - best[:, -1]
    return gap / doubt.gather(1, places[:, -2:]).sum(1), places[:, :count]
