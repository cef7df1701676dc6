"""The repairs that are certain: routing as the reference does, and a factor that was dropped."""

from dataclasses import replace

import torch

from moe_kernels import reference
from moe_kernels.accuracy import dense_weights
from moe_plugin.audit import keys
from moe_plugin.audit.fit import same
from moe_plugin.audit.measure import Measurement
from moe_plugin.audit.oracle import Oracle
from moe_plugin.audit.site import Broken

REROUTED = ("scoring_func", "renormalize", "num_expert_group", "topk_group")
MOST_ROUNDED = 0.1  # of the tokens may get other experts from a rounded bias that we cannot mend


def repair(oracle: Oracle, measured: Measurement) -> str | None:
    """Mend one fault, and say what it was. None if no repair is certain."""
    if oracle.rule is None or not oracle.rule.exact or measured.wrong_output:
        return None
    return _reroute(oracle) if measured.wrong_routing else _restore_factor(oracle, measured)


def contradiction(oracle: Oracle) -> str | None:
    """A key that the reference code does not follow, so that we cannot tell what is meant."""
    if oracle.rule is None or not oracle.rule.exact:
        return None
    routing, declared = oracle.rule.routing, oracle.site.declared_routing()
    for field, (key, value) in keys.stated(oracle.site.source.config).items():
        if field in REROUTED and getattr(routing, field) != value == getattr(declared, field):
            return (
                f"vLLM follows the config's {key}, and {oracle.reference.described} routes with "
                f"{field}={getattr(routing, field)}. If that is right, say so with --hf-overrides"
            )
    return None


def restore_bias(oracle: Oracle, may_repair: bool) -> str | None:
    """Compare the loaded bias with the checkpoint's. Says what was mended, or raises `Broken`.

    A bias is often large beside its spread, so 16 bits can lose much of what it says.
    """
    name, weights = oracle.bias_name, oracle.weights
    if oracle.rule is None or name not in weights.loaded or name in weights.borrowed:
        return None
    right, loaded = (
        weights.small[name].flatten(),
        weights.loaded[name].flatten().to(oracle.facts.device),
    )
    if (
        torch.allclose(loaded - loaded.mean(), right - right.mean(), atol=1e-5, rtol=0)
        if loaded.itemsize == 4
        else torch.equal(loaded.float(), right)
    ):
        return None
    routing = oracle.rule.routing
    chosen = [
        dense_weights(*reference.grouped_topk(oracle.made_up_logits, each), len(right)) != 0
        for each in (routing, replace(routing, e_score_correction_bias=loaded))
    ]
    share = float((chosen[0] != chosen[1]).any(1).float().mean())
    if not torch.equal(loaded, right.to(loaded.dtype)):
        raise Broken(f"the loaded {name} is not the checkpoint's")
    if share == 0:
        return None
    rounded = loaded.dtype
    fault = f"vLLM rounded {name} to {str(rounded).removeprefix('torch.')}"
    if may_repair and not oracle.facts.monolithic:
        bias = weights.loaded[name]
        bias.data = right.clone().view_as(bias)
        if oracle.site.reroute(e_score_correction_bias=bias):
            return fault
        bias.data = bias.data.to(rounded)
    if share > MOST_ROUNDED:
        raise Broken(f"{fault}, which gives {share:.0%} of the tokens other experts")
    return None


def _reroute(oracle: Oracle) -> str | None:
    assert oracle.rule is not None
    routing, declared = oracle.rule.routing, oracle.site.declared_routing()
    name = oracle.bias_name
    if contradiction(oracle) or routing.top_k != declared.top_k:
        return None
    if name and name not in oracle.weights.loaded:
        return None
    bias = oracle.weights.loaded[name] if name else None
    fields = {field: getattr(routing, field) for field in REROUTED}
    if not oracle.site.reroute(**fields, e_score_correction_bias=bias):
        return None
    changes = [
        f"{field}={getattr(declared, field)} for {value}"
        for field, value in fields.items()
        if getattr(declared, field) != value
    ]
    if (bias is None) != (declared.e_score_correction_bias is None):
        changes.append("a bias that plays no part" if bias is None else f"no {name}")
    if changes:
        return f"vLLM routed with {', '.join(changes)}"
    return "vLLM's router did not choose or weigh experts as the model asks"


def _restore_factor(oracle: Oracle, measured: Measurement) -> str | None:
    site, facts, factor = oracle.site, oracle.facts, oracle.factor
    if not all(same(gain, 1.0) for gain in (measured.inner, measured.factor, measured.rest or 1.0)):
        return None
    if facts.router_factor != factor:
        # The model's code may apply it where we could not look.
        unseen = measured.caveat or (measured.decoder is None and site.decoder_names_factor())
        if facts.given_factor != 1.0 or not oracle.reference.is_code or unseen:
            return None
        fault = "vLLM's model code never passed the factor to the layer"
    elif not facts.monolithic or measured.caveat:
        fault = "vLLM's router dropped the factor"
    elif site.rescale_kernel(factor):
        fault = f"vLLM's {facts.kernel} dropped the factor"
    else:
        return None
    return fault if site.reroute(routed_scaling_factor=factor) else None
