"""The one description of a layer: its sizes, weight format, activation and routing.

It holds no tensors, so it can be compared, hashed and written to a file. The rule for tiles, the
random inputs, the race and the benchmarks all start from it.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch

from moe_kernels import formats
from moe_kernels.config import Experts, Routing
from moe_kernels.formats import FORMATS

# The attributes that a `Layer` and its `Experts` have in common.
SHARED_FIELDS = (
    *("activation", "swiglu_limit", "ue8m0_activations", "batch_invariant", "activation_dtype"),
    *("gated", "interleaved", "up_first", "swiglu_alpha", "swiglu_beta", "gate_cap", "up_cap"),
    "weights_on_input",
)

# What may follow the format in a label, as in `fp8_tensor+static`. The clamp is low enough to
# bite on unit inputs, so that a kernel that ignores it is caught.
MODIFIERS: dict[str, dict[str, Any]] = {
    "static": {"static_scales": True},
    "clamp": {"swiglu_limit": 2.0},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2"},
    "ungated": {"gated": False},
    "bias": {"expert_biases": True},
}


@dataclass(frozen=True, eq=False)
class Layer:
    """One rank's share of an MoE layer. Two are equal if they differ in `name` alone.

    Attributes:
        num_experts: How many experts an id can name, on all ranks together.
        hidden: The width of a token.
        intermediate: This rank's share of an expert's inner width.
        routing: How tokens choose experts, without the bias tensor.
        biased: The router has an `e_score_correction_bias`.
        num_local: The experts that this rank holds. It is None if that is all of them.
        format: The name of the weights' format.
        static_scales: Activations are quantized with scales from the checkpoint.
        batched: Tokens arrive sorted by expert, as `batched_experts` takes them. A token count
            then means the capacity.
        name: For messages and tables.
        expert_biases: Each product has a bias.

    The other attributes are those of `Experts`.
    """

    num_experts: int
    hidden: int
    intermediate: int
    routing: Routing
    biased: bool = False
    num_local: int | None = None
    format: str = "fp8_block"
    activation: str = "silu"
    swiglu_limit: float | None = None
    static_scales: bool = False
    ue8m0_activations: bool = False
    batch_invariant: bool = False
    batched: bool = False
    name: str = field(default="", compare=False)
    expert_biases: bool = False
    activation_dtype: torch.dtype | None = None
    gated: bool = True
    interleaved: bool = False
    up_first: bool = False
    swiglu_alpha: float = 1.0
    swiglu_beta: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None
    weights_on_input: bool = False

    @classmethod
    def of(cls, experts: Experts, routing: Routing | int, *, batched: bool = False) -> "Layer":
        """The layer that these tensors belong to. For the tiles, `top_k` can stand for routing."""
        routing = Routing(routing) if isinstance(routing, int) else routing
        biased = routing.e_score_correction_bias is not None
        return cls(
            num_experts=max(experts.num_global, 1),
            hidden=experts.hidden,
            intermediate=experts.intermediate,
            routing=replace(routing, e_score_correction_bias=None) if biased else routing,
            biased=biased,
            num_local=None if experts.expert_map is None else experts.num_local,
            format=experts.format.name,
            static_scales=experts.a13_scale is not None,
            batched=batched,
            expert_biases=experts.w13_bias is not None or experts.w2_bias is not None,
            **{name: getattr(experts, name) for name in SHARED_FIELDS},
        )

    def facts(self) -> dict[str, Any]:
        """All that tells this layer from another, as plain values that JSON can hold."""
        facts = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        facts["activation_dtype"] = str(self.operand_dtype)
        return vars(facts.pop("routing")) | facts

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(self.facts().values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def num_held(self) -> int:
        return self.num_experts if self.num_local is None else self.num_local

    @property
    def weight_format(self) -> formats.Format:
        return formats.named(self.format)

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.weight_format.dtype

    @property
    def operand_dtype(self) -> torch.dtype:
        """The type that both products multiply in: activations are rounded to it."""
        if self.format in formats.PACKED:
            return self.activation_dtype or torch.bfloat16
        return self.weight_dtype

    @property
    def input_dtype(self) -> torch.dtype:
        """The type of `x`. FP8 experts take any, and bf16 is the usual one."""
        return torch.bfloat16 if self.weight_format.quantizes_activations else self.operand_dtype

    @property
    def block_shape(self) -> tuple[int, int] | None:
        """The rows and columns of weights under one scale, for block FP8."""
        return self.weight_format.block_shape

    @property
    def scale_rows(self) -> int | None:
        return self.block_shape[0] if self.block_shape else None

    @property
    def group(self) -> int:
        """Consecutive activations under one dynamic scale: a weight block's width, or 128 bytes."""
        return self.block_shape[1] if self.block_shape else 128 // self.operand_dtype.itemsize

    @property
    def label(self) -> str:
        """The format and its modifiers, as `--format` spells them."""
        modifiers = {
            "static": self.static_scales,
            self.activation: self.activation != "silu",
            "clamp": self.swiglu_limit,
            "ungated": not self.gated,
            "bias": self.expert_biases,
        }
        return "+".join([self.format, *(name for name, used in modifiers.items() if used)])

    def labelled(self, label: str) -> "Layer":
        """These sizes and this routing, in the format and with the modifiers that `label` names."""
        format, *modifiers = label.split("+")
        if format not in FORMATS or not MODIFIERS.keys() >= set(modifiers):
            raise ValueError(
                f"the format is {label!r}; it needs one of {', '.join(FORMATS)}, "
                f"then any of +{', +'.join(MODIFIERS)}"
            )
        if "static" in modifiers and format != "fp8_tensor":
            raise ValueError(f"the format is {label!r}; +static needs fp8_tensor")
        changes: dict[str, Any] = {"activation": "silu", "swiglu_limit": None}
        changes |= {"format": format, "static_scales": False}
        for modifier in modifiers:
            changes |= MODIFIERS[modifier]
        return replace(self, **changes)
