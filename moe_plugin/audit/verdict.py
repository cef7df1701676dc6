"""From measurements to a verdict."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from moe_plugin.audit import keys
from moe_plugin.audit.fit import same
from moe_plugin.audit.measure import Measurement, measure
from moe_plugin.audit.oracle import Oracle
from moe_plugin.audit.parts import compare_parts
from moe_plugin.audit.repairs import contradiction, repair, restore_bias
from moe_plugin.audit.report import Finding, Verdict
from moe_plugin.audit.site import Broken, Site, Unmeasurable, unmeasurable_on_error

MOST_REPAIRS = 4  # the bias, the choice of experts, the model's factor, the kernel's
# What a config or a tensor of an unknown form makes the audit's own steps raise. A missing
# attribute is not among them: that means a vLLM that we do not know, and stops the start.
MISFITS = (ArithmeticError, LookupError, RuntimeError, StopIteration, TypeError, ValueError)
USE_BFLOAT16 = "Serve with --dtype bfloat16"
REPORT_IT = "Try another --moe-backend or quantization, and report this to vLLM"


@torch.no_grad()
def audit(
    site: Site, *, first: bool = True, may_repair: bool = True, earlier_repairs: Sequence[str] = ()
) -> Finding:
    """Compare a block with its reference, repair it where that is certain, and compare again.

    Args:
        first: Whether it is the first of its kind. Only that one gets the largest batch.
        earlier_repairs: Those of an earlier load, which still hold.
    """
    run = _Audit(site, first, may_repair, list(earlier_repairs))
    models_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with unmeasurable_on_error("the audit", *MISFITS):
            return run.judge()
    except Broken as fault:
        if run.measured is not None:
            run.measured = replace(run.measured, factor=run.measured.factor * fault.gain)
        return run.finding("refused", f"{fault}.")
    except Unmeasurable as reason:
        if site.facts.known_fault:
            return run.finding("refused", f"{site.facts.known_fault}. {USE_BFLOAT16}.")
        if run.wrong:
            return run.finding("refused", f"{run.wrong}.")
        return run.finding("unverified", str(reason))
    finally:
        torch.set_default_dtype(models_dtype)


class _Audit:
    """
    Attributes:
        wrong: The cause of a mismatch that was measured, until a repair is measured to mend it.
    """

    def __init__(self, site: Site, first: bool, may_repair: bool, mended: list[str]) -> None:
        self.site, self.first, self.may_repair, self.mended = site, first, may_repair, mended
        self.oracle: Oracle | None = None
        self.measured: Measurement | None = None
        self.wrong: str | None = None
        self.parts: list[str] = []

    def judge(self) -> Finding:
        site, facts = self.site, self.site.facts
        if site.source.real_weights and (fault := site.not_finite(experts_too=False)):
            raise Broken(fault)
        self.oracle = oracle = Oracle(site)
        if oracle.weights.layer is not None:
            oracle.weights.check_bias()
            oracle.weights.layer.check_complete(facts.num_experts)
        if oracle.factor != 1.0 and not oracle.applies_factor():
            raise Broken(
                f"{oracle.reference.described} never applies the factor that the config names. If "
                "this model is meant to ignore that key, set it to 1 with --hf-overrides"
            )
        if fault := restore_bias(oracle, self.may_repair):
            self._note(fault)
        measured = self._measure_and_repair(oracle)
        if facts.known_fault:
            raise Broken(f"{facts.known_fault}. {USE_BFLOAT16}")
        if self.wrong:
            raise Broken(self.wrong)
        caveat = measured.caveat or oracle.reference.gap
        try:
            self.parts = compare_parts(oracle, self.first)
        except Unmeasurable as reason:
            caveat = caveat or str(reason)
        if measured.decoder is None and oracle.factor != 1.0 and site.decoder_names_factor():
            caveat = caveat or "the code above the block uses the factor, and could not be run"
        notes = "; ".join([*self.mended, caveat] if caveat else self.mended)
        verdict: Verdict = "repaired" if self.mended else "unverified" if caveat else "ok"
        return self.finding(verdict, notes, whole=not caveat)

    def _measure_and_repair(self, oracle: Oracle) -> Measurement:
        """If the repairs do not mend it, what is reported is the fault as it was found."""
        self.measured = measured = measure(oracle, self.first)
        _adopt_unknown_key(oracle, measured)
        tried: list[str] = []
        while not measured.right(oracle.factor) and not _unseen(oracle, measured):
            self.wrong = self.wrong or _cause(oracle, measured)
            fault = repair(oracle, measured) if self.may_repair else None
            if fault is None or fault in tried or len(tried) == MOST_REPAIRS:
                return measured
            tried.append(fault)
            measured = measure(oracle, self.first)
        for fault in tried:
            self._note(fault)
        self.measured, self.wrong = measured, None
        return measured

    def _note(self, fault: str) -> None:
        self.mended += [] if fault in self.mended else [fault]

    def finding(self, verdict: Verdict, detail: str, whole: bool = False) -> Finding:
        oracle, measured = self.oracle, self.measured
        share = measured.rounding_share if measured else None
        return Finding(
            verdict,
            oracle.factor if oracle else None,
            round(measured.factor, 4) if measured and not measured.caveat else None,
            detail,
            tuple(self.mended),
            self._compared(oracle, measured) if oracle and measured else "",
            None if share is None else round(share, 4),
            whole,
        )

    def _compared(self, oracle: Oracle, measured: Measurement) -> str:
        weights = oracle.weights
        origin = "the loaded weights" if weights.layer is None else "the checkpoint's router"
        if weights.layer is not None and weights.borrowed:
            origin += f", but the loaded {', '.join(weights.borrowed)}"
        said = [f"{oracle.reference.described} and {origin}"]
        if measured.caveat:
            said.append("the router only")
        else:
            said.append(
                "the block" if measured.decoder is None else "the block and the decoder layer"
            )
        return "; ".join(said + (self.parts or ["no expert's weights or activation"]))


def _adopt_unknown_key(oracle: Oracle, measured: Measurement) -> None:
    """A model with no reference code may spell its factor in a way of its own."""
    if oracle.named or oracle.reference.is_code or same(measured.factor, oracle.factor):
        return
    for key, value in keys.flatten(oracle.site.source.config).items():
        is_scale = "scal" in key and isinstance(value, int | float)
        if is_scale and ("rout" in key or "moe" in key) and same(measured.factor, value):
            oracle.factor, oracle.named = float(value), True
            vars(oracle.reference.block).update(routed_scaling_factor=oracle.factor)
            del oracle.rule


def _unseen(oracle: Oracle, measured: Measurement) -> bool:
    """Whether the factor is missing only because the code that may apply it could not be run."""
    absent = (
        same(measured.factor, 1.0)
        and same(measured.rest or 1.0, 1.0)
        and oracle.facts.given_factor == 1.0
    )
    hidden = measured.caveat or (measured.decoder is None and oracle.site.decoder_names_factor())
    return absent and bool(hidden) and not (measured.wrong_routing or measured.wrong_output)


def _cause(oracle: Oracle, measured: Measurement) -> str:
    facts, factor = oracle.facts, oracle.factor
    inside = facts.kernel if facts.monolithic else f"the router or {facts.kernel}"
    if measured.wrong_routing:
        advice = contradiction(oracle) or REPORT_IT
        fault = f"{inside} does not choose or weigh experts as it should"
        return f"{fault}: {measured.wrong_routing}. {advice}"
    size = f"at {measured.tokens} token{'s' * (measured.tokens != 1)}, " if measured.tokens else ""
    if measured.wrong_output:
        return f"{size}{measured.wrong_output}. {REPORT_IT}"
    if facts.stream_divisor != 1.0 and same(measured.factor, factor**2):
        return (
            "in float16 the decoder layer divides everything else by the factor, and the layer "
            f"applies it as well. {USE_BFLOAT16}"
        )
    if measured.decoder is not None and not same(measured.decoder, 1.0):
        gain = f"{measured.decoder:.3g}"
        return f"the decoder layer multiplies the block's output by {gain}. Mend its code"
    if same(measured.factor, factor):
        return (
            f"{size}the shared experts or identity experts of {facts.block} count "
            f"{measured.rest:.3g} times what they should. Mend its code"
        )
    if same(measured.factor, 1.0) and facts.given_factor == 1.0:
        return (
            f"{facts.block} never applies the factor. Mend its code or, if this model is meant to "
            "ignore that key, set it to 1 with --hf-overrides"
        )
    if same(measured.factor, 1.0) and facts.own_routing:
        return "the model's own routing function is not given the factor. Apply it there"
    what = (
        "the factor is applied twice: "
        if factor != 1.0 and same(measured.factor, factor**2)
        else ""
    )
    outer = measured.factor / measured.inner if measured.inner else 1.0
    return (
        f"{what}{size}{inside} multiplies by {measured.inner:.3g}, then the runner and "
        f"{facts.block} by {outer:.3g}. {REPORT_IT}"
    )
