"""Seeing whether a loader wrote each parameter of a MoE block.

vLLM allocates parameters without filling them, and its own check passes over quantized layers and
gates. So a few bytes of each are marked before the load, and put back if the mark is still there.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group

from moe_plugin.adapter.blocks.tensors import is_padded, own_parameters

MARK = (0xA5, 0xFF) * 8  # NaN in 16 and in 32 bits


class Marks:
    def __init__(self, block: nn.Module, runner: Any) -> None:
        self.block, self.runner = block, runner
        self.before = {}
        for name, parameter, spot in self._spots():
            self.before[name] = (parameter, spot.clone())
            spot.copy_(_mark(spot))

    def unwritten(self) -> str | None:
        """Remove the marks that are left, and name the first parameter that had one."""
        found = []
        for name, parameter, spot in self._spots():
            marked, before = self.before.get(name, (None, spot))
            if marked is parameter and before.shape == spot.shape:
                left = (spot == _mark(spot)).all(1)
                spot[left] = before[left]
                if left.any():
                    which = f" for its local expert {int(left.int().argmax())}" * (len(left) > 1)
                    found.append(name[0] + which)
        return f"{self.runner.layer_name.rpartition('.')[0]}.{found[0]}" if found else None

    def _spots(self) -> Iterator[tuple[tuple[str, str], Tensor, Tensor]]:
        """The first and the last bytes of each parameter, or of each expert's part of it.

        Only the first of the ranks that split a tensor looks, as another's part may be padding.
        """
        moe, layer = self.runner.moe_config, self.runner.routed_experts
        bias = getattr(self.runner.router, "e_score_correction_bias", None)
        of_experts = {id(p) for p in layer.parameters() if p is not bias}
        for name, parameter in own_parameters(self.block, self.runner).items():
            is_experts = id(parameter) in of_experts
            rank = moe.tp_rank if is_experts else get_tp_group().rank_in_group
            if rank or parameter.is_meta or not parameter.numel():
                continue
            if not parameter.is_contiguous() or type(parameter.data) is not Tensor:
                continue
            by_expert = is_experts and parameter.shape[:1] == (moe.num_local_experts,)
            rows = parameter.data.view(moe.num_local_experts if by_expert else 1, -1)
            half = rows.shape[1] // 2 or 1
            rows, length = rows.view(torch.uint8), min(len(MARK), half * parameter.itemsize)
            if length < 2:
                continue
            yield (name, "first"), parameter, rows[:, :length]
            if length < rows.shape[1] and not (by_expert and is_padded(moe)):
                yield (name, "last"), parameter, rows[:, -length:]


def _mark(spot: Tensor) -> Tensor:
    return torch.tensor(MARK[: spot.shape[1]], dtype=torch.uint8, device=spot.device)
