"""One layer's reference with its weights: what the block should give, and how it should route."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moe_kernels import Routing
from moe_kernels.accuracy import dense_weights
from moe_plugin import quirks
from moe_plugin.audit import keys
from moe_plugin.audit.factor import FactorError, configured_factor
from moe_plugin.audit.reference.base import ExpertsCall, Reference, SharedCall
from moe_plugin.audit.reference.keyed import KeyedBlock
from moe_plugin.audit.reference.library import reference_for
from moe_plugin.audit.rule import Rule, find_rule
from moe_plugin.audit.site import Broken, Site, Unmeasurable, unmeasurable_on_error
from moe_plugin.audit.weights import Weights, layer_number
from moe_plugin.log import logger

TOKENS = 272  # past 256, where servers and kernels commonly change their ways
MOST_DRAWS = 16
PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.mm)


@dataclass(frozen=True)
class Answer:
    """
    Attributes:
        weights, ids: What the reference handed its experts.
        logits: What its own gate gave. None if it has no product of the expected shape.
    """

    output: Tensor
    weights: Tensor
    ids: Tensor
    logits: Tensor | None


def noise(*shape: int, seed: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device)


class Oracle:
    """
    Attributes:
        factor: The config's `routed_scaling_factor`; failing that, the reference's default.
        named: Whether the config names one.
        experts_shard: What this rank holds of each expert. None for as long as that is not known.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.facts, config = site, site.facts, site.source.config
        try:
            configured = configured_factor(config, self.facts.given_factor)
        except FactorError as error:
            raise Broken(str(error)) from error
        if doubt := keys.impossible(config) or quirks.ambiguity(keys.flatten(config)):
            raise Broken(doubt)
        self.experts_shard = next((s for s in self.facts.experts_shards if not s.padded), None)
        self.named = configured is not None
        self.factor = configured or self.facts.given_factor
        reference = reference_for(site.source, layer_number(self.facts.name))
        if reference is None or not self._adopt(reference):
            self.reference: Reference = KeyedBlock(
                config, self.facts, self._declared(), self.factor
            )
            self.weights = Weights(site, self.reference)
        if self.reference.is_code and not self.named:
            own = configured_factor(getattr(self.reference.experts, "config", None))
            self.factor = own or 1.0

    def _adopt(self, reference: Reference) -> bool:
        """Whether this code has the served block's tensors, and can run with this config."""
        self.reference, self.weights = reference, Weights(self.site, reference)
        if self.weights.unmatched:
            logger.debug(
                "moe-plugin: %s has no place for %s", reference.described, self.weights.unmatched
            )
            return False
        try:
            self.run(noise(2, self.facts.hidden, seed=0, device=self.facts.device))
        except Unmeasurable:
            return False
        return True

    def run(
        self,
        x: Tensor,
        logits: Tensor | None = None,
        experts: ExpertsCall | None = None,
        shared: SharedCall | None = None,
    ) -> Answer:
        """The reference block on `x`, whose experts give zeros unless they are given.

        Args:
            logits: These replace its gate's, so that both blocks go on from the same rounding.
        """
        seen: list[Tensor] = []

        def stand_in(hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            seen.extend((weights, ids))
            return experts(hidden, weights, ids) if experts else torch.zeros_like(hidden)

        gate = _Gate(len(x), self.facts.num_logits, logits)
        with unmeasurable_on_error(self.reference.described), gate:
            small = self.weights.small
            output = self.reference.run(x.float(), small, stand_in, shared or torch.zeros_like)
        return Answer(output, seen[0], seen[1], gate.own)

    def dense_weights(self, answer: Answer) -> Tensor:
        return dense_weights(answer.weights, answer.ids, self.facts.num_experts)

    def reaches_this_rank(self, answer: Answer) -> Tensor:
        return self.dense_weights(answer)[:, list(self.facts.local_experts)].any(1)

    @cached_property
    def inputs(self) -> Tensor:
        """Random hidden states, small enough that the gate's scores do not saturate.

        A rank that holds few of the experts gets those of many draws that reach it.
        """
        facts = self.facts
        ranks = facts.num_experts // max(len(facts.local_experts), 1) if self.rule else 1
        x = noise(
            TOKENS * min(ranks // 4 + 1, MOST_DRAWS), facts.hidden, seed=0, device=facts.device
        )
        logits = self.run(x).logits
        spread = 1.0 if logits is None else float((logits - logits.mean(0)).std())
        x = (x / spread if spread > 1.5 else x).to(facts.dtype)
        if len(x) > TOKENS:
            x = x[self.reaches_this_rank(self.run(x)).int().argsort(descending=True, stable=True)]
        return x[:TOKENS]

    @cached_property
    def made_up_logits(self) -> Tensor:
        return noise(TOKENS, self.facts.num_logits, seed=1, device=self.facts.device)

    @cached_property
    def rule(self) -> Rule | None:
        """The reference's routing as a `Routing`, if it can be written as one."""
        x = noise(TOKENS, self.facts.hidden, seed=0, device=self.facts.device)
        answer = self.run(x, self.made_up_logits)
        if answer.logits is None:
            return None
        biases = [self.weights.small[name].flatten() for name in self._bias_names]
        return find_rule(
            self.made_up_logits,
            self.dense_weights(answer),
            answer.ids.shape[1],
            self._groups(),
            biases,
        )

    @cached_property
    def bias_name(self) -> str | None:
        """Which of the reference's tensors is the bias of its `rule`."""
        bias = self.rule and self.rule.routing.e_score_correction_bias
        small = self.weights.small
        return next(
            (
                n
                for n in self._bias_names
                if bias is not None and small[n].data_ptr() == bias.data_ptr()
            ),
            None,
        )

    def applies_factor(self) -> bool:
        """Whether the reference reads the config's factor at all."""
        x = self.inputs[:4]

        def outputs() -> tuple[Tensor, Tensor]:
            answer = self.run(x, experts=lambda hidden, *_: hidden.clone())
            return answer.weights, answer.output

        with self.reference.without_factor(self.factor):
            without = outputs()
        return not all(map(torch.equal, without, outputs()))

    @property
    def _bias_names(self) -> list[str]:
        small, width = self.weights.small, self.facts.num_logits
        return [name for name in small if "bias" in name and small[name].numel() == width]

    def _groups(self) -> list[tuple[int, int]]:
        flat, declared = keys.flatten(self.site.source.config), self.site.declared_routing()
        holders = [flat, *(vars(module) for module in self.reference.block.modules())]
        pairs = [
            (holder.get(name), holder.get("topk_group"))
            for holder in holders
            for name in (*keys.SPELLINGS["num_expert_group"], "num_group")
        ]
        whole = [(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
        return [*whole, (declared.num_expert_group, declared.topk_group)]

    def _declared(self) -> Routing:
        """The server's reading of the model. A routing function of its own is tried, to see."""
        declared, facts = self.site.declared_routing(), self.facts
        if facts.own_routing is None:
            return declared
        try:
            weights, ids = self.site.route(self.made_up_logits)
        except Unmeasurable:
            return declared
        bias = declared.e_score_correction_bias
        groups = [(declared.num_expert_group, declared.topk_group)]
        wanted, biases = (
            dense_weights(weights, ids, facts.num_experts),
            [] if bias is None else [bias],
        )
        rule = find_rule(self.made_up_logits, wanted, ids.shape[1], groups, biases, tolerance=0.01)
        if rule is None or not rule.exact:
            raise Unmeasurable(f"{facts.own_routing}, and there is no reference code for it")
        return replace(rule.routing, routed_scaling_factor=None)


class _Gate(TorchFunctionMode):
    """Sees the first product that has the logits' shape, and may put others in its place."""

    def __init__(self, tokens: int, width: int, logits: Tensor | None) -> None:
        super().__init__()
        self.shape, self.logits = (tokens, width), logits
        self.own: Tensor | None = None
        self.weight: Any = None

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in PRODUCTS or (result.numel(), result.shape[-1]) != (
            self.shape[0] * self.shape[1],
            self.shape[1],
        ):
            return result
        if self.own is None:
            self.own, self.weight = result.reshape(self.shape).clone(), args[1].data_ptr()
        if self.logits is None or args[1].data_ptr() != self.weight:
            return result
        return self.logits.to(result, copy=True).view_as(result)
