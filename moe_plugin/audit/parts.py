"""Comparing the kernels of the experts and the shared expert with the reference's own code.

This is where the weights, their scales and the activation are checked. The weights come from the
checkpoint: a slice of every expert, and as many whole ones as its allowance lets us read.
"""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_plugin.audit import checkpoint, mlps
from moe_plugin.audit.mlps import SHARED
from moe_plugin.audit.one_expert import compare_expert
from moe_plugin.audit.oracle import Oracle
from moe_plugin.audit.reference.base import Tensors
from moe_plugin.audit.screen import find_padded_shard, slice_errors
from moe_plugin.audit.site import Broken, Unmeasurable, unmeasurable_on_error
from moe_plugin.audit.weights import layer_number

MOST_SUSPECTS = 2  # if the worst slices belong to experts that are right, slices tell nothing here
MOST_EXPERTS = 16  # in a layer, if the checkpoint's allowance reaches so far


def compare_parts(oracle: Oracle, first: bool) -> list[str]:
    """What was compared, as a phrase for each origin of weights.

    Raises `Broken` for a difference, and `Unmeasurable` if no expert's weights could be read.

    Args:
        first: Whether this is the first layer of its kind, which is read whatever it costs.
    """
    if oracle.reference.one_expert is None or not oracle.site.source.real_weights:
        return []
    find_padded_shard(oracle)
    errors = slice_errors(oracle)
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
    agreed = errors.keys() - off
    if agreed.union(*compared.values()) <= {SHARED}:
        raise Unmeasurable(f"no expert was compared, because {_why_unread(oracle)}")
    said = [f"{_listed(numbers)} {origin}" for origin, numbers in compared.items()]
    return _sliced(agreed, len(oracle.facts.local_experts)) + said


def _why_unread(oracle: Oracle) -> str:
    if any("norm" in name for name in oracle.reference.expert_tensors):
        return "each is normalized, and we cannot read one whole on this rank"
    stored = "the checkpoint keeps them in a way that we do not read"
    if oracle.weights.layer is None:
        stored = "the checkpoint cannot be read again"
    elif oracle.experts_shard is None:
        stored = "we cannot tell which part of the checkpoint's experts this rank holds"
    return f"we do not read the weights as {oracle.facts.kernel} lays them out, and {stored}"


def _sliced(agreed: set[int | None], held: int) -> list[str]:
    count = len(agreed - {SHARED})
    routed = "every expert" if count == held else f"{count} of {held} experts"
    what = " and ".join([routed] * (count > 0) + ["the shared expert"] * (SHARED in agreed))
    return [f"a slice of {what} from the checkpoint"] if agreed else []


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
    oracle: Oracle, first: bool, suspects: list[int | None]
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
            if affordable and (tensors := mlps.read(oracle, expert)):
                layer.files.allowance -= size
                layer.files.times_read[expert] += 1
                yield expert, tensors, "from the checkpoint"
                continue
        if leads and (tensors := oracle.weights.loaded_mlp(expert)):
            yield expert, tensors, "as loaded"


def _compare(oracle: Oracle, expert: int | None, tensors: Tensors, what: str) -> None:
    site, facts = oracle.site, oracle.facts

    def weights(x: Tensor) -> Tensor:
        """Unequal, and the same for a token and its negative."""
        return 0.5 + torch.arange(len(x), device=x.device)[:, None] % 4 / 8

    def served(x: Tensor) -> Tensor:
        if expert is SHARED:
            return site.shared(x)
        return site.experts(x, weights(x), torch.full_like(weights(x), expert, dtype=torch.long))

    def right(x: Tensor) -> Tensor:
        return mlps.run(oracle, expert, tensors, x, weights(x))

    if expert is not SHARED:
        return compare_expert(served, right, facts.experts_hidden, facts, facts.kernel, what)
    try:
        compare_expert(served, right, facts.hidden, facts, f"{facts.block}'s shared expert", what)
    except Broken as fault:
        fault.gain = 1.0  # the factor of the routed experts is as it was measured
        raise
