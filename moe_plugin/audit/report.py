"""What the audit says of one layer, for the log, the status route and `moe-plugin check`."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["ok", "repaired", "unverified", "refused"]


@dataclass(frozen=True)
class Finding:
    """
    Attributes:
        compared_with: The reference, where its weights came from, and which parts were compared.
        rounding_share: Of the probes' tokens, those that rounding gives other experts.
        whole: Whether the whole block could be run.
    """

    verdict: Verdict
    expected_factor: float | None = None
    measured_factor: float | None = None
    detail: str = ""
    repairs: tuple[str, ...] = ()
    compared_with: str = ""
    rounding_share: float | None = None
    whole: bool = False

    def describe(self) -> str:
        factors = {"expected": self.expected_factor, "measured": self.measured_factor}
        said = ", ".join(f"{k} {value:.3g}" for k, value in factors.items() if value is not None)
        detail = f" ({self.detail})" if self.detail else ""
        reference = self.compared_with.partition(";")[0]
        compared = f"compared with {reference}; " if reference else ""
        return f"{compared}routed_scaling_factor {said or 'unknown'}: {self.verdict}{detail}"
