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
        self.site = site
        x = torch.randn(tokens, self._width(), generator=torch.Generator().manual_seed(0))
        self.call = self._caller(x.to(device, site.runner.moe_config.in_dtype))

    def _width(self) -> int:
        experts_width = self.site.runner.moe_config.hidden_dim_unpadded  # may be a latent space's
        return getattr(self.site.config, "hidden_size", experts_width)

    def _caller(self, x: Tensor) -> Callable[[], Any]:
        block, extra = self.site.block, {}
        signature = inspect.signature(block.forward)
        if "input_ids" in signature.parameters:
            extra["input_ids"] = torch.arange(len(x), device=x.device)
        try:
            signature.bind(x, **extra)
        except TypeError:
            raise Unmeasurable(f"{type(block).__name__} needs more than hidden states") from None
        if type(block).__module__.startswith("transformers"):
            x = x[None]  # its blocks take [batch, tokens, hidden]
        return lambda: block(x.clone(), **extra)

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
        output = self.call()
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, Tensor):
            raise Unmeasurable(f"{type(self.site.block).__name__} leaves its output unfinished")
        return output.flatten(0, -2).double()


class BareLayer(Block):
    """vLLM's layer without the block around it."""

    def _width(self) -> int:
        runner = self.site.runner
        projects = runner.routed_input_transform is not None
        return super()._width() if projects else runner.moe_config.hidden_dim_unpadded

    def _caller(self, x: Tensor) -> Callable[[], Any]:
        runner = self.site.runner
        moe = runner.moe_config
        x = x[: len(x) // moe.sp_size]
        logits = x.new_zeros(len(x), moe.num_logical_experts, dtype=moe.router_logits_dtype)
        return lambda: runner(x.clone(), logits)
