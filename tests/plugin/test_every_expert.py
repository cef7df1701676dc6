"""A fault in one expert of one layer is found, although few experts are read whole."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import AutoWeightsLoader

from moe_plugin.adapter.blocks import tensors
from moe_plugin.adapter.blocks.trigger import Refusal
from moe_plugin.audit import checkpoint, slices, stored
from tests.support.checkpoints import edit_config, make_checkpoint
from tests.support.quantized import quantize_checkpoint
from tests.support.releases import skip_if_lacking
from tests.support.toy import load_model, reports

EVERY = "a slice of every expert "
VICTIM = 11
SIZES = {"hidden_size": 256, "moe_intermediate_size": 256}
# Each takes the name of a projection and a tensor of it, and gives those that are loaded instead.
FAULTS = {
    "gate_for_up": lambda part, tensor: ({"w1": "w3", "w3": "w1"}.get(part, part), tensor),
    "down_in_another_order": lambda part, t: (part, t.flip(0) if part == "w2" else t),
    "up_in_another_order": lambda part, t: (part, t.flip(0) if part == "w3" else t),
}


@pytest.fixture(autouse=True)
def no_allowance(monkeypatch):
    """As with a large checkpoint, but more so: only the first layer reads one expert whole."""
    for name in ("FIRST_BYTES", "FIRST_SHARE", "SHARE_OF_LAYER"):
        monkeypatch.setattr(checkpoint, name, 0)


def spoil(monkeypatch, fault):
    def loader(self, param, weight, name, part, expert, *rest, real=RoutedExperts.weight_loader):
        if ".layers.1." in self.layer_name and weight.ndim == 3 and part == "w3":  # as Llama 4's
            weight = torch.cat(
                [weight[:VICTIM], weight[VICTIM, None].flip(1), weight[VICTIM + 1 :]]
            )
        elif ".layers.1." in self.layer_name and weight.ndim == 2 and expert == VICTIM:
            part, bits = fault(part, weight.view(torch.uint8) if weight.itemsize == 1 else weight)
            weight = bits.view(weight.dtype)
        return real(self, param, weight, name, part, expert, *rest)

    monkeypatch.setattr(RoutedExperts, "weight_loader", loader)


def is_found(folder, monkeypatch, fault, **options):
    healthy = reports(load_model(folder, **options))[1]
    assert healthy["verdict"] == "ok"
    assert EVERY in healthy["compared_with"]
    assert not re.search(rf"\b{VICTIM}\b", healthy["compared_with"])
    spoil(monkeypatch, fault)
    with pytest.raises(Refusal, match=rf"layers\.1\..* expert {VICTIM} .* from the checkpoint"):
        load_model(folder, **options)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("options", [{}, {"quantization": "fp8_per_block"}], ids=["bf16", "online"])
def test_in_a_plain_checkpoint(tmp_path, monkeypatch, fault, options):
    folder = make_checkpoint(tmp_path, "qwen3_moe", **SIZES)
    is_found(folder, monkeypatch, FAULTS[fault], **options)


@pytest.mark.parametrize("scheme", ["fp8_block", "modelopt_fp8", "ct_w4a16", "ct_nvfp4", "awq"])
def test_in_a_quantized_checkpoint(tmp_path, monkeypatch, scheme):
    skip_if_lacking(scheme)
    source = make_checkpoint(tmp_path / "source", "qwen3_moe", **SIZES)
    folder = quantize_checkpoint(source, tmp_path, scheme)[0]
    is_found(folder, monkeypatch, FAULTS["gate_for_up"], dtype="bfloat16")


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_on_the_second_of_two_ranks(tmp_path, monkeypatch, expert_parallel):
    folder = make_checkpoint(tmp_path, "qwen3_moe", **SIZES)
    split = {"rank": 1, "tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    is_found(folder, monkeypatch, FAULTS["up_in_another_order"], **split)


def test_an_expert_that_is_a_tenth_too_large(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, "qwen3_moe", **SIZES)
    is_found(folder, monkeypatch, lambda part, t: (part, t * 1.1 if part == "w2" else t))


def test_in_float16(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, "qwen3_moe", **SIZES)
    is_found(folder, monkeypatch, FAULTS["gate_for_up"], dtype="float16")


def loading(monkeypatch, change):
    """The model gets `change(name, tensor)` for each tensor of the checkpoint."""

    def load(self, weights, *args, real=AutoWeightsLoader.load_weights, **kwargs):
        return real(self, ((name, change(name, t)) for name, t in weights), *args, **kwargs)

    monkeypatch.setattr(AutoWeightsLoader, "load_weights", load)


@pytest.mark.parametrize("ranks", [1, 2])
def test_in_the_shared_expert(tmp_path, monkeypatch, ranks):
    folder = make_checkpoint(tmp_path, "deepseek_v3", **SIZES)
    split = {"rank": ranks - 1, "tensor_parallel_size": ranks}
    healthy = reports(load_model(folder, **split))[1]["compared_with"]
    assert f"{EVERY}and the shared expert from the checkpoint" in healthy
    assert healthy.endswith("as loaded")
    victim = "model.layers.1.mlp.shared_experts.up_proj.weight"
    loading(monkeypatch, lambda name, tensor: tensor.flip(0) if name == victim else tensor)
    with pytest.raises(Refusal, match=r"layers\.1\..* off the shared expert .* the checkpoint"):
        load_model(folder, **split)


def test_in_a_bias(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, "gpt_oss", **SIZES)
    assert EVERY in reports(load_model(folder))[1]["compared_with"]
    victim, row = "model.layers.1.mlp.experts.down_proj_bias", torch.tensor(VICTIM)
    loading(monkeypatch, lambda name, t: t.index_fill(0, row, 0) if name == victim else t)
    with pytest.raises(Refusal, match=rf"layers\.1\..* expert {VICTIM} .* from the checkpoint"):
        load_model(folder)


def unevenly_split(tmp_path):
    """vLLM's gpt-oss gives the first of two ranks 96 of these 160 features."""
    skip_if_lacking("gpt_oss_mxfp4")
    source = make_checkpoint(tmp_path / "source", "gpt_oss", intermediate_size=160, **SIZES)
    return quantize_checkpoint(source, tmp_path, "gpt_oss_mxfp4")[0]


