"""Rewriting a tiny checkpoint's routed experts as each quantizer would store them."""

import re
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import pack_fp4_to_uint8, pack_to_int32
from compressed_tensors.quantization import FP4_E2M1_DATA
from safetensors.torch import load_file, save_file

from moe_kernels import fp8
from tests.support.checkpoints import FAMILIES, PROMPT, edit_config, reference_logprobs

EXPERT = re.compile(r"\.experts\.(\d+\.\w+_proj\.weight|gate_up_proj|down_proj)$")
GROUP = 32
FAMILIES.setdefault("gpt_oss", {"num_local_experts": 16, "head_dim": 64, "sliding_window": 8})
INPUT_SCALE = torch.tensor(0.05)


def quantize_checkpoint(source: Path, folder: Path, scheme: str) -> tuple[Path, Path]:
    """The quantized checkpoint, and a float32 one that holds exactly its weights."""
    store, describe = SCHEMES[scheme]
    tensors = load_file(source / "model.safetensors")
    stored, rounded = {}, dict(tensors)
    for name, tensor in tensors.items():
        if EXPERT.search(name):
            parts, rounded[name] = store(tensor)
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            stored[name] = tensor
    others = [n.removesuffix(".weight") for n, t in stored.items() if t.ndim == 2]
    others = [name for name in others if ".experts." not in name]
    folders = folder / "quantized", folder / "rounded"
    for target, contents in zip(folders, (stored, rounded), strict=True):
        shutil.copytree(source, target)
        contents = {name: tensor.contiguous().clone() for name, tensor in contents.items()}
        save_file(contents, target / "model.safetensors", {"format": "pt"})
    edit_config(folders[0], quantization_config=describe(others))
    return folders


def assert_factor_once(served, rounded, tokens=PROMPT):
    """For the last tokens' logprobs. Rounding flips an expert here and there, hence the median."""
    oracles = (
        reference_logprobs(rounded, tokens, routed_scaling_factor=f) for f in (2.5, 1.0, 6.25)
    )
    right, dropped, doubled = ((served - each[-len(served) :]).abs().median() for each in oracles)
    assert right < min(dropped, doubled) / 5


def _fp8(block, scale_name, encode=lambda scale: scale, ue8m0=False, **extra):
    def store(weight):
        shape = [size or whole for size, whole in zip(block, weight.shape, strict=True)]
        values, scale = fp8.quantize(weight, shape, ue8m0=ue8m0)
        parts = {"weight": values, scale_name: encode(scale), **extra}
        return parts, fp8.dequantize(values, scale, shape)

    return store


def _integers(weight, largest, group):
    groups = weight.unflatten(1, (-1, group))
    scale = (groups.abs().amax(2, keepdim=True) / largest).bfloat16().float()
    values = (groups / scale).round().clamp(-largest, largest)
    return values.flatten(1).int(), scale[..., 0], (values * scale).flatten(1)


def _pack(nibbles, order=range(8)):
    """Eight of the last dimension's values to an int32; `order` lists them from the low end."""
    words = nibbles.unflatten(-1, (-1, 8))[..., list(order)].long()
    return (words << 4 * torch.arange(8)).sum(-1).int()


def _int8(weight):
    values, scale, rounded = _integers(weight, 127, weight.shape[1])
    return {"weight": values.to(torch.int8), "weight_scale": scale}, rounded


def _w4a16(weight):
    values, scale, rounded = _integers(weight, 7, GROUP)
    shape = torch.tensor(weight.shape)
    parts = {"weight_packed": _pack(values + 8), "weight_scale": scale, "weight_shape": shape}
    return parts, rounded


def _asymmetric(weight, group):
    """Codes from 0 to 15, their zero points and scales, and the weights that they stand for."""
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scale = ((high - low) / 15).bfloat16().float()
    zeros = (-low / scale).round().clamp(0, 15)
    codes = ((groups / scale).round() + zeros).clamp(0, 15)
    rounded = ((codes - zeros) * scale).flatten(1)
    return codes.flatten(1).int(), zeros[..., 0].int(), scale[..., 0], rounded


def _w4a16_asymmetric(weight):
    codes, zeros, scale, rounded = _asymmetric(weight, 2 * GROUP)
    parts = {
        "weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4),
        "weight_zero_point": pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0),
    }
    return parts | {"weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}, rounded


def _fp4(weight, scale):
    """Bytes of e2m1 under these scales of groups, and the weights that they stand for."""
    groups = weight.unflatten(-1, (scale.shape[-1], -1))
    values = FP4_E2M1_DATA.cast_to_fp4((groups / scale[..., None]).clamp(-6, 6))
    packed = pack_fp4_to_uint8(values.flatten(-2).flatten(0, -2)).view(*weight.shape[:-1], -1)
    return packed, (values * scale[..., None]).flatten(-2)


def _mxfp4(weight):
    exponents = weight.unflatten(-1, (-1, 32)).abs().amax(-1).log2().floor() - 2
    packed, rounded = _fp4(weight, exponents.exp2())
    return {"weight_packed": packed, "weight_scale": (exponents + 127).to(torch.uint8)}, rounded


def _nvfp4(weight):
    """Gate and up share their global scale, as the quantizers see to."""
    whole = torch.tensor(6 * weight.shape[1] ** -0.5 / (6 * 448))
    scale = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / whole).to(fp8.E4M3)
    packed, rounded = _fp4(weight, scale.float() * whole)
    parts = {"weight": packed, "weight_scale": scale, "weight_scale_2": whole}
    return parts | {"input_scale": INPUT_SCALE}, rounded


