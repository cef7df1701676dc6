"""Comparing the kernels of the experts and the shared expert with the reference's own code.

This is where the weights, their scales and the activation are checked. The weights come from the
checkpoint, for as many experts as its allowance lets us read.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_kernels.accuracy import row_errors
from moe_plugin.audit import checkpoint, stored
from moe_plugin.audit.fit import fit, same
from moe_plugin.audit.oracle import Oracle, noise
from moe_plugin.audit.reference.base import DOWN_NAMES, Tensors
from moe_plugin.audit.site import Broken, Shard, unmeasurable_on_error
from moe_plugin.audit.weights import ALL, layer_number

TOKENS = 16
MOST_EXPERTS = 16  # in a layer, if the checkpoint's allowance reaches so far
# Static scales suit only inputs of the size that calibration saw, and we do not know that size.
MAGNITUDES = (1.0, 1 / 4, 4.0, 1 / 16, 1 / 64)
SHARED = None  # in place of an expert


def compare_parts(oracle: Oracle, first: bool) -> list[str]:
    """What was compared, as a phrase for each origin of weights.

    Raises `Broken` for a difference.

    Args:
        first: Whether this is the first layer of its kind, which is read whatever it costs.
    """
    if oracle.reference.one_expert is None or not oracle.site.source.real_weights:
        return []
    compared: dict[str, list[int | None]] = {}
    for expert, tensors, origin in _weights(oracle, first):
        number = None if expert is SHARED else oracle.facts.local_experts[expert]
        what = "the shared expert" if number is None else f"expert {number}"
        with unmeasurable_on_error(f"comparing {what}"):
            _compare(oracle, expert, tensors, f"{what} of {oracle.reference.described} {origin}")
        compared.setdefault(origin, []).append(number)
    return [f"{_listed(numbers)} {origin}" for origin, numbers in compared.items()]


def _listed(compared: list[int | None]) -> str:
    numbers = sorted(number for number in compared if number is not None)
    routed = f"expert{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
    return " and ".join([routed] * bool(numbers) + ["the shared expert"] * (SHARED in compared))


def _choose(oracle: Oracle) -> list[int | None]:
    """Those that earlier layers read least, so that a model's layers together cover every number.

    Among equals the last comes early, because faults gather at the end, and the rest are spread.
    """
    local, layer = list(oracle.facts.local_experts), oracle.weights.layer
    start = layer_number(oracle.facts.name) or 0
    places = (start + step * len(local) // MOST_EXPERTS for step in range(MOST_EXPERTS))
    first, *spread = (local[place % len(local)] for place in places)
    times_read = layer.files.times_read if layer else Counter()
    experts = dict.fromkeys([first, local[-1], *spread, *local])
    return [*sorted(experts, key=times_read.__getitem__)[:MOST_EXPERTS]]


def _weights(oracle: Oracle, first: bool) -> Iterator[tuple[int | None, Tensors, str]]:
    """Each layer may spend a share of its own size on reading them."""
    facts, reference, layer = oracle.facts, oracle.reference, oracle.weights.layer
    local, experts = facts.local_experts, _choose(oracle)
    wanted = [experts[0], *[SHARED] * reference.has_shared, *experts[1:]]
    if layer is not None:
        sizes = {
            "expert": layer.size(reference.expert_tensors, facts.num_experts),
            "shared": layer.size(reference.shared_tensors),
        }
        layer.files.allowance += checkpoint.SHARE_OF_LAYER * (
            len(local) * sizes["expert"] + sizes["shared"]
        )
    for expert in wanted:
        leads = expert in (experts[0], SHARED)
        if layer is not None:
            size = sizes["shared" if expert is SHARED else "expert"]
            affordable = size <= layer.files.allowance or (first and leads)
            if affordable and (tensors := _stored(oracle, expert)):
                layer.files.allowance -= size
                layer.files.times_read[expert] += 1
                yield expert, tensors, "from the checkpoint"
                continue
        if leads and (tensors := oracle.weights.loaded_mlp(expert)):
            yield expert, tensors, "as loaded"


def _stored(oracle: Oracle, expert: int | None) -> Tensors | None:
    """The weights, with the down projection cut to what this rank holds."""
    facts, reference, layer = oracle.facts, oracle.reference, oracle.weights.layer
    assert layer is not None
    shard = facts.shared_shard if expert is SHARED else facts.experts_shard
    wanted = reference.shared_tensors if expert is SHARED else reference.expert_tensors
    if shard is None or any("norm" in name for name in wanted):
        return None
    number = ALL if expert is SHARED else facts.local_experts[expert]
    try:
        tensors = {name: layer.read(name, facts.device, number) for name in wanted}
    except stored.Unreadable:
        return None
    for name, tensor in tensors.items():
        like = wanted[name].shape[-tensor.ndim :]
        if reference.is_code and tensor.shape != like:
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
    if width != shard.width * shard.ranks:
        return None
    mine = torch.arange(width, device=down.device) // shard.width == shard.rank
    return down * (mine[:, None] if transposed else mine)


def _compare(oracle: Oracle, expert: int | None, tensors: Tensors, what: str) -> None:
    site, facts, reference = oracle.site, oracle.facts, oracle.reference
    width = facts.hidden if expert is SHARED else facts.experts_hidden
    magnitudes = MAGNITUDES if facts.static_scales or facts.dtype == torch.float16 else (1.0,)
    fits = []
    for magnitude in magnitudes:
        x = (magnitude * noise(TOKENS, width, seed=2, device=facts.device)).to(facts.dtype)
        if expert is SHARED:
            got = site.shared(x)
            wanted = reference.run_shared(x.float(), oracle.weights.small, tensors)
            wanted = wanted * (facts.shared_shard.ranks if facts.shared_shard else 1)
        else:
            weights = torch.linspace(0.5, 1, TOKENS, device=facts.device)[:, None]
            got = site.experts(x, weights, torch.full_like(weights, expert, dtype=torch.long))
            own = {name.removeprefix("experts."): tensor for name, tensor in tensors.items()}
            wanted = reference.run_expert(x.float(), weights, own)
        error, gain = float(row_errors(got, wanted).median()), fit(got, wanted).gain
        if error <= facts.noise and (same(gain, 1.0, facts.noise / 2) or not wanted.any()):
            return
        fits.append((error, gain, fit(got, wanted).errors.median() <= facts.noise))
    error, gain, multiple = min(fits)
    who = f"{facts.block}'s shared expert" if expert is SHARED else facts.kernel
    if multiple:
        raise Broken(f"{who} gives {gain:.3g} times {what}", 1.0 if expert is SHARED else gain)
    raise Broken(
        f"{who} is {error:.0%} off {what}, where rounding explains {facts.noise:.0%}. Its "
        "activation, its weights or their scales are not the model's"
    )
