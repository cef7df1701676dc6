"""The peers on a CPU. They are optional installs, and each is given our own routing for free.

uv pip install --no-deps kt-kernel==0.7.2 zentorch==2.14.0.1 gguf deprecated wrapt
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import moe_kernels
from moe_kernels import Experts, fp8
from moe_kernels.formats import four_bit
from moe_plugin.race.journal import Result, Unavailable
from moe_plugin.race.workload import Batch, Case, Workload

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, weights and ids
KTRANSFORMERS_TOKENS = 2048  # it sizes its buffers for so many
_HAS_VNNI = "avx_vnni" in Path("/proc/cpuinfo").read_text()
_RAW_INT4 = ("AVXVNNI256RawInt4_MOE" if _HAS_VNNI else "AVX2RawInt4_MOE",)
# Its classes for each format, in the order that it prefers them. "AMX" ones run on AVX-512 too.
KTRANSFORMERS_CLASSES = {
    "bf16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "fp8_block": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "int4_g32": ("AMXInt4_KGroup_MOE", *_RAW_INT4),
    "int4_g128": _RAW_INT4,  # the other crashes on these groups
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
}


def _peer(
    build: Callable[[Experts, int], Layer], *formats: str
) -> Callable[[Workload], Callable[[Case], Result]]:
    def make(workload: Workload) -> Callable[[Case], Result]:
        if workload.layer.label not in formats:
            raise Unavailable(f"here it computes only {', '.join(formats)}")
        if workload.layer.num_local:
            raise Unavailable("it is not timed under expert parallelism")
        layers = [build(experts, workload.routing.top_k) for experts in workload.copies]

        @torch.inference_mode()
        def run(batch: Batch) -> Tensor:
            choices = moe_kernels.grouped_topk(batch.logits, workload.routing)
            return layers[batch.copy](batch.x, *choices)

        return lambda case: case.measure(run, ours=False)

    return make


@functools.cache
def _ktransformers_pool() -> Any:
    import kt_kernel

    workers = kt_kernel.kt_kernel_ext.WorkerPoolConfig()
    workers.subpool_count, workers.subpool_numa_map = 1, [0]
    workers.subpool_thread_count = [torch.get_num_threads()]
    return kt_kernel.kt_kernel_ext.CPUInfer(workers)


def _ktransformers(experts: Experts, top_k: int) -> Layer:
    pool = _ktransformers_pool()
    from kt_kernel_ext import moe

    count = experts.num_local
    on_gpu, identity = torch.zeros(count, dtype=torch.bool), torch.arange(count)
    config = moe.MOEConfig(count, top_k, experts.hidden, experts.intermediate, on_gpu.data_ptr())
    config.pool, config.max_len = pool.backend_, KTRANSFORMERS_TOKENS
    format, scales = experts.format, [experts.w13_scale, experts.w2_scale]
    if format.name == "mxfp4":
        scales = [fp8.unpack_ue8m0(scale).bfloat16() for scale in scales if scale is not None]
    stored: dict[str, list[Any]] = {"projs": [experts.w13, experts.w2], "scales": scales}
    for kind, (first, second) in stored.items():
        parts: list[Any] = [None] * 3 if first is None else [*first.chunk(2, 1), second]
        for name, part in zip(("gate", "up", "down"), parts, strict=True):
            addresses = [0] * count if part is None else [one.data_ptr() for one in part]
            setattr(config, f"{name}_{kind}", [addresses])
    if format.parts:
        group = format.group_size if isinstance(format, four_bit.FourBit) else experts.group
        config.quant_config.bits, config.quant_config.group_size = format.bits, group
        config.quant_config.zero_point = False
    name = next(name for name in KTRANSFORMERS_CLASSES[format.name] if hasattr(moe, name))
    kernel = getattr(moe, name)(config)
    pool.submit(kernel.load_weights_task(identity.data_ptr()))
    pool.sync()

    def layer(x: Tensor, weights: Tensor, ids: Tensor, _kept: Any = (on_gpu, scales)) -> Tensor:
        if len(x) > KTRANSFORMERS_TOKENS:
            raise Unavailable(f"it is set up for at most {KTRANSFORMERS_TOKENS} tokens")
        tokens, ids, out = (
            torch.tensor([len(x)], dtype=torch.int32),
            ids.long(),
            torch.empty_like(x),
        )
        addresses = (tensor.data_ptr() for tensor in (ids, weights, x, out))
        kernel.forward(tokens.data_ptr(), top_k, *addresses, False)
        return out

    return layer


def _zentorch(experts: Experts, top_k: int) -> Layer:
    import zentorch  # noqa: F401

    w13, w2 = experts.w13.clone(), experts.w2.clone()  # it repacks them in place
    stored = (scale for scale in (experts.w13_scale, experts.w2_scale) if scale is not None)
    scales = [scale.mT.contiguous() for scale in stored]
    if experts.weight_format:
        repack = torch.ops.zentorch.zentorch_woq_repack_weight
        w13, w2 = (
            torch.stack([repack(four_bit.unpack(one).view(torch.int8) - 8) for one in packed])
            for packed in (w13, w2)
        )

    def layer(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        out = torch.empty_like(x)
        torch.ops.zentorch.zentorch_fused_moe(
            out, x, w13, w2, None, None, weights, ids, False, "silu", *scales
        )
        return out

    return layer


def _transformers(experts: Experts, top_k: int) -> Layer:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(
        num_experts=experts.num_local,
        hidden_size=experts.hidden,
        moe_intermediate_size=experts.intermediate,
        experts_implementation="grouped_mm",  # what its models get by default
    )
    with torch.device("meta"):
        module = qwen.Qwen3MoeExperts(config)
    module.load_state_dict({"gate_up_proj": experts.w13, "down_proj": experts.w2}, assign=True)
    return lambda x, weights, ids: module(x, ids.long(), weights.to(x.dtype))


PEERS = {
    "ktransformers": _peer(_ktransformers, *KTRANSFORMERS_CLASSES),
    "zentorch": _peer(_zentorch, "bf16", "int4_g32", "int4_g64", "int4_g128"),
    "transformers": _peer(_transformers, "bf16", "fp16"),
}
