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
from moe_plugin.race.speed import MOST_TOKENS

TILE = tiles.Tile(tokens=32, rows=256, warps=4, stages=3, occupancy=1)
PLAN = tiles.Plan("batch", TILE, TILE)
LAYER = Layer(8, 128, 128, Routing(2), num_local=4, name="toy").labelled("fp8_tensor+static")
CPU = torch.device("cpu")


def test_each_plan_gets_the_token_counts_nearest_to_its_own():
    decode = tiles.choose(LAYER, 4, tiles.H100)
    plans = {1: None, 4: decode, 16: PLAN, 64: PLAN, 256: None, 1024: PLAN}
    sweeps = {
        n: {"tuning": plan and tiles.dump_tuning([(n, n, plan)])} for n, plan in plans.items()
    }
    assert tiles.load_tuning(tuner.tuning_of(sweeps)) == (
        (2, 4, decode),
        (5, 128, PLAN),
        (513, MOST_TOKENS, PLAN),
    )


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
    return LAYER


def test_a_layer_is_tuned_and_raced_against_vllms_own_experts(layer, capfd):
    saved = tuner.tune(layer, CPU, command.vllms_layer, seconds=3600, counts=[20, 1])
    assert store.lookup_tuning(layer, CPU).format_version == 2
    measured = json.loads(Path(saved["file"]).read_text())["measured"]
    assert [sweep["tokens"] for sweep in measured["sweeps"]] == [1, 20]
    assert [span["vllm_us"] > 0 for span in measured["race"]["speed"]] == [True, True]
    printed = capfd.readouterr().out
    assert all(words in printed for words in ("Tuning gains", "× vLLM", f"Saved {saved['file']}"))


def test_int4_is_raced_against_vllms_conversion_of_the_same_weights(layer):
    """The race first compares the two outputs, so a wrong packing would leave no times."""
    layer = layer.labelled("int4_g32_zp")
    saved = tuner.tune(layer, CPU, command.vllms_layer, seconds=3600, counts=[3])
    (span,) = json.loads(Path(saved["file"]).read_text())["measured"]["race"]["speed"]
    assert store.lookup_tuning(layer, CPU).beats_default == span["ours"]


def test_nothing_is_saved_if_nothing_was_timed(layer, tmp_path):
    with pytest.raises(tuner.TuneError, match="raise --seconds"):
        tuner.tune(layer, CPU, command.vllms_layer, seconds=0)
    assert not list(tmp_path.iterdir())
