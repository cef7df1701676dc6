"""vLLM's Triton experts on the CPU host, for `--moe-backend triton`.

Their products run in Triton's interpreter. These are the CUDA kernels between the products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_oracle
from vllm.model_executor.layers.fused_moe.oracle import unquantized as float_oracle

from moe_kernels import fp8
from moe_plugin.adapter.cpu_host.stand_ins import provide


def install() -> None:
    provide("_moe_C", moe_align_block_size, moe_sum)
    provide("_C", silu_and_mul_per_block_quant)
    TritonExperts._supports_current_device = staticmethod(lambda: True)


def make_default() -> None:
    """Have vLLM choose them for every format, as the tuner and the benchmark need."""
    TritonExperts._supports_quant_scheme = staticmethod(lambda *_: True)
    quantized, floats = fp8_oracle.Fp8MoeBackend, float_oracle.UnquantizedMoeBackend
    fp8_oracle._get_priority_backends = lambda *_: [quantized.TRITON, *quantized]
    float_oracle._get_priority_backends = lambda *_: [floats.TRITON]


def moe_align_block_size(
    ids: Tensor,
    num_experts: int,
    block: int,
    slots: Tensor,
    owners: Tensor,
    total: Tensor,
    expert_map: Tensor | None,
    _scatter: None,
) -> None:
    """Each expert's slots, padded to whole blocks with one past the last slot."""
    local = ids.flatten() if expert_map is None else expert_map[ids.flatten()]
    chosen = [(local == expert).nonzero()[:, 0] for expert in range(num_experts)]
    padded = [pad(own, (0, -len(own) % block), value=len(local)) for own in chosen]
    blocks = torch.tensor([len(own) // block for own in padded])
    used = int(blocks.sum())
    slots.fill_(len(local))[: used * block] = torch.cat(padded)
    owners.fill_(-1)[:used] = torch.repeat_interleave(blocks)
    total.fill_(used * block)


def moe_sum(parts: Tensor, output: Tensor, ids: Tensor | None, expert_map: Tensor | None) -> None:
    if ids is not None and expert_map is not None:
        parts = parts.masked_fill(expert_map[ids][..., None] < 0, 0)
    output.copy_(parts.float().sum(1))


def silu_and_mul_per_block_quant(
    output: Tensor, x: Tensor, scales: Tensor, group: int, *_: Any
) -> None:
    gate, up = x.float().chunk(2, 1)
    output[:], scales[:] = fp8.quantize(silu(gate) * up, (1, group))
