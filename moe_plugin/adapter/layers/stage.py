"""A loaded layer made ready for the trial and the race: on one rank, and as it will run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import (
    DPMetadata,
    create_forward_context,
    get_forward_context,
    override_forward_context,
)
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.prepare_finalize import no_dp_ep
from vllm.utils import flashinfer

import moe_kernels
from moe_kernels import Layer, Routing, fp8, selftest
from moe_kernels.shapes import Inputs
from moe_plugin.adapter.layers.device import current_device, own_workspace
from moe_plugin.adapter.layers.experts import Beside
from moe_plugin.adapter.layers.routers import PluginRouter, example_routing
from moe_plugin.patching import patched
from moe_plugin.race import contest
from moe_plugin.race.contest import Heat
from moe_plugin.race.speed import EVERY_COUNT, Ranges

CPU_CHECKED_TOKENS = 20  # past the paths for few tokens; on a CPU no variant follows the size
CPU_CHECKED_EXPERTS = 2  # the reference is slow on a CPU, and all experts run the same code
TOKENS_PER_TURN = {"cpu": 16, "cuda": 2048}
MOST_CALLS = 16  # in one turn

Call = Callable[[], Any]


class Stage:
    """One runner, with our experts if they can stand beside vLLM's.

    Attributes:
        router: The runner's, if our kernel can route for it.
        fused: Our experts would also do the routing, in the same op.
    """

    def __init__(self, runner: Any, beside: Beside | None, vllm_config: Any) -> None:
        self.runner, self.beside, self.vllm_config = runner, beside, vllm_config
        self.moe, self.device, router = runner.moe_config, current_device(), runner.router
        routes = isinstance(router, PluginRouter) and router.stock_reason is None
        self.router: Any = router if routes and not runner.is_monolithic else None
        self.fused = beside is not None and getattr(runner, "can_fuse", False) and beside.alone
        gate_dtype = getattr(runner.gate, "out_dtype", None)
        self.logits_dtype: torch.dtype = gate_dtype or self.moe.router_logits_dtype

        # With the standard layout, a rank's experts see the tokens of every data-parallel rank.
        ranks = (
            1 if self.moe.use_batched_activation_format else self.moe.dp_size * self.moe.pcp_size
        )
        compilation = vllm_config.compilation_config
        graphs = self.device.type == "cuda" and compilation.cudagraph_mode != CUDAGraphMode.NONE
        self.max_tokens: int = self.moe.max_num_tokens * ranks
        self.graph_tokens: int = (compilation.max_cudagraph_capture_size or 0) * ranks * graphs

    @cached_property
    def layer(self) -> Layer:
        routing = Routing(self.moe.experts_per_token)
        if self.router is not None:
            routing = self.router.routing(self.moe.num_logical_experts)
        if self.beside is not None:
            return Layer.of(self.beside.experts, routing, batched=self.beside.batched)
        return self.router.kind(self.moe.num_logical_experts)

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """All that a race's result depends on, besides the device and the software."""
        conditions = self.layer.facts() | {
            "dtype": str(self.moe.in_dtype),
            "logits_dtype": str(self.logits_dtype),
            "max_tokens": self.max_tokens,
            "graph_tokens": self.graph_tokens,
            "router": self.router and type(self.router).__name__,
        }
        if self.beside is not None:
            shared, exchange = self._shared, self.beside.kernel.prepare_finalize
            conditions |= {
                "vllm_experts": type(self.beside.stock).__name__,
                "exchange": [type(exchange).__name__, exchange.num_dispatchers()],
                "fused": self.fused,
                "shared_weights": shared and sum(p.nbytes for p in shared.parameters()),
            }
        return conditions

    @contextmanager
    def running(self) -> Iterator[None]:
        padding = torch.zeros(self.max_tokens, dtype=torch.bool, device=self.device)
        context = create_forward_context(None, self.vllm_config, is_padding=padding)
        with torch.inference_mode(), override_forward_context(context):
            yield

    def check(self) -> None:
        """Compare with the reference, on the real weights, each variant of ours that can serve."""
        assert self.beside is not None
        experts, dtype, tokens = self.beside.experts, self.moe.in_dtype, self.max_tokens
        if self.beside.batched:
            moe_kernels.verify_batched(
                experts, dtype=dtype, capacity=self._capacity, arrival=self._arrival
            )
            return
        if self.device.type == "cpu":
            places = experts.expert_map
            places = torch.arange(experts.num_local).int() if places is None else places
            experts = replace(experts, expert_map=places.where(places < CPU_CHECKED_EXPERTS, -1))
            tokens = min(tokens, CPU_CHECKED_TOKENS)
        moe_kernels.verify(
            example_routing(self.router.routing(experts.num_global))
            if self.fused
            else Routing(self.layer.top_k),
            experts,
            num_experts=experts.num_global,
            dtype=dtype,
            logits_dtype=self.logits_dtype,
            max_tokens=tokens,
            padding=True,
            arrival=None if self.fused else self._arrival,
        )

    def race(
        self, alike: Sequence["Stage"], tuning: str | None, conceded: Ranges
    ) -> contest.Result:
        """Calls take turns on the layers that are `alike`, so that they find the weights cold."""
        stages = [self, *alike]

        def heats(calls: Callable[..., tuple[Call, Call]]) -> contest.Heats:
            def heat(tokens: int) -> Heat:
                count = min(max(TOKENS_PER_TURN[self.device.type] // tokens, 1), MOST_CALLS)
                inputs = Inputs(self.device, seed=tokens)
                pairs = [calls(stages[n % len(stages)], inputs, tokens) for n in range(count)]
                ours, vllm = zip(*pairs, strict=True)
                if calls is Stage._experts_calls and self._vllm_tunes_itself:
                    with flashinfer.autotune(True):
                        vllm[0]()
                return Heat(ours, vllm, graph=tokens <= self.graph_tokens)

            return heat

        course = contest.Course(
            self.layer,
            self.device,
            experts=heats(Stage._experts_calls) if self.beside else None,
            routing=heats(Stage._routing_calls) if self.router else None,
            includes_routing=self.fused,
            max_tokens=self.max_tokens,
            graph_tokens=self.graph_tokens,
            tuning=tuning,
            conceded=conceded,
        )
        with ExitStack() as stack:
            stack.enter_context(own_workspace(self.device))
            if self.device.type == "cpu":  # there vLLM's router is traced, and then runs as it was
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for stage in stages:
                if stage.beside is not None:
                    stage.beside.tune(tuning)
                    stack.enter_context(patched(stage.beside, ranges=()))
                if stage._shared is not None:  # a failed call would leave its result there
                    stack.enter_context(patched(stage._shared, _output=[None, None]))
            return contest.run(course)

    def size_vllms_workspace(self, tokens: int) -> None:
        """vLLM locks its workspace after the largest batch, which may be ours."""
        with patched(self.beside, ranges=()):
            self._experts_calls(Inputs(self.device), tokens, shared=False)[1]()

    def _routing_calls(self, inputs: Inputs, tokens: int) -> tuple[Call, Call]:
        x = torch.empty(tokens, 0, dtype=self.moe.in_dtype, device=self.device)
        logits = inputs.logits(tokens, self.moe.num_logical_experts, self.logits_dtype)
        return partial(self.router.route, logits), partial(self.router.route_as_vllm, x, logits)

    def _experts_calls(self, inputs: Inputs, tokens: int, shared: bool = True) -> tuple[Call, Call]:
        beside, layer = self.beside, self.runner.routed_experts
        assert beside is not None
        x = selftest.activations(inputs, beside.experts, self.moe.in_dtype, tokens)
        if self.fused:
            logits = inputs.logits(tokens, self.moe.num_experts, self.logits_dtype)
            ours: Call = partial(self.runner.route_and_compute, beside, x, logits)

            def vllm() -> Tensor:
                return layer.forward_as_vllm(x, *self.router.route_as_vllm(x, logits))
        elif beside.alone:
            choices = self._choices(inputs, tokens)
            ours = partial(moe_kernels.fused_experts, x, *choices, beside.experts)
            vllm = partial(layer.forward_as_vllm, x, *choices)
        else:
            between = self._between_dispatch_and_combine(inputs, x)
            ours, vllm = partial(between, EVERY_COUNT), partial(between, ())
        if not shared or self._shared is None:
            return ours, vllm
        return partial(self._with_shared, x, ours), partial(self._with_shared, x, vllm)

    def _choices(self, inputs: Inputs, tokens: int) -> tuple[Tensor, Tensor]:
        """Uniform over the physical experts, since under EPLB a rank may hold only replicas."""
        logits = inputs.logits(tokens, self.moe.num_experts)
        if self.moe.use_deepep_ht_kernels:  # a rank is sent only the tokens that chose it
            held = torch.where(self.runner.routed_experts.expert_map >= 0)[0]
            logits[torch.arange(tokens), held[logits[:, held].argmax(1)]] = logits.max()
        weights, ids = logits.softmax(1).topk(self.moe.experts_per_token)
        dtype = self.runner.routed_experts.quant_method.topk_indices_dtype or torch.int32
        return weights / weights.sum(1, keepdim=True), ids.to(dtype)

    def _between_dispatch_and_combine(
        self, inputs: Inputs, x: Tensor
    ) -> Callable[[Ranges], Tensor]:
        """The exchange is the same for both contenders, so it is left out."""
        beside, layer, tokens = self.beside, self.runner.routed_experts, len(x)
        assert beside is not None
        weights, ids = self._choices(inputs, tokens)
        local, counts, rows = self.moe.num_local_experts, None, 0
        if beside.batched:
            sent = self._choices(inputs, tokens * beside.kernel.prepare_finalize.num_dispatchers())
            counts = sent[1].flatten().bincount(minlength=local)[:local].int()
            arrived, rows = self._batched_input, int(counts[0])
        else:
            arrived = self._arrival(x)
        meta = None if counts is None else mk.ExpertTokensMetadata(counts, None)
        if self.moe.use_deepep_ht_kernels:  # DeepGEMM sizes its buffers by these
            places = layer.expert_map[ids].flatten()
            counts = places[places >= 0].bincount(minlength=local).int()
            meta = mk.ExpertTokensMetadata(counts, counts.cpu())
        arguments = (self.moe.in_dtype, *arrived, layer.w13_weight, layer.w2_weight, weights, ids)
        arguments += (layer.activation, self.moe.num_experts, local, layer.expert_map, False, meta)
        # DeepGEMM's batched experts choose their tiles by how many tokens all ranks hold.
        ranks = DPMetadata(torch.full((self.moe.dp_size,), tokens)) if beside.batched else None

        def call(ranges: Ranges) -> Tensor:
            beside.ranges, get_forward_context().dp_metadata = ranges, ranks
            output = beside.kernel.impl._fused_experts(*arguments)
            return output[0, :rows] if beside.batched else output

        return call

    def _arrival(self, x: Tensor) -> selftest.Input:
        """`x` as vLLM's prepare step would hand it to the experts."""
        assert self.beside is not None
        stock, exchange = self.beside.stock, self.beside.kernel.prepare_finalize
        if self.beside.alone:
            return x, None
        if getattr(exchange, "use_fp8_dispatch", False):  # DeepEP quantizes, with scales by column
            values, scale = fp8.quantize(x, (1, 128), ue8m0=exchange.use_ue8m0_dispatch)
            scale = fp8.pack_ue8m0(scale) if exchange.use_ue8m0_dispatch else scale
            return values, scale.T.contiguous().T
        return no_dp_ep._quantize_input(x, stock.quant_config, stock.expects_unquantized_inputs)

    @property
    def _capacity(self) -> int:
        assert self.beside is not None
        exchange = self.beside.kernel.prepare_finalize
        return exchange.max_num_tokens_per_rank() * exchange.num_dispatchers()

    @cached_property
    def _batched_input(self) -> tuple[Tensor | None, ...]:
        """One buffer for every call, as DeepEP has. Only the counts differ."""
        assert self.beside is not None
        experts = self.beside.experts
        x = selftest.activations(Inputs(self.device), experts, self.moe.in_dtype, self._capacity)
        return tuple(
            None if part is None else selftest.for_each_expert(part, experts.num_local)
            for part in self._arrival(x)
        )

    @cached_property
    def _shared(self) -> Any:
        """The shared expert, if this rank can run it alone on the routed experts' input."""
        shared = self.runner.shared_experts
        if shared is None or self.runner.routed_input_transform is not None:
            return None
        reduces = any(
            getattr(part, "reduce_results", False) and getattr(part, "tp_size", 1) > 1
            for part in shared.modules()
        )
        padded = self.moe.hidden_dim != self.moe.hidden_dim_unpadded
        return None if reduces or padded else shared

    def _with_shared(self, x: Tensor, call: Call) -> Tensor:
        """Where vLLM does not give it a second stream, it adds the same time to both contenders."""
        overlaps = self._shared.maybe_forward_async(x)
        routed = call()
        if overlaps:
            self._shared.wait()
            self._shared._output[:] = None, None
        return routed

    @property
    def _vllm_tunes_itself(self) -> bool:
        """vLLM lets FlashInfer tune itself later on. In block FP8 it has nothing to tune."""
        assert self.beside is not None
        return (
            self.device.type == "cuda"
            and "FlashInfer" in type(self.beside.stock).__name__
            and self.layer.block_shape is None
            and self.vllm_config.kernel_config.enable_flashinfer_autotune
        )
