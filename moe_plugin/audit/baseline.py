"""The routed output that a layer would give with a factor of 1, from its own kernel.

Whatever the weights' format, the kernel can be run with routing weights that we know.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.functional import softplus

from moe_kernels import reference
from moe_plugin.adapter.layers.experts import library_experts
from moe_plugin.audit import probes
from moe_plugin.audit.expectation import Expectation
from moe_plugin.audit.fit import fit, same
from moe_plugin.audit.isolation import patched
from moe_plugin.audit.passes import Trace
from moe_plugin.audit.site import Site, Unmeasurable

ANCHOR_MISFIT = 0.25  # the kernel and the reference need not quantize activations alike
ANCHOR_TOLERANCE = 0.1


def baseline(site: Site, trace: Trace, expected: Expectation) -> tuple[Tensor, bool]:
    """The output, and whether the layer's router disagrees with the reference."""
    if site.method.is_monolithic:
        return _monolithic(site, trace, expected), False
    router = site.runner.router
    weights, ids = router.select_experts(
        trace.hidden, trace.logits, site.method.topk_indices_dtype, input_ids=trace.input_ids
    )
    disagrees = False
    if expected.routing is None:
        weights = weights / _factor_in_weights(site, trace, weights, ids, expected)
    else:
        weights, right = reference.grouped_topk(trace.logits, expected.routing)
        right = router._apply_eplb_mapping(right).to(ids.dtype)
        disagrees = not torch.equal(ids.long().sort(1).values, right.long().sort(1).values)
        ids = right
    with _without_factor(site):
        output = site.layer.forward_modular(trace.hidden.clone(), weights.clone(), ids.clone())
    return output.double() / _factor_in_kernel(
        site, trace, weights, ids, output, expected
    ), disagrees


def _monolithic(site: Site, trace: Trace, expected: Expectation) -> Tensor:
    """This kernel routes for itself, so we steer it through its logits."""
    logits, rescale = trace.logits, trace.logits.new_ones(len(trace.logits))
    if expected.routing is not None:
        logits, rescale = probes.only_chosen(logits, expected.routing)
    logits = site.runner.router.prepare_monolithic_logits(logits)
    groups = {} if expected.routing is None else groups_for_kernel(site, expected)
    with _without_factor(site), patched(site.layer, **groups):
        output = site.layer.forward_monolithic(trace.hidden.clone(), logits, trace.input_ids)
    return output.double() * rescale[:, None]


def groups_for_kernel(site: Site, expected: Expectation) -> dict[str, int]:
    """The layer's attributes to change, if the model gave it groups that should play no part."""
    routing, layer = expected.routing, site.layer
    ungrouped = routing is not None and routing.num_expert_group == 1
    if ungrouped and (layer.topk_group or 1) < (layer.num_expert_group or 1):
        return {"num_expert_group": 1, "topk_group": 1}
    return {}


@contextmanager
def _without_factor(site: Site) -> Iterator[None]:
    """Hide the factor from everything below the router that holds it."""
    with ExitStack() as stack:
        for holder in (site.layer, site.method, site.kernel):
            for name in ("routed_scaling_factor", "kernel_correction"):
                if hasattr(holder, name):
                    stack.enter_context(patched(holder, **{name: 1.0}))
        yield


def _factor_in_weights(
    site: Site, trace: Trace, weights: Tensor, ids: Tensor, expected: Expectation
) -> float:
    """What a model's own routing function multiplied its scores, or their shares, by."""
    if expected.factor == 1.0:
        return 1.0
    top_k, logits = site.layer.top_k, trace.logits.float()
    weights, ids = weights[:, :top_k], ids[:, :top_k].long()
    units = []
    if site.runner.router.eplb_state is None and int(ids.max()) < logits.shape[1]:
        for scores in (logits.softmax(1), logits.sigmoid(), softplus(logits).sqrt()):
            units.append(scores.gather(1, ids.clamp(min=0)) * (weights != 0))
    if site.layer.renormalize:
        units.append(weights / weights.sum(1, keepdim=True))
    for unit in units:
        ratios = (weights / unit)[unit != 0]
        if len(ratios) and same(float(ratios.max()), float(ratios.min()), 0.02):
            return float(ratios.mean())
    raise Unmeasurable("the model's own routing weights follow no rule that we know")


def _factor_in_kernel(
    site: Site, trace: Trace, weights: Tensor, ids: Tensor, output: Tensor, expected: Expectation
) -> float:
    """The factor, or its inverse, if a kernel that we hid it from applied it all the same.

    Only the weights can tell that from larger weights, so this needs them in the plain layout.
    """
    if site.kernel is None or site.kernel.post_gemm2_hook is not None:
        return 1.0
    if same(expected.factor, 1.0, 2 * ANCHOR_TOLERANCE):
        return 1.0
    layer, rows = site.layer, output.float().norm(dim=1).topk(1).indices
    try:
        experts = library_experts(
            site.kernel, layer.w13_weight, layer.w2_weight, expert_map=layer._expert_map
        )
        computed = reference.fused_experts(trace.hidden[rows], weights[rows], ids[rows], experts)
    except Exception:
        return 1.0  # another format, which need not even be held in tensors
    gain, misfit = fit(output[rows, : computed.shape[1]], computed[:, : output.shape[1]])
    suspects = (expected.factor, 1 / expected.factor) if misfit <= ANCHOR_MISFIT else ()
    return next((suspect for suspect in suspects if same(gain, suspect, ANCHOR_TOLERANCE)), 1.0)
