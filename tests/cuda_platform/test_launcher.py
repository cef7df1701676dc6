"""What Triton's real launcher hands to the driver. The interpreter never goes through it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """For each call, the launches and the tensor descriptors that the driver accepted."""
    folder = tmp_path_factory.mktemp("driver")
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run([*compiler, HERE / "stub_driver.c", "-o", folder / "libcuda.so.1"], check=True)
    variables = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), str(folder))
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda_platform.launches"],
        cwd=HERE.parents[1],
        env=os.environ | variables | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = {}
    for line in map(json.loads, done.stdout.splitlines()):
        if "call" in line:
            events = found[line["call"]] = []
        else:
            events.append(line)
    return found


def launches(events):
    return [event for event in events if "kernel" in event]


@pytest.mark.parametrize("call", ["decode", "batch", "gluon decode", "gluon batch"])
def test_each_path_is_launched_as_a_chain_of_dependent_kernels(calls, call):
    chain = launches(calls[call])
    assert len(chain) >= 2 and all(launch["programs"] for launch in chain)
    assert all(launch["dependent"] for launch in chain[1:])


def test_the_gluon_kernels_descriptors_are_ones_that_the_driver_takes(calls):
    assert any("descriptor" in event for event in calls["gluon batch"])


def test_reserved_multiprocessors_shrink_the_grids_of_the_same_kernels(calls):
    whole, beside = (launches(calls[name]) for name in ("batch", "batch beside communication"))
    assert [launch["kernel"] for launch in whole] == [launch["kernel"] for launch in beside]
    assert any(a["programs"] > b["programs"] for a, b in zip(whole, beside, strict=True))
