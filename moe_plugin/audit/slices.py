"""Cutting a thin slice from every expert while the checkpoint streams past the loader.

An input that is zero beyond its first `WIDTH` features meets only so many columns of gate and up,
and the first `WIDTH` outputs need only so many rows of down. That slice is a small expert of its
own, which gives exactly those outputs. Its columns lie on nearly every page of the file, so they
are copied when the loader reads those pages anyway.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.fp8 import cdiv
from moe_plugin.audit import keys, stored
from moe_plugin.audit.checkpoint import IN_A_LAYER
from moe_plugin.audit.reference.base import DOWN_NAMES, EXPERT_NUMBER
from moe_plugin.audit.reference.library import reference_for
from moe_plugin.audit.site import Source

WIDTH = 32  # the least that holds a whole group of every 4-bit format
INPUT_FIRST = (".qweight", ".qzeros", ".scales")  # as GPTQ and AWQ store a matrix


class Held(NamedTuple):
    """Of a layer's `total` experts, whose inputs are `hidden` wide, this rank has `numbers`."""

    total: int
    hidden: int
    numbers: Collection[int]


def keeping_slices(
    tensors: Iterable[tuple[str, Tensor]], source: Source, layers: Mapping[int | None, Held]
) -> Iterator[tuple[str, Tensor]]:
    """Pass `tensors` on, and leave slices of these layers' experts with the checkpoint."""
    assert source.checkpoint is not None
    transposed = getattr(reference_for(source, None), "transposed", False)
    hidden = keys.flatten(source.config)["hidden_size"]
    for name, tensor in tensors:
        place = IN_A_LAYER.fullmatch(name)
        held = layers.get(int(place[2])) if place else None
        if held is not None and _is_held(name, tensor, held):
            # Routed experts may work in a narrower space than the shared one.
            cut = _cut(name, tensor, hidden if "share" in name else held.hidden, transposed)
            source.checkpoint.slices[name] = cut.to("cpu", copy=True)
        yield name, tensor


def _is_held(name: str, tensor: Tensor, held: Held) -> bool:
    if "share" in name:
        return True
    if number := EXPERT_NUMBER.search(name):
        return int(number[0]) in held.numbers
    return tensor.shape[:1] == (held.total,) and (tensor.ndim > 2 or "experts" in name)


def _cut(name: str, tensor: Tensor, hidden: int, transposed: bool) -> Tensor:
    """Packed values, scales and zero points all keep the same share of the hidden dimension."""
    stacked = int(not (EXPERT_NUMBER.search(name) or "share" in name))
    is_down, shape = any(down in name for down in DOWN_NAMES), tensor.shape[stacked:]
    axis = 0 if is_down else 1
    if name.endswith("_shape") and shape == (2,):
        return tensor.index_fill(-1, torch.tensor(axis, device=tensor.device), WIDTH)
    if name.endswith("g_idx"):  # the group of each input
        return tensor if is_down else tensor[..., :WIDTH]
    if len(shape) <= axis:  # one scale, or a bias of gate and up
        return tensor
    if len(shape) == 2:
        plain_stack = stacked and stored.is_plain(tensor) and shape[1 - axis] == hidden
        if name.endswith(INPUT_FIRST) or (plain_stack and (transposed or shape[axis] != hidden)):
            axis = 1 - axis
    return tensor.narrow(stacked + axis, 0, min(cdiv(shape[axis] * WIDTH, hidden), shape[axis]))
