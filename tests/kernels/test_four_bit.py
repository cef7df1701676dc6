"""The 4-bit formats: their quantizers, their bytes, and other tools' layouts of them."""

from dataclasses import replace

import pytest
import torch

from moe_kernels import check_scales, formats, shapes
from moe_kernels.formats import FORMATS, PACKED, Weights, four_bit, int4
from tests.kernels.support import make_case

pytestmark = pytest.mark.backends("native")
# The error that each has on normal weights, as a share of their size.
ERRORS = {"int4": 0.12, "mxfp4": 0.125, "nvfp4": 0.1}


def normal(*size):
    return shapes.Inputs("cpu").normal(*size)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_comes_back_near_what_it_was_given(name):
    format, matrices = (
        FORMATS[name],
        normal(3, 65, 256) * torch.tensor([1e-3, 1, 50])[:, None, None],
    )
    weights = format.quantize(matrices)
    format.validate("w2", weights)
    assert weights.values.nbytes * 8 == matrices.numel() * format.bits
    errors = (format.dequantize(weights) - matrices).norm(dim=(1, 2)) / matrices.norm(dim=(1, 2))
    assert errors.max() < ERRORS.get(name.split("_")[0], 0.03)
    assert not format.dequantize(format.quantize(0 * matrices)).any()


def test_e2m1_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.01, 100, -0.75, -7])
    nearest = [four_bit.E2M1[code] for code in four_bit.to_e2m1(values)]
    assert nearest == [0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6, -1, -6]


def test_mxfp4_is_read_as_transformers_reads_it():
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    weights = FORMATS["mxfp4"].sample((2, 6, 96), torch.Generator().manual_seed(0))
    theirs = mxfp4.convert_moe_packed_tensors(weights.values.view(2, 6, 3, 16), weights.scale)
    assert torch.equal(FORMATS["mxfp4"].dequantize(weights), theirs.mT.float())


def test_nvfp4_is_read_as_compressed_tensors_reads_it():
    helpers = pytest.importorskip("compressed_tensors.compressors")
    weights = FORMATS["nvfp4"].sample((1, 6, 96), torch.Generator().manual_seed(0))
    weights = weights._replace(global_scale=torch.tensor([[2.0, 0.25]]), halves=True)
    levels = helpers.unpack_fp4_from_uint8(weights.values[0], 6, 96, torch.float32)
    expected = levels * weights.scale[0].float().repeat_interleave(16, 1)
    expected *= torch.tensor([2.0] * 3 + [0.25] * 3)[:, None]
    assert torch.equal(FORMATS["nvfp4"].dequantize(weights)[0], expected)


@pytest.mark.parametrize("tool", ["compressed-tensors", "gptq", "awq"])
def test_int4_is_read_as_other_tools_pack_it(tool):
    helpers = pytest.importorskip("compressed_tensors.compressors")
    vllm = pytest.importorskip("vllm.model_executor.layers.quantization.utils.quant_utils")
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (16, 64), generator=generator)
    zeros, scale = torch.randint(1, 16, (16, 2), generator=generator), normal(16, 2).half()
    if tool == "compressed-tensors":
        values, points = (
            helpers.pack_to_int32((part - 8).to(torch.int8), 4, packed_dim=dim)
            for part, dim in ((codes, 1), (zeros, 0))
        )
        weights = int4.from_compressed_tensors(values[None], scale[None], points[None])
    elif tool == "gptq":
        stored = (
            vllm.gptq_pack(codes.T, 4, 64, 16),
            scale.T,
            vllm.pack_cols(zeros.T - 1, 4, 2, 16),
        )
        weights = int4.from_gptq(*(part[None] for part in stored))
    else:
        stored = (vllm.awq_pack(codes.T, 4, 64, 16), scale.T, vllm.awq_pack(zeros.T, 4, 2, 16))
        weights = int4.from_awq(*(part[None] for part in stored))
    expected = (codes.view(16, 2, 32) - zeros[..., None]) * scale[..., None].float()
    assert torch.equal(FORMATS["int4_g32_zp"].dequantize(weights)[0], expected.flatten(1))


@pytest.mark.parametrize("name", PACKED)
def test_a_scale_that_is_not_finite_is_refused_by_name(name):
    experts = make_case(1, name).experts
    check_scales(experts)
    experts.w2_scale.view(torch.uint8)[-1, -1, -experts.w2_scale.itemsize :] = 255
    with pytest.raises(ValueError, match=r"^w2_scale has 1 values that are not finite"):
        check_scales(experts)


def test_bad_matrices_are_refused():
    with pytest.raises(ValueError, match=r"^matrices has rows of 96 weights; int4_g64 needs"):
        FORMATS["int4_g64"].quantize(normal(1, 2, 96))
    with pytest.raises(ValueError, match=r"^matrices has 64 values that are not finite"):
        FORMATS["mxfp4"].quantize(normal(1, 2, 32) / 0)
    with pytest.raises(ValueError, match=r"^weights_scale is None"):
        FORMATS["mxfp4"].dequantize(Weights(torch.zeros(1, 2, 16, dtype=torch.uint8)))
    with pytest.raises(ValueError, match=r"^weight_format is 'int3'"):
        formats.named("int3")
    with pytest.raises(ValueError, match=r"^weight_format is None"):
        check_scales(replace(make_case(1, "mxfp4").experts, weight_format=None))
