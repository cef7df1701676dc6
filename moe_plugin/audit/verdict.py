"""From measurements to a verdict."""

from collections.abc import Sequence

from moe_plugin.audit.expectation import (
    Expectation,
    expect,
    float16_fault,
    given_factor,
    used_outside_block,
)
from moe_plugin.audit.factor import FactorError
from moe_plugin.audit.fit import same
from moe_plugin.audit.measure import BATCH_TOKENS, DECODE_TOKENS, Measurement, measure
from moe_plugin.audit.repairs import repair
from moe_plugin.audit.report import Finding, Verdict
from moe_plugin.audit.site import Broken, Site, Unmeasurable

MOST_REPAIRS = 3  # the choice of experts, the model's factor, the kernel's
USE_BFLOAT16 = "Serve with --dtype bfloat16."
REPORT_IT = "Try another --moe-backend or quantization, and report this to vLLM."


def audit(
    site: Site,
    *,
    thorough: bool = True,
    may_repair: bool = True,
    earlier_repairs: Sequence[str] = (),
) -> Finding:
    """Measure a layer, repair it where that is certain, and measure again.

    Args:
        thorough: Probe the kernels' batch path as well as their decode path.
        earlier_repairs: Those of an earlier load, which still hold.
    """
    try:
        expected = expect(site)
    except FactorError as error:
        return Finding("refused", detail=f"{error}.")
    sizes = (DECODE_TOKENS, BATCH_TOKENS) if thorough else (DECODE_TOKENS,)
    half_precision = float16_fault(site, expected)
    measured, mended = None, list(earlier_repairs)
    try:
        _check_parameters(site)
        measured = _worst(site, expected, sizes)
        while may_repair and not _right(expected, measured) and len(mended) < MOST_REPAIRS:
            fault = repair(site, expected, measured)
            if fault is None or fault in mended:
                break
            mended.append(fault)
            measured = _worst(site, expected, sizes)
    except Broken as reason:
        return Finding("refused", expected.factor, detail=f"{reason}.")
    except Unmeasurable as reason:
        if measured is None and not half_precision:
            return Finding("unverified", expected.factor, detail=str(reason))

    factor = None if measured is None or measured.router_only else round(measured.factor, 4)
    if half_precision or measured is None:
        return Finding("refused", expected.factor, factor, f"{half_precision}. {USE_BFLOAT16}")
    if _right(expected, measured):
        verdict: Verdict = "repaired" if mended else "unverified" if measured.caveat else "ok"
        notes = [*mended, measured.caveat] if measured.caveat else mended
        return Finding(verdict, expected.factor, factor, "; ".join(notes), tuple(mended))
    if doubt := _doubt(site, expected, measured):
        return Finding("unverified", expected.factor, factor, doubt)
    return Finding("refused", expected.factor, factor, _cause(site, expected, measured))


def _check_parameters(site: Site) -> None:
    """The probes replace the gate's logits, so they would not notice a broken gate or bias.

    The experts' own tensors are left to the probes: they are large, and may hold padding.
    """
    if not site.has_real_weights:
        return
    bias = getattr(site.runner.router, "e_score_correction_bias", None)
    of_experts = {id(tensor) for tensor in site.layer.parameters()} - {id(bias)}
    for name, tensor in site.block.named_parameters():
        plain = tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_meta
        if plain and id(tensor) not in of_experts and (bad := int((~tensor.isfinite()).sum())):
            raise Broken(f"{bad} of the {tensor.numel()} values of its {name} are not finite")


def _worst(site: Site, expected: Expectation, sizes: Sequence[int]) -> Measurement:
    for tokens in sizes:
        measured = measure(site, expected, tokens)
        if not _right(expected, measured):
            break
    return measured


def _right(expected: Expectation, measured: Measurement) -> bool:
    shared_right = measured.shared is None or same(measured.shared, 1.0)
    return measured.routes_right and shared_right and same(measured.factor, expected.factor)


def _doubt(site: Site, expected: Expectation, measured: Measurement) -> str | None:
    """Why a measurement that looks wrong may be what the model's authors meant."""
    if not measured.routes_right:
        return None
    if not expected.named:
        return "the block scales its output, and the config names no factor that we know"
    if same(measured.factor, 1.0) and given_factor(site) == 1.0:
        if measured.caveat:
            return measured.caveat
        if used_outside_block(site):
            return "the model applies the factor outside the MoE block, where probes do not reach"
    powers = (expected.factor**power for power in (-1, 0, 1, 2))
    if expected.routing is None and not any(same(measured.factor, power) for power in powers):
        return "the model's own routing scales its weights in a way that we do not know"
    return None


def _cause(site: Site, expected: Expectation, measured: Measurement) -> str:
    block, factor = type(site.block).__name__, expected.factor
    kernel = type(site.kernel or site.method).__name__
    inside = kernel if measured.monolithic else f"the router or {kernel}"
    if not measured.routes_right:
        return f"{inside} does not choose or weigh experts as the reference does. {REPORT_IT}"
    if expected.stream_divisor != 1.0 and same(measured.factor, factor**2):
        return (
            "in float16 the decoder layer divides everything else by the factor, and the layer "
            f"applies it as well. {USE_BFLOAT16}"
        )
    if same(measured.factor, factor):
        return f"{block} scales the shared experts by {measured.shared:.3g} too. Mend its code."
    if same(measured.factor, 1.0) and given_factor(site) == 1.0:
        return (
            f"{block} never applies the factor. Mend its code or, if this model is meant to ignore "
            "that key, set it to 1 with --hf-overrides."
        )
    if same(measured.factor, 1.0) and expected.routing is None:
        return "the model's own routing function is not given the factor. Apply it there."
    what = "the factor is applied twice: " if same(measured.factor, factor**2) else ""
    return (
        f"{what}{inside} multiplies by {measured.inner:.3g}, then the runner and {block} by "
        f"{measured.outer:.3g}. {REPORT_IT}"
    )
