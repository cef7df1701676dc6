"""Compile the kernels for sm_90 with no GPU, exactly as their launchers would, and describe them.

It needs a process without TRITON_INTERPRET. As a program it prints one JSON line per kernel:

    python tests/kernels/offline.py deepseek-v3-tp8:fp8_block qwen3-30b-a3b:bf16:all

`SHAPE:FORMAT` covers `fused_moe` and `grouped_topk` at every token count. `:all` adds the other ops
and forms of input, and `:ends` keeps only one token, the smallest batch and the largest.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_kernels import Experts, Routing, fp8, shapes, tiles
from moe_kernels.gpu import layer

MAX_TOKENS = 65536
OPCODES = ("QGMMA", "HGMMA", "HMMA", "UTMALDG", "ACQBULK", "PREEXIT", "REDUX", "BAR", "STL", "LDL")


class Hopper:
    """As much of a driver as compiling takes."""

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)


def compile_instead_of_running(found: Callable[[Any], None]) -> None:
    triton.runtime.driver.set_active(Hopper())
    tiles.machine_of = lambda device: tiles.H100
    # vLLM serves with such a hook, for which Triton must be able to serialize every constant.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        found(run(self, *args, warmup=True, **options))

    triton.JITFunction.run = compile_only


def empty(*size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="meta")


def layer_of(shape: shapes.Shape, weight_format: str, **options: Any) -> tuple[Routing, Experts]:
    count, hidden, inner = shape.num_local or shape.num_experts, shape.hidden, shape.intermediate
    dtype = shapes.FLOAT_FORMATS.get(weight_format, fp8.E4M3)
    block = shapes.BLOCK_SHAPES.get(weight_format)
    weights, scales = [], []
    for rows, columns in ((2 * inner, hidden), (hidden, inner)):
        weights.append(empty(count, rows, columns, dtype=dtype))
        grid = (rows // block[0], columns // block[1]) if block else (rows, 1)
        grid = () if weight_format == "fp8_tensor" else grid
        scales.append(empty(count, *grid) if dtype == fp8.E4M3 else None)
    if weight_format == "fp8_tensor":
        options |= {"a13_scale": empty(), "a2_scale": empty()}
    if shape.num_local:
        options["expert_map"] = empty(shape.num_experts, dtype=torch.int32)
    bias = empty(shape.num_experts) if shape.biased else None
    routing = Routing(**{**vars(shape.routing), "e_score_correction_bias": bias})
    return routing, Experts(*weights, *scales, block, **options)


def call(routing: Routing, experts: Experts, tokens: int, everything: bool) -> None:
    dtype = torch.bfloat16 if experts.quantized else experts.w13.dtype
    x = empty(tokens, experts.hidden, dtype=dtype)
    logits = empty(tokens, experts.num_global, dtype=torch.bfloat16)
    layer.fused_moe(x, logits, routing, experts)
    weights, ids = layer.grouped_topk(logits, routing)
    if not everything:
        return
    layer.fused_moe(x, logits, routing, experts, padding=empty(tokens, dtype=torch.bool))
    layer.fused_experts(x, weights, ids, experts, x_scale=None, out=x)
    if experts.quantized:
        words = fp8.cdiv(experts.hidden, 4 * experts.group)
        column_major = empty(words, tokens, dtype=torch.int32).T
        layer.fused_experts(x.to(fp8.E4M3), weights, ids, experts, x_scale=column_major, out=x)
    if experts.expert_map is None:
        x = empty(experts.num_local, 64, experts.hidden, dtype=dtype)
        counts = empty(experts.num_local, dtype=torch.int32)
        layer.batched_experts(x, counts, experts, x_scale=None, out=x)


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        command = [tool, "-res-usage", "-sass", cubin.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    opcodes = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*)", sass, re.M)
    families = [opcode.split(".")[0] for opcode in opcodes]
    accesses = [i for i, op in enumerate(families) if op in ("LDG", "STG", "LDGSTS", "ATOMG")]
    tile = next((c for c in kernel.src.constants.values() if isinstance(c, tiles.Tile)), None)
    return {
        "name": kernel.name,
        "tile": tile and vars(tile),
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "stack": int(re.search(r"STACK:(\d+)", sass)[1]),
        "shared": kernel.metadata.shared,
        "instructions": len(opcodes),
        "wide_copies": sum(op.startswith("LDGSTS") and ".128" in op for op in opcodes),
        "waits_first": kernel.metadata.launch_pdl and "ACQBULK" in families[: accesses[0]],
        "float_atomics": sum(
            bool(re.match(r"(ATOM|RED\.|REDG).*F(16|32|64)", op)) for op in opcodes
        ),
        "matrix_waits": opcodes.count("WARPGROUP.DEPBAR.LE"),
        "wide_accesses": sum(bool(re.match(r"(LDG|STG)\..*(64|128)", op)) for op in opcodes),
        "weight_buffers": _weight_buffers(kernel.asm["ttgir"]),
        **{opcode: families.count(opcode) for opcode in OPCODES if opcode in families},
    }


def _weight_buffers(ttgir: str) -> int:
    """How many copies of its largest operand a kernel's pipeline keeps in shared memory."""
    rings = re.findall(r"local_alloc\s*: \(\) -> !ttg.memdesc<(\d+)x(\d+)x(\d+)x", ttgir)
    return int(max(rings, key=lambda ring: int(ring[1]) * int(ring[2]), default=[0])[0])


def survey(target: str, kernels: dict[str, Any]) -> Iterator[dict[str, Any]]:
    name, weight_format, *scope = target.split(":")
    routing, experts = layer_of(shapes.SHAPES[name], weight_format)
    counts = tiles.token_counts(tiles.Problem.of(experts, routing.top_k), MAX_TOKENS, tiles.H100)
    later = (*range(1, 34), *shapes.TOKENS, MAX_TOKENS - 1)
    if scope == ["ends"]:
        counts, later = (1, 17, MAX_TOKENS), ()
    for late, token_counts in ((False, counts), (True, later)):
        for tokens in token_counts:
            known = set(kernels)
            call(routing, experts, tokens, scope == ["all"])
            for key in [key for key in kernels if key not in known]:
                yield {"target": target, "tokens": tokens, "late": late} | describe(kernels[key])


def main() -> None:
    kernels: dict[str, Any] = {}
    compile_instead_of_running(lambda kernel: kernels.setdefault(kernel.hash, kernel))
    for target in sys.argv[1:]:
        for facts in survey(target, kernels):
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
