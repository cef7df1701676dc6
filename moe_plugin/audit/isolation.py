"""Running one MoE block alone: without the other ranks, and without leaving a trace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_dp_group, get_ep_group, get_pcp_group, get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    make_moe_prepare_and_finalize_no_dp_ep,
)
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from moe_plugin.audit.site import Site, Unmeasurable


@contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Set instance attributes for a while. Goes past `nn.Module`, which would register them."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


@contextmanager
def isolated(
    site: Site, device: torch.device, padding: Tensor | None, tokens: int
) -> Iterator[None]:
    """A forward context in which the block computes this rank's share, and records nothing.

    A share carries the same factor as the whole. And as no rank waits for another, ranks may load,
    reload or fail on their own.
    """
    context = create_forward_context(None, site.vllm_config, is_padding=padding)
    context.all_moe_layers = None  # find the layer by name, not by its turn in a forward pass
    router, accelerators = site.runner.router, [] if device.type == "cpu" else [device]
    managers: list[Any] = [
        torch.inference_mode(),
        torch.random.fork_rng(accelerators, device_type=device.type),
        set_default_torch_dtype(torch.float32),
        set_current_vllm_config(site.vllm_config),
        override_forward_context(context),
        patched(router, capture_fn=None, _routing_replay_out=None),
        patched(site.layer, routing_sink=None),
        *_own_shared_output(site),
        *_without_load_balancing(site),
        *_without_other_ranks(site, tokens),
        *_own_workspace(device),
    ]
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield


def local_experts(site: Site) -> Tensor:
    """The logical experts that reach this rank while it is `isolated`."""
    count, expert_map = site.runner.moe_config.num_logical_experts, site.layer._expert_map
    if expert_map is None:
        return torch.arange(count)
    physical = (torch.arange(count) + _first_replica(site)) % site.runner.moe_config.num_experts
    return torch.where(expert_map.cpu()[physical] >= 0)[0]


def _first_replica(site: Site) -> int:
    moe = site.runner.moe_config
    return 0 if site.runner.router.eplb_state is None else moe.ep_rank * moe.num_local_experts


def _own_shared_output(site: Site) -> Iterator[Any]:
    """A probe that fails half way would leave its result there, and the next forward asserts."""
    if (shared := site.runner.shared_experts) is not None:
        yield patched(shared, _output=[None] * len(shared._output))


def _without_load_balancing(site: Site) -> Iterator[Any]:
    """EPLB has no tables yet, or would count the probes. A rank may hold only replicas."""
    if site.runner.router.eplb_state is not None:
        first, count = _first_replica(site), site.runner.moe_config.num_experts
        yield patched(
            site.runner.router,
            _validate_eplb_state=lambda: None,
            _apply_eplb_mapping=lambda ids: (ids + first) % count,
        )


def _without_other_ranks(site: Site, tokens: int) -> Iterator[Any]:
    moe = site.runner.moe_config
    parallel, kernel = moe.moe_parallel_config, site.method.moe_kernel
    if parallel.use_passthrough_all2all or parallel.use_moonep_kernels:
        raise Unmeasurable("its kernel exchanges tokens between ranks itself")
    tensor_group = get_tp_group()
    for group in (tensor_group, get_dp_group(), get_ep_group(), get_pcp_group()):
        if group.world_size > 1:
            size = group.world_size if group is tensor_group else 1
            yield patched(group, device_communicator=_Alone(group.rank_in_group % size, size))
    if kernel is not None and (moe.dp_size > 1 or parallel.use_all2all_kernels):
        if kernel.prepare_finalize.activation_format.is_batched:
            local = BatchedPrepareAndFinalize(tokens, moe.num_local_experts, 1, moe.ep_rank)
        else:
            local = make_moe_prepare_and_finalize_no_dp_ep(kernel.is_monolithic)
        yield patched(kernel.impl, prepare_finalize=local)


def _own_workspace(device: torch.device) -> Iterator[Any]:
    """Until vLLM has sized and locked its workspace, whatever we grew it by would stay."""
    if workspace._manager is None or not workspace._manager.is_locked():
        lanes = workspace._workspace_lane.get() + 1  # a draft model loads in a later one
        yield patched(workspace, _manager=workspace.WorkspaceManager(device, num_lanes=lanes))


class _Alone:
    """A device communicator in a world where the other ranks add zeros and send no tokens."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def all_gather(self, tensor: Tensor, dim: int = -1) -> Tensor:
        parts = [tensor if r == self.rank else torch.zeros_like(tensor) for r in range(self.size)]
        return torch.cat(parts, dim)

    def reduce_scatter(self, tensor: Tensor, dim: int = -1) -> Tensor:
        return tensor.chunk(self.size, dim)[self.rank].clone()

    def dispatch_router_logits(self, x: Tensor, logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return x, logits

    def combine(self, tensor: Tensor, *_: Any) -> Tensor:
        return tensor
