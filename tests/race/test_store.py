import json
import logging
import os
from dataclasses import replace

import pytest
import torch
import triton

from moe_kernels import Layer, Routing, tiles
from moe_plugin.files import write_json
from moe_plugin.log import logger
from moe_plugin.race import store
from moe_plugin.race.speed import EVERY_COUNT

CPU = torch.device("cpu")
LAYER = Layer(64, 256, 128, Routing(4), num_local=8)
TILE = tiles.Tile(tokens=32, rows=256, warps=4, stages=3, occupancy=1)
TUNING = tiles.dump_tuning([(17, 90, tiles.Plan("batch", TILE, TILE))])


def save(tuning=TUNING, measured=None):
    return store.save_tuning(LAYER, CPU, tuning, measured)


def lookup(layer=LAYER):
    return store.lookup_tuning(layer, CPU)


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


@pytest.mark.parametrize("tuning", [TUNING, None])
def test_what_is_saved_is_found(tuning):
    save(tuning)
    assert (lookup().tuning, lookup().conceded) == (tuning, ())


@pytest.mark.parametrize("other", [{"format": "bf16"}, {"num_local": 64}, {"routing": Routing(2)}])
def test_another_layer_finds_nothing_and_logs_nothing(other, log):
    save()
    assert lookup(replace(LAYER, **other)) is None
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
        ({"tuning": [{"tokens": 1}]}, "not what tiles"),
        ({"tuning": unfit_tiles()}, "cannot run"),
        ({"tuning": [json.loads(TUNING)[0] | {"tokens": [50, 99]}, *unfit_tiles()]}, "cannot run"),
        # The bad tile serves only at 40 to 49 tokens, between two good ranges that overlap it.
        (
            {
                "tuning": [json.loads(TUNING)[0] | {"tokens": t} for t in ([1, 39], [50, 99])]
                + unfit_tiles()
            },
            "cannot run",
        ),
        ({"vllm_triton_faster": [[9, 1]]}, "damaged"),
        ({"ours_faster": "yes"}, "damaged"),
        (b'{"format_version": 1, "gp', "damaged"),
        (b"[]", "damaged"),
        (b"\xff\xfe\xfd", "damaged"),
    ],
)
def test_a_bad_file_is_named_once_and_not_used(change, said, log):
    path = save()
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_text()) | change).encode()
    path.write_bytes(change)
    assert [lookup(), lookup()] == [None, None]
    (message,) = log.messages
    assert str(path) in message
    assert said in message


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path = save()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(None)
    assert lookup().tuning == TUNING
    assert list(path.parent.iterdir()) == [path]


def test_the_folder_follows_vllms_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("MOE_PLUGIN_TUNING_DIR")
    monkeypatch.delenv("VLLM_CACHE_ROOT", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.folder() == tmp_path / "vllm" / "moe_plugin"
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "elsewhere"))
    assert store.folder() == tmp_path / "elsewhere" / "moe_plugin"


def first_release(**changes):
    """A file as the first release wrote it, under the name that it gave it."""
    tile = {"tokens": 32, "rows": 256, "warps": 4, "stages": 3, "occupancy": 1}
    plan = {"tokens": [17, 90], "path": "batch", "gate_up": tile, "down": tile, "prefetch": False}
    sizes = {"num_experts": 64, "num_local": 8, "hidden": 256, "intermediate": 128, "top_k": 4}
    content = {
        "format_version": 1,
        "gpu": "cpu",
        "triton": triton.__version__,
        "kernels": store.kernels_digest(),
        "layer": {"format": "fp8_block", **sizes},
        "tuning": [plan],
        "vllm_triton_faster": [[1, 2], [4096, 9000]],
        "ours_faster": True,
        "measured": [{"tokens": 1, "rule_us": 9.5, "plan": None}],
    }
    path = store.folder() / "cpu" / "fp8_block-e64-l8-h256-i128-k4.json"
    return write_json(path, content | changes)


def test_a_file_of_the_first_release_opens_whole():
    first_release()
    assert tiles.load_tuning(lookup().tuning) == tiles.load_tuning(TUNING)
    assert lookup().conceded == ((1, 2), (4096, 9000))
    first_release(ours_faster=False)
    assert lookup().conceded == EVERY_COUNT


def test_the_first_releases_times_are_not_taken_for_other_kernels(log):
    path = first_release(kernels="0123456789ab")
    before = path.read_bytes()
    assert lookup() is None
    assert "its kernels is '0123456789ab'" in log.text and "tune` again" in log.text
    assert path.read_bytes() == before
