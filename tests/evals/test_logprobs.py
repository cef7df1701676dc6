"""The logprobs check on real servers with a tiny model, and its verdict on made-up figures."""

import math
import re
from types import SimpleNamespace

import psutil
import pytest

from evals.command import ERROR, FAILED, PASSED
from evals.errors import EvalError
from evals.fault import ScaleRoutedOutput
from evals.logprobs.__main__ import main
from evals.logprobs.verdict import TOLERANCE, compare
from tests.support.checkpoints import make_checkpoint
from tests.support.server import serve
from tests.support.spy import Spy

pytestmark = pytest.mark.xdist_group("logprobs")
FLOAT32 = ("--dtype", "float32")


class Faulty(Spy, ScaleRoutedOutput):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "glm4_moe")


@pytest.fixture(scope="module")
def off(model):
    with serve(model, *FLOAT32, MOE_PLUGIN_MODE="off") as server:
        yield server


@pytest.fixture
def check(off, tmp_path, capsys):
    def run(on, *words):
        code = main(["--off-url", off.url, "--on-url", on.url, "--output", str(tmp_path), *words])
        return code, "".join(capsys.readouterr())

    return run


def mean(output, row):
    return float(re.search(rf"^{row} +\d+ +(\S+)", output, re.MULTILINE)[1])


def test_the_plugin_passes(model, check, monkeypatch):
    with serve(model, *FLOAT32) as on:
        code, output = check(on)
        assert on.take_counts()["fused_moe"] > 0
        assert code == PASSED
        for row in ("on against off", "on against transformers", "on, decode against prefill"):
            assert mean(output, row) < 1e-5

        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
        code, output = check(on)
        assert code == PASSED
        assert "on: reusing" in output
        assert "Not compared with transformers: transformers needs about" in output
        assert check(on, "--transformers", "yes")[0] == ERROR


def test_the_factor_applied_twice_fails(model, check):
    with serve(model, *FLOAT32, extension="tests.evals.test_logprobs.Faulty") as on:
        code, output = check(on)
        assert code == FAILED
        assert "limit for: on against off; on against transformers." in output
        assert check(on, "--transformers", "no")[0] == FAILED


def served(prefill=0.0, decode=0.0):
    """Logprobs that lie this far from the truth, which is −1."""
    figures = {"prefill": [prefill - 1] * 4, "decode": [decode - 1] * 2, "rescored": [-1.0] * 2}
    return {"model": "tiny", "tokens": [[1, 2, 3, 4, 5]]} | figures


@pytest.mark.parametrize(
    ("off", "on", "with_oracle", "failures"),
    [
        (served(0.05, 0.02), served(-0.06, 0.04), True, []),
        (served(), served(0.01), False, []),
        (served(), served(0.01), True, ["on against transformers"]),
        (served(), served(decode=0.01), True, ["on, decode against prefill"]),
        (served(0.5), served(), True, []),  # a repair
        (served(0.5), served(), False, ["on against off"]),
        (served(0.5), served(-0.5), True, ["on against off", "on against transformers"]),
        (served(0.21), served(0.21), True, ["on against transformers"]),
        (served(), served(math.nan), False, ["on against off"]),
    ],
)
def test_verdict(off, on, with_oracle, failures):
    rows = compare(off, on, [-1.0] * 4 if with_oracle else None, TOLERANCE)
    assert [row.name for row in rows if not row.passes] == failures


def test_different_tokens_are_an_error():
    with pytest.raises(EvalError, match="same model"):
        compare(served(), served() | {"tokens": [[1, 2, 3, 4, 6]]}, None, TOLERANCE)
