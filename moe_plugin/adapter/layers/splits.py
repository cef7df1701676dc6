"""Splitting experts over ranks: finer blocks for uneven shards, and refusing what cannot work."""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.oracle.fp8 import select_fp8_moe_backend
from vllm.model_executor.layers.quantization.utils import quant_utils

from moe_kernels.formats.e4m3 import refined_block
from moe_plugin.adapter.layers.readers.fp8 import block_shape

FINEST_BLOCK = 32
LISTED_RANKS = 64


class SplitError(ValueError):
    """The experts cannot be split over this many ranks."""


def check_then_init(post_init: Callable[[Any], None], moe: Any) -> None:
    """Around `FusedMoEConfig.__post_init__`, which meets a bad split with a bare assertion."""
    if moe.intermediate_size % moe.tp_size:
        config = get_current_vllm_config_or_none()
        step = FINEST_BLOCK if config is not None and config.quant_config is not None else 1
        raise _bad_shard(moe, step, "is not a whole number")
    if moe.ep_size > moe.num_experts:
        raise SplitError(
            f"{moe.num_experts} experts cannot be split over {moe.ep_size} expert-parallel "
            f"ranks. Use 1 to {moe.num_experts} ranks."
        )
    post_init(moe)


def refine_blocks(method: Any, moe: Any) -> None:
    """Give a block-FP8 method blocks that divide its shard. Each inherits its parent's scale."""
    block, shard = block_shape(method), moe.intermediate_size_per_partition
    if block is None or not any(shard % size for size in block):
        return
    if (refined := refined_block(block, moe.hidden_dim, shard)) is None:
        raise _bad_shard(moe, FINEST_BLOCK, f"does not split into FP8 blocks of {FINEST_BLOCK}")
    side = refined[0]
    method.weight_block_size = [side, side]
    method.weight_scale_refine = (block[0] // side, block[1] // side)
    # vLLM chose its kernel for the checkpoint's blocks. It has to fit these.
    weight_key = quant_utils.create_fp8_quant_key(True, quant_utils.GroupShape(side, side))
    method.fp8_backend, method.experts_cls = select_fp8_moe_backend(
        moe, weight_key, quant_utils.kFp8Dynamic128Sym
    )


def _bad_shard(moe: Any, step: int, problem: str) -> SplitError:
    size = moe.intermediate_size
    counts = [str(n) for n in range(1, LISTED_RANKS + 1) if size % (n * step) == 0]
    return SplitError(
        f"The experts' intermediate size, {size}, over {moe.tp_size} ranks gives shards of "
        f"{size / moe.tp_size:g}, which {problem}. Rank counts at which the experts work: "
        f"{', '.join(counts) or 'none'}. With --enable-expert-parallel each rank takes whole "
        f"experts, and any count up to {moe.num_experts} works."
    )
