"""The quantizer, and the forms in which scales and activations reach the kernels."""

import math
from dataclasses import replace

import pytest
import torch

import moe_kernels
from moe_kernels import Experts, Layer, check_scales, fp8, fused_experts, reference, shapes
from moe_kernels.accuracy import compare, tolerance
from tests.kernels.support import DEVICE, both_paths, make_case, restride, tensor

pytestmark = pytest.mark.usefixtures("poisoned")
UE8M0_DTYPES = pytest.mark.parametrize("dtype", fp8.UE8M0_DTYPES, ids=str)


def test_ue8m0_bytes_are_unsigned():
    loose = tensor([127, 128, 130, 0], torch.uint8)
    for stored in (loose, loose.view(torch.float8_e8m0fnu), loose.view(torch.int32)):
        assert fp8.unpack_ue8m0(stored).tolist() == [1, 2, 8, 2.0**-127]
    assert fp8.pack_ue8m0(tensor([1.0, 2, 8, 4])).tolist() == [0x8182807F - 2**32]


@UE8M0_DTYPES
def test_ue8m0_round_trip(dtype):
    scale = torch.exp2(torch.arange(-15.0, 15, device=DEVICE)).view(6, 5).T
    assert torch.equal(fp8.unpack_ue8m0(restride(fp8.pack_ue8m0(scale, dtype), "padded"), 6), scale)


def test_rounding_scales_requantizes_the_values():
    values = (100 * shapes.Inputs(DEVICE).normal(128, 128)).clamp(-448, 448).to(fp8.E4M3)
    scale = tensor([[0.6]])
    with pytest.raises(ValueError, match="scale holds values that are not powers of two"):
        fp8.pack_ue8m0(scale)
    new_values, new_scale = fp8.quantize(values, (128, 128), scale=scale, ue8m0=True)
    assert new_scale.item() == 1
    product = fp8.dequantize(new_values, fp8.pack_ue8m0(new_scale), (128, 128))
    torch.testing.assert_close(product, values.float() * 0.6, rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16], ids=str)
def test_the_quantizer_takes_any_float_type(dtype):
    source = shapes.Inputs(DEVICE).normal(2, 70, 100).to(dtype)
    values, scale = fp8.quantize(source, (32, 64))
    same_values, same_scale = fp8.quantize(source.float(), (32, 64))
    assert torch.equal(values.float(), same_values.float())
    assert torch.equal(scale, same_scale)
    assert scale.shape == (2, 3, 2)
    assert scale[1, 2, 1].item() == pytest.approx(source.float()[1, 64:, 64:].abs().max() / 448)
    product = fp8.dequantize(values, scale, (32, 64))
    torch.testing.assert_close(product, source.float(), rtol=2**-4, atol=scale.max() * 2**-10)


def test_zeros_quantize_to_zeros():
    assert not fp8.dequantize(*fp8.quantize(tensor([[0.0] * 4]), (1, 4)), (1, 4)).any()


@pytest.mark.parametrize("with_nan", [False, True])
def test_every_e4m3_value_dequantizes_exactly(with_nan):
    codes = [code for code in range(256) if with_nan or code & 0x7F != 0x7F]
    values = tensor([codes], torch.uint8).view(fp8.E4M3)
    got = fp8.dequantize(values, tensor([[1.0]]), (1, 256))
    torch.testing.assert_close(got, values.float(), rtol=0, atol=0, equal_nan=True)


@both_paths
@UE8M0_DTYPES
def test_ue8m0_weight_scales(tokens, dtype):
    case = make_case(tokens, shape=Layer(2, 640, 128, moe_kernels.Routing(2)))
    case.x *= 2**-8
    scales = {}
    for name in ("w13_scale", "w2_scale"):  # bytes on both sides of 128
        scales[name] = fp8.ceil_to_power_of_two(getattr(case.experts, name) * 1024)
        assert scales[name].min() < 2 <= scales[name].max()
    case.experts = replace(case.experts, **scales)
    stored = replace(case.experts, **{n: fp8.pack_ue8m0(s, dtype) for n, s in scales.items()})
    check_scales(stored)
    for run in (fused_experts, reference.fused_experts):
        case.check(run(case.x, case.weights, case.ids, stored))


