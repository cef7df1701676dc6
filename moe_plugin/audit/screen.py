"""Comparing the kernels with a slice of every expert, to find those worth reading whole."""

import statistics
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_plugin.audit import mlps
from moe_plugin.audit.mlps import SHARED
from moe_plugin.audit.one_expert import MAGNITUDES, may_clip
from moe_plugin.audit.oracle import Oracle, noise
from moe_plugin.audit.site import Unmeasurable, unmeasurable_on_error
from moe_plugin.audit.slices import WIDTH

# Large tokens show a fault in the weights best, and a small one shows a fault in a bias.
TOKEN_SIZES = (4.0, 4.0, 1 / 4)
TRIED_EXPERTS = 3
FAINT = 1 / 8  # of the median expert's output; a fainter one may be lost to rounding with no harm


def slice_errors(oracle: Oracle) -> dict[int | None, float]:
    """How far the kernel is from each slice that can be read and run."""
    errors: dict[int | None, float] = {}
    for experts in (list(oracle.facts.local_experts), [SHARED] * oracle.reference.has_shared):
        with suppress(Unmeasurable), unmeasurable_on_error("comparing slices"):
            errors |= _errors(oracle, experts) if oracle.weights.layer else {}
    return errors


def find_padded_shard(oracle: Oracle) -> None:
    """Take the split that a few slices agree with best, if they agree with one."""
    best, least = oracle.experts_shard, oracle.facts.noise
    for shard in oracle.facts.experts_shards if best is None and oracle.weights.layer else ():
        oracle.experts_shard = shard
        with suppress(Unmeasurable), unmeasurable_on_error("comparing slices"):
            errors = _errors(oracle, list(oracle.facts.local_experts)[:TRIED_EXPERTS])
            if errors and (error := statistics.median(errors.values())) <= least:
                best, least = shard, error
    oracle.experts_shard = best


def _errors(oracle: Oracle, experts: Sequence[int | None]) -> dict[int | None, float]:
    facts, batches = oracle.facts, _batches(oracle)
    x = torch.cat([*batches.values()])
    outputs = {
        expert: mlps.run(oracle, expert, tensors, x, torch.ones(len(x), 1))
        for expert in experts
        if (tensors := mlps.read(oracle, expert, sliced=True))
    }
    if not outputs:
        return {}
    errors = torch.full((len(outputs),), torch.inf)
    wanted = torch.stack([*outputs.values()]).chunk(len(batches), 1)
    for (size, tokens), right in zip(batches.items(), wanted, strict=True):
        # Small tokens hide a wrong activation, so they count only where most experts are clipped.
        if errors.max() <= facts.noise or (size < 1 and errors.median() <= facts.noise):
            break
        misses = (_served(oracle, tokens, [*outputs]).reshape_as(right) - right).norm(dim=2)
        lengths = right.norm(dim=2)
        misses /= lengths.clamp(min=FAINT * lengths.median(0).values)
        errors = errors.fmin(misses.square().mean(1).sqrt())
    return dict(zip(outputs, errors.tolist(), strict=True))


def _batches(oracle: Oracle) -> dict[float, Tensor]:
    """[tokens, WIDTH] by their size, the largest first."""
    facts, sizes = oracle.facts, torch.tensor(TOKEN_SIZES)[:, None]
    # So few features have to be larger, to drive the activation as far as a whole token does.
    x = noise(len(sizes), WIDTH, seed=3, device=sizes.device)
    x *= (facts.experts_hidden / WIDTH) ** 0.5
    batches = {size: size * x for size in MAGNITUDES[::-1]} if may_clip(facts) else {1: sizes * x}
    return {size: tokens.to(facts.dtype).float() for size, tokens in batches.items()}


def _served(oracle: Oracle, x: Tensor, experts: list[int | None]) -> Tensor:
    """The first outputs of each expert in turn, for tokens that start with `x` and go on with 0."""
    site, facts = oracle.site, oracle.facts
    if experts == [SHARED]:
        return site.shared(pad(x, (0, facts.hidden - WIDTH)).to(facts.device))[:, :WIDTH].cpu()
    rows = pad(x, (0, facts.experts_hidden - WIDTH)).to(facts.device).repeat(len(experts), 1)
    ids = torch.tensor(experts, device=facts.device).repeat_interleave(len(x))[:, None]
    batches = (t.split(facts.sizes[-1]) for t in (rows, torch.ones_like(rows[:, :1]), ids))
    return torch.cat([output[:, :WIDTH].cpu() for output in map(site.experts, *batches)])
