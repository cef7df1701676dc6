"""Every GPU, format and kind of parallelism: vLLM does the same with the plugin as without it."""

import itertools

import pytest
import torch

from moe_kernels.accuracy import row_errors
from moe_kernels.cpu import layer as backend
from tests.cuda_platform import kernels
from tests.cuda_platform.deployment import LAYOUTS, Case, observe, observe_stock
from tests.cuda_platform.machine import CAPABILITIES

SCHEMES = ("bf16", "fp8_block", "ct_w4a16", "ct_mxfp4", "modelopt_nvfp4")
CASES = [Case(*each) for each in itertools.product(CAPABILITIES, SCHEMES, LAYOUTS)]
DEEPEP = ("deepep_ht", "deepep_ll")
# Where ours can read what vLLM chooses. Only these have stand-ins, and run to the end.
READ = {
    ("A100", "bf16"): LAYOUTS,
    ("H200", "bf16"): DEEPEP,
    ("H200", "fp8_block"): LAYOUTS,
    ("B200", "bf16"): DEEPEP,
    ("B200", "fp8_block"): DEEPEP,
}


@pytest.fixture
def variants(monkeypatch):
    """Receives what a GPU kernel would be compiled for, from each call of our experts."""
    seen = []

    def spy(name, real):
        def spied(*arguments, **options):
            tensors = [a for a in (*arguments, options.get("x_scale")) if torch.is_tensor(a)]
            experts = arguments[-1]
            layouts = tuple((t.dtype, t.ndim, t.stride()[-1:] == (1,)) for t in tensors)
            seen.append((name, layouts, experts.format, experts.up_first, experts.a13_scale))
            return real(*arguments, **options)

        monkeypatch.setattr(backend, name, spied)

    for name in ("fused_moe", "fused_experts", "batched_experts"):
        spy(name, getattr(backend, name))
    return seen


@pytest.mark.parametrize("mode", ["full", "audit"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_back_end_weights_and_exchanges_are_stock_vllms(case, mode, stock, monkeypatch, variants):
    monkeypatch.setenv("MOE_PLUGIN_MODE", mode)
    expected = stock(observe_stock, case)
    seen, deployment = observe(case)
    assert seen.stopped == expected.stopped
    assert seen == expected

    readable = case.layout in READ.get((case.gpu, case.scheme), ())
    assert (seen.stopped is None) == readable, seen.stopped
    if not seen.weights:
        return
    report = deployment.report()
    assert (report["experts"] == "moe-plugin") == (readable and mode == "full"), report
    assert report["verdict"] == ("ok" if readable else "unverified"), report
    if readable:
        assert expected.output.any()
        assert row_errors(seen.output, expected.output).max() < (
            0.08 if case.scheme != "bf16" else 0.02
        )
        assert (not kernels.RAN, bool(variants)) == (mode == "full",) * 2


@pytest.mark.parametrize(
    "case",
    [
        *(Case("H200", "fp8_block", layout) for layout in LAYOUTS),
        *(Case("B200", "fp8_block", layout) for layout in DEEPEP),
        Case("H200", "modelopt_fp8", "tensor"),
        Case("H200", "modelopt_fp8", "data"),
    ],
    ids=str,
)
def test_only_variants_that_were_checked_serve(case, monkeypatch, variants):
    """Static activation scales, for one, once served in a variant that no trial had compiled."""
    from moe_plugin.adapter.layers.stage import Stage

    checked, check = [], Stage.check

    def check_and_note(stage):
        variants.clear()
        check(stage)
        checked.extend(variants)

    monkeypatch.setattr(Stage, "check", check_and_note)
    _, deployment = observe(case)
    assert deployment.report()["experts"] == "moe-plugin", deployment.report()["experts_reason"]
    variants.clear()
    deployment.run()
    (served,) = variants
    assert served in checked
    assert (served[-1] is not None) == (case.scheme == "modelopt_fp8")
