"""vLLM's Triton experts on tensors with no memory, so that their compiled code can be counted."""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_default_config,
    invoke_fused_moe_triton_kernel,
)

from moe_kernels import Experts
from moe_kernels.fp8 import cdiv

_empty = partial(torch.empty, device="meta")


def default_tiles(experts: Experts, top_k: int, tokens: int) -> dict[str, int]:
    """Its default rule's. On a GPU for which it ships tuned tiles it uses those."""
    sizes = (experts.num_local, experts.intermediate, experts.hidden, top_k)
    dtype = "fp8_w8a8" if experts.fp8_activations else None
    return get_default_config(tokens, *sizes, dtype, _block(experts))


def launch(x: Tensor, experts: Experts, top_k: int, tiles: dict[str, int]) -> None:
    """Its two Triton products. The launches between them are not Triton's."""
    pairs, height, in_fp8 = len(x) * top_k, tiles["BLOCK_SIZE_M"], experts.fp8_activations
    padded = pairs + experts.num_local * (height - 1)
    order, owners, total = (_empty(n, dtype=torch.int32) for n in (padded, cdiv(padded, height), 1))
    for name, rows, repeats in (("w13", len(x), top_k), ("w2", pairs, 1)):
        w, w_scale = getattr(experts, name), getattr(experts, f"{name}_scale")
        scale = _empty(rows, cdiv(w.shape[2], experts.group)) if in_fp8 else None
        weights = _empty(len(x), top_k) if name == "w2" else None
        invoke_fused_moe_triton_kernel(
            _empty(rows, w.shape[2], dtype=w.dtype),
            *(w, _empty(len(x), top_k, w.shape[1], dtype=x.dtype), scale, w_scale, weights),
            *(order, owners, total, weights is not None, repeats, tiles),
            tl.float16 if x.dtype == torch.float16 else tl.bfloat16,
            *(in_fp8, False, False, False, False, _block(experts)),
        )


def _block(experts: Experts) -> list[int] | None:
    return list(experts.block_shape) if experts.block_shape else None
