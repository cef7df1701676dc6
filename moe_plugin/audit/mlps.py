"""An expert, or the shared expert, as the checkpoint and the reference's code give it."""

import torch
from torch import Tensor

from moe_plugin.audit import stored
from moe_plugin.audit.oracle import Oracle
from moe_plugin.audit.reference.base import DOWN_NAMES, Tensors
from moe_plugin.audit.site import Shard
from moe_plugin.audit.weights import ALL

SHARED = None  # in place of an expert


def run(oracle: Oracle, expert: int | None, tensors: Tensors, x: Tensor, weights: Tensor) -> Tensor:
    """What `Site.experts` should give for these [tokens, 1] weights, or `Site.shared` without."""
    if expert is SHARED:
        shard = oracle.facts.shared_shard
        output = oracle.reference.run_shared(x, oracle.weights.small, tensors)
        return output * (shard.ranks if shard else 1)
    own = {name.removeprefix("experts."): tensor for name, tensor in tensors.items()}
    return oracle.reference.run_expert(x, weights, own)


def read(oracle: Oracle, expert: int | None, sliced: bool = False) -> Tensors | None:
    """The weights, with the down projection cut to what this rank holds."""
    facts, reference, layer = oracle.facts, oracle.reference, oracle.weights.layer
    assert layer is not None
    shard = facts.shared_shard if expert is SHARED else oracle.experts_shard
    wanted = reference.shared_tensors if expert is SHARED else reference.expert_tensors
    if shard is None or (any("norm" in name for name in wanted) and (sliced or shard.ranks > 1)):
        return None  # a norm of the expert's output needs all of that output
    number = ALL if expert is SHARED else facts.local_experts[expert]
    device = torch.device("cpu") if sliced else facts.device
    try:
        tensors = {name: layer.read(name, device, number, sliced) for name in wanted}
    except stored.Unreadable:
        return None
    for name, tensor in tensors.items():
        like = wanted[name].shape[-tensor.ndim :]
        if reference.is_code and tensor.shape != like and not sliced:
            return None  # a layout that neither we nor transformers know
        if shard.ranks > 1 and any(down in name for down in DOWN_NAMES):
            transposed = expert is not SHARED and reference.transposed
            share = _share(tensor, shard, transposed)
            if share is None:
                return None
            tensors[name] = share
    return tensors


def _share(down: Tensor, shard: Shard, transposed: bool) -> Tensor | None:
    """Zero the other ranks' features. Only the first rank adds the bias."""
    if down.ndim == 1:
        return down * (shard.rank == 0)
    width = down.shape[0 if transposed else 1]
    spare = shard.width * shard.ranks - width
    if spare < 0 or (spare and not shard.padded):
        return None
    mine = torch.arange(width, device=down.device) // shard.width == shard.rank
    return down * (mine[:, None] if transposed else mine)
