"""Measuring the factor that arrives at a MoE block's output."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulatorRouter,
)

from moe_kernels import Routing, reference
from moe_plugin.adapter.layers.device import current_device
from moe_plugin.audit import probes
from moe_plugin.audit.baseline import baseline
from moe_plugin.audit.expectation import Expectation, declared_routing
from moe_plugin.audit.fit import Fit, fit, same
from moe_plugin.audit.isolation import isolated, local_experts
from moe_plugin.audit.passes import BareLayer, Block, Trace
from moe_plugin.audit.site import Broken, Site, Unmeasurable
from moe_plugin.log import logger, summary

DECODE_TOKENS = 3
BATCH_TOKENS = 24  # past the size up to which kernels take their decode path


@dataclass(frozen=True)
class Measurement:
    """
    Attributes:
        inner: The factor that the router and the kernel applied.
        outer: The factor that the runner, the block and the decoder layer applied.
        shared: The factor on the shared experts' output, if the layer holds them.
        routes_right: Whether the experts and their shares were the reference's.
        monolithic: Whether a kernel did the routing.
        caveat: How much less than the block was measured, and why.
        router_only: `outer` was read from the runner, as nothing past the router could be run.
    """

    inner: float
    outer: float
    shared: float | None
    routes_right: bool
    monolithic: bool
    caveat: str | None = None
    router_only: bool = False

    @property
    def factor(self) -> float:
        return self.inner * self.outer


@torch.no_grad()
def measure(site: Site, expected: Expectation, tokens: int) -> Measurement:
    """Probe the block, or failing that the layer, or its router. Raises `Unmeasurable`."""
    if isinstance(site.runner.router, RoutingSimulatorRouter):
        raise Unmeasurable("its routing is simulated")
    if torch.get_default_device().type != "cpu":  # as in some reloads; never while serving
        with torch.device("cpu"):
            return measure(site, expected, tokens)
    try:
        try:
            if site.vllm_config.kernel_config.monokernel:
                raise Unmeasurable("--monokernel decodes with the model's own kernels")
            return _probe(Block, site, expected, tokens)
        except Unmeasurable as reason:
            if expected.routing is None:  # only the block can make this router's input
                raise
            bare = _probe(BareLayer, site, expected, tokens)
            return replace(bare, caveat=f"only vLLM's layer was measured, because {reason}")
    except Unmeasurable as reason:
        if expected.routing is None:
            raise
        routed = _probe_router(site, expected, expected.routing, tokens)
        return replace(routed, caveat=f"only its router was measured, because {reason}")


@contextmanager
def _unmeasurable_on_error() -> Iterator[None]:
    """A model that cannot run outside a real forward pass is unmeasured, not wrong."""
    try:
        yield
    except (Broken, Unmeasurable):
        raise
    except Exception as error:
        logger.debug("moe-plugin: a probe failed", exc_info=True)
        raise Unmeasurable(f"the probe failed with {summary(error)}") from error


@_unmeasurable_on_error()
def _probe(subject: type[Block], site: Site, expected: Expectation, tokens: int) -> Measurement:
    device, total = current_device(), tokens * site.runner.moe_config.sp_size
    if any(p.device.type != device.type for p in site.block.parameters() if p.numel()):
        raise Unmeasurable("its weights are offloaded")
    if any(isinstance(module, BaseLayerWithLoRA) for module in site.block.modules()):
        # After the first load. They would index their adapters by the last batch's tokens.
        raise Unmeasurable("its LoRA layers run only on a real batch")
    # With and without a padding mask, which some layers choose their path by.
    padding = torch.zeros(total, dtype=torch.bool, device=device)
    with isolated(site, device, padding if tokens <= DECODE_TOKENS else None, total):
        return _measure(site, expected, subject(site, total, device))


@_unmeasurable_on_error()
def _probe_router(site: Site, expected: Expectation, routing: Routing, tokens: int) -> Measurement:
    moe, runner = site.runner.moe_config, site.runner
    blank = torch.zeros(
        tokens, moe.num_logical_experts, dtype=moe.router_logits_dtype, device=current_device()
    )
    logits = _logits(site, expected, blank)
    hidden = blank.new_zeros(tokens, moe.hidden_dim, dtype=moe.in_dtype)
    routed = runner.router._compute_routing(hidden, logits, torch.int32)
    shares, unit = (
        blank.float().scatter_add(1, ids.long(), weights)
        for weights, ids in (routed, reference.grouped_topk(logits, routing))
    )
    inner = fit(shares, unit)
    right = inner.holds and torch.equal(shares != 0, unit != 0)
    guarded = expected.stream_divisor != 1.0 and runner.shared_experts is not None
    outer = (runner.routed_scaling_factor or 1.0) * (1.0 if guarded else expected.stream_divisor)
    return Measurement(inner.gain, outer, None, right, monolithic=False, router_only=True)


def _measure(site: Site, expected: Expectation, block: Block) -> Measurement:
    trace = block.trace(lambda logits: _logits(site, expected, logits))
    unit, router_disagrees = baseline(site, trace, expected)
    if not (unit.isfinite().all() and trace.routed.isfinite().all()):
        # float16 may overflow on the probe's input alone, and the batched layout has unused rows.
        moe = site.runner.moe_config
        doubtful = moe.in_dtype == torch.float16 or moe.use_batched_activation_format
        fault = Broken if site.has_real_weights and not doubtful else Unmeasurable
        raise fault("its experts' output is not finite")
    if unit.abs().max() < 4 * torch.finfo(trace.routed.dtype).tiny:
        raise Unmeasurable("its experts' output on this rank is zero, as with dummy weights")
    inner = fit(trace.routed, unit[: len(trace.routed)])
    if not inner.holds and expected.routing is None:
        raise Unmeasurable("its routing does not give the same result twice")

    silent = block.replay(trace)
    routed = block.replay(trace, routed=1.0) - silent
    outer = _through_block(site, trace, routed)
    halved = fit(block.replay(trace, routed=0.5) - silent, routed)
    if not (outer.holds and same(halved.gain, 0.5)):
        raise Unmeasurable("the block's output is not a multiple of its routed experts'")
    scale, shared = expected.stream_divisor, None
    if trace.shared is not None:
        passed = fit(block.replay(trace, shared=1.0) - silent, trace.shared)
        shared = passed.gain * scale if passed.holds else None
    if shared is not None and not expected.named:  # a block may average the two
        scale, shared = scale / shared, 1.0
    routes_right = inner.holds and not router_disagrees
    return Measurement(inner.gain, outer.gain * scale, shared, routes_right, trace.monolithic)


def _logits(site: Site, expected: Expectation, real: Tensor) -> Tensor:
    if site.has_real_weights and real.isnan().any():
        raise Broken("its gate gives NaN")
    if expected.routing is None:
        return real  # a model's own router may keep anything in them
    routing, rival = _on_cpu(expected.routing), _on_cpu(declared_routing(site))
    tokens, num_experts = real.shape
    return probes.probe_logits(tokens, num_experts, routing, rival, local_experts(site)).to(real)


def _on_cpu(routing: Routing) -> Routing:
    bias = routing.e_score_correction_bias
    return replace(routing, e_score_correction_bias=None if bias is None else bias.float().cpu())


def _through_block(site: Site, trace: Trace, output: Tensor) -> Fit:
    """Fit the block's output to the layer's, which may be padded or still have to be projected."""
    runner, width = site.runner, output.shape[1]
    if trace.routed.shape[1] >= width:
        direct = fit(output, trace.routed[:, :width])
        if direct.holds or runner.routed_output_transform is None:
            return direct
    latent = trace.routed[:, : runner.moe_config.hidden_dim_unpadded].clone()
    return fit(output, runner.apply_routed_output_transform(latent))
