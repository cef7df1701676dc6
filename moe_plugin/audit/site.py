"""What the audit may see of a served MoE block, and do to it. `adapter/blocks` provides it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_kernels import Routing
from moe_plugin.audit.checkpoint import Checkpoint
from moe_plugin.log import logger, summary


class Unmeasurable(Exception):
    """This could not be run. The message says why."""


class Broken(Exception):
    """The block cannot be right, and no repair is certain. The message says why.

    Attributes:
        gain: What the experts' kernel multiplies their output by, if that is the fault.
    """

    def __init__(self, message: str, gain: float = 1.0) -> None:
        super().__init__(message)
        self.gain = gain


@contextmanager
def unmeasurable_on_error(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Code that cannot run outside a real forward pass is unmeasured, not wrong.

    Without `kinds` this takes any error, so it goes only around a model's own code.
    """
    try:
        yield
    except (Broken, Unmeasurable):
        raise
    except kinds or Exception as error:  # noqa: B030
        logger.debug("moe-plugin: %s failed", what, exc_info=True)
        raise Unmeasurable(f"{what} failed with {summary(error)}") from error


@dataclass(frozen=True, eq=False)
class Source:
    """Where a model came from.

    Attributes:
        config: The checkpoint's config as it is stored, with the user's overrides.
        model_type: The name under which the server knows it, for a config that has none.
        name: The hub name or the folder, and `revision` its version on the hub.
        checkpoint: The files that were just loaded. None if they cannot be read again.
        real_weights: False for a server's dummy weights.
        draft: Whether this model proposes tokens for another.
        trusted: Whether the user lets the model's own code run.
    """

    config: dict[str, Any]
    model_type: str = ""
    name: str = ""
    revision: str | None = None
    checkpoint: Checkpoint | None = None
    real_weights: bool = True
    draft: bool = False
    trusted: bool = False


@dataclass(frozen=True)
class Shard:
    """This rank holds `width` of an MLP's intermediate features, as part `rank` of `ranks`.

    If it is `padded`, the last ranks may hold fewer.
    """

    rank: int
    ranks: int
    width: int
    padded: bool = False


@dataclass(frozen=True)
class Facts:
    """
    Attributes:
        name: The layer's, as in `model.layers.3.mlp.experts`.
        block, kernel: The names of their classes, for messages.
        hidden, experts_hidden: The width of the block's input, and of the experts'.
        num_logits: The gate's outputs, which may count identity experts too.
        sizes: The token counts at which the block's kernels change, and its largest batch last.
        noise: The relative error that rounding may give a token in the experts' formats.
        gate_noise: The same for the gate and for projections around the experts.
        static_scales: Whether activations are quantized for the sizes that calibration saw.
        router_factor, runner_factor: The factor that the model's code handed to each.
        monolithic: Whether the experts' kernel routes for itself.
        own_routing: Why the routing is not one of the server's standard ones, if it is not.
        plain_activation: Whether the experts have no biases, and no clamp in their activation.
        stream_divisor: What the residual stream, and so the block's output, is kept divided by.
        known_fault: A mistake in the decoder layer that no probe of the block can see.
        local_experts: Each expert on this rank, as its id for `Site.experts` and in the checkpoint.
        experts_shards: What this rank may hold of each expert. Loaders differ where they pad.
        shared_shard: None if there is no shared expert.
    """

    name: str
    block: str
    kernel: str
    dtype: torch.dtype
    device: torch.device
    hidden: int
    experts_hidden: int
    num_experts: int
    num_logits: int
    sizes: tuple[int, ...]
    noise: float
    gate_noise: float
    static_scales: bool
    router_factor: float
    runner_factor: float
    monolithic: bool
    own_routing: str | None
    plain_activation: bool
    has_shared: bool
    stream_divisor: float
    known_fault: str | None
    local_experts: dict[int, int]
    experts_shards: tuple[Shard, ...]
    shared_shard: Shard | None

    @property
    def given_factor(self) -> float:
        return self.router_factor * self.runner_factor


@dataclass(frozen=True)
class Trace:
    """One call of the block. The tensors that are None were not seen, as it took another way.

    Attributes:
        output: As if each of the other ranks had added the same share as this one.
        hidden, logits: What went into the router and the experts.
        routed: This rank's share of the experts' weighted sum, before anything else scaled it.
        copies: How many ranks' shares of that sum belong in the output.
    """

    output: Tensor
    hidden: Tensor | None
    logits: Tensor | None
    routed: Tensor | None
    copies: int


class Site(Protocol):
    """Each call runs on this rank alone, leaves no trace, and may raise `Unmeasurable`."""

    source: Source
    facts: Facts

    def run(
        self, x: Tensor, logits: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Trace:
        """The whole block. `logits` replace the gate's. `token_ids` count from 0 by default."""

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The router alone: weights and ids."""

    def experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """The experts' kernel alone, with the factor hidden from it."""

    def shared(self, x: Tensor) -> Tensor:
        """The shared expert alone: its down projection's result, summed over the ranks."""

    def decoder_gain(self) -> float | None:
        """How many times the decoder layer adds the block's output. None if it does more."""

    def decoder_names_factor(self) -> bool:
        """Whether the code above the block mentions a factor."""

    def declared_routing(self) -> Routing:
        """The routing that the server's code for the model asked for, without the factor."""

    def small_tensors(self) -> dict[str, Tensor]:
        """The block's parameters and buffers, but for those of its routed and shared experts."""

    def loaded_mlp(self, expert: int | None) -> dict[str, Tensor] | None:
        """An expert's, or the shared expert's, `gate_up` and `down`, their biases, and `norm`.

        None if the server has laid them out in a way that we cannot read.
        """

    def not_finite(self, experts_too: bool) -> str | None:
        """A sentence that names a parameter with values that are not finite, if there is one."""

    def reroute(self, **fields: Any) -> bool:
        """Route with these fields of `Routing` from now on. False if that cannot be done."""

    def rescale_kernel(self, factor: float) -> bool:
        """Multiply what a kernel that routes for itself gives. False if that cannot be done."""
