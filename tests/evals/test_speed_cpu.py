"""The parts of the benchmark that need no GPU: CPU peers, serving rates, and `inspect`."""

import subprocess
import sys

import pytest
import torch

from evals.speed import bootstrap, cpu_serving, peers, suite
from moe_kernels import Layer, Routing
from moe_plugin.race.workload import Case, Workload


def test_transformers_is_checked_and_timed_as_a_peer():
    job = suite.native(suite.Job(Layer(8, 128, 128, Routing(2), name="tiny").labelled("bf16")))
    assert peers.applicable("layer", job) == ["ktransformers", "zentorch", "transformers"]
    workload = Workload(job.layer, torch.device("cpu"), native=True)
    assert peers.make("transformers", workload)(Case(workload, 5))["us"] > 0
    assert len(workload.copies) > 1


def test_decode_rates_leave_out_the_prompt(monkeypatch):
    clock = [0.0]

    def generate(prompts, count):
        clock[0] += 0.002 * len(prompts) * len(prompts[0]) + 0.05 * (count - 1)

    monkeypatch.setattr(cpu_serving.time, "perf_counter", lambda: clock[0])
    assert cpu_serving.rates({"mine": generate})["mine"] == pytest.approx(
        {"decode": 20, "decode_8": 160, "prefill": 500}
    )


def test_inspect_counts_our_kernels_and_vllms():
    command = [sys.executable, "-m", "evals.speed", "inspect", "--shapes", "1,256,128,1"]
    done = subprocess.run(
        [*command, "--tokens", "130"], cwd=bootstrap.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("|")[3:-1]] for line in done.stdout.splitlines()]
    products = {row[1]: int(row[-1]) for row in rows if row[1:] and row[1].endswith("_kernel")}
    assert all(
        products[name] for name in ("gate_up_kernel", "grouped_mlp_kernel", "fused_moe_kernel")
    )
    assert products["sort_kernel"] == 0
    padding = {row[0]: row[1] for row in rows[-5:]}
    assert (padding["Triton"], padding["Gluon"]) == (f"{160 / 130:.2f}", f"{192 / 130:.2f}")
