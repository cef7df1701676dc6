import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_kernels import Layer, Routing, tiles
from moe_plugin.commands import tune as command
from moe_plugin.race import store, tuner
from moe_plugin.race.tuner import MOST_TOKENS, Point, decide

TILE = tiles.Tile(tokens=32, rows=256, warps=4, stages=3, occupancy=1)
PLAN = tiles.Plan("batch", TILE, TILE)
CPU = torch.device("cpu")


def test_neighbouring_points_become_ranges():
    tuned = decide(
        [
            Point(8, 10, 10, 9.9, 9.9),  # within noise
            Point(16, 20, 10, 40, 40, PLAN),
            Point(64, 20, 10, 40, 40, PLAN),
            Point(256, 50, 50, 40, 40),
            Point(1024, 90, 90, 80, 80),
        ]
    )
    assert tiles.load_tuning(tuned.tuning) == ((9, 128, PLAN),)
    assert tuned.vllm_triton_faster == ((129, MOST_TOKENS),)
    assert tuned.ours_faster


@pytest.mark.parametrize("default_us", [5, 10.1])
def test_vllms_default_stays_unless_it_is_clearly_beaten(default_us):
    assert decide([Point(1, 10, 10, None, default_us)]) == store.Tuned(None, (), False)


def test_with_no_gpu_it_says_so_in_one_line():
    main = "from moe_plugin.cli import main; raise SystemExit(main())"
    done = subprocess.run(
        [sys.executable, "-c", main, "tune", "some/model", "-tp", "8"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "moe-plugin: tune times kernels on a CUDA GPU, and there is none\n"


@pytest.mark.parametrize("flags", [["-tp", "0"], ["--seconds", "-5"], ["-tp", "two"]])
def test_counts_must_be_positive(flags, capsys):
    parser = argparse.ArgumentParser()
    command.add_parser(parser.add_subparsers())
    with pytest.raises(SystemExit):
        parser.parse_args(["tune", "some/model", *flags])
    assert "not a positive integer" in capsys.readouterr().err


@pytest.fixture
def layer(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_TUNING_DIR", str(tmp_path))
    monkeypatch.setenv("MOE_PLUGIN_CPU", "1")
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "0")
    return Layer(8, 128, 128, Routing(2), num_local=4, name="toy").labelled("fp8_tensor+static")


def test_a_layer_is_tuned_against_vllms_own_experts(layer, capfd):
    saved = tuner.tune(layer, CPU, seconds=3600, counts=[20, 1])
    layer = {"num_experts": 8, "num_local": 4, "hidden": 128, "intermediate": 128, "top_k": 2}
    assert (
        store.lookup(format="fp8_tensor", device=CPU, **layer).ours_faster == saved["ours_faster"]
    )
    points = json.loads(Path(saved["file"]).read_text())["measured"]
    assert [point["tokens"] for point in points] == [1, 20]
    assert all(point["triton_us"] and point["default_us"] for point in points)
    printed = capfd.readouterr().out
    assert all(words in printed for words in ("100%", "Tuning gains", f"Saved {saved['file']}"))


def test_nothing_is_saved_if_vllm_was_not_timed(layer, tmp_path):
    with pytest.raises(tuner.TuneError, match="raise --seconds"):
        tuner.tune(layer, CPU, seconds=0)
    assert not list(tmp_path.iterdir())
