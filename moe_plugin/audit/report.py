"""What the audit says of one layer, for the log, the status route and `moe-plugin check`."""

from dataclasses import dataclass
from typing import Literal

from moe_plugin.adapter.layers.served import ServedBy, served_by
from moe_plugin.audit.site import Site

Verdict = Literal["ok", "repaired", "unverified", "refused"]
OURS = "moe-plugin"


Parts = ServedBy


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    expected_factor: float | None = None
    measured_factor: float | None = None
    detail: str = ""
    repairs: tuple[str, ...] = ()


def parts_of(site: Site) -> Parts:
    return served_by(site.runner)


def describe(parts: Parts, finding: Finding) -> str:
    factors = {"expected": finding.expected_factor, "measured": finding.measured_factor}
    said = ", ".join(f"{name} {value:.3g}" for name, value in factors.items() if value is not None)
    return (
        f"weights {parts.quantization}; routing by {parts.router} ({parts.router_reason}); "
        f"experts by {parts.experts} ({parts.experts_reason}); "
        f"routed_scaling_factor {said or 'unknown'}: {finding.verdict}"
        + (f" ({finding.detail})" if finding.detail else "")
    )