@pytest.mark.parametrize("rank", [0, 1])
def test_in_a_padded_shard(tmp_path, monkeypatch, rank):
    folder, split = unevenly_split(tmp_path), {"rank": rank, "tensor_parallel_size": 2}
    assert EVERY in reports(load_model(folder, dtype="bfloat16", **split))[1]["compared_with"]
    victim, row = "model.layers.1.mlp.experts.down_proj_blocks", torch.tensor(VICTIM)
    loading(monkeypatch, lambda name, t: t.index_fill(0, row, 0x21) if name == victim else t)
    with pytest.raises(Refusal, match=rf"layers\.1\..* expert {VICTIM} .* from the checkpoint"):
        load_model(folder, dtype="bfloat16", **split)


def test_experts_that_cannot_be_read_are_unverified(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "METHODS", ())
    monkeypatch.setattr(tensors, "loaded_expert", lambda *_: None)
    source = make_checkpoint(tmp_path / "source", "deepseek_v3")
    for report in reports(load_model(quantize_checkpoint(source, tmp_path, "ct_w4a16")[0])):
        assert report["verdict"] == "unverified"
        assert re.match("no expert was compared, .* a way that we do not read", report["detail"])


def one_by_one(folder, stacks, transposed):
    """Store the experts as linear layers, as quantizers do."""
    found = load_file(folder / "model.safetensors")
    for name in list(found):
        for ending, projections in zip(stacks, (("gate", "up"), ("down",)), strict=True):
            if name.endswith(ending):
                stack = found.pop(name)
                parts = (stack.mT if transposed else stack).chunk(len(projections), 1)
                found |= {
                    f"{name.removesuffix(ending)}experts.{i}.{which}_proj.weight": one.contiguous()
                    for which, part in zip(projections, parts, strict=True)
                    for i, one in enumerate(part.clone())
                }
    save_file(found, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("family", ["granitemoe", "llama4_text"])
def test_in_families_that_stack_their_experts(tmp_path, monkeypatch, family, stacked):
    folder = make_checkpoint(tmp_path, family, hidden_size=256)  # gate and up together are square
    if family == "llama4_text":
        edit_config(folder, attn_temperature_tuning=False)
    if not stacked and family == "granitemoe":
        one_by_one(folder, ("input_linear.weight", "output_linear.weight"), transposed=False)
    elif not stacked:
        one_by_one(folder, ("experts.gate_up_proj", "experts.down_proj"), transposed=True)
    is_found(folder, monkeypatch, FAULTS["gate_for_up"])


def test_slices_that_are_cut_wrongly_refuse_nothing_and_are_not_claimed(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "_cut", lambda *given, real=slices._cut: -real(*given))
    for report in reports(load_model(make_checkpoint(tmp_path, "qwen3_moe"))):
        assert report["verdict"] == "ok"
        assert "slice" not in report["compared_with"]
        assert len(re.findall(r"\d+", report["compared_with"].split("; ", 2)[2])) <= 3
