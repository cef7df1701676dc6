"""FP8 checkpoints as published, and uneven shards."""

import pytest
import torch
import transformers
from vllm.model_executor.layers.fused_moe import layer as factory

from moe_plugin.adapter.layers.splits import SplitError
from tests.support.checkpoints import edit_weights, make_checkpoint
from tests.support.quantized import quantize_checkpoint
from tests.support.toy import inputs, load_model, reports, run_block

FP8_ERROR = 0.08  # of a token's norm: two roundings to three bits of mantissa, and bfloat16


def checkpoint(tmp_path, scheme, **sizes):
    source = make_checkpoint(tmp_path / "source", "qwen3_moe", num_hidden_layers=1, **sizes)
    return quantize_checkpoint(source, tmp_path, scheme)


def assert_matches_transformers(output, rounded):
    model = transformers.AutoModelForCausalLM.from_pretrained(rounded, dtype=torch.bfloat16)
    with torch.no_grad():
        right = model.model.layers[0].mlp(inputs(len(output))[None])[0].float()
    assert ((output - right).norm(dim=1) / right.norm(dim=1)).max() < FP8_ERROR


def forward(site, tokens=12):
    return run_block(site.block, inputs(tokens), site.vllm_config).float()


@pytest.mark.parametrize(
    "scheme",
    [
        "fp8_block",
        "fp8_block_ue8m0",
        "fp8_block_ue8m0_bytes",
        "fp8_block_ue8m0_packed",
        "ct_fp8_block",
        "modelopt_fp8_block",
        "quark_fp8_block",
    ],
)
def test_block_scales_as_published(tmp_path, scheme):
    folder, rounded = checkpoint(tmp_path, scheme, moe_intermediate_size=256)
    (site,) = load_model(folder)
    (report,) = reports([site])
    assert (report["experts"], report["verdict"]) == ("moe-plugin", "ok")
    assert report["quantization"].startswith("fp8_block")
    assert_matches_transformers(forward(site), rounded)


@pytest.mark.parametrize("name", ["fp8_per_block", "fp8_per_tensor", "fp8_per_channel"])
def test_online_quantization(tmp_path, name):
    folder = make_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1)
    (site,) = load_model(folder, quantization="online", quantization_config={"moe": name})
    (report,) = reports([site])
    assert (report["experts"], report["verdict"]) == ("moe-plugin", "ok")
    assert report["quantization"].startswith(name.replace("_per", ""))
    plain = forward(load_model(folder)[0])
    assert ((forward(site) - plain).norm(dim=1) / plain.norm(dim=1)).max() < 1.5 * FP8_ERROR


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scale: scale[:1], r"has shape \[1, 1\].*needs \[2, 1\]"),
        (lambda scale: scale.T, r"has shape \[1, 2\].*needs \[2, 1\]"),
        (lambda scale: scale * torch.nan, "not finite"),
        (lambda scale: scale / 0, "not finite"),
    ],
)
def test_bad_scales_are_refused_by_name(tmp_path, damage, message):
    folder, _ = checkpoint(tmp_path, "fp8_block", moe_intermediate_size=256)
    bad = "experts.3.up_proj.weight_scale_inv"
    edit_weights(folder, lambda name, tensor: damage(tensor) if name.endswith(bad) else tensor)
    name = r"layers.0.mlp.experts.*weight_scale_inv \(expert 3, up projection\)"
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_model(folder)


def as_rank(monkeypatch, **place):
    """Build the MoE layer as one rank of several would, in a process that has no others."""
    alone = factory.FusedMoEParallelConfig.make_no_parallel()
    for name, value in place.items():
        setattr(alone, name, value)
    monkeypatch.setattr(factory, "make_parallel_config", lambda **_: alone)


@pytest.mark.parametrize("scheme", ["fp8_block", "ct_fp8_block", "quark_fp8_block"])
def test_shards_of_192_sum_to_the_whole(tmp_path, monkeypatch, scheme):
    folder, rounded = checkpoint(tmp_path, scheme, moe_intermediate_size=768)
    total = 0
    for rank in range(4):
        as_rank(monkeypatch, tp_size=4, tp_rank=rank)
        (site,) = load_model(folder)
        assert site.layer.beside.experts.block_shape == (64, 64)
        assert reports([site])[0]["verdict"] == "ok"
        total += forward(site)
    assert_matches_transformers(total, rounded)


@pytest.mark.parametrize("scheme", ["fp8_block", "ct_fp8_block"])
def test_experts_320_wide_load_wherever_the_refusal_says(tmp_path, monkeypatch, scheme):
    """Their last block of 128 is half used."""
    folder, rounded = checkpoint(tmp_path, scheme, moe_intermediate_size=320)
    as_rank(monkeypatch, tp_size=4)
    with pytest.raises(SplitError, match=r"work: 1, 2, 5, 10\. With --enable-expert-parallel"):
        load_model(folder)
    as_rank(monkeypatch, tp_size=10, tp_rank=9)
    assert forward(*load_model(folder)).any()
    for kind, ranks in [("tp", 1), ("tp", 2), ("ep", 2)]:
        total = 0
        for rank in range(ranks):
            as_rank(
                monkeypatch, use_ep=kind == "ep", **{f"{kind}_size": ranks, f"{kind}_rank": rank}
            )
            total += forward(*load_model(folder))
        assert_matches_transformers(total, rounded)


def test_16_experts_on_7_ranks_sum_to_the_whole(tmp_path, monkeypatch):
    folder, rounded = checkpoint(tmp_path, "fp8_block")
    total = 0
    for rank in range(7):
        as_rank(monkeypatch, use_ep=True, ep_size=7, ep_rank=rank)
        (site,) = load_model(folder)
        assert reports([site])[0]["verdict"] == "ok"
        total += forward(site)
    assert_matches_transformers(total, rounded)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"tp_size": 3}, r"256, over 3 ranks.*not a whole number.*work: 1, 2, 4, 8\."),
        ({"tp_size": 16}, r"shards of 16.*blocks of 32.*work: 1, 2, 4, 8\."),
        ({"use_ep": True, "ep_size": 17}, "16 experts cannot be split over 17"),
    ],
)
def test_impossible_splits_are_refused_before_the_weights(tmp_path, monkeypatch, place, message):
    folder, _ = checkpoint(tmp_path, "ct_fp8_block", moe_intermediate_size=256)
    (folder / "model.safetensors").unlink()
    as_rank(monkeypatch, **place)
    with pytest.raises(SplitError, match=message):
        load_model(folder)
