"""What the launchers would run on a GPU, compiled here and read from its machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from evals.speed.machine_code import REGISTERS
from evals.speed.offline import MACHINES
from evals.speed.shapes import SHAPES
from moe_kernels import formats, tiles
from tests.kernels.support import only_triton

pytestmark = only_triton

PRODUCTS = {"decode_gate_up_kernel", "decode_down_kernel", "gate_up_kernel", "down_kernel"}
GLUON = {"stream_gate_up_kernel", "stream_down_kernel", "grouped_mlp_kernel"}
OTHERS = {
    "routing_kernel",
    "list_experts_kernel",
    "prepare_kernel",
    "sort_kernel",
    "combine_kernel",
}
READ_THE_LIST_EARLY = {"decode_down_kernel", "stream_down_kernel"}
# These shapes get every plan. The others differ from them mostly in their routers.
WHOLE = {"deepseek-v3-tp8": "paths", "deepseek-v3-ep8": "", "qwen3-30b-a3b": "all"}
LABELS = ("fp8_block64", "fp8_block32", "fp8_channel", "fp8_tensor+static", "bf16", "fp16", "fp32")
# Each list is compiled in one process, since starting one takes as long as a shape does.
TARGETS = {
    **{name: [f"{name}:fp8_block:{scope}"] for name, scope in WHOLE.items()},
    "other shapes": [f"{name}:fp8_block:ends" for name in SHAPES if name not in WHOLE],
    "other formats": [f"qwen3-30b-a3b:{label}:ends" for label in LABELS],
    "four bits": [
        "llama-4-tp8:int4_g128:ends",
        "qwen3-30b-a3b:int4_g32_zp:ends",
        "qwen3-30b-a3b:nvfp4+ungated+relu2:ends",
        "gpt-oss-20b:mxfp4+clamp:ends",
    ],
}


def compile_all(targets, products):
    """Also checks what holds for every kernel on every GPU."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("offline.py"), *targets]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    for target in targets:
        assert {k["name"] for k in kernels if k["target"] == target} >= products | OTHERS
    machine = MACHINES[int(targets[0].partition(":sm_")[2] or 90)]
    for kernel in kernels:
        assert not kernel["late"], f"the warm-up misses {kernel}"
        assert not kernel["float_atomics"], kernel
        assert kernel["shared"] <= machine.shared_memory, kernel
        assert kernel["warps"] * 32 * kernel["registers"] <= REGISTERS, kernel
        if machine.dependent_launch:
            early = ["tt.load"] if kernel["name"] in READ_THE_LIST_EARLY else []
            assert kernel["before_the_wait"] == early, f"does not wait for the last: {kernel}"
    return kernels


@pytest.mark.parametrize("targets", TARGETS.values(), ids=TARGETS)
def test_kernels_compile_well_for_hopper(targets):
    products = PRODUCTS | ({"fused_mlp_kernel"} if targets[0].endswith(":paths") else set())
    for kernel in compile_all(targets, products):
        assert kernel["stack"] == 0, f"spills: {kernel}"
        if kernel["name"] == "routing_kernel":
            assert kernel["shared"] == 0, f"a token is spread over warps: {kernel}"
            assert not kernel["wide_accesses"], f"Triton trusted by_warp's first hint: {kernel}"
        if kernel["name"] in products:
            check_product(kernel, formats.named(kernel["target"].split(":")[1].partition("+")[0]))


def test_gluon_kernels_compile_well():
    for kernel in compile_all([f"{name}:fp8_block:gluon" for name in WHOLE], GLUON):
        if kernel["name"] == "grouped_mlp_kernel":
            assert kernel["matrix_waits"] * 4 == kernel["QGMMA"], f"ptxas serialized it: {kernel}"
        if kernel["name"] in GLUON:
            assert kernel["loop_spills"] == 0, kernel
            assert kernel["loop_products"] and kernel["wide_accesses"], kernel


@pytest.mark.parametrize(
    "target", ["bf16:ends:sm_80", *(f"fp8_block:ends:sm_{number}" for number in (89, 100, 120))]
)
def test_other_gpus_get_kernels_that_fit(target):
    for kernel in compile_all([f"qwen3-30b-a3b:{target}"], PRODUCTS):
        assert kernel["name"] not in PRODUCTS or kernel["loop_products"], kernel


def check_product(kernel, format):
    tile = tiles.Tile(**kernel["tile"])
    assert kernel["resident"] >= tile.occupancy, kernel
    assert kernel["weight_buffers"] >= min(tile.stages, 3), f"not pipelined: {kernel}"
    assert kernel["wide_copies" if kernel["name"].startswith("decode") else "UTMALDG"], kernel
    if format.name != "fp32":
        products = kernel.get("QGMMA" if format.quantizes_activations else "HGMMA")
        assert products, kernel
        # In blocks of 32 one instruction is a whole group. Packed tiles are rewritten in between.
        if format.name != "fp8_block32" and format.bits >= 8:
            assert kernel["matrix_waits"] < products, f"ptxas waits after each: {kernel}"
    assert "HMMA" not in kernel, kernel
