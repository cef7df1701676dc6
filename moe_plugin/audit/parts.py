"""Comparing the kernels of the experts and the shared expert with the reference's own code.

This is where the weights, their scales and the activation are checked. The weights come from the
checkpoint: a slice of every expert, and as many whole ones as its allowance lets us read.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from moe_plugin.audit import checkpoint, slices, stored
from moe_plugin.audit.one_expert import MAGNITUDES, compare_expert, may_clip
from moe_plugin.audit.oracle import Oracle, noise
from moe_plugin.audit.reference.base import DOWN_NAMES, Tensors
from moe_plugin.audit.site import Broken, Shard, Unmeasurable, unmeasurable_on_error
from moe_plugin.audit.weights import ALL, layer_number

SLICE_TOKENS = 3
MOST_SUSPECTS = 2  # if the worst slices belong to experts that are right, slices tell nothing here
MOST_EXPERTS = 16  # in a layer, if the checkpoint's allowance reaches so far
SHARED = None  # in place of an expert


def compare_parts(oracle: Oracle, first: bool) -> list[str]:
    """What was compared, as a phrase for each origin of weights.

    Raises `Broken` for a difference.

    Args:
        first: Whether this is the first layer of its kind, which is read whatever it costs.
    """
    if oracle.reference.one_expert is None or not oracle.site.source.real_weights:
        return []
    errors: dict[int, float] = {}
    with suppress(Unmeasurable), unmeasurable_on_error("comparing slices"):
        errors = _slice_errors(oracle)
    # A slice refuses nothing. The experts whose slices differ most are read whole, which decides.
    off = [expert for expert, error in errors.items() if error > oracle.facts.noise]
    suspects = sorted(off, key=errors.__getitem__, reverse=True)[:MOST_SUSPECTS]
    compared: dict[str, list[int | None]] = {}
    for expert, tensors, origin in _weights(oracle, first, suspects):
        number = None if expert is SHARED else oracle.facts.local_experts[expert]
        what = "the shared expert" if number is None else f"expert {number}"
        with unmeasurable_on_error(f"comparing {what}"):
            _compare(oracle, expert, tensors, f"{what} of {oracle.reference.described} {origin}")
        compared.setdefault(origin, []).append(number)
    agreed, held = len(errors) - len(off), len(oracle.facts.local_experts)
    share = "every expert" if agreed == held else f"{agreed} of {held} experts"
    said = [f"{_listed(numbers)} {origin}" for origin, numbers in compared.items()]
    return [f"a slice of {share} from the checkpoint"] * (agreed > 0) + said


def _slice_errors(oracle: Oracle) -> dict[int, float]:
    """For each expert whose slice can be read, how far the kernel is from it."""
    facts = oracle.facts
    if oracle.weights.layer is None:
        return {}
    # Few features have to be large to drive the activation, and the harder the more a fault shows.
    sizes = MAGNITUDES[::-1] if may_clip(facts) else MAGNITUDES[-1:]
    x = noise(SLICE_TOKENS, slices.WIDTH, seed=3, device=torch.device("cpu"))
    x = torch.cat([x * size * (facts.experts_hidden / slices.WIDTH) ** 0.5 for size in sizes])
    x, ones = x.to(facts.dtype).float(), torch.ones(len(x), 1)
    outputs = {
        expert: oracle.reference.run_expert(x, ones, _own(tensors)).view(len(sizes), -1)
        for expert in facts.local_experts
        if (tensors := _stored(oracle, expert, sliced=True))
    }
    if not outputs:
        return {}
    wanted = torch.stack([*outputs.values()], 1)
    for tokens, right in zip(x.split(SLICE_TOKENS), wanted, strict=True):
        got, lengths = _served_slices(oracle, tokens, [*outputs]), right.norm(dim=1)
        # An expert that gives next to nothing may be lost to rounding, which does no harm.
        errors = (got.reshape_as(right) - right).norm(dim=1) / lengths.clamp(lengths.median() / 8)
        errors = errors.nan_to_num(torch.inf)
        if errors.median() <= 0.75 * facts.noise:  # and so nothing is clipped at this size
            break
    return dict(zip(outputs, errors.tolist(), strict=True))


def _served_slices(oracle: Oracle, x: Tensor, experts: list[int]) -> Tensor:
    """The first outputs of each expert in turn, for tokens that start with `x` and go on with 0."""
    facts, width = oracle.facts, x.shape[1]
    rows = pad(x, (0, facts.experts_hidden - width)).to(facts.device).repeat(len(experts), 1)
    ids = torch.tensor(experts, device=facts.device).repeat_interleave(len(x))[:, None]
    batches = (t.split(facts.sizes[-1]) for t in (rows, torch.ones_like(rows[:, :1]), ids))
    return torch.cat([output[:, :width].cpu() for output in map(oracle.site.experts, *batches)])


def _own(tensors: Tensors) -> Tensors:
    return {name.removeprefix("experts."): tensor for name, tensor in tensors.items()}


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


def _weights(
    oracle: Oracle, first: bool, suspects: list[int]
) -> Iterator[tuple[int | None, Tensors, str]]:
    """Each layer may spend a share of its own size on reading them, and more on `suspects`."""
    facts, reference, layer = oracle.facts, oracle.reference, oracle.weights.layer
    local, experts = facts.local_experts, _choose(oracle)
    wanted = dict.fromkeys([*suspects, experts[0], *[SHARED] * reference.has_shared, *experts[1:]])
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
            affordable = size <= layer.files.allowance or (first and leads) or expert in suspects
            if affordable and (tensors := _stored(oracle, expert)):
                layer.files.allowance -= size
                layer.files.times_read[expert] += 1
                yield expert, tensors, "from the checkpoint"
                continue
        if leads and (tensors := oracle.weights.loaded_mlp(expert)):
            yield expert, tensors, "as loaded"


def _stored(oracle: Oracle, expert: int | None, sliced: bool = False) -> Tensors | None:
    """The weights, with the down projection cut to what this rank holds."""
    facts, reference, layer = oracle.facts, oracle.reference, oracle.weights.layer
    assert layer is not None
    shard = facts.shared_shard if expert is SHARED else facts.experts_shard
    wanted = reference.shared_tensors if expert is SHARED else reference.expert_tensors
    if shard is None or any("norm" in name for name in wanted):
        return None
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
    if width != shard.width * shard.ranks:
        return None
    mine = torch.arange(width, device=down.device) // shard.width == shard.rank
    return down * (mine[:, None] if transposed else mine)


def _compare(oracle: Oracle, expert: int | None, tensors: Tensors, what: str) -> None:
    site, facts, reference = oracle.site, oracle.facts, oracle.reference

    def weights(x: Tensor) -> Tensor:
        """Unequal, and the same for a token and its negative."""
        return 0.5 + torch.arange(len(x), device=x.device)[:, None] % 4 / 8

    def served(x: Tensor) -> Tensor:
        if expert is SHARED:
            return site.shared(x)
        return site.experts(x, weights(x), torch.full_like(weights(x), expert, dtype=torch.long))

    def right(x: Tensor) -> Tensor:
        if expert is SHARED:
            ranks = facts.shared_shard.ranks if facts.shared_shard else 1
            return reference.run_shared(x, oracle.weights.small, tensors) * ranks
        return reference.run_expert(x, weights(x), _own(tensors))

    if expert is not SHARED:
        return compare_expert(served, right, facts.experts_hidden, facts, facts.kernel, what)
    try:
        compare_expert(served, right, facts.hidden, facts, f"{facts.block}'s shared expert", what)
    except Broken as fault:
        fault.gain = 1.0  # the factor of the routed experts is as it was measured
        raise
