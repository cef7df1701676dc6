"""Our Triton kernels' workspace, beside what vLLM's own Triton experts ask its manager for."""

import pytest
import torch
from triton.runtime.jit import KernelInterface
from vllm.v1.worker import workspace

from evals.speed.offline import empty, layer_of
from evals.speed.shapes import SHAPES
from moe_kernels import tiles
from moe_kernels.gpu import layer as launchers
from tests.cuda_platform.deployment import Case, Deployment


@pytest.fixture
def vllms_bytes(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    layer = Deployment(Case("H200", "fp8_block", "tensor")).load().layer
    kernel, meta = layer.quant_method.moe_kernel, torch.device("meta")
    assert type(kernel.fused_experts).__name__ == "TritonExperts"

    def measure(shape, tokens):
        manager = workspace.WorkspaceManager(meta)
        monkeypatch.setattr(workspace, "_manager", manager)
        sizes = tokens, tokens, 2 * shape.intermediate, shape.hidden, shape.top_k
        counts = shape.num_experts, shape.num_held
        kernel.impl._allocate_buffers(torch.bfloat16, meta, *sizes, *counts, None, layer.activation)
        return manager._current_workspaces[0].nbytes

    return measure


@pytest.mark.parametrize("tokens", [64, 65536])
def test_no_more_workspace_than_vllm(tokens, vllms_bytes, monkeypatch):
    """All that we allocate counts, the output too, as if none of it were freed in between."""
    made, new_empty = [], torch.Tensor.new_empty
    monkeypatch.setattr(tiles, "machine_of", lambda device: tiles.H100)
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: made.append(new_empty(*a, **k)) or made[-1]
    )
    for shape in SHAPES.values():
        routing, experts = layer_of(shape)
        x = empty(tokens, shape.hidden, dtype=torch.bfloat16)
        made.clear()
        launchers.fused_moe(x, empty(tokens, shape.num_experts), routing, experts)
        assert x.nbytes < sum(tensor.nbytes for tensor in made) <= vllms_bytes(shape, tokens)
