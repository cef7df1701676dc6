"""The uneven collectives that data parallelism needs, and vLLM's CPU communicator lacks."""

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class HostCommunicator(CpuCommunicator):
    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, list):
            return [self._gather_parts(tensor, dim, sizes) for tensor in input_]
        return self._gather_parts(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        total = self.all_reduce(input_.clone())
        parts = total.chunk(self.world_size, dim) if sizes is None else total.split(sizes, dim)
        return parts[self.rank_in_group].contiguous()

    def _gather_parts(self, part: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        part = part.movedim(dim, 0)
        sizes = sizes or [len(part)] * self.world_size
        whole = part.new_empty(sum(sizes), *part.shape[1:])
        slots = whole.split(sizes)
        slots[self.rank_in_group].copy_(part)
        for rank, slot in zip(self.ranks, slots, strict=True):  # as bytes: Gloo has no FP8
            torch.distributed.broadcast(slot.view(torch.uint8), rank, group=self.device_group)
        return whole.movedim(0, dim)
