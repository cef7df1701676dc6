"""The functions as torch custom ops."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import moe_kernels
from evals.speed.shapes import SHAPES
from moe_kernels import Layer, Routing, fp8, ops, reference
from tests.kernels.support import (
    DEVICE,
    both_paths,
    make_case,
    needs_gpu,
    only_triton,
    restride,
    tensor,
)

TINY = Layer(4, 128, 128, Routing(2, 2, 1, "sigmoid", True, 3), biased=True)


@pytest.mark.parametrize("name", ["grouped_topk", "fused_experts", "fused_moe", "batched_experts"])
def test_opcheck(name):
    # torch cannot compare FP8 tensors to see whether an op changed them.
    case = make_case(4, "bf16", TINY, swiglu_limit=7)
    routing, experts = ops.routing_arguments(case.routing), ops.experts_arguments(case.experts)
    padding, out = tensor([False, True, False, False]), torch.zeros_like(case.x)
    arguments = {
        "grouped_topk": (case.logits, padding, *routing),
        "fused_experts": (out, case.x, None, case.weights, case.ids, *experts),
        "fused_moe": (case.x, case.logits, padding, *routing, *experts),
        "batched_experts": (out[:, None], case.x[:, None], None, tensor([1, 0, 1, 1]), *experts),
    }[name]
    torch.library.opcheck(getattr(torch.ops.moe_plugin, name).default, arguments)


def test_one_graph_serves_every_token_count():
    case = make_case(19, shape=replace(TINY, num_experts=60))
    logits = case.x.new_zeros(19, 64, dtype=torch.float32)[:, :60].copy_(case.logits)
    values, scale = fp8.quantize(case.x, (1, 128))

    def layer(x, logits, values, scale):
        weights, ids = moe_kernels.grouped_topk(logits, case.routing)
        whole = moe_kernels.fused_moe(x, logits, case.routing, case.experts)
        return whole, moe_kernels.fused_experts(
            values, weights, ids, case.experts, x_scale=scale, out_dtype=x.dtype
        )

    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (19, 3):
            arguments = [t[:tokens] for t in (case.x, logits, values, scale)]
            for argument in arguments:
                torch._dynamo.mark_dynamic(argument, 0)
            part = replace(
                case, x=arguments[0], weights=case.weights[:tokens], ids=case.ids[:tokens]
            )
            for got in compiled(*arguments):
                part.check(got)


def test_batched_experts_compiles():
    case = make_case(8, shape=TINY)
    x, counts = case.x.view(4, 2, -1), tensor([2, 0, 1, 2])
    compiled = torch.compile(moe_kernels.batched_experts, fullgraph=True, backend="aot_eager")
    got = compiled(x, counts, case.experts)
    assert torch.equal(got, moe_kernels.batched_experts(x, counts, case.experts))
    assert not got[1].any()


@both_paths
@only_triton
def test_launchers_never_read_a_value(tokens, monkeypatch):
    """Meta tensors have none, so anything that would wait for the device raises."""
    from triton.runtime.jit import KernelInterface

    from moe_kernels.gpu import layer
    from tests.kernels.offline import call, layer_of

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None)
    for name in ("deepseek-v3-ep8", "qwen3-30b-a3b"):
        call(*layer_of(SHAPES[name]), tokens, everything=True)
    assert ops.backend_of(torch.empty(0, device=DEVICE)) is layer


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("tokens", [64, 65536])
@only_triton
def test_no_more_workspace_than_vllm(name, tokens, monkeypatch):
    from triton.runtime.jit import KernelInterface

    from moe_kernels.gpu import layer
    from tests.kernels.offline import empty, layer_of

    made, stock = [], torch.Tensor.new_empty
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: made.append(stock(*a, **k)) or made[-1]
    )
    routing, experts = layer_of(SHAPES[name])
    x = empty(tokens, experts.hidden, dtype=torch.bfloat16)
    layer.fused_moe(x, empty(tokens, experts.num_global), routing, experts)
    widths = max(experts.intermediate, experts.hidden) + max(
        2 * experts.intermediate, experts.hidden
    )
    assert sum(t.nbytes for t in made) <= tokens * routing.top_k * widths * x.itemsize


@needs_gpu
@both_paths
def test_cuda_graphs_replay_on_new_input(tokens):
    case = make_case(tokens)
    x, logits = case.x.flip(0), case.logits.flip(0)
    moe_kernels.fused_moe(x, logits, case.routing, case.experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moe_kernels.fused_moe(x, logits, case.routing, case.experts)
    graph.replay()
    x.copy_(case.x), logits.copy_(case.logits)
    graph.replay()
    case.check(out)


@needs_gpu
@both_paths
def test_concurrent_streams_share_nothing(tokens):
    cases = [make_case(tokens, seed=seed) for seed in range(4)]
    streams, results = [torch.cuda.Stream() for _ in cases], []
    torch.cuda.synchronize()
    for _ in range(25):
        for case, stream in zip(cases, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(
                    moe_kernels.fused_moe(case.x, case.logits, case.routing, case.experts)
                )
    torch.cuda.synchronize()
    for index, got in enumerate(results):
        cases[index % len(cases)].check(got)


def test_the_switch_is_read_on_every_call(launches, monkeypatch):
    logits, routing = restride(torch.randn(3, 8), "padded"), Routing(2)
    monkeypatch.delenv("MOE_KERNELS_INTERPRET")
    got = moe_kernels.grouped_topk(logits, routing)
    assert not launches
    torch.testing.assert_close(got, reference.grouped_topk(logits, routing))
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "yes")
    with pytest.raises(ValueError, match="MOE_KERNELS_INTERPRET is 'yes'"):
        moe_kernels.grouped_topk(logits, routing)


@only_triton
def test_interpreting_needs_the_interpreter_and_nothing_needs_vllm(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "1")
    program = (
        "import sys; sys.modules['vllm'] = None; import torch, moe_kernels as m;"
        "m.grouped_topk(torch.zeros(1, 2), m.Routing(1))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ValueError: MOE_KERNELS_INTERPRET is 1; it needs TRITON_INTERPRET=1" in result.stderr
