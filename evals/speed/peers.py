"""The peers by name. Each is made once for a workload, and then checks and times itself on a case.

Nothing of theirs is imported before then, so a missing one costs only its own figures.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moe_plugin.race.journal import Result, Unavailable
from moe_plugin.race.workload import Batch, Case, Workload

from .cpu_peers import PEERS as CPU
from .suite import Job

Peer = Callable[[Case], Result]

MONOMOE_SHAPE = (256, 2048, 512)
MONOMOE_TOKENS = 8
FLASHINFER_UNGROUPED_EXPERTS = 384


def applicable(op: str, job: Job) -> list[str]:
    """For 128 × 128 blocks vLLM's default is always one of the backends that are named."""
    layer, wanted = job.layer, job.peers
    if job.native:
        asked = CPU if wanted is None else wanted
        return [name for name in asked if name in CPU and op == "layer"]
    if wanted is not None:
        return [name for name in wanted if name in (ROUTING if op == "routing" else LAYER)]
    if op == "routing":
        return list(ROUTING)
    if layer.format == "fp8_block":
        return [name for name in LAYER if name != "vllm-default"]
    return ["vllm-default", "vllm-triton"]


def make(name: str, workload: Workload) -> Peer:
    try:
        return (LAYER | ROUTING | CPU)[name](workload)
    except ImportError as error:
        raise Unavailable(str(error).partition("\n")[0]) from error


def _vllm(backend: str, e8m0: bool | None, workload: Workload) -> Peer:
    from moe_plugin.adapter.rivals.layer import VllmLayer

    return VllmLayer(workload, backend, e8m0).measure


def _vllm_tuned(workload: Workload) -> Peer:
    from moe_plugin.adapter.rivals.searched_tiles import TunedTriton

    return TunedTriton(workload).measure


def _vllm_routing(workload: Workload) -> Peer:
    from moe_plugin.adapter.rivals.layer import router_for

    router = router_for(workload)
    return lambda case: case.measure(lambda b: router.select_experts(b.x, b.logits), ours=False)


def _monomoe(workload: Workload) -> Peer:
    layer, routing = workload.layer, workload.routing
    shape = (layer.num_experts, layer.hidden, layer.intermediate)
    if (
        (shape, layer.num_held, layer.label) != (MONOMOE_SHAPE, MONOMOE_SHAPE[0], "fp8_block")
        or (routing.num_expert_group, routing.routed_scaling_factor or 1) != (1, 1)
        or (layer.biased or routing.top_k > 8 or routing.scoring_func == "sqrtsoftplus")
    ):
        raise Unavailable("it computes one shape only, Qwen3.5-35B's")
    monomoe = _flashinfer(workload).monomoe
    scratchpad = monomoe.alloc_scratchpad(workload.device)
    weights = [
        (monomoe.interleave_for_tma_wgmma_up(e.w13.clone()), e.w13_scale, e.w2, e.w2_scale)
        for e in workload.copies
    ]
    run = partial(
        monomoe.mono_moe,
        top_k=routing.top_k,
        scoring_func=routing.scoring_func,
        renormalize=routing.renormalize,
        scratchpad=scratchpad,
        interleave_up=False,
    )

    def measure(case: Case) -> Result:
        if case.tokens > MONOMOE_TOKENS:
            raise Unavailable(f"it takes at most {MONOMOE_TOKENS} tokens")
        return case.measure(lambda b: run(b.x, b.logits, *weights[b.copy]), ours=False)

    return measure


def _flashinfer_routing(workload: Workload) -> Peer:
    routing, shape = workload.routing, workload.layer
    if not (shape.biased and routing.scoring_func == "sigmoid" and routing.renormalize):
        raise Unavailable("it has only DeepSeek-V3's kind of routing")
    kernel = _flashinfer(workload).fused_topk_deepseek
    # The kernel has a variant for one group, which the Python check refuses for any top_k above 1.
    ungrouped = routing.num_expert_group == 1 and shape.num_experts <= FLASHINFER_UNGROUPED_EXPERTS

    def run(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        weights = batch.logits.new_empty(len(batch.logits), routing.top_k)
        ids = torch.empty_like(weights, dtype=torch.int32)
        kernel(
            batch.logits,
            routing.e_score_correction_bias,
            routing.num_expert_group,
            routing.topk_group,
            routing.top_k,
            float(routing.routed_scaling_factor or 1),
            weights,
            ids,
            skip_check=ungrouped and routing.top_k <= 8,
        )
        return weights, ids

    return lambda case: case.measure(run, ours=False)


def _flashinfer(workload: Workload) -> Any:
    if workload.device.type != "cuda":
        raise Unavailable("FlashInfer needs a GPU")
    from flashinfer import fused_moe

    return fused_moe


# DeepGEMM runs without E8M0: with it vLLM requantizes the weights, and the layer is another one.
LAYER: dict[str, Callable[[Workload], Peer]] = {
    "vllm-default": partial(_vllm, "auto", None),
    "vllm-triton": partial(_vllm, "triton", False),
    "vllm-triton-e8m0": partial(_vllm, "triton", True),
    "vllm-triton-tuned": _vllm_tuned,
    "deepgemm": partial(_vllm, "deep_gemm", False),
    "flashinfer-cutlass": partial(_vllm, "flashinfer_cutlass", False),
    "monomoe": _monomoe,
}
ROUTING: dict[str, Callable[[Workload], Peer]] = {
    "vllm-routing": _vllm_routing,
    "flashinfer-routing": _flashinfer_routing,
}
