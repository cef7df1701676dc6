"""A vLLM that has renamed something stops the start, with a message that names it."""

import ast
import contextlib
import contextvars
import enum
import logging
import re
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

import moe_kernels
import moe_plugin
from moe_plugin.adapter import seams

PLUGIN, LIBRARY = (Path(package.__file__).parent for package in (moe_plugin, moe_kernels))
SERVING = [
    *(PLUGIN / "adapter" / name for name in ("attach.py", "engine_client.py")),
    *(f for d in ("layers", "blocks", "expert_load") for f in PLUGIN.glob(f"adapter/{d}/**/*.py")),
]
NOT_VLLMS = (
    *(str, dict, list, set, slice, type, re.Pattern, Path, logging.Logger, contextlib.ExitStack),
    *(contextvars.ContextVar, types.FunctionType, types.CodeType, enum.Enum("E", "one").one),
    *(torch.Tensor, torch.device, torch.nn.Module(), transformers.PreTrainedConfig),
)


@dataclass
class Base:
    field: int = 0


class Runner(Base):
    def __init__(self):
        self._output = self.only_read

    def create_weights(self, layer):
        layer.register_parameter("w13_weight", None)

    def forward(self, x, logits, ids=None):
        pass


@pytest.fixture
def check(monkeypatch):
    def check(members, owner="Runner", section="start"):
        monkeypatch.setitem(seams.SEAMS, section, {__name__: {owner: members}})
        seams.check(section)

    monkeypatch.setattr(seams, "_faults", seams._faults.__wrapped__)
    return check


def test_attributes_fields_and_signatures_that_are_there(check):
    check("field _output w13_weight forward forward(x, logits) forward(x,\n logits, ids)")
    check("anything", owner="OnlyInLaterReleases?")


@pytest.mark.parametrize(
    ("member", "said"),
    [
        ("output", "Runner.output is missing"),
        ("only_read", "Runner.only_read is missing"),
        ("forward.flag", "Runner.forward.flag is missing"),
        ("_output()", "Runner._output is missing"),
        ("forward(x)", r"Runner.forward takes \(x, logits, ids\), and not \(x\)"),
        ("forward(logits, x)", "Runner.forward takes"),
        ("forward(x, logits, scale)", "Runner.forward takes"),
    ],
)
@pytest.mark.parametrize("section", ["start", "loaded"])
def test_what_has_changed_is_named(check, section, member, said):
    with pytest.raises(seams.SeamError, match=f"{said}.*MOE_PLUGIN_MODE=off"):
        check(f"field {member}", section=section)


def test_a_class_that_is_gone(check):
    with pytest.raises(seams.SeamError, match=r"test_seams\.Walker is missing"):
        check("field", owner="Walker")


def test_a_name_that_vllm_no_longer_exports():
    with pytest.raises(seams.SeamError, match=r"'Gone' from 'vllm.config'"), seams.checked("start"):
        from vllm.config import Gone  # noqa: F401
    with pytest.raises(ModuleNotFoundError), seams.checked("start"):
        import not_vllms_fault  # noqa: F401


def test_this_vllm_has_every_seam_that_only_some_models_reach():
    for module in seams.SEAMS["loaded"]:
        if not module.endswith("deepep_ll"):  # it needs DeepEP; tests/cuda_platform loads it
            __import__(module)
    seams.check("loaded")
    seams.check("counting")


def test_every_name_that_the_adapter_uses_is_listed():
    """A name counts as vLLM's unless our own code, torch or Python defines one like it."""
    known = {name for thing in NOT_VLLMS for name in dir(thing)}
    for path in [*PLUGIN.rglob("*.py"), *LIBRARY.rglob("*.py")]:
        if not {"cpu_host", "rivals"} & set(path.parts):
            known |= {path.stem, *defined_in(ast.parse(path.read_text()))}
    for owners in (owners for section in seams.SEAMS.values() for owners in section.values()):
        known |= {*owners, *re.findall(r"\w+", re.sub(r"\([^)]*\)", "", " ".join(owners.values())))}
    used = {(path.name, name) for path in SERVING for name in used_in(ast.parse(path.read_text()))}
    assert ("routers.py", "masks_padding") in used
    assert not {
        (file, name) for file, name in used if name not in known and "moe_plugin" not in name
    }


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
        if isinstance(node, ast.Module | ast.ClassDef):
            assignments = (n for n in node.body if isinstance(n, ast.Assign | ast.AnnAssign))
            names = (n for each in assignments for n in ast.walk(each) if isinstance(n, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def used_in(tree):
    libraries = {"nn", *(a.name for n in tree.body if isinstance(n, ast.Import) for a in n.names)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) if ast.unparse(owner).split(".")[0] not in libraries:
                yield name
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                yield name
            case ast.Call(ast.Name("patched"), keywords=keywords):
                yield from (keyword.arg for keyword in keywords if keyword.arg)


def test_attaching_to_a_changed_vllm_stops_the_start():
    script = (
        "from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner\n"
        "from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig\n"
        "del MoERunner._maybe_apply_shared_experts, FusedMoEParallelConfig.use_moonep_kernels\n"
        "from vllm.plugins import load_general_plugins\n"
        "load_general_plugins()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "MoERunner._maybe_apply_shared_experts is missing" in done.stderr.splitlines()[-1]
    assert "FusedMoEParallelConfig.use_moonep_kernels is missing" in done.stderr.splitlines()[-1]
