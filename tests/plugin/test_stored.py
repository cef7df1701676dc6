"""The audit reads packed integers as compressed-tensors and vLLM's own packers write them."""

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from vllm.model_executor.layers.quantization.utils import quant_utils

from moe_plugin.audit import slices, stored

ROWS, COLUMNS = 64, 256


def matrix(method, bits, group, zero_points=False, shuffled=False):
    """The name of its values, its tensors by the ends of their names, and what they stand for."""
    draw, middle = {"generator": torch.Generator().manual_seed(0)}, 2 ** (bits - 1)
    codes = torch.randint(2 * middle, (ROWS, COLUMNS), **draw)
    scale = torch.rand(ROWS, COLUMNS // group, **draw).half()
    zeros = torch.randint(2 * middle, scale.shape, **draw) if zero_points else scale * 0 + middle
    groups = (torch.randperm(COLUMNS, **draw) if shuffled else torch.arange(COLUMNS)) // group
    right = (codes - zeros.float()[:, groups]) * scale[:, groups]
    if method == "compressed-tensors":
        name, shape = "weight_packed", torch.tensor(codes.shape)
        parts = {name: pack_to_int32((codes - middle).char(), bits), "weight_shape": shape}
        parts |= {"weight_scale": scale} | ({"weight_g_idx": groups.int()} if shuffled else {})
        if zero_points:
            parts["weight_zero_point"] = pack_to_int32((zeros - middle).char(), bits, packed_dim=0)
        return name, parts, right
    pack = quant_utils.gptq_pack if method == "gptq" else quant_utils.awq_pack
    parts = {"qweight": pack(codes.T, bits, COLUMNS, ROWS), "scales": scale.T}
    if method == "gptq":
        parts["qzeros"] = quant_utils.pack_cols(zeros.T.int() - 1, bits, *zeros.T.shape)
        return "qweight", parts | {"g_idx": groups.int()}, right
    return "qweight", parts | {"qzeros": pack(zeros.T, bits, *zeros.T.shape)}, right


def decode(method, name, parts):
    return stored.decode(parts.pop(name), parts, {"quant_method": method, "desc_act": True})


IN_ORDER = [
    ("compressed-tensors", 4, 16, False),
    ("compressed-tensors", 4, 64, True),
    ("compressed-tensors", 8, COLUMNS, False),
    ("compressed-tensors", 8, 32, True),
    ("gptq", 4, 128, False),
    ("gptq", 8, 32, False),
    ("awq", 4, 64, True),
]


@pytest.mark.parametrize(
    "scheme", [*IN_ORDER, ("compressed-tensors", 4, 32, True, True), ("gptq", 4, 32, False, True)]
)
def test_a_whole_matrix(scheme):
    name, parts, right = matrix(*scheme)
    assert torch.equal(decode(scheme[0], name, parts), right)


@pytest.mark.parametrize("scheme", IN_ORDER)
@pytest.mark.parametrize(("projection", "hidden"), [("up_proj", COLUMNS), ("down_proj", ROWS)])
def test_a_slice(scheme, projection, hidden):
    name, parts, right = matrix(*scheme)
    cut = {
        e: slices._cut(f"experts.3.{projection}.{e}", t, hidden, False) for e, t in parts.items()
    }
    wanted = right.narrow(int(projection == "up_proj"), 0, slices.WIDTH)
    assert torch.equal(decode(scheme[0], name, cut), wanted)


def test_a_slice_that_lacks_its_groups_is_not_read():
    name, parts, _ = matrix("gptq", 4, 32, shuffled=True)
    cut = {e: slices._cut(f"experts.3.up_proj.{e}", t, COLUMNS, False) for e, t in parts.items()}
    with pytest.raises(stored.Unreadable):
        decode("gptq", name, cut)


def test_a_tensor_that_we_do_not_know_stops_the_reading():
    name, parts, _ = matrix("compressed-tensors", 4, 32)
    with pytest.raises(stored.Unreadable):
        decode("compressed-tensors", name, parts | {"weight_chan_scale": torch.ones(ROWS, 1)})
