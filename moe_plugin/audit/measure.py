"""Comparing a served block with its reference: the routing, the factor, and what is added."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe_kernels.accuracy import dense_weights, row_errors
from moe_plugin.audit import rule
from moe_plugin.audit.fit import FACTOR_TOLERANCE, PLAIN_NOISE, fit, same
from moe_plugin.audit.oracle import Oracle
from moe_plugin.audit.probe import Probe
from moe_plugin.audit.site import Unmeasurable, unmeasurable_on_error

TYPICAL_ERROR = 0.012  # of the median token. A bias of spread 0.02 in the weights gives 0.02.
WORST_ERROR = 0.05
FEWEST_FIRM = 8
LOOSE_SHARE = 0.12  # of the tokens may flip, if we cannot tell which of them are near a tie
REPEATED_TOKENS = 16
MOST_DRIFT = 0.45  # between two kernels on one token, in any format: below a lost factor of 2


@dataclass(frozen=True)
class Measurement:
    """
    Attributes:
        inner: The factor that the router and the kernel applied.
        factor: The factor that arrives at the decoder layer's output.
        rest: The same for shared and identity experts, which should be 1. None if there are none.
        wrong_routing: How the choice or the weights of the experts differ, if they do.
        wrong_output: How else the block differs, if it does.
        rounding_share: Of the tokens, those that rounding sends to other experts.
        decoder: The decoder layer's part in `factor` and `rest`. None if it was not measured.
        tokens: The size of the batch.
        caveat: Why only the router was measured, if so. Then `factor` is partly read, not measured.
    """

    inner: float
    factor: float
    rest: float | None = None
    wrong_routing: str | None = None
    wrong_output: str | None = None
    rounding_share: float | None = None
    decoder: float | None = None
    tokens: int = 0
    caveat: str | None = None

    def right(self, factor: float) -> bool:
        wrong = self.wrong_routing or self.wrong_output
        return not wrong and same(self.factor, factor) and (self.rest is None or same(self.rest, 1))

    def through(self, decoder: float | None) -> "Measurement":
        if decoder is None:
            return self
        rest = None if self.rest is None else self.rest * decoder
        return replace(self, factor=self.factor * decoder, rest=rest, decoder=decoder)


def measure(oracle: Oracle, largest: bool) -> Measurement:
    """Measure the block, or failing that its router. Raises `Unmeasurable` or `Broken`.

    Args:
        largest: Whether to probe the largest batch too.
    """
    try:
        if unknown := oracle.weights.unmatched:
            raise Unmeasurable(f"no reference code or config key explains its {unknown[0]}")
        return _measure_block(Probe(oracle), largest)
    except Unmeasurable as reason:
        if oracle.rule is None or not oracle.rule.exact:
            raise
        try:
            measured = _measure_router(oracle, oracle.rule)
        except Unmeasurable:
            raise reason from None
        return replace(measured, caveat=f"only its router was measured, because {reason}")


def _measure_block(probe: Probe, largest: bool) -> Measurement:
    routed, rows = _measure_routing(probe)
    if routed.wrong_routing:
        return routed
    measured = _fit_output(probe, probe.trace.output[rows], rows, routed)
    decoder, sizes = _decoder_ratio(probe.oracle), probe.facts.sizes
    for tokens in sizes if largest else sizes[:-1]:
        if not measured.through(decoder).right(probe.oracle.factor):
            break
        measured = _at_size(probe, rows[:REPEATED_TOKENS], tokens, measured)
    return measured.through(decoder)


def _measure_routing(probe: Probe) -> tuple[Measurement, Tensor]:
    """Read from the experts' output, so that a kernel which routes for itself is covered too.

    Also the rows that were routed right, those furthest from a tie first.
    """
    oracle, tokens, reached = probe.oracle, len(probe.x), probe.reached()
    firmness = None if probe.logits is None else _firmness(oracle, probe.logits)
    judged = reached if firmness is None else reached & (firmness > 1)
    if judged.sum() < min(FEWEST_FIRM, tokens // 8 + 1):
        raise Unmeasurable("too few tokens reach this rank's experts by more than rounding")
    served = probe.served_routed()
    gain = fit(served[judged], probe.routed[judged]).gain
    misses = row_errors(served, gain * probe.routed)
    tight = misses[judged].median() <= TYPICAL_ERROR and misses[judged].max() <= WORST_ERROR
    noise = 0.0 if tight else probe.kernel_noise()
    matched = misses <= max(WORST_ERROR, 3 * noise)

    exact = firmness is not None and oracle.rule is not None and oracle.rule.exact
    typical = max(PLAIN_NOISE if probe.logits is None else TYPICAL_ERROR, 1.5 * noise)
    wrong = _wrong_routing(misses[judged], matched[judged], exact, typical)
    if wrong and probe.gates_differ:
        wrong = f"its gate's logits are not those of {oracle.reference.described}"
    flipped = (
        (oracle.dense_weights(probe.own) != 0) != (oracle.dense_weights(probe.answer) != 0)
    ).any(1)
    share = float((flipped | (reached & ~matched)).float().mean())
    in_weights = oracle.rule.routing.routed_scaling_factor if oracle.rule else None
    inner = gain * (in_weights or oracle.factor)
    measured = Measurement(
        inner,
        inner * probe.facts.runner_factor,
        wrong_routing=wrong,
        rounding_share=share if probe.real and not wrong else None,
        tokens=tokens,
    )
    rows = (judged & matched).nonzero()[:, 0]
    return measured, rows if firmness is None else rows[firmness[rows].argsort(descending=True)]


def _wrong_routing(misses: Tensor, matched: Tensor, exact: bool, typical: float) -> str | None:
    """
    Args:
        misses, matched: For each token that is judged, its error and whether that is small.
        exact: Whether the tokens that are near a tie could be told, and were left out.
        typical: The error that the median token may have.
    """
    wrong = int((~matched).sum())
    if wrong > (0 if exact else LOOSE_SHARE * len(matched)):
        return f"{wrong} of {len(matched)} tokens get other experts or weights than the reference's"
    if misses.median() > typical:
        return f"the experts' weights are {misses.median():.1%} off the reference's"
    return None


def _fit_output(probe: Probe, output: Tensor, rows: Tensor, like: Measurement) -> Measurement:
    """Fit the block's output as a multiple of the routed part plus a multiple of the rest."""
    output, rest = output.double() * probe.facts.stream_divisor, probe.rest[rows].double()
    routed = probe.answer.output[rows].double() - rest
    parts = torch.stack([routed, rest] if rest.any() else [routed]).flatten(1)
    gains = torch.linalg.pinv((parts @ parts.T).cpu()) @ (parts @ output.flatten()).cpu()
    misses = row_errors(output, (gains.to(parts) @ parts).view_as(output))
    return replace(
        like,
        factor=float(gains[0]) * probe.oracle.factor,
        rest=float(gains[1]) if len(gains) > 1 else None,
        wrong_output=None if _within(misses, probe.facts.noise) else _off(probe, misses),
    )