@both_paths
@pytest.mark.parametrize(
    ("weight_format", "form"),
    [
        ("fp8_block", "groups"),
        ("fp8_block", "packed"),
        ("fp8_block64", "groups"),
        ("fp8_channel", "tokens"),
        ("fp8_tensor", "one"),
        ("fp8_tensor", "static"),
    ],
)
def test_input_that_is_already_fp8(tokens, weight_format, form):
    case = make_case(tokens, weight_format, Layer(2, 640, 128, moe_kernels.Routing(2)))
    block = {"groups": (1, 128), "packed": (1, 128), "tokens": (1, 640)}.get(form, (tokens, 640))
    spread = shapes.Inputs(DEVICE).normal(tokens, 5).exp().repeat_interleave(128, 1)
    case.x, scale = fp8.quantize(case.x * spread * 100, block, ue8m0=form == "packed")
    stored = restride(fp8.pack_ue8m0(scale) if form == "packed" else scale, "transposed")
    if form == "static":
        case.experts, stored = replace(case.experts, a13_scale=scale), None
    arguments = (case.x, case.weights, case.ids, case.experts)
    case.check(fused_experts(*arguments, x_scale=stored, out_dtype=torch.bfloat16), scale)


@both_paths
@pytest.mark.parametrize("halves", [False, True], ids=["one grid", "a grid for each half"])
def test_blocks_that_do_not_divide_the_shard(tokens, halves):
    case = make_case(tokens, "fp32", Layer(4, 200, 192, moe_kernels.Routing(2)))
    exact, block = case.experts, (128, 128)
    exact.w13[:, 192:] *= 8
    w13, w13_scale = fp8.quantize(exact.w13.view(4, 1 + halves, -1, 200), block)
    w2, w2_scale = fp8.quantize(exact.w2, block)
    case.experts = Experts(w13.flatten(1, 2), w2, w13_scale.flatten(1, 2), w2_scale, block)
    torch.testing.assert_close(
        reference.matrix(case.experts, "w13", 1), exact.w13[1], rtol=2**-4, atol=1e-5
    )
    case.run()


@pytest.mark.parametrize(
    ("weight_format", "form"),
    [("bf16", None), ("fp8_block", None), ("fp8_block", "float"), ("fp8_block", "packed")],
)
@pytest.mark.parametrize("module", [moe_kernels, reference], ids=["triton", "reference"])
def test_the_batched_layout(module, weight_format, form, launches):
    capacity, counts = 40, [0, 40, 1, 33, 99, -1]
    case = make_case(6 * capacity, weight_format, Layer(6, 256, 128, moe_kernels.Routing(1)))
    used = (torch.arange(capacity, device=DEVICE) < tensor(counts)[:, None]).flatten()
    case.x[~used], scale, stored = math.nan, None, None
    if form:
        case.x, scale = fp8.quantize(case.x, (1, 128), ue8m0=True)
        stored = (
            fp8.pack_ue8m0(scale.nan_to_num(1, 1, 1).clamp(2**-20)) if form == "packed" else scale
        )
        stored = stored.view(6, capacity, -1).mT.contiguous().mT  # as DeepEP lays them out
    out = torch.full((6, capacity + 3, 256), 7.0, dtype=torch.bfloat16, device=DEVICE)
    x = case.x.view(6, capacity, 256)
    module.batched_experts(x, tensor(counts), case.experts, x_scale=stored, out=out[:, :capacity])

    got = out[:, :capacity].flatten(0, 1)
    assert (got[~used] == 7).all()
    assert (out[:, capacity:] == 7).all()
    ids = torch.arange(6, device=DEVICE).repeat_interleave(capacity).masked_fill(~used, -1)[:, None]
    arguments = (case.x, torch.ones_like(ids).float(), ids, case.experts)
    expected = reference.fused_experts(*arguments, x_scale=scale, out_dtype=torch.float32)
    allowed = tolerance(*arguments, torch.bfloat16, scale)
    compare("the output", got[used], expected[used], allowed[used])
    assert len(launches) <= 3


@pytest.mark.parametrize("name", ["w13_scale", "w2_scale", "a13_scale", "a2_scale"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_scales_that_are_not_finite_are_refused_by_name(name, value):
    experts = make_case(1, a13_scale=tensor([1.0]), a2_scale=tensor([1.0])).experts
    check_scales(experts)
    getattr(experts, name).view(-1)[-1] = value
    with pytest.raises(ValueError, match=f"^{name} has 1 values that are not finite"):
        check_scales(experts)


def test_the_ue8m0_nan_and_a_static_scale_of_zero_are_refused():
    experts = make_case(1).experts
    not_a_number = torch.full_like(experts.w2_scale, 255, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"^w2_scale has 16 values that are not finite"):
        check_scales(replace(experts, w2_scale=not_a_number))
    with pytest.raises(ValueError, match=r"^a2_scale is 0\.0; it needs to be positive"):
        check_scales(replace(experts, a2_scale=tensor(0.0)))
