"""The benchmark's whole flow at toy sizes, with vLLM's Triton experts interpreted as a peer."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import moe_kernels
from evals.speed import bootstrap, cli, floor, layers, peers, results, suite
from evals.speed.steps import Session
from moe_kernels import Layer, Routing
from moe_plugin.race.journal import Journal
from moe_plugin.race.workload import Case, Workload

CPU = torch.device("cpu")
TINY = Layer(8, 128, 128, Routing(2), name="tiny")


def jobs_of(*words):
    return cli.chosen_jobs(cli.parser().parse_args(words))


def test_all_tests_then_times_and_a_second_run_goes_on(tmp_path):
    (tmp_path / "test_broken.py").write_text("def test_it():\n    assert 1 == 2\n")
    out = tmp_path / "speed.json"
    command = [sys.executable, "-m", "evals.speed", "all", "--steps", "tests", "layers"]
    command += ["--tests", tmp_path / "test_broken.py", "--work", tmp_path, "--out", out]
    command += ["--shapes", "deepseek-v3-ep8", "--formats", "fp8_block", "bf16+gelu"]
    command += ["--tokens", "2", "--processes", "1"]

    def run(*more):
        environment = os.environ | {"MOE_PLUGIN_CPU": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        options = {"cwd": bootstrap.ROOT, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([*command, *more], **options), json.loads(out.read_text())

    done, report = run()
    assert done.returncode == 1, done.stderr
    (failure,) = results.our_failures(report)
    assert "test_broken.py" in failure and "1 failed" in failure
    assert report["gpu"].startswith("NOT A GPU") and report["gpu"] in done.stdout
    assert report["versions"]["vllm"] == metadata.version("vllm")
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    cells = {(cell["op"], cell["format"]): cell for cell in report["cells"]}
    assert {key: set(cell["peers_us"]) for key, cell in cells.items()} == {
        ("layer", "fp8_block"): {"vllm-triton", "vllm-triton-tuned"},
        ("shared", "fp8_block"): {"vllm-triton", "vllm-triton-tuned"},
        ("layer", "bf16+gelu"): {"vllm-triton", "vllm-default"},
        ("routing", "fp8_block"): {"vllm-routing"},
    }
    assert all(
        cell["ours_us"] and cell["floor_us"] and not cell["errors"] for cell in cells.values()
    )
    block = cells["layer", "fp8_block"]
    assert block["backends"]["vllm-triton"] == "TritonExperts"
    assert set(block["skipped"]) == {
        "vllm-triton-e8m0",
        "deepgemm",
        "flashinfer-cutlass",
        "monomoe",
        "gluon",
    }

    assert run("--steps", "layers")[1] == report


def test_peers_that_are_missing_wrong_or_broken_cost_only_their_own_figures(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "0")
    rivals = {
        "missing": lambda workload: __import__("no_such_peer"),
        "wrong": lambda workload: lambda case: case.measure(lambda batch: batch.x, ours=False),
        "broken": lambda workload: lambda case: 1 / 0,
        "right": lambda workload: lambda case: case.measure(workload.ours(), ours=False),
    }
    monkeypatch.setattr(peers, "LAYER", rivals)
    saved = []

    def save(journal):
        saved.append(results.save(tmp_path / "speed.json", results.describe(CPU), journal))

    job = suite.Job(TINY, [1, 20], ["layer"], tuned=True)
    layers.measure([job], CPU, save, Journal(tmp_path / "journal"))

    assert [len(report["cells"]) for report in saved[:3]] == [1, 2, 3]
    report = saved[-1]
    drawn = [(cell["tokens"], cell["routing"]) for cell in report["cells"]]
    assert drawn == [(1, "uniform"), (20, "uniform"), (20, "skewed")]
    for cell in report["cells"]:
        assert (list(cell["peers_us"]), list(cell["skipped"])) == (["right"], ["gluon", "missing"])
        assert list(cell["errors"]) == ["wrong", "broken"]
    assert [row["tried"] > 1 for row in report["sweeps"]] == [True, True]
    assert not list(results.our_failures(report))


@pytest.mark.parametrize(
    ("factor", "timed", "said"),
    [(1.1, True, "differ from the reference"), (2.5, False, "error is 1.5 of its length")],
)
def test_our_own_wrong_result_is_a_failure(factor, timed, said, tmp_path, monkeypatch):
    def layer(*arguments):
        return factor * moe_kernels.reference.fused_moe(*arguments)

    monkeypatch.setattr(moe_kernels, "fused_moe", layer)
    journal = Journal(tmp_path / "journal")
    layers.measure([suite.Job(TINY, [1], ["layer"], peers=[])], CPU, id, journal)
    report = results.save(tmp_path / "speed.json", results.describe(CPU), journal)
    (failure,) = results.our_failures(report)
    assert said in failure
    assert (report["cells"][0]["ours_us"] is not None) == timed


def test_layers_compile_side_by_side_and_those_figures_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "0")
    session = Session(CPU, tmp_path, tmp_path / "speed.json", processes=2)
    assert session._rehearse([suite.Job(TINY, [tokens], peers=[]) for tokens in (1, 2)])
    rehearsed = [Journal(path).results for path in tmp_path.glob("rehearsal-*")]
    timed = [
        [key for key in found if key[0] == "cell" and "us" in found[key]] for found in rehearsed
    ]
    assert [len(cells) for cells in timed] == [2, 2]
    assert not session.journal.exists()


def test_the_floor_counts_each_chosen_expert_once():
    everyone = Layer(2, 128, 256, Routing(2), name="all").labelled("bf16")
    needs = floor.demand(Case(Workload(everyone, CPU), 5))
    weights = 3 * 128 * 256
    assert needs["bytes"] == 2 * (2 * weights + 2 * 5 * 128 + 5 * 2)
    assert needs["operations"] == 5 * 2 * 2 * weights
    assert floor.floor_us(needs, {"bytes_per_us": 1, "bf16_per_us": 1e9}) == needs["bytes"]
    assert floor.floor_us(needs, {"bytes_per_us": 1e9, "bf16_per_us": 1}) == needs["operations"]
    assert floor.floor_us(needs, {"bytes_per_us": 1}) is None


def test_skew_crowds_tokens_onto_fewer_experts():
    workload = Workload(Layer(64, 128, 128, Routing(2), name="wide"), CPU)
    uniform, skewed = (floor.demand(Case(workload, 64, draw)) for draw in ("uniform", "skewed"))
    assert skewed["bytes"] < 0.8 * uniform["bytes"]


def test_shapes_and_models_are_crossed_with_formats(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 8}
    config = tmp_path / "config.json"
    names = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    config.write_text(json.dumps(names | sizes))
    layers = ["--shapes", "32,256,128,4,8", "--models", str(config), "-tp", "4"]
    jobs = jobs_of(*layers, "--formats", "bf16", "fp8_channel")
    assert [(job.layer.label, job.layer.num_held, job.layer.hidden) for job in jobs] == [
        (name, 8, hidden) for name in ("bf16", "fp8_channel") for hidden in (256, 64)
    ]
    assert {job.layer.intermediate for job in jobs} == {128}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--shapes", "deepseek"], "deepseek-v3-tp8"),
        (["--shapes", "8,128,0,2"], "experts,hidden"),
        (["--shapes", "8,128,128,2,9"], "more local"),
        (["--shapes", "8,128,128,9"], "cannot route"),
        (["--formats", "int4"], "fp8_block"),
        (["--models", "./nowhere"], "does not exist"),
        (["render"], "--out"),
        (["render", "--out", __file__], "not a results file"),
    ],
)
def test_bad_arguments_get_one_line(words, said, capsys):
    assert cli.main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_a_bare_clone_gets_the_entry_points_of_an_installed_one(tmp_path):
    (found,) = metadata.distributions(path=[str(bootstrap.describe_package(tmp_path))])
    installed = metadata.distribution("moe-plugin")
    plugins = [p for p in installed.entry_points if p.group.startswith("vllm.")]
    assert set(found.entry_points) == set(plugins) != set()
    assert (found.name, found.version) == (installed.name, installed.version)
