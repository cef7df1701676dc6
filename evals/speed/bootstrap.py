"""Running from a clone that was never installed, and on a machine with no GPU."""

import configparser
import os
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

from moe_plugin import settings

from .. import IN_CLONE

# An installed package keeps its results under the working folder.
ROOT = Path(__file__).resolve().parents[2] if IN_CLONE else Path.cwd()
BUILD = ROOT / "build" / "speed"
INTERPRET = "MOE_KERNELS_INTERPRET"


def prepare(compiles_only: bool) -> None:
    """For this process and all that it starts. `compiles_only` keeps it off any device."""
    if find_spec("moe_kernels") is None:
        paths = [str(ROOT), str(ROOT / "kernels"), str(describe_package(BUILD / "site"))]
        sys.path += paths
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join([inherited, *paths] if inherited else paths)
    settings.set_defaults(settings.LOOPBACK | settings.NO_TELEMETRY)

    import torch

    if compiles_only:  # with no devices at all, vLLM keeps Triton although it finds no driver
        os.environ.update(TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="", MOE_PLUGIN_CPU="0")
    elif settings.cpu_host() or not torch.cuda.is_available():
        os.environ["MOE_PLUGIN_CPU"] = "1"
        settings.enter_cpu_host()


def describe_package(site: Path) -> Path:
    """Write the metadata that an installer would, since vLLM finds plugins by entry point."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    folder = site / "moe_plugin.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with (folder / "entry_points.txt").open("w") as file:
        entry_points.write(file)
    return site
