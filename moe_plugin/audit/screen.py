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
TOKEN_SIZES = (1.0, 1.0, 1 / 16)
UNCLIPPED_ERROR = 0.75  # of the error that rounding may give, for the median expert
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
    facts = oracle.facts
    batches = _tokens(oracle)
    x = batches.flatten(0, 1)
    outputs = {
        expert: mlps.run(oracle, expert, tensors, x, torch.ones(len(x), 1)).view_as(batches)
        for expert in experts
        if (tensors := mlps.read(oracle, expert, sliced=True))
    }
    if not outputs:
        return {}
    for tokens, right in zip(batches, torch.stack([*outputs.values()], 1), strict=True):
        misses = (_served(oracle, tokens, [*outputs]).reshape_as(right) - right).norm(dim=2)
        lengths = right.norm(dim=2)
        misses /= lengths.clamp(min=FAINT * lengths.median(0).values)
        errors = misses.square().mean(1).sqrt().nan_to_num(torch.inf)
        if errors.median() <= UNCLIPPED_ERROR * facts.noise:
            break
    return dict(zip(outputs, errors.tolist(), strict=True))


def _tokens(oracle: Oracle) -> Tensor:
    """[batches, tokens, WIDTH]. The later batches are smaller, in case the first is clipped."""
    facts = oracle.facts
    if may_clip(facts):
        sizes = torch.tensor(MAGNITUDES[::-1])[:, None].expand(-1, len(TOKEN_SIZES))
    else:
        sizes = MAGNITUDES[-1] * torch.tensor([TOKEN_SIZES])
    # So few features have to be larger, to drive the activation as far as a whole token does.
    x = noise(len(TOKEN_SIZES), WIDTH, seed=3, device=sizes.device)
    return (sizes[..., None] * x * (facts.experts_hidden / WIDTH) ** 0.5).to(facts.dtype).float()


def _served(oracle: Oracle, x: Tensor, experts: list[int | None]) -> Tensor:
    """The first outputs of each expert in turn, for tokens that start with `x` and go on with 0."""
    site, facts = oracle.site, oracle.facts
    if experts == [SHARED]:
        return site.shared(pad(x, (0, facts.hidden - WIDTH)).to(facts.device))[:, :WIDTH].cpu()
    rows = pad(x, (0, facts.experts_hidden - WIDTH)).to(facts.device).repeat(len(experts), 1)
    ids = torch.tensor(experts, device=facts.device).repeat_interleave(len(x))[:, None]
    batches = (t.split(facts.sizes[-1]) for t in (rows, torch.ones_like(rows[:, :1]), ids))
    return torch.cat([output[:, :WIDTH].cpu() for output in map(site.experts, *batches)])
