"""Connecting a `Counter` to one worker's model.

The ids come from the callbacks that vLLM has for `--enable-return-routed-experts`. They are called
inside its opaque MoE op, with logical ids, whoever computes the routing.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    RoutedExpertsCaptureSource,
    RoutedExpertsSink,
)
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.ubatching import dbo_current_ubatch_token_offset

from moe_plugin.adapter.expert_load.counter import Counter
from moe_plugin.adapter.expert_load.rows import Share
from moe_plugin.log import logger
from moe_plugin.patching import wrap
from moe_plugin.quirks import BYPASSES_RUNNER

REPEATED = "it runs more than once for each token"


class Counting:
    """Follows a worker from loading its model, through the warm-up, to each step."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._layers: list[MoERunner] = []
        self._not_counted: dict[str, str] = {}  # the reason for each such layer
        self._connected = self._serving = False
        self._step_tokens = 0  # 0 outside a step of real requests
        self._recorded: set[tuple[int, int]] = set()  # the layer and row of each record in the step
        wrap(worker, "load_model", self._load_model)
        wrap(worker, "compile_or_warm_up_model", self._warm_up)

    def report(self) -> list[dict[str, Any]]:
        """This rank's part. `moe_plugin.load.merge` adds up the ranks."""
        # Every tensor-parallel rank has the same batch, so only the first reports its size.
        tokens = self._counter.tokens if get_tp_group().rank_in_group == 0 else 0
        counted = [
            {
                "layer": layer.layer_name,
                "tokens": tokens,
                "top_k": layer.moe_config.experts_per_token,
                "tokens_per_expert": counts[: layer.moe_config.num_logical_experts],
            }
            for layer, counts in zip(self._layers, self._counter.read(), strict=True)
        ]
        others = [{"layer": name, "not_counted": why} for name, why in self._not_counted.items()]
        return counted + others

    def _load_model(self, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The buffer is made now, before vLLM gives the remaining memory to the KV cache."""
        load_model(*args, **kwargs)
        worker = self._worker
        for name, layer in _moe_layers(worker.get_model()).items():
            if reason := why_not_counted(layer, worker.model_config.hf_text_config):
                self._leave_out(name, reason)
            else:
                self._layers.append(layer)
        if (draft := worker.get_draft_model()) is not None:
            for name in _moe_layers(draft):
                self._leave_out(name, "it belongs to the draft model")
        self._counter = Counter(
            layers=len(self._layers),
            experts=max((one.moe_config.num_logical_experts for one in self._layers), default=0),
            top_k=max((one.moe_config.experts_per_token for one in self._layers), default=0),
            max_tokens=worker.model_runner.max_num_tokens,
            device=worker.device,
        )

    def _warm_up(self, warm_up: Callable[[], Any]) -> Any:
        """vLLM has set its own callbacks by now, and is about to capture the CUDA graphs."""
        if not self._connected:
            self._connect()
        self._serving = False  # The warm-up sends made-up requests down the path of real ones.
        times = warm_up()
        self._serving = True
        return times

    def _connect(self) -> None:
        data_rank = self._worker.parallel_config.data_parallel_rank
        for index, layer in enumerate(self._layers):
            config = layer.moe_config
            share = Share(data_rank, get_tp_group().rank_in_group, config.sp_size)
            # Ranks with nothing to count listen too, because a listener can change which routing
            # kernel a model uses, and the ranks must agree on every token's experts.
            listen(layer, functools.partial(self._record, index, share, config.experts_per_token))
        wrap(self._worker.model_runner, "prepare_inputs", self._prepare_inputs)
        wrap(self._worker.model_runner, "execute_model", self._execute_model)
        self._connected = True

    def _prepare_inputs(self, prepare_inputs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """vLLM calls this only for scheduled requests, and never for a dummy batch."""
        batch = prepare_inputs(*args, **kwargs)
        if self._serving:
            self._step_tokens = batch.num_tokens
            self._recorded.clear()
            self._counter.begin(batch.num_tokens)
        return batch

    def _execute_model(self, execute_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            output = execute_model(*args, **kwargs)
            if self._step_tokens:
                self._counter.add(self._step_tokens)
            return output
        finally:
            self._step_tokens = 0

    def _record(self, index: int, share: Share, top_k: int, ids: Tensor) -> None:
        routed, width = ids.shape
        if (found := share.rows(routed, get_forward_context())) is None:
            return
        rows, first_row = found
        first_row += dbo_current_ubatch_token_offset()
        if self._step_tokens:
            if (index, first_row) in self._recorded:
                self._leave_out(self._layers[index].layer_name, REPEATED)
            self._recorded.add((index, first_row))
        if rows.stop - rows.start != routed or width != top_k:
            ids = ids[rows, :top_k]  # Further columns are shared experts, fused into the routing.
        self._counter.record(index, first_row, ids)

    def _leave_out(self, name: str, reason: str) -> None:
        if reason not in self._not_counted.values():
            logger.warning("moe-plugin: the load of %s is not counted: %s", name, reason)
        self._not_counted[name] = reason


def why_not_counted(layer: nn.Module, model_config: Any) -> str | None:
    if not isinstance(layer, MoERunner):
        return "it goes around vLLM's MoE layer"
    if getattr(model_config, "num_layer_visits", None):
        return REPEATED
    if layer.moe_config.pcp_size > 1:
        return "prefill context parallelism reorders its tokens"
    if layer.is_monolithic:
        kernel = layer._quant_method.moe_kernel
        if kernel is None or not kernel.fused_experts.supports_routing_replay_capture():
            return "its kernel routes for itself, and does not say which experts it chose"
    elif isinstance(layer.router, ZeroExpertRouter):
        return "its router reports the experts that compute nothing as expert 0"
    elif not isinstance(layer.router, BaseRouter):
        return f"its router, {type(layer.router).__name__}, does not say which experts it chose"
    return None


def listen(layer: MoERunner, listener: Callable[[Tensor], None]) -> None:
    """Have `listener` called with each batch's ids, as well as whoever is called already."""
    source = layer.router
    if layer.is_monolithic:
        experts = layer.routed_experts
        source = experts.routing_sink = experts.routing_sink or RoutedExpertsSink(
            layer.moe_config, None
        )
    earlier = source.capture_fn

    def both(ids: Tensor) -> None:
        earlier(ids)
        listener(ids)

    source.capture_fn = listener if earlier is None else both


def _moe_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, MoERunner):
            layers[module.layer_name] = module
        elif type(module).__name__.endswith(BYPASSES_RUNNER) or isinstance(
            module, RoutedExpertsCaptureSource
        ):
            layers[name] = module
    return layers