def _at_size(probe: Probe, rows: Tensor, tokens: int, measured: Measurement) -> Measurement:
    """`measured`, if a batch of so many of the same tokens agrees with the first batch."""
    facts, first = probe.facts, probe.trace
    batch = rows.repeat(tokens // len(rows) + 1)[:tokens]
    trace = probe.again(batch)
    some = torch.arange(tokens - 1, -1, -(tokens // len(probe.x) + 1), device=batch.device)
    # Another size may get another kernel, which quantizes in its own way.
    drift = facts.noise if facts.noise <= PLAIN_NOISE else min(2 * facts.noise, MOST_DRIFT)
    misses, inner = row_errors(trace.output[some], first.output[batch[some]]), measured.inner
    if trace.routed is not None and first.routed is not None:  # a shared expert could hide it
        routed = trace.routed[some], first.routed[batch[some]]
        misses, inner = torch.maximum(misses, row_errors(*routed)), inner * fit(*routed).gain
    if _within(misses, drift):
        return measured
    measured = replace(measured, inner=inner, tokens=tokens)
    other = _fit_output(probe, trace.output[some], batch[some], measured)
    explained = not same(other.factor, measured.factor, 2 * FACTOR_TOLERANCE)
    return other if explained else replace(other, wrong_output=_off(probe, misses))


def _within(misses: Tensor, noise: float) -> bool:
    return bool(misses.median() <= noise and misses.max() <= min(3 * noise, 1.5 * MOST_DRIFT))


def _off(probe: Probe, misses: Tensor) -> str:
    return f"its output is up to {misses.max():.0%} off that of {probe.oracle.reference.described}"


def _decoder_ratio(oracle: Oracle) -> float | None:
    """What the served decoder layer multiplies the block's output by, beyond the reference's."""
    served = expected = None
    with suppress(Unmeasurable):
        served = oracle.site.decoder_gain()
    if served is None:
        return None
    with suppress(Unmeasurable), unmeasurable_on_error("the reference's decoder layer"):
        expected = oracle.reference.decoder_gain(oracle.facts.hidden)
    if expected:
        return served / expected
    # Without a reference, a gain is judged only if it is 1, the factor or its inverse.
    return served if any(same(served, oracle.factor**power) for power in (-1, 0, 1)) else None


def _firmness(oracle: Oracle, logits: Tensor) -> Tensor | None:
    if oracle.rule is None:
        return None
    bias = oracle.site.declared_routing().e_score_correction_bias
    return rule.firmness(logits, oracle.rule.routing, torch.float32 if bias is None else bias.dtype)


def _measure_router(oracle: Oracle, right: rule.Rule) -> Measurement:
    facts, logits = oracle.facts, oracle.made_up_logits.bfloat16()
    wanted = oracle.dense_weights(oracle.run(oracle.inputs, logits))
    firmness = _firmness(oracle, logits)
    assert firmness is not None
    firm = (firmness > 1) & wanted.any(1)
    if firm.sum() < FEWEST_FIRM:
        raise Unmeasurable("rounding decides the experts of nearly every token")
    got = dense_weights(*oracle.site.route(logits), facts.num_experts)[firm]
    gain, misses = fit(got, wanted[firm])
    matched = (misses <= WORST_ERROR) & ((got != 0) == (wanted[firm] != 0)).all(1)
    inner = gain * (right.routing.routed_scaling_factor or 1.0)
    guarded = facts.stream_divisor != 1.0 and facts.has_shared
    factor = inner * facts.runner_factor * (1.0 if guarded else facts.stream_divisor)
    wrong = _wrong_routing(misses, matched, exact=True, typical=TYPICAL_ERROR)
    return Measurement(inner, factor, wrong_routing=wrong)
