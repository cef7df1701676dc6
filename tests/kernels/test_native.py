"""What only the native CPU kernels have: threads, instruction sets, raw addresses and a cache."""

import ctypes
import mmap
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from llvmlite import binding, ir
from torch.fx.experimental.proxy_tensor import make_fx

from moe_kernels import (
    Experts,
    Layer,
    Routing,
    fp8,
    fused_experts,
    fused_moe,
    fused_moe_with_ids,
    shapes,
)
from moe_kernels.cpu import intrinsics, layer, linear, mlp, plan, threads, tile, vectors
from moe_kernels.formats import PACKED
from tests.kernels.support import make_case
from tests.kernels.test_features import FEATURES

pytestmark = [pytest.mark.backends("native"), pytest.mark.usefixtures("poisoned")]
AWKWARD = Layer(3, 2200, 648, Routing(2))  # past one panel and one item, with partial groups
FORMATS = ("fp8_block", "fp8_channel", "bf16", "fp16", "int4_g128_zp", "mxfp4", "nvfp4")


def moe(case, rows=slice(None)):
    return fused_moe(case.x[rows], case.logits[rows], case.routing, case.experts)


@pytest.mark.parametrize(
    ("weight_format", "shape"),
    [
        *((name, AWKWARD) for name in FORMATS if name not in PACKED),
        *((name, replace(AWKWARD, hidden=2304, intermediate=640)) for name in FORMATS),
        ("bf16", replace(AWKWARD, hidden=4096)),  # whose panels are taken two abreast
        ("mxfp4", replace(AWKWARD, hidden=2208, intermediate=672, **FEATURES["gpt-oss"])),
        ("fp8_block", replace(AWKWARD, hidden=2304, **FEATURES["no gate"])),
    ],
)
def test_bits_depend_neither_on_the_threads_nor_on_the_batch(weight_format, shape, monkeypatch):
    case = make_case(330, weight_format, shape)
    whole = moe(case)
    case.check(whole)
    for count, rows in ((1, 330), (2, 1), (3, 7), (7, 40)):
        monkeypatch.setattr(threads, "available", lambda count=count: count)
        assert torch.equal(moe(case, slice(rows)), whole[:rows])


def test_padded_rows_whose_last_panel_has_none_beside_it():
    case = make_case(60, "bf16", replace(AWKWARD, hidden=2600))
    whole, w13 = moe(case), case.experts.w13
    padded = torch.nn.functional.pad(w13, (0, 4096 - 2600), value=torch.nan)[..., :2600]
    assert torch.equal(moe(replace(case, experts=replace(case.experts, w13=padded))), whole)


def test_threads_follow_torch_and_the_affinity(monkeypatch):
    for wanted, cpus, expected in ((1, {0, 1}, 1), (8, {3, 5}, 2)):
        monkeypatch.setattr(torch, "get_num_threads", lambda wanted=wanted: wanted)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cpus=cpus: cpus)
        assert threads.available() == expected


def test_a_long_batch_runs_in_parts(monkeypatch):
    monkeypatch.setattr(layer, "MOST_TOKENS", 8)
    case = make_case(21)
    memory = torch.cat([case.x, case.x[:1]])  # the output is the input, one row on
    case.check(fused_experts(memory[:-1], case.weights, case.ids, case.experts, out=memory[1:]))


def test_every_e4m3_byte_is_decoded_exactly():
    stored = torch.arange(256, dtype=torch.uint8).view(fp8.E4M3)
    weight = torch.zeros(256, 256, dtype=torch.uint8).diagonal_scatter(stored.view(torch.uint8))
    for tokens in (1, 9):
        got = linear.linear(
            torch.ones(tokens, 256).bfloat16(), weight.view(fp8.E4M3), torch.ones(2, 2)
        )
        torch.testing.assert_close(got[-1].float(), stored.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [1, 5, 200])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_dense_layer(tokens, quantized):
    inputs = shapes.Inputs("cpu")
    x, weight, scale = (
        inputs.normal(tokens, 300).bfloat16(),
        inputs.normal(700, 300).bfloat16(),
        None,
    )
    exact = weight.double()
    if quantized:
        weight, scale = fp8.quantize(weight * inputs.normal(700, 1).exp(), (128, 128))
        exact = fp8.dequantize(weight, scale, (128, 128)).double()
    assert linear.takes(x, weight, scale)
    expected = x.double() @ exact.T
    torch.testing.assert_close(
        linear.linear(x, weight, scale).double(), expected, rtol=2**-8, atol=1e-3
    )


def fenced(source):
    """A copy that ends where a page begins that may not be touched."""
    size = fp8.cdiv(source.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    return memory[size - source.nbytes : size].view(source.dtype).view(source.shape).copy_(source)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    ("weight_format", "hidden", "intermediate"),
    [
        *((name, 131, 5) for name in FORMATS if name not in PACKED),
        *((name, 128, 128) for name in FORMATS),
        *((name, 96, 32) for name in ("mxfp4", "nvfp4")),
    ],
)
def test_nothing_past_a_tensor_is_touched(weight_format, tokens, hidden, intermediate):
    case = make_case(
        tokens, weight_format, Layer(4, hidden, intermediate, Routing(4), expert_biases=True)
    )
    case.ids[:] = torch.tensor([2**31 - 1, 0, 1, 3])  # of which only 1 is held, as the last expert
    expert_map = torch.tensor([2**40, 3, -5, 4])
    fields = vars(replace(case.experts, expert_map=expert_map))
    case.experts = Experts(**{k: fenced(v) if torch.is_tensor(v) else v for k, v in fields.items()})
    case.x, case.weights, case.ids = map(fenced, (case.x, case.weights, case.ids))
    assert case.run(out=fenced(case.x)).any()


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("weight_format", ["int4_g32", "int4_g32_zp"])
def test_int4_under_every_type_of_scale(weight_format, scale_dtype):
    """A row has two spans, whose groups do not fill the vectors that prepare them."""
    case = make_case(20, weight_format, Layer(2, 1760, 96, Routing(2)))
    generator, changed = torch.Generator().manual_seed(0), {}
    for name in ("w13", "w2"):
        _, scale, zeros, *_ = case.experts.weights(name)
        finer = scale * (1 + torch.rand(scale.shape, generator=generator) / 128)
        changed[f"{name}_scale"] = fenced(finer.to(scale_dtype))
        if zeros is not None:
            changed[f"{name}_zero_point"] = fenced(zeros.random_(generator=generator))
    case.experts = replace(case.experts, **changed)
    case.check(whole := moe(case))
    assert torch.equal(moe(case, slice(1)), whole[:1])


