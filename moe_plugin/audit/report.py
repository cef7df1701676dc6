"""What the audit says of one layer, for the log, the status route and `moe-plugin check`."""

from dataclasses import dataclass
from typing import Literal

from moe_plugin.adapter.layers import formats
from moe_plugin.adapter.layers.device import implementation
from moe_plugin.adapter.layers.routers import PluginRouter, beyond_routing
from moe_plugin.audit.site import Site

Verdict = Literal["ok", "repaired", "unverified", "refused"]
OURS = "moe-plugin"


@dataclass(frozen=True)
class Parts:
    """Who computes what, and why."""

    quantization: str
    router: str
    router_reason: str
    experts: str
    experts_reason: str


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    expected_factor: float | None = None
    measured_factor: float | None = None
    detail: str = ""
    repairs: tuple[str, ...] = ()


def parts_of(site: Site) -> Parts:
    router, method = site.runner.router, site.method
    quantization = type(method).__name__
    if weight_format := formats.weight_format(method):
        quantization = f"{weight_format} ({quantization})"

    choice = getattr(site.layer, "choice", None)
    experts = type(site.kernel or method).__name__
    if choice is None:
        experts_reason = f"the model has its own {type(site.layer).__name__}"
    elif choice.ours:
        experts, experts_reason = OURS, f"{choice.reason}: {implementation()}"
    else:
        experts_reason = choice.reason

    if method.is_monolithic:
        routed_by = (experts, "this kernel routes for itself")
    elif isinstance(router, PluginRouter) and router.stock_reason is None:
        routed_by = (OURS, implementation())
    else:
        reason = router.stock_reason if isinstance(router, PluginRouter) else beyond_routing(router)
        routed_by = (type(router).__name__.removeprefix("Plugin"), reason or "")
    return Parts(quantization, *routed_by, experts, experts_reason)


def describe(parts: Parts, finding: Finding) -> str:
    factors = {"expected": finding.expected_factor, "measured": finding.measured_factor}
    said = ", ".join(f"{name} {value:.3g}" for name, value in factors.items() if value is not None)
    return (
        f"weights {parts.quantization}; routing by {parts.router} ({parts.router_reason}); "
        f"experts by {parts.experts} ({parts.experts_reason}); "
        f"routed_scaling_factor {said or 'unknown'}: {finding.verdict}"
        + (f" ({finding.detail})" if finding.detail else "")
    )
