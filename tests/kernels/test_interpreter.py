"""The mended interpreter rounds as torch does. With a GPU, these check that the GPU does too."""

import pytest
import torch
import triton
import triton.language as tl

from moe_kernels import fp8, shapes
from moe_kernels.interpreter import mend
from tests.kernels.support import DEVICE, only_triton

SIZE = tl.constexpr(4096)

pytestmark = only_triton


@triton.jit
def convert(source, target):
    at = tl.arange(0, SIZE)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@triton.jit
def multiply(left, right, elementwise, product):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b = tl.load(left + at), tl.load(right + at)
    tl.store(elementwise + at, a * b)
    tl.store(product + at, tl.dot(a, b))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, fp8.E4M3),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16),
        (fp8.E4M3, torch.float32),
    ],
    ids=str,
)
def test_casts(source, target):
    mend()
    mend()
    inputs = shapes.Inputs(DEVICE)
    values = inputs.normal(SIZE.value) * inputs.normal(SIZE.value).mul(4).exp()
    values[:4] = torch.tensor([0, 17, 19, 1 + 2**-8])  # zero, and ties
    values = (values.clamp(-448, 448) if source == fp8.E4M3 else values).to(source)
    got = torch.empty_like(values, dtype=target)
    convert[(1,)](values, got)
    expected = (values.clamp(-448, 448) if target == fp8.E4M3 else values).to(target)
    assert torch.equal(got.float(), expected.float())


def test_bf16_arithmetic():
    mend()
    a, b = shapes.Inputs(DEVICE).normal(2, 64, 64, dtype=torch.bfloat16)
    elementwise, product = torch.empty_like(a), torch.empty_like(a, dtype=torch.float32)
    multiply[(1,)](a, b, elementwise, product)
    assert torch.equal(elementwise, a * b)
    torch.testing.assert_close(product.double(), a.double() @ b.double(), rtol=0, atol=1e-4)