def _ct_nvfp4(weight):
    parts, rounded = _nvfp4(weight)
    stored = {"weight_packed": parts["weight"], "weight_scale": parts["weight_scale"]}
    return stored | {"weight_global_scale": 1 / parts["weight_scale_2"].view(1)}, rounded


def _gpt_oss(weight):
    """transformers keeps all of a layer's experts in one tensor, transposed."""
    parts, rounded = _mxfp4(weight.mT.contiguous())
    blocks = parts["weight_packed"].unflatten(-1, (-1, 16))
    return {"_blocks": blocks, "_scales": parts["weight_scale"]}, rounded.mT


def _gptq(weight):
    values, scale, rounded = _integers(weight, 7, GROUP)
    zeros = _pack(torch.full(scale.T.shape, 7))
    return {"qweight": _pack(values + 8).T, "qzeros": zeros, "scales": scale.T}, rounded


def _awq(weight):
    codes, zeros, scale, rounded = _asymmetric(weight, GROUP)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": _pack(codes.T, order), "qzeros": _pack(zeros.T, order), "scales": scale.T}
    return parts, rounded


def _deepseek(**fields):
    base = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return lambda others: base | {"ignored_layers": others} | fields


def _compressed(layout, kind, bits, weights, inputs=None):
    numbers = {"type": kind, "num_bits": bits, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"dynamic": False} | weights,
        "input_activations": inputs and numbers | {"dynamic": True} | inputs,
    }
    base = {"quant_method": "compressed-tensors", "format": layout}
    return lambda others: base | {"config_groups": {"experts": group}, "ignore": others}


def _modelopt_blocks(others):
    blocks = {name.partition(".mlp")[0] for name in others if ".mlp." in name}
    layers = {f"{block}.mlp.experts": {"quant_algo": "FP8_PB_WO"} for block in blocks}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _quark_blocks(others):
    e4m3 = {"dtype": "fp8_e4m3", "symmetric": True}
    scheme = {
        "weight": e4m3 | {"qscheme": "per_block", "block_size": BLOCK, "is_dynamic": False},
        "input_tensors": e4m3 | {"qscheme": "per_group", "group_size": 128, "is_dynamic": True},
    }
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": scheme,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": others,
    }


def _ue8m0(dtype):
    store = _fp8(BLOCK, "weight_scale_inv", lambda s: fp8.pack_ue8m0(s, dtype), ue8m0=True)
    return store, _deepseek(weight_block_size=BLOCK, scale_fmt="ue8m0")


BLOCK = [128, 128]
WHOLE = (None, None)
SCHEMES = {
    "fp8_block": (_fp8(BLOCK, "weight_scale_inv"), _deepseek(weight_block_size=BLOCK)),
    "fp8_block_ue8m0": _ue8m0(torch.float8_e8m0fnu),
    "fp8_block_ue8m0_bytes": _ue8m0(torch.uint8),
    "fp8_block_ue8m0_packed": _ue8m0(torch.int32),
    "fp8_tensor": (_fp8(WHOLE, "weight_scale", torch.squeeze), _deepseek()),
    "ct_fp8_block": (
        _fp8(BLOCK, "weight_scale"),
        _compressed(
            "float-quantized",
            "float",
            8,
            {"strategy": "block", "block_structure": BLOCK},
            {"strategy": "group", "group_size": 128},
        ),
    ),
    "ct_fp8_channel": (
        _fp8((1, None), "weight_scale"),
        _compressed("float-quantized", "float", 8, {"strategy": "channel"}, {"strategy": "token"}),
    ),
    "ct_int8": (
        _int8,
        _compressed("int-quantized", "int", 8, {"strategy": "channel"}, {"strategy": "token"}),
    ),
    "ct_w4a16": (
        _w4a16,
        _compressed("pack-quantized", "int", 4, {"strategy": "group", "group_size": GROUP}),
    ),
    "ct_w4a16_asymmetric": (
        _w4a16_asymmetric,
        _compressed(
            "pack-quantized",
            "int",
            4,
            {"strategy": "group", "group_size": 2 * GROUP, "symmetric": False},
        ),
    ),
    "ct_mxfp4": (
        _mxfp4,
        _compressed("mxfp4-pack-quantized", "float", 4, {"strategy": "group", "group_size": 32}),
    ),
    "ct_nvfp4": (
        _ct_nvfp4,
        _compressed(
            "nvfp4-pack-quantized", "float", 4, {"strategy": "tensor_group", "group_size": 16}
        ),
    ),
    "modelopt_nvfp4": (
        _nvfp4,
        lambda others: {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": others,
        },
    ),
    "gpt_oss_mxfp4": (
        _gpt_oss,
        lambda others: {"quant_method": "mxfp4", "modules_to_not_convert": others},
    ),
    "modelopt_fp8": (
        _fp8(WHOLE, "weight_scale", torch.squeeze, input_scale=INPUT_SCALE),
        lambda others: {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": others},
    ),
    "modelopt_fp8_block": (_fp8(BLOCK, "weight_scale_inv"), _modelopt_blocks),
    "quark_fp8_block": (_fp8(BLOCK, "weight_scale"), _quark_blocks),
    "gptq": (
        _gptq,
        lambda others: {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": GROUP,
            "desc_act": False,
            "sym": True,
        },
    ),
    "awq": (
        _awq,
        lambda others: {
            "quant_method": "awq",
            "bits": 4,
            "group_size": GROUP,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": others,
        },
    ),
}
