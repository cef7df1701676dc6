"""What the launchers would run on an H100, compiled here and read from its machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moe_kernels import shapes, tiles
from tests.kernels.support import only_triton

PRODUCTS = {"decode_gate_up_kernel", "decode_down_kernel", "gate_up_kernel", "down_kernel"}
OTHERS = {"routing_kernel", "prepare_kernel", "sort_kernel", "combine_kernel"}
REGISTERS, RESERVED_SHARED = 65536, 1024  # per multiprocessor, and per program
TARGETS = [
    *(f"{name}:fp8_block" for name in shapes.SHAPES if name != "qwen3-30b-a3b"),
    "qwen3-30b-a3b:fp8_block:all",
    *(f"qwen3-30b-a3b:{name}:ends" for name in shapes.FORMATS if name != "fp8_block"),
]

pytestmark = only_triton


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile_well(target):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("offline.py"), target]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} >= PRODUCTS | OTHERS

    weight_format = target.split(":")[1]
    for kernel in kernels:
        assert not kernel["late"], f"the warm-up misses {kernel}"
        assert kernel["stack"] == 0, f"spills: {kernel}"
        assert kernel["waits_first"], f"touches memory before the last kernel ends: {kernel}"
        assert not kernel["float_atomics"], kernel
        if kernel["name"] == "routing_kernel":
            assert kernel["shared"] == 0, f"a token is spread over warps: {kernel}"
            assert not kernel["wide_accesses"], f"Triton trusted by_warp's first hint: {kernel}"
        if kernel["name"] in PRODUCTS:
            check_product(kernel, weight_format)


def check_product(kernel, weight_format):
    tile = tiles.Tile(**kernel["tile"])
    shared = tile.occupancy * (kernel["shared"] + RESERVED_SHARED)
    assert shared <= tiles.H100.shared_memory + RESERVED_SHARED, kernel
    assert tile.occupancy * tile.warps * 32 * kernel["registers"] <= REGISTERS, kernel
    assert kernel["weight_buffers"] >= 3, f"not pipelined: {kernel}"
    assert kernel["wide_copies" if kernel["name"].startswith("decode") else "UTMALDG"], kernel
    if weight_format != "fp32":
        products = kernel.get("QGMMA" if weight_format.startswith("fp8") else "HGMMA")
        assert products, kernel
        if weight_format != "fp8_block32":  # there one instruction is a whole group
            assert kernel["matrix_waits"] < products, f"ptxas waits after each: {kernel}"
    assert "HMMA" not in kernel, kernel
