"""The repairs that are certain. Each acts inside vLLM's opaque op, unseen by compiled graphs."""

from moe_plugin.adapter.layers.routed_experts import PluginRoutedExperts
from moe_plugin.adapter.layers.routers import PluginRouter
from moe_plugin.audit.baseline import groups_for_kernel
from moe_plugin.audit.expectation import Expectation, given_factor
from moe_plugin.audit.fit import same
from moe_plugin.audit.measure import Measurement
from moe_plugin.audit.site import Site
from moe_plugin.quirks import OMITS_FACTOR


def repair(site: Site, expected: Expectation, measured: Measurement) -> str | None:
    """Mend one fault, and say what it was. None if no repair is certain."""
    router, layer, routing = site.runner.router, site.layer, expected.routing
    if routing is None or not isinstance(router, PluginRouter):
        return None
    if not measured.routes_right:
        groups = groups_for_kernel(site, expected)
        vars(layer).update(groups)
        router.correct(**groups, scoring_func=routing.scoring_func)
        if groups:
            return "vLLM chose experts by group where groups play no part"
        return "vLLM's router did not choose or weigh experts as the model asks"
    if not (same(measured.inner, 1.0) and same(measured.outer, 1.0)):
        return None
    if type(site.block).__name__ in OMITS_FACTOR and given_factor(site) == 1.0:
        layer.routed_scaling_factor = expected.factor
        fault = "vLLM's model code never passed the factor to the layer"
    elif layer.routed_scaling_factor != expected.factor:
        return None  # the model did not ask the router for it, and may have its reasons
    elif not measured.monolithic:
        fault = "vLLM's router dropped the factor"
    elif isinstance(layer, PluginRoutedExperts):
        layer.kernel_correction = expected.factor
        fault = f"vLLM's {type(site.kernel or site.method).__name__} dropped the factor"
    else:
        return None
    router.correct(routed_scaling_factor=expected.factor)
    return fault
