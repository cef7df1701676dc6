"""What a layer should compute."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode

from moe_kernels import MAX_EXPERTS, MAX_TOP_K, Routing
from moe_plugin.adapter.layers.routers import beyond_routing, routing_of
from moe_plugin.audit.factor import KEYS, configured_factor
from moe_plugin.audit.site import Site
from moe_plugin.quirks import (
    DEEPSEEK_DECODER,
    GREEDY_IGNORES_GROUPS,
    PANGU_DECODER,
    SIGMOID_BY_DEFAULT,
)


@dataclass(frozen=True)
class Expectation:
    """
    Attributes:
        factor: The config's; failing that, what the model's code gave the layer.
        named: Whether either names a factor at all.
        routing: The reference routing, without the factor. None if the model routes its own way.
        stream_divisor: What the residual stream, and so the block's output, is kept divided by.
    """

    factor: float
    named: bool
    routing: Routing | None
    stream_divisor: float


def expect(site: Site) -> Expectation:
    given = given_factor(site)
    configured = configured_factor(site.config, given)
    factor = given if configured is None else configured
    return Expectation(
        factor=factor,
        named=configured is not None or given != 1.0,
        routing=_reference_routing(site),
        stream_divisor=factor if _stream_is_divided(site) else 1.0,
    )


def given_factor(site: Site) -> float:
    """What the model's code handed to vLLM's layer, in either scale mode."""
    return float(site.layer.routed_scaling_factor or 1) * (site.runner.routed_scaling_factor or 1)


def declared_routing(site: Site) -> Routing:
    """The routing that the model's code asked for, without the factor."""
    routing = routing_of(site.layer, site.runner.moe_config.num_logical_experts)
    # The layer's copy of the bias may have been converted for a monolithic kernel.
    bias = getattr(site.runner.router, "e_score_correction_bias", routing.e_score_correction_bias)
    return replace(routing, routed_scaling_factor=None, e_score_correction_bias=bias)


def float16_fault(site: Site, expected: Expectation) -> str | None:
    """A known mistake in a decoder layer's float16 scaling, which no probe of the block can see."""
    if expected.factor == 1.0 or site.runner.moe_config.in_dtype != torch.float16:
        return None
    config = site.config
    if (decoder := _decoder(site, DEEPSEEK_DECODER)) and decoder.use_mha:
        if config.first_k_dense_replace > 0 or getattr(config, "moe_layer_freq", 1) > 1:
            return "without MLA, vLLM divides the dense layers' output by the factor in float16"
    elif (decoder := _decoder(site, PANGU_DECODER)) and decoder.sandwich_norm:
        return "with sandwich_norm, the norms undo vLLM's float16 division by the factor"
    return None


def used_outside_block(site: Site) -> bool:
    """Whether the `forward` of a module above the block mentions the factor."""
    forwards = (type(owner).forward for owner in site.owners[1:])
    return any(
        not set(KEYS).isdisjoint(forward.__code__.co_names)
        for forward in forwards
        if forward.__qualname__ not in (DEEPSEEK_DECODER, PANGU_DECODER)
    )


def _reference_routing(site: Site) -> Routing | None:
    moe, config = site.runner.moe_config, site.config
    too_large = moe.num_logical_experts > MAX_EXPERTS or moe.experts_per_token > MAX_TOP_K
    if too_large or beyond_routing(site.runner.router):
        return None
    routing = declared_routing(site)
    unsaid = not hasattr(config, "scoring_func") and routing.e_score_correction_bias is not None
    if unsaid and config.model_type in SIGMOID_BY_DEFAULT:
        return replace(routing, scoring_func="sigmoid")
    if (
        config.model_type in GREEDY_IGNORES_GROUPS
        and getattr(config, "topk_method", "") == "greedy"
    ):
        return replace(routing, num_expert_group=1, topk_group=1)
    return routing


def _stream_is_divided(site: Site) -> bool:
    runner = site.runner
    if runner.moe_config.in_dtype != torch.float16:
        return False
    deepseek = _decoder(site, DEEPSEEK_DECODER)
    guarded = runner.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
    return guarded or (deepseek is not None and not deepseek.use_mha)


def _decoder(site: Site, forward: str) -> Any:
    return next((o for o in site.owners if type(o).forward.__qualname__ == forward), None)
