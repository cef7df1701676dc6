"""A vLLM that has renamed something stops the start, with a message that names it."""

import subprocess
import sys
from dataclasses import dataclass

import pytest

from moe_plugin.adapter import seams


@dataclass
class Base:
    field: int = 0


class Runner(Base):
    def __init__(self):
        self._output = self.only_read

    def forward(self, x, logits, ids=None):
        pass


def check(*members):
    with seams.checked():
        seams.need(Runner, *members)


def test_attributes_fields_and_signatures_that_are_there():
    check("field", "_output", "forward", "forward(x, logits)", "forward(x, logits, ids)")


@pytest.mark.parametrize(
    ("member", "said"),
    [
        ("output", "Runner.output is missing"),
        ("only_read", "Runner.only_read is missing"),
        ("_output()", "Runner._output is missing"),
        ("forward(x)", r"Runner.forward takes \(x, logits, ids\), and not \(x\)"),
        ("forward(logits, x)", "Runner.forward takes"),
        ("forward(x, logits, scale)", "Runner.forward takes"),
    ],
)
def test_what_has_changed_is_named(member, said):
    with pytest.raises(seams.SeamError, match=f"{said}.*MOE_PLUGIN_MODE=off"):
        check("field", member)


def test_a_name_that_vllm_no_longer_exports():
    with pytest.raises(seams.SeamError, match=r"'Gone' from 'vllm.config'"), seams.checked():
        from vllm.config import Gone  # noqa: F401
    with pytest.raises(ModuleNotFoundError), seams.checked():
        import not_vllms_fault  # noqa: F401


def test_attaching_to_a_changed_vllm_stops_the_start():
    script = (
        "from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner\n"
        "del MoERunner._maybe_apply_shared_experts\n"
        "from vllm.plugins import load_general_plugins\n"
        "load_general_plugins()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1
    assert "MoERunner._maybe_apply_shared_experts is missing" in done.stderr.splitlines()[-1]
