"""The one description of a layer: its sizes, weight format, activation and routing.

It holds no tensors, so it can be compared, hashed and written to a file. The rule for tiles, the
random inputs, the race and the benchmarks all start from it.
"""

import re
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch

from moe_kernels.config import Experts, Routing
from moe_kernels.fp8 import E4M3

BLOCK_SHAPES = {"fp8_block": (128, 128), "fp8_block64": (64, 64), "fp8_block32": (32, 32)}
FLOAT_FORMATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FORMATS = (*BLOCK_SHAPES, "fp8_channel", "fp8_tensor", *FLOAT_FORMATS)

# What may follow the format in a label, as in `fp8_tensor+static`. The clamp is low enough to
# bite on unit inputs, so that a kernel that ignores it is caught.
MODIFIERS: dict[str, dict[str, Any]] = {
    "static": {"static_scales": True},
    "clamp": {"swiglu_limit": 2.0},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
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
            format=format_of(experts),
            activation=experts.activation,
            swiglu_limit=experts.swiglu_limit,
            static_scales=experts.a13_scale is not None,
            ue8m0_activations=experts.ue8m0_activations,
            batch_invariant=experts.batch_invariant,
            batched=batched,
        )

    def facts(self) -> dict[str, Any]:
        """All that tells this layer from another, as plain values that JSON can hold."""
        facts = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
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
    def weight_dtype(self) -> torch.dtype:
        return FLOAT_FORMATS.get(self.format, E4M3)

    @property
    def block_shape(self) -> tuple[int, int] | None:
        """The rows and columns of weights under one scale, if scales change along a row."""
        if sides := re.fullmatch(r"fp8_block(\d+)x(\d+)", self.format):
            return int(sides[1]), int(sides[2])
        return BLOCK_SHAPES.get(self.format)

    @property
    def scale_rows(self) -> int | None:
        return self.block_shape[0] if self.block_shape else None

    @property
    def group(self) -> int:
        """Consecutive activations under one dynamic scale: a weight block's width, or 128 bytes."""
        return self.block_shape[1] if self.block_shape else 128 // self.weight_dtype.itemsize

    @property
    def label(self) -> str:
        """The format and its modifiers, as `--format` spells them."""
        modifiers = {
            "static": self.static_scales,
            self.activation: self.activation != "silu",
            "clamp": self.swiglu_limit,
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


def format_of(experts: Experts) -> str:
    """The name of the format that these weights are in."""
    if experts.block_shape:
        rows, columns = experts.block_shape
        return _NAMES.get((rows, columns), f"fp8_block{rows}x{columns}")
    if experts.w13.dtype in _NAMES:
        return _NAMES[experts.w13.dtype]
    scale = experts.w13_scale
    return "fp8_channel" if scale is not None and scale.ndim > 1 else "fp8_tensor"


_NAMES: dict[Any, str] = {value: name for name, value in (BLOCK_SHAPES | FLOAT_FORMATS).items()}