@pytest.mark.parametrize(
    ("lanes", "weight_format", "dtype"),
    [(16, "fp8_block", None), (16, "int4_g32_zp", torch.float16), (4, "nvfp4", torch.bfloat16)],
)
def test_float32_vectors_of_other_cpus(lanes, weight_format, dtype, monkeypatch):
    """LLVM makes vectors of any width, and the look-ups in them, from what this CPU has."""
    own = mlp.kernel_of
    rows = 8 if weight_format in PACKED else 4  # as with 32 registers
    changes = {"lanes": lanes, "rows": rows, "dot": False, "byte_shuffle": None}
    monkeypatch.setattr(mlp, "kernel_of", lambda experts: replace(own(experts), **changes))
    monkeypatch.setattr(plan, "_REMEMBERED", {})
    case = make_case(20, weight_format, Layer(2, 640, 128, Routing(2), activation_dtype=dtype))
    case.check(whole := moe(case))
    assert torch.equal(moe(case, slice(1)), whole[:1])


def test_without_avx512():
    features = "+avx,+avx2,+fma,+f16c"
    if not binding.get_host_cpu_features().get("avx512bw"):
        pytest.skip("on this CPU every test runs without AVX-512")
    here = Path(__file__).parent
    names = "every_format or nan or finite or neither or byte or past or dense_layer or of_scale"
    names = f"native and ({names})"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        here / "test_experts.py",
        "-k",
        names,
    ]
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("weight_format", FORMATS[1:])
@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "+neon", r"fmla\tv"),
        ("x86_64-unknown-linux-gnu", "+avx2,+fma,+f16c", r"vfmadd\d+ps\t.*ymm"),
    ],
)
def test_the_product_is_vectorized_on_other_cpus(weight_format, triple, features, instruction):
    experts = make_case(1, weight_format).experts
    kernel, module = mlp.kernel_of(experts, features), ir.Module()
    parts = (intrinsics.Runs, tile.Tokens, tile.Grid)
    kind = ir.FunctionType(ir.VoidType(), [vectors.I64] * sum(len(p._fields) for p in parts))
    function = ir.Function(module, kind, "product")
    builder = ir.IRBuilder(function.append_basic_block())
    values = iter(function.args)
    arguments = [part(*(next(values) for _ in part._fields)) for part in parts]
    intrinsics.stream(3, vectors.Vectors(builder, kernel), *arguments)
    builder.ret_void()
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert len(re.findall(instruction, assembly)) >= 4 * (1 + 2 + 3)
    assert not re.search(r"\t(bl|callq)\t", assembly)  # no conversion is left to a library
    assert not re.search(r"\t(vpinsrb|ld1\t\{ v\d+\.b)", assembly)  # no table is read byte by byte


def test_the_cache_keeps_formats_apart_and_may_be_damaged(tmp_path):
    def run(*formats, may_compile=True):
        program = "" if may_compile else "import numba.core.compiler as c; c.compile_extra = None;"
        program += "from tests.kernels.support import make_case;"
        program += f"[make_case(40, name).run() for name in {formats}]"
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "-c", program], env=environment, **options)
        assert done.returncode == 0, done.stderr

    run("bf16")
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:100])
    run("bf16")
    run("fp16")
    run("bf16", "fp16", may_compile=False)


@torch.inference_mode()
def test_a_remembered_plan_reads_new_tensors_and_still_checks_them():
    for seed in range(2):
        case = make_case(3, seed=seed)
        got, ids = fused_moe_with_ids(case.x, case.logits, case.routing, case.experts)
        case.check(got)
        assert torch.equal(ids, case.ids)
        assert torch.equal(case.run(), got)
    with pytest.raises(ValueError, match=r"^top_k is 3\.0"):
        fused_moe(case.x, case.logits, replace(case.routing, top_k=3.0), case.experts)
    with pytest.raises(ValueError, match=r"^w2 is on meta"):
        moe(replace(case, experts=replace(case.experts, w2=case.experts.w2.to("meta"))))
    memory = torch.zeros(3 * 256 + 9)
    for start, outcome in (
        (3 * 256, nullcontext()),
        (0, pytest.raises(ValueError, match="overlaps")),
    ):
        case.weights = memory[start : start + 9].view(3, 3).copy_(case.weights)
        with outcome:
            case.run(out=memory[:-9].view(3, 256))


@torch.inference_mode()
def test_whatever_records_ops_sees_ours():
    case = make_case(1)
    with torch.profiler.profile() as profile:
        moe(case)
    assert "moe_plugin::fused_moe" in {event.name for event in profile.events()}
    assert "moe_plugin.fused_moe" in make_fx(lambda x: moe(replace(case, x=x)))(case.x).code
