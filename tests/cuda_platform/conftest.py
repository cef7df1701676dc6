"""This tier needs its own process: `MOE_TESTS_CUDA_PLATFORM=1 pytest tests/cuda_platform`."""

import functools
import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

if os.environ.get("MOE_TESTS_CUDA_PLATFORM") != "1":
    raise pytest.UsageError(__doc__)

from tests.cuda_platform import machine  # noqa: I001  (it has to come before vLLM)
import moe_plugin
from moe_plugin.adapter.layers import settle
from moe_plugin.race import timing
from tests.cuda_platform import kernels


def _pickled(function, *arguments):
    """Tensors would otherwise travel in shared memory, which needs a file for each."""
    buffer = io.BytesIO()
    torch.save(function(*arguments), buffer)
    return buffer.getvalue()


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """`stock(function, case)` runs in a process forked before the plugin was attached."""
    os.environ["MOE_TESTS_CHECKPOINTS"] = str(tmp_path_factory.mktemp("checkpoints"))
    os.environ.update(MOE_PLUGIN_MODE="off", MOE_KERNELS_INTERPRET="0")
    kernels.install()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        process.submit(int).result()

        @functools.cache
        def call(*arguments):
            saved = process.submit(_pickled, *arguments).result()
            return torch.load(io.BytesIO(saved), weights_only=False)

        yield call


@pytest.fixture(autouse=True)
def plugin(stock, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_PLUGIN_MODE", "full")
    monkeypatch.setenv("MOE_PLUGIN_TUNING_DIR", str(tmp_path))
    moe_plugin.register()
    yield
    settle._outcomes.clear()


@pytest.fixture(autouse=True)
def wins(monkeypatch):
    """The race runs both contenders, and ours wins at the token counts that this set holds."""
    counts = set(range(1, 100))

    def time_in_turns(ours, theirs, graph):
        result, _ = ours[0](), theirs[0]()
        if isinstance(result, tuple):  # of routing
            return 10, 10
        return 50 if max(len(result), 1) in counts else 200, 100

    monkeypatch.setattr(timing, "time_in_turns", time_in_turns)
    return counts


@pytest.fixture
def environment(monkeypatch):
    """Sets variables that vLLM reads once."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        machine.forget()

    yield set_variables
    machine.forget()
