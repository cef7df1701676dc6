"""`moe-plugin eval`, from a wheel that is unpacked far from the clone."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from moe_plugin.cli import main
from moe_plugin.commands import eval as evaluate

pytestmark = pytest.mark.xdist_group("installed")
ROOT = Path(__file__).parents[2]
LAUNCHER = "from moe_plugin.cli import main; raise SystemExit(main())"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in ("evals", "kernels", "moe_plugin"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)
    return site


@pytest.fixture
def installed(site, tmp_path):
    def run(*words):
        done = subprocess.run(
            [sys.executable, "-c", LAUNCHER, "eval", *words],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout + done.stderr

    return run


def test_the_wheel_does_not_take_the_name_evals(site):
    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"moe_evals", "moe_kernels", "moe_plugin"}
    for file in (site / "moe_evals").rglob("*.py"):
        lines = [line.split()[:2] for line in file.read_text().splitlines()]
        named = [words[1] for words in lines if words[1:] and words[0] in ("from", "import")]
        assert "evals" not in [name.partition(".")[0] for name in named], file


@pytest.mark.parametrize("tool", ["gsm8k", "logprobs"])
def test_a_gate_parses_its_own_arguments(installed, tool):
    code, output = installed(tool, "--off-url", "http://127.0.0.1:1")
    assert code == 2
    assert f"moe-plugin eval {tool}: error: give both --off-url and --on-url" in output


def test_the_benchmark_says_what_needs_a_clone(installed):
    code, output = installed("speed", "render", "--out", "results.json")
    assert code == 2
    assert "moe-plugin eval speed: render updates the project's own docs" in output


def test_a_missing_extra_is_an_error_and_not_a_failed_gate(monkeypatch, capsys):
    monkeypatch.setattr(evaluate, "find_spec", lambda name: name != "lm_eval")
    monkeypatch.setattr(sys, "argv", ["moe-plugin", "eval", "gsm8k"])
    assert main() == 2
    assert "GSM8K needs lm_eval. Install moe-plugin with its `evals`" in capsys.readouterr().err
