"""One of vLLM's MoE blocks, as an `audit.site.Site`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm
from vllm.distributed import get_tp_group
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulatorRouter,
)
from vllm.model_executor.layers.linear import RowParallelLinear

from moe_kernels import Routing
from moe_plugin import quirks
from moe_plugin.adapter.blocks import tensors
from moe_plugin.adapter.blocks.facts import facts_of
from moe_plugin.adapter.blocks.isolation import Alike, isolated, physical_experts
from moe_plugin.adapter.layers.routed_experts import PluginRoutedExperts
from moe_plugin.adapter.layers.routers import PluginRouter, routing_of
from moe_plugin.audit import calling
from moe_plugin.audit.factor import KEYS
from moe_plugin.audit.reference.base import down_projection, shared_mlp
from moe_plugin.audit.site import Source, Trace, Unmeasurable, unmeasurable_on_error
from moe_plugin.patching import patched

NORM_EPS = 1e-6
CERTAIN = 30.0  # a logit whose score is 1, beside others of its negative


class VllmSite:
    """The methods are described in `audit.site.Site`.

    Args:
        owners: The model's MoE block, its decoder layer, and so on up.
        reloaded: Whether the model has had other weights before.
    """

    def __init__(
        self,
        runner: Any,
        owners: tuple[nn.Module, ...],
        vllm_config: Any,
        source: Source,
        reloaded: bool = False,
    ) -> None:
        self.runner, self.owners, self.vllm_config = runner, owners, vllm_config
        self.block, self.layer, self.moe = owners[0], runner.routed_experts, runner.moe_config
        self.source, self.facts = source, facts_of(runner, owners, source, reloaded)
        self._shared = shared_mlp(self.block)[1]

    def run(
        self, x: Tensor, logits: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Trace:
        if reason := self._why_not_whole():
            raise Unmeasurable(reason)
        runner, moe = self.runner, self.moe
        seen: dict[str, Tensor] = {}
        real_impl, real_apply = runner._forward_impl, runner._apply_quant_method

        def apply(hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            if logits is not None and logits.shape == router_logits.shape:
                router_logits = logits.to(router_logits, copy=True)
            seen.update(hidden=hidden_states.clone(), logits=router_logits.clone())
            return real_apply(hidden_states, router_logits, *args, **kwargs)

        def impl(*args: Any, **kwargs: Any) -> Any:
            result = real_impl(*args, **kwargs)
            if isinstance(routed := result[1] if isinstance(result, tuple) else result, Tensor):
                seen.update(routed=routed.clone())
            return result

        # Under sequence parallelism each rank takes its share of the tokens, which is then `x`.
        whole, batched = x.repeat(moe.sp_size, 1), _is_batched(self.block)
        token_ids = (
            torch.arange(len(x), device=x.device) if token_ids is None else token_ids
        ).repeat(moe.sp_size)
        with (
            self._alone("the probe", len(whole)) as peers,
            patched(runner, _forward_impl=impl, _apply_quant_method=apply),
            calling.silenced(calling.beside(self.block, runner)),
        ):
            output = self._finished(
                calling.call(self.block, whole, batched, token_ids, whole=not batched)
            )
        split = (moe.tp_size > 1 or moe.ep_size > 1) and not moe.is_sequence_parallel
        copies = peers.size if split else 1
        if moe.skip_final_all_reduce and not peers.sums:  # the sum is left to the next norm
            output = output * copies
        hidden, seen_logits, routed = (
            seen[name][: len(x)] if name in seen else None
            for name in ("hidden", "logits", "routed")
        )
        hidden, routed = (
            t if t is None else t[:, : moe.hidden_dim_unpadded] for t in (hidden, routed)
        )
        return Trace(output[: len(x), : x.shape[1]], hidden, seen_logits, routed, copies)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        router = self.runner.router
        if isinstance(router, RoutingSimulatorRouter):
            raise Unmeasurable("its routing is simulated")
        hidden = logits.new_zeros(len(logits), self.moe.hidden_dim, dtype=self.facts.dtype)
        with self._alone("its router", len(logits), needs_experts=False):
            return router._compute_routing(hidden, logits.float(), torch.int32)

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        layer, method = self.layer, self.layer.quant_method
        x = x.to(self.facts.dtype, copy=True)
        if not method.skip_forward_padding:
            x = pad(x, (0, self.moe.hidden_dim - x.shape[1]))
        with self._alone(self.facts.kernel, len(x)), self._without_factor():
            ids = self.runner.router._apply_eplb_mapping(ids)
            if method.is_monolithic:
                output = self._steered(x, weights, ids)
            else:  # the kernels are built for the layer's own number of choices
                spare = layer.top_k - ids.shape[1]
                others = (
                    ids[:, :1] + torch.arange(1, spare + 1, device=ids.device)
                    if spare > 0
                    else ids[:, :0]
                )
                ids = torch.cat([ids, others % self.moe.num_experts], 1)
                output = layer.forward_modular(
                    x,
                    pad(weights.float(), (0, max(spare, 0))).contiguous(),
                    ids.to(method.topk_indices_dtype or torch.int32),
                )
            return output[:, : self.moe.hidden_dim_unpadded].clone()

    def _steered(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """This kernel routes for itself, so it gets logits that leave it one expert at a time."""
        layer, on_input = self.layer, self.layer.apply_router_weight_on_input
        if self.facts.own_routing and not on_input:
            raise Unmeasurable("its kernel runs the model's own routing, and cannot be steered")
        bias, total = layer.e_score_correction_bias, torch.zeros((), device=x.device)
        blank = x.new_full(
            (len(x), self.facts.num_logits), -CERTAIN, dtype=self.moe.router_logits_dtype
        )
        with patched(
            layer, e_score_correction_bias=None if bias is None else torch.zeros_like(bias)
        ):
            for weight, expert in zip(weights.T[..., None], ids.T[..., None], strict=True):
                logits = blank.scatter(1, expert.long(), CERTAIN)
                output = layer.forward_monolithic(
                    (x * weight).to(x) if on_input else x.clone(), logits
                )
                total = total + (output.float() if on_input else output * weight.float())
        return total

    def shared(self, x: Tensor) -> Tensor:
        assert self._shared is not None
        down, outputs = down_projection(self._shared), []

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append((output[0] if isinstance(output, tuple) else output).clone())

        with self._alone("its shared expert", len(x)), down.register_forward_hook(keep):
            self._shared(x.to(self.facts.dtype, copy=True))
            unreduced = isinstance(down, RowParallelLinear) and not down.reduce_results
            return outputs[0] * (down.tp_size if unreduced else 1)

    def decoder_gain(self) -> float | None:
        decoder = self._decoder()
        if decoder is self.block:
            return None
        # Such a layer sums over the ranks in fused kernels of its own, which would wait for them.
        defers = self.moe.skip_final_all_reduce or any(
            isinstance(module, RowParallelLinear) and not module.reduce_results
            for part in calling.beside(decoder, self.block).values()
            for module in part.modules()
        )
        if defers and get_tp_group().world_size > 1:
            raise Unmeasurable("its decoder layer sums over the ranks itself")
        like = torch.empty(4, self.facts.hidden, dtype=self.facts.dtype, device=self.facts.device)
        with self._alone("its decoder layer", len(like)):
            return calling.decoder_gain(decoder, self.block, like, _is_batched(decoder))

    def decoder_names_factor(self) -> bool:
        known = (quirks.DEEPSEEK_DECODER, quirks.PANGU_DECODER)
        forwards = (type(owner).forward for owner in self.owners[1:])
        return any(
            not set(KEYS).isdisjoint(forward.__code__.co_names)
            for forward in forwards
            if forward.__qualname__ not in known
        )

    def declared_routing(self) -> Routing:
        router = self.runner.router
        routing = routing_of(self.layer, self.facts.num_logits)
        # The layer's copy of the bias may have been converted for a kernel that routes for itself.
        bias = getattr(router, "e_score_correction_bias", routing.e_score_correction_bias)
        return replace(routing, routed_scaling_factor=None, e_score_correction_bias=bias)

    def small_tensors(self) -> dict[str, Tensor]:
        return tensors.small_tensors(self.block, self.runner)

    def loaded_mlp(self, expert: int | None) -> dict[str, Tensor] | None:
        if expert is not None:
            return tensors.loaded_expert(self.runner, int(physical_experts(self.runner)[expert]))
        return None if self._shared is None else tensors.loaded_shared(self._shared)

    def not_finite(self, experts_too: bool) -> str | None:
        return tensors.not_finite(self.block, self.runner, experts_too)

    def reroute(self, **fields: Any) -> bool:
        """Both act inside vLLM's opaque op, so no compiled graph sees the change."""
        router = self.runner.router
        if not isinstance(router, PluginRouter) or self.facts.own_routing:
            return False
        router.correct(**fields)
        if self.facts.monolithic:  # which reads them from the layer
            vars(self.layer).update(fields)
        return True

    def rescale_kernel(self, factor: float) -> bool:
        if isinstance(self.layer, PluginRoutedExperts):
            self.layer.kernel_correction = factor
        return isinstance(self.layer, PluginRoutedExperts)

    def _why_not_whole(self) -> str | None:
        parameters = tensors.own_parameters(self.block, self.runner).values()
        if isinstance(self.runner.router, RoutingSimulatorRouter):
            return "its routing is simulated"
        if self.vllm_config.kernel_config.monokernel:
            return "--monokernel decodes with the model's own kernels"
        if any(p.numel() and p.device.type != self.facts.device.type for p in parameters):
            return "its weights are offloaded"
        if any(isinstance(module, BaseLayerWithLoRA) for module in self.block.modules()):
            # After the first load. They would index their adapters by the last batch's tokens.
            return "its LoRA layers run only on a real batch"
        if self.layer.expert_map_manager.num_fused_shared_experts:
            return "its shared experts are fused into the others"
        beside = (name for name, _ in self._decoder().named_children())
        if self._shared is None and any("shared_expert" in name for name in beside):
            return "its shared expert lies outside the block"
        return None

    def _decoder(self) -> nn.Module:
        """The owner that is an item of the model's list of layers."""
        lists = (
            i for i, o in enumerate(self.owners) if isinstance(o, nn.ModuleList | nn.ModuleDict)
        )
        below = self.owners[: next(lists, len(self.owners))]
        return next(
            (o for o in below if calling.beside(o, self.runner)), below[min(1, len(below) - 1)]
        )

    def _finished(self, output: Any) -> Tensor:
        if type(output).__name__ == quirks.GATED_PARTS:
            return output.routed + output.shared_gate.float().sigmoid() * output.shared
        if isinstance(output, tuple):
            first, *others = output
            parts = [t for t in others if isinstance(t, Tensor) and t.shape == first.shape]
            norm = quirks.NORM_OF_SHARED_PART.get(self.facts.block)
            if parts and norm and get_tp_group().world_size == 1:
                scale = self.block.get_parameter(norm)
                return first + rms_norm(parts[0].float(), scale.shape, scale.float(), NORM_EPS)
            output = output if parts else first
        if not isinstance(output, Tensor):
            raise Unmeasurable(f"{self.facts.block} leaves its output unfinished")
        return output

    @contextmanager
    def _alone(self, what: str, tokens: int, needs_experts: bool = True) -> Iterator[Alike]:
        alone = isolated(self.runner, self.vllm_config, self.facts.device, tokens, needs_experts)
        with alone as peers, unmeasurable_on_error(what):
            yield peers

    @contextmanager
    def _without_factor(self) -> Iterator[None]:
        """Hide the factor from everything below the router that holds it."""
        method = self.layer.quant_method
        with ExitStack() as stack:
            for holder in (self.layer, method, getattr(method.moe_kernel, "fused_experts", None)):
                for name in ("routed_scaling_factor", "kernel_correction"):
                    if hasattr(holder, name):
                        stack.enter_context(patched(holder, **{name: 1.0}))
            yield


def _is_batched(module: nn.Module) -> bool:
    return any(base.__module__.startswith("transformers") for base in type(module).__mro__)
