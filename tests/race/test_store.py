import json
import logging

import pytest
import torch

from moe_kernels import tiles
from moe_plugin.log import logger
from moe_plugin.race import store

LAYER = {
    "format": "fp8_block",
    "num_experts": 64,
    "num_local": 8,
    "hidden": 256,
    "intermediate": 128,
    "top_k": 4,
    "device": torch.device("cpu"),
}
TILE = tiles.Tile(tokens=32, rows=256, warps=4, stages=3, occupancy=1)
TUNING = tiles.dump_tuning([(17, 90, tiles.Plan("batch", TILE, TILE))])
TUNED = store.Tuned(TUNING, ((1, 2), (4096, 9000)), True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_TUNING_DIR", str(tmp_path))


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM, once imported, may keep its loggers' records from the root."""
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.WARNING, logger.name)
    return caplog


@pytest.mark.parametrize("tuned", [TUNED, store.Tuned(None, (), False)])
def test_what_is_saved_is_found(tuned):
    store.save(tuned, **LAYER)
    assert store.lookup(**LAYER) == tuned


@pytest.mark.parametrize("other", [{"format": "bf16"}, {"num_local": 64}, {"top_k": 2}])
def test_another_layer_finds_nothing_and_logs_nothing(other, log):
    store.save(TUNED, **LAYER)
    assert store.lookup(**LAYER | other) is None
    assert not log.records


def unfit_tiles():
    narrow = tiles.Tile(tokens=32, rows=8, warps=4, stages=3, occupancy=1)
    return json.loads(tiles.dump_tuning([(17, 90, tiles.Plan("batch", narrow, narrow))]))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format_version": 0}, "format_version"),
        ({"gpu": "NVIDIA H200"}, "NVIDIA H200"),
        ({"triton": "2.0.0"}, "2.0.0"),
        ({"kernels": "0"}, "kernels"),
        ({"layer": {}}, "layer"),
        ({"tuning": [{"tokens": 1}]}, "damaged"),
        ({"tuning": unfit_tiles()}, "cannot run"),
        ({"tuning": [json.loads(TUNING)[0] | {"tokens": [50, 99]}, *unfit_tiles()]}, "cannot run"),
        ({"vllm_triton_faster": [[9, 1]]}, "damaged"),
        ({"ours_faster": "yes"}, "damaged"),
        (b'{"format_version": 1, "gp', "damaged"),
        (b"[]", "damaged"),
        (b"\xff\xfe\xfd", "damaged"),
    ],
)
def test_a_bad_file_is_named_once_and_not_used(change, said, log):
    path = store.save(TUNED, **LAYER)
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_text()) | change).encode()
    path.write_bytes(change)
    assert [store.lookup(**LAYER), store.lookup(**LAYER)] == [None, None]
    (message,) = log.messages
    assert str(path) in message
    assert said in message


def test_a_failed_write_leaves_the_old_file():
    path = store.save(TUNED, **LAYER)
    with pytest.raises(TypeError):
        store.save(store.Tuned(None, (), False), measured=object(), **LAYER)
    assert store.lookup(**LAYER) == TUNED
    assert list(path.parent.iterdir()) == [path]


def test_the_folder_follows_vllms_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("MOE_PLUGIN_TUNING_DIR")
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "vllm" / "moe_plugin"
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "elsewhere"))
    assert store.folder() == tmp_path / "elsewhere" / "moe_plugin"


def test_a_file_of_the_first_release_still_opens():
    path = store.save(TUNED, **LAYER)
    content = json.loads(path.read_text())
    del content["tuning"][0]["specialized"]
    path.write_text(json.dumps(content))
    assert tiles.load_tuning(store.lookup(**LAYER).tuning) == tiles.load_tuning(TUNING)
