"""One batch through the real gate of the served block and of its reference.

The reference's experts and shared expert are the server's own kernels here, so quantization adds
no error and any format can be measured. `parts` compares those kernels with the checkpoint.
"""

import torch
from torch import Tensor

from moe_kernels.accuracy import row_errors
from moe_plugin.audit.fit import PLAIN_NOISE
from moe_plugin.audit.oracle import Oracle
from moe_plugin.audit.site import Broken, Trace, Unmeasurable


class Probe:
    """
    Attributes:
        trace: What the served block did with `x`.
        own: The reference's routing from its own float32 logits.
        logits: The served block's, if they are the reference's but for rounding. The reference
            then goes on from them, so that this rounding flips no token between the two.
        answer: The reference's routing and output.
        routed: What the served kernel gives for the reference's routing.
        rest: The reference's output without its routed experts.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.oracle, self.site, self.facts = oracle, oracle.site, oracle.facts
        self.real = self.site.source.real_weights
        self.x = oracle.inputs[: max(self.facts.sizes[-1] // 2 * 2, 2)]
        # A dummy gate gives every expert the same score.
        made_up = None if self.real or oracle.rule is None else oracle.made_up_logits[: len(self.x)]
        trace = self.site.run(self.x, made_up)
        if self.facts.dtype == torch.float16 and not trace.output.isfinite().all():
            self.x = self.x / 16  # random input may overflow where a model's own does not
            trace = self.site.run(self.x, made_up)
        self.trace, self.own = self._finite(trace), oracle.run(self.x)
        agree = made_up is not None or self._close(trace.logits, self.own.logits)
        self.logits = trace.logits if agree else None
        self._shared: Tensor | None = None
        self.answer = oracle.run(self.x, self.logits, self._experts, self._shared_expert)
        self.rest = oracle.run(self.x, self.logits, None, self._shared_expert).output

    @property
    def gates_differ(self) -> bool:
        return self.logits is None and self.own.logits is not None and self.trace.logits is not None

    def again(self, rows: Tensor) -> Trace:
        """The served block on a batch of these rows of `x`, which may repeat."""
        logits = None if self.trace.logits is None else self.trace.logits[rows]
        return self._finite(self.site.run(self.x[rows], logits, rows))

    def served_routed(self) -> Tensor:
        """The served experts' sum. If the block went around the layer, it is what is left over."""
        if self.trace.routed is not None:
            return self.trace.routed
        return (self.trace.output * self.facts.stream_divisor - self.rest) / self.trace.copies

    def reached(self) -> Tensor:
        """Which tokens have an expert on this rank."""
        reached = self.oracle.reaches_this_rank(self.answer)
        if reached.any() and not self.routed.abs().max() >= 4 * torch.finfo(self.facts.dtype).tiny:
            if self.real and not self.routed.any():
                raise Broken("its experts give only zeros")
            raise Unmeasurable("its experts' output is next to zero, as with dummy weights")
        return reached

    def kernel_noise(self) -> float:
        """How far a quantized kernel is from itself when only the rounding inside it changes."""
        if self.facts.noise <= PLAIN_NOISE:
            return 0.0
        moved = self.site.experts(self._hidden, 1.1 * self.answer.weights, self.answer.ids) / 1.1
        misses = row_errors(moved, self.routed)[self.routed.any(1)]
        return min(float(misses.median()), self.facts.noise)

    def _experts(self, hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        served = self.trace.hidden  # if it is the same but for rounding, which quantizing amplifies
        self._hidden = served if served is not None and self._close(served, hidden) else hidden
        self.routed = self.site.experts(self._hidden, weights, ids).float()
        return self.routed * self.trace.copies

    def _shared_expert(self, hidden: Tensor) -> Tensor:
        if not self.facts.has_shared:
            raise Broken(f"the reference has a shared expert, and {self.facts.block} has none")
        if self._shared is None:
            self._shared = self.site.shared(hidden).float()
        return self._shared.clone()

    def _close(self, served: Tensor | None, right: Tensor | None) -> bool:
        if served is None or right is None or served.shape != right.shape:
            return False
        return float(row_errors(served, right).median()) <= self.facts.gate_noise

    def _finite(self, trace: Trace) -> Trace:
        of_gate = trace.logits is not None and bool(trace.logits.isnan().any())
        if not of_gate and trace.output.isfinite().all():
            return trace
        fault = "its gate gives NaN" if of_gate else "its output is not finite"
        if not self.real:
            raise Unmeasurable(f"{fault}, with dummy weights")
        raise Broken(self.site.not_finite(experts_too=True) or fault)
