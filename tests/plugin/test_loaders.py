"""Every way of loading a model ends in the audit, against the best reference that there is."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorizer import TensorSerializer
from vllm.model_executor.model_loader import get_model, get_model_loader, tensorizer

from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks.trigger import Refusal
from tests.support import own_code
from tests.support.checkpoints import edit_config, edit_weights, make_checkpoint
from tests.support.toy import load_model, reports, sites_of

ONE = {"num_hidden_layers": 1}


def load_tensorized(folder):
    stored = {"tensorizer_uri": str(folder / "model.tensors")}
    return reports(load_model(folder, load_format="tensorizer", model_loader_extra_config=stored))


def test_a_checkpoint_that_was_tensorized(tmp_path):
    tensors = load_file(make_checkpoint(tmp_path, "deepseek_v3", **ONE) / "model.safetensors")

    def save_and_load():
        serializer = TensorSerializer(tmp_path / "model.tensors")
        serializer.write_state_dict(tensors)
        serializer.close()
        return load_tensorized(tmp_path)

    (report,) = save_and_load()
    assert (report["verdict"], report["measured_factor"]) == ("ok", pytest.approx(2.5, rel=0.01))
    assert "DeepseekV3MoE and the loaded weights" in report["compared_with"]
    del tensors["model.layers.0.mlp.experts.13.up_proj.weight"]
    with pytest.raises(Refusal, match=r"gave nothing for \S+w13_weight for its local expert 13"):
        save_and_load()


def test_a_model_that_vllm_tensorized(tmp_path, monkeypatch):
    """vLLM skips the step that ends a load, and so has no kernel with which to run its experts."""
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(tensorizer, "serialize_extra_artifacts", lambda *_, **__: 0)  # from the hub
    (site,) = load_model(make_checkpoint(tmp_path, "deepseek_v3", **ONE))

    def save_and_load():
        stored = tensorizer.TensorizerConfig(str(tmp_path / "model.tensors"))
        tensorizer.serialize_vllm_model(site.owners[-1], stored, site.vllm_config.model_config)
        return load_tensorized(tmp_path)

    (report,) = save_and_load()
    assert report["verdict"] == "unverified"
    assert "DeepseekV3MoE and the loaded weights; the router only" in report["compared_with"]
    site.block.gate.weight.data[3] = torch.nan
    with pytest.raises(Refusal, match=r"gate\.weight are not finite"):
        save_and_load()


def test_a_reload_from_files_is_compared_with_those_files(tmp_path):
    config = offline.configure(make_checkpoint(tmp_path, "deepseek_v3", **ONE))
    with offline.as_rank(config):
        model, loader = get_model(vllm_config=config), get_model_loader(config.load_config)
        edit_weights(tmp_path, lambda _, tensor: tensor.flip(0))
        loader.reload_model(config, config.model_config, model)
        (report,) = reports(sites_of(model, config))
        assert report["verdict"] == "ok"
        assert report["compared_with"].endswith("from the checkpoint")

        edit_weights(tmp_path, lambda name, tensor: None if ".13.up_proj" in name else tensor)
        with pytest.raises(SystemExit, match=r"lacks \S+experts.13.up_proj"):
            loader.reload_model(config, config.model_config, model)


@pytest.mark.parametrize(("scoring", "verdict"), [("sigmoid", "ok"), (None, "repaired")])
def test_a_models_own_code_is_the_reference_if_it_is_trusted(tmp_path, scoring, verdict):
    make_checkpoint(tmp_path, "glm4_moe", n_group=1, topk_group=1, **ONE)
    shutil.copy(Path(own_code.__file__), tmp_path)
    edit_config(
        tmp_path,
        model_type="own",
        architectures=["DeepseekForCausalLM"],
        auto_map={"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"},
        topk_method="noaux_tc",
        **{"scoring_func": scoring} if scoring else {},
    )
    (report,) = reports(load_model(tmp_path, trust_remote_code=True))
    assert report["verdict"] == verdict, report
    assert report["compared_with"].startswith("the model's own OwnBlock and the checkpoint's")
    assert report["compared_with"].endswith("from the checkpoint")
