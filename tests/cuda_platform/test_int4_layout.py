"""int4 weights leave Marlin's layout only where the tuner has timed ours faster."""

import pytest
import torch

from moe_kernels import Layer, Routing
from moe_plugin.race import store
from tests.cuda_platform.deployment import Case, Deployment

CASE = Case("A100", "ct_w4a16", "tensor")
LAYER = Layer(8, CASE.hidden, 128, Routing(3), format="int4_g32")


def back_end(case=CASE):
    return Deployment(case).layer.quant_method.experts_cls.__name__


def tuned(beats_default):
    store.save_tuning(LAYER, torch.device("cpu"), None, {}, beats_default)


def test_only_a_win_at_every_size_replaces_marlin():
    assert back_end() == "MarlinExperts"
    tuned(beats_default=False)
    assert back_end() == "MarlinExperts"
    tuned(beats_default=True)
    assert back_end() == "TritonWNA16Experts"


@pytest.mark.parametrize("option", [("moe_backend", "marlin"), ("load_format", "sharded_state")])
def test_marlin_stays_if_it_was_chosen_or_the_weights_may_be_in_its_layout(option):
    tuned(beats_default=True)
    assert back_end(Case("A100", "ct_w4a16", "tensor", (option,))) == "MarlinExperts"


def test_audit_mode_keeps_marlin(monkeypatch):
    tuned(beats_default=True)
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    assert back_end() == "MarlinExperts"


@pytest.mark.parametrize("scheme", ["ct_w4a16", "ct_w4a16_asymmetric"])
def test_ours_read_the_rows_that_vllms_triton_back_end_leaves(scheme, monkeypatch):
    """The audit compares them with the checkpoint's."""
    monkeypatch.setenv("MOE_PLUGIN_MODE", "force")
    report = Deployment(Case("H200", scheme, "tensor")).load().report()
    assert (report["experts"], report["verdict"]) == ("moe-plugin", "ok"), report
