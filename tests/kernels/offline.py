"""Compile the kernels with no GPU, and print one line of JSON about each.

    python tests/kernels/offline.py deepseek-v3-tp8:fp8_block qwen3-30b-a3b:bf16:all

`SHAPE:LABEL` covers `fused_moe` and `grouped_topk` at every token count, for sm_90. After it:

    :all     adds the other ops and forms of input
    :paths   adds the plans for large batches that only tuning chooses
    :ends    keeps only one token, the smallest batch and the largest
    :gluon   takes the Gluon kernels
    :sm_120  compiles for another GPU

Unset TRITON_INTERPRET first.
"""

import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).parents[2]))

from evals.speed.machine_code import instruction_counts, resources
from evals.speed.offline import compile_instead_of_running, empty, layer_of
from evals.speed.shapes import SHAPES, TOKENS
from moe_kernels import Experts, Layer, Routing, fp8, tiles
from moe_kernels.gpu import layer

MAX_TOKENS, PATHS_TOKENS = 65536, 16384
PRODUCTS = ("gate_up_kernel", "down_kernel", "mlp_kernel")
GPT_OSS = {"interleaved": True, "expert_biases": True, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
LAYERS = SHAPES | {
    "gpt-oss-20b": Layer(32, 2880, 2880, Routing(4), **GPT_OSS),
    "llama-4-tp8": Layer(16, 5120, 1024, Routing(1, scoring_func="sigmoid"), weights_on_input=True),
}


def call(routing: Routing, experts: Experts, tokens: int, everything: bool) -> None:
    dtype = Layer.of(experts, routing).input_dtype
    x = empty(tokens, experts.hidden, dtype=dtype)
    logits = empty(tokens, experts.num_global, dtype=torch.bfloat16)
    layer.fused_moe(x, logits, routing, experts)
    weights, ids = layer.grouped_topk(logits, routing)
    if not everything:
        return
    layer.fused_moe(x, logits, routing, experts, padding=empty(tokens, dtype=torch.bool))
    layer.fused_experts(x, weights, ids, experts, x_scale=None, out=x)
    if experts.fp8_activations:
        words = fp8.cdiv(experts.hidden, 4 * experts.group)
        column_major = empty(words, tokens, dtype=torch.int32).T
        layer.fused_experts(x.to(fp8.E4M3), weights, ids, experts, x_scale=column_major, out=x)
    if experts.expert_map is None:
        x = empty(experts.num_local, 64, experts.hidden, dtype=dtype)
        counts = empty(experts.num_local, dtype=torch.int32)
        layer.batched_experts(x, counts, experts, x_scale=None, out=x)


@functools.cache
def facts_of(kernel: Any) -> dict[str, Any]:
    """Instructions are counted only in the products and in the router."""
    counted = kernel.name == "routing_kernel" or kernel.name.endswith(PRODUCTS)
    return resources(kernel) | (instruction_counts(kernel) if counted else {})


def survey(target: str, kernels: dict[str, Any]) -> Iterator[dict[str, Any]]:
    name, weight_format, *scope = target.split(":")
    routing, experts = layer_of(LAYERS[name].labelled(weight_format))
    problem, machine = Layer.of(experts, routing), tiles.machine_of(experts.w2.device)
    if "gluon" in scope:
        experts = replace(experts, tuning=tiles.specialized_tuning(problem, machine))
    if "paths" in scope:  # each at a token count of its own
        plans = tiles.candidates(problem, PATHS_TOKENS, machine)[1:]
        plans = [p for p in plans if p.path != "batch" or p.gate_up.occupancy > 1]
        ranges = [(PATHS_TOKENS + i, PATHS_TOKENS + i, plan) for i, plan in enumerate(plans)]
        experts = replace(experts, tuning=tiles.dump_tuning(ranges))
    counts = tiles.token_counts(problem, MAX_TOKENS, machine, experts.tuning)
    later = (*range(1, 34), *TOKENS, MAX_TOKENS - 1)
    if "ends" in scope:
        counts, later = (1, 17, MAX_TOKENS), ()
    for late, token_counts in ((False, counts), (True, later)):
        for tokens in token_counts:
            known = set(kernels)
            call(routing, experts, tokens, "all" in scope)
            for key in [key for key in kernels if key not in known]:
                yield {"target": target, "tokens": tokens, "late": late} | facts_of(kernels[key])


def main() -> None:
    kernels: dict[str, Any] = {}
    _, named, capability = " ".join(sys.argv[1:]).partition(":sm_")
    compile_instead_of_running(
        lambda kernel, grid: kernels.setdefault(kernel.hash, kernel),
        int(capability.split()[0]) if named else 90,
    )
    for target in sys.argv[1:]:
        kernels.clear()
        for facts in survey(target, kernels):
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
