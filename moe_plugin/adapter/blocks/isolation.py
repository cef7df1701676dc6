"""Running one MoE block alone: without the other ranks, and without leaving a trace."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group, get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    make_moe_prepare_and_finalize_no_dp_ep,
)
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_plugin.adapter.blocks.local_batches import LocalBatches
from moe_plugin.adapter.layers.device import own_workspace
from moe_plugin.audit.site import Unmeasurable
from moe_plugin.patching import patched


class Alike:
    """A device communicator in a world where every rank has what this one has.

    A sum over the ranks is then a multiple of this rank's share, which shows how often it is taken.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.sums = rank, size, 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        self.sums += 1
        return tensor * self.size

    def all_gather(self, tensor: Tensor, dim: int = -1) -> Tensor:
        _only_tokens(tensor, dim)
        return torch.cat([tensor] * self.size)

    def reduce_scatter(self, tensor: Tensor, dim: int = -1) -> Tensor:
        _only_tokens(tensor, dim)
        return self.all_reduce(tensor.chunk(self.size)[self.rank])

    def dispatch_router_logits(self, x: Tensor, logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return x, logits

    def combine(self, tensor: Tensor, *_: Any) -> Tensor:
        return tensor


def _only_tokens(tensor: Tensor, dim: int) -> None:
    if dim % tensor.ndim:
        raise Unmeasurable("its ranks each hold a part of a token's features")


@contextmanager
def isolated(
    runner: Any, vllm_config: Any, device: torch.device, tokens: int, needs_experts: bool
) -> Iterator[Alike]:
    """A forward context in which the block computes this rank's share, and records nothing.

    As no rank waits for another, ranks may load, reload or fail on their own. Yields the stand-in
    for the tensor-parallel ranks.
    """
    # With and without a padding mask, which some layers choose their path by.
    padding = torch.zeros(tokens, dtype=torch.bool, device=device) if tokens % 2 else None
    context = create_forward_context(None, vllm_config, is_padding=padding)
    context.all_moe_layers = None  # find the layer by name, not by its turn in a forward pass
    accelerators = [] if device.type == "cpu" else [device]
    peers = Alike(get_tp_group().rank_in_group, get_tp_group().world_size)
    managers: Iterator[Any] = itertools.chain(
        (
            torch.inference_mode(),
            torch.random.fork_rng(accelerators, device_type=device.type),
            set_default_torch_dtype(torch.float32),
            set_current_vllm_config(vllm_config),
            override_forward_context(context),
            patched(
                runner.router, capture_fn=None, _routing_replay_out=None, _zero_expert_output=None
            ),
            patched(runner.routed_experts, routing_sink=None),
        ),
        _own_shared_output(runner),
        _without_load_balancing(runner),
        _without_other_ranks(runner, peers) if needs_experts else (),
        [own_workspace(device)],
    )
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield peers


def physical_experts(runner: Any) -> Tensor:
    """For each logical expert, the physical one that its tokens reach while `isolated`."""
    moe = runner.moe_config
    return (torch.arange(moe.num_logical_experts) + _first_replica(runner)) % moe.num_experts


def _first_replica(runner: Any) -> int:
    moe = runner.moe_config
    return 0 if runner.router.eplb_state is None else moe.ep_rank * moe.num_local_experts


def _own_shared_output(runner: Any) -> Iterator[Any]:
    """A probe that fails half way would leave its result there, and the next forward asserts."""
    if (shared := runner.shared_experts) is not None:
        yield patched(shared, _output=[None] * len(shared._output))


def _without_load_balancing(runner: Any) -> Iterator[Any]:
    """EPLB has no tables yet, or would count the probes. A rank may hold only replicas."""
    if runner.router.eplb_state is not None:
        first, count = _first_replica(runner), runner.moe_config.num_experts
        yield patched(
            runner.router,
            _validate_eplb_state=lambda: None,
            _apply_eplb_mapping=lambda ids: (ids + first) % count,
        )


def _without_other_ranks(runner: Any, peers: Alike) -> Iterator[Any]:
    moe = runner.moe_config
    parallel, kernel = moe.moe_parallel_config, runner.routed_experts.quant_method.moe_kernel
    if parallel.use_passthrough_all2all or parallel.use_moonep_kernels:
        raise Unmeasurable("its kernel exchanges tokens between ranks itself")
    tensor_group = get_tp_group()
    for group in (tensor_group, get_dp_group(), get_ep_group(), get_pcp_group()):
        if group.world_size > 1:
            yield patched(
                group, device_communicator=peers if group is tensor_group else Alike(0, 1)
            )
    if kernel is not None and (moe.dp_size > 1 or parallel.use_all2all_kernels):
        if kernel.prepare_finalize.activation_format.is_batched:
            local = LocalBatches(kernel.prepare_finalize, moe)
        else:
            local = make_moe_prepare_and_finalize_no_dp_ep(kernel.is_monolithic)
        yield patched(kernel.impl, prepare_finalize=local)
