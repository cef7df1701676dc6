"""Calling a model's MoE block: once for real, then with the layer's result replaced."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter

from moe_plugin.audit.isolation import patched
from moe_plugin.audit.site import Site, Unmeasurable


@dataclass(frozen=True)
class Trace:
    """What went into vLLM's layer and what came out, before the runner and the block scaled it."""

    hidden: Tensor
    logits: Tensor
    input_ids: Tensor | None
    routed: Tensor
    shared: Tensor | None
    monolithic: bool


class Block:
    """A MoE block with a fixed random input."""

    def __init__(self, site: Site, tokens: int, device: torch.device) -> None:
        self.site, runner = site, site.runner
        width = runner.moe_config.hidden_dim_unpadded
        if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
            width = site.config.hidden_size  # the experts work in a latent space
        x = torch.randn(tokens, width, generator=torch.Generator().manual_seed(0))
        self.x = x.to(device, runner.moe_config.in_dtype)
        if type(site.block).__module__.startswith("transformers"):
            self.x = self.x[None]  # its blocks take [batch, tokens, hidden]
        signature = inspect.signature(site.block.forward)
        self.extra = {}
        if "input_ids" in signature.parameters:
            self.extra["input_ids"] = torch.arange(tokens, device=device)
        try:
            signature.bind(self.x, **self.extra)
        except TypeError:
            name = type(site.block).__name__
            raise Unmeasurable(f"{name} needs more than hidden states to run") from None

    def trace(self, choose_logits: Callable[[Tensor], Tensor]) -> Trace:
        """Run the block for real, with the gate's logits replaced by `choose_logits(logits)`."""
        runner, layer = self.site.runner, self.site.layer
        real_impl, real_apply = runner._forward_impl, runner._apply_quant_method
        real_kernel = layer.forward_monolithic
        seen: dict[str, Any] = {"monolithic": False}

        def apply(hidden_states: Tensor, router_logits: Tensor, *args: Any, **kwargs: Any) -> Any:
            logits = choose_logits(router_logits)
            seen.update(hidden=hidden_states.clone(), logits=logits.clone())
            seen.update(input_ids=kwargs.get("input_ids"))
            return real_apply(hidden_states, logits, *args, **kwargs)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            seen["monolithic"] = True
            return real_kernel(*args, **kwargs)

        def impl(*args: Any, **kwargs: Any) -> Any:
            result = real_impl(*args, **kwargs)
            shared, routed = result if isinstance(result, tuple) else (None, result)
            if not isinstance(routed, Tensor):
                raise Unmeasurable("the model sums the experts' outputs itself")
            seen.update(routed=routed.clone(), shared=None if shared is None else shared.clone())
            return result

        with (
            patched(runner, _forward_impl=impl, _apply_quant_method=apply),
            patched(layer, forward_monolithic=kernel),
        ):
            self._call()
        if not {"hidden", "routed"} <= seen.keys():
            raise Unmeasurable(f"{type(self.site.block).__name__} goes around vLLM's runner")
        return Trace(**seen)

    def replay(self, trace: Trace, routed: float = 0.0, shared: float = 0.0) -> Tensor:
        """The block's output when the layer gives these multiples of the traced results."""
        runner = self.site.runner

        def impl(*_: Any, **__: Any) -> Any:
            if isinstance(runner.router, ZeroExpertRouter):  # the runner collects its side effect
                runner.router.select_experts(trace.hidden, trace.logits)
            output = trace.routed * routed
            return output if trace.shared is None else (trace.shared * shared, output)

        with patched(runner, _forward_impl=impl):
            output = self._call()
        if len(output) > len(trace.routed):  # sequence parallelism: only our rows are real
            rank = runner.moe_config.ep_rank % runner.moe_config.sp_size
            output = output.split(len(trace.routed))[rank]
        return output

    def _call(self) -> Tensor:
        output = self.site.block(self.x.clone(), **self.extra)
        output = output[0] if isinstance(output, tuple) else output
        return output.flatten(0, -2).double()
