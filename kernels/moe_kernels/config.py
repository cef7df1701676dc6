"""What a layer is: how it routes, and its experts' weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moe_kernels import formats
from moe_kernels.formats import Format, Weights
from moe_kernels.fp8 import E4M3

MAX_EXPERTS = 1024
MAX_TOP_K = 32
SCORING_FUNCS = ("softmax", "sigmoid", "sqrtsoftplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swiglu_step", "situ")


@dataclass(frozen=True, eq=False)
class Routing:
    """How a token's logits become `top_k` experts and their weights.

    Attributes:
        top_k: Experts per token.
        num_expert_group: Equal groups of consecutive experts.
        topk_group: Groups a token may choose from. A group ranks by the sum of its two best
            biased scores when there is a bias, else by its best score.
        scoring_func: One of `SCORING_FUNCS`, computed in float32.
        renormalize: Divide a token's weights by their sum.
        routed_scaling_factor: Multiplies the weights, after renormalization.
        e_score_correction_bias: [experts]. Added to the scores to choose, never to weigh.
    """

    top_k: int
    num_expert_group: int = 1
    topk_group: int = 1
    scoring_func: str = "softmax"
    renormalize: bool = True
    routed_scaling_factor: float | None = None
    e_score_correction_bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Experts:
    """The MLPs that this rank holds: `w2 @ (activation(gate @ x) * (up @ x))`.

    Attributes:
        w13: [experts, 2 * intermediate, hidden], gate rows first. e4m3, bf16, fp16 or float32, or
            uint8 with half as many columns for a 4-bit `weight_format`.
        w2: [experts, hidden, intermediate], of the same type.
        w13_scale, w2_scale: For e4m3 weights, as floats or UE8M0. One per block if there is a
            `block_shape`; else [experts, rows], [experts, rows, 1] or [experts]. For 4-bit
            weights, [experts, rows, groups].
        block_shape: (rows, columns) of weights under one scale. Columns are 32, 64 or 128.
        a13_scale, a2_scale: One static scale to quantize each product's input with. Without
            it, every `group` values of a token get their own.
        activation: One of `ACTIVATIONS`. "relu2" is the square of ReLU. "swiglu_step" is SiLU whose
            result, and not its input, `swiglu_limit` caps. "situ" is `gate * sigmoid(gate)` with
            `gate_cap` on its first factor and `up_cap` on up.
        swiglu_limit: Before the activation, gate is capped at it and up is kept within ± it.
        expert_map: [all experts] integers: the index in `w13`, or −1 if on another rank.
        ue8m0_activations: Round dynamic activation scales up to powers of two.
        batch_invariant: A token's bits do not depend on the batch or its size.
        tuning: Tiles for ranges of token counts, from `tiles.dump_tuning`.
        weight_format: One of `formats.PACKED`, for 4-bit weights. Other weights tell their own.
        activation_dtype: The type of `x` and of the intermediate with 4-bit weights. None is bf16.
        w13_zero_point, w2_zero_point: For int4, as `formats/int4.py` describes them.
        w13_global_scale, w2_global_scale: For NVFP4, as `formats/nvfp4.py` describes them.
        w13_bias, w2_bias: [experts, rows], added to each product.
        gated: If false, `w13` has `intermediate` rows and an expert is `w2 @ activation(w13 @ x)`.
        interleaved: The rows of `w13` alternate between gate and up.
        up_first: Up comes before gate in `w13`, and in its scales and bias.
        swiglu_alpha, swiglu_beta: SiLU becomes `gate * sigmoid(alpha * gate) * (up + beta)`.
        gate_cap, up_cap: For "situ": a value `v` becomes `cap * tanh(v / cap)`.
        weights_on_input: A router's weight multiplies the expert's input, and not its output.
    """

    w13: Tensor
    w2: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    block_shape: tuple[int, int] | None = None
    a13_scale: Tensor | None = None
    a2_scale: Tensor | None = None
    activation: str = "silu"
    swiglu_limit: float | None = None
    expert_map: Tensor | None = None
    ue8m0_activations: bool = False
    batch_invariant: bool = False
    tuning: str | None = None
    weight_format: str | None = None
    activation_dtype: torch.dtype | None = None
    w13_zero_point: Tensor | None = None
    w2_zero_point: Tensor | None = None
    w13_global_scale: Tensor | None = None
    w2_global_scale: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    gated: bool = True
    interleaved: bool = False
    up_first: bool = False
    swiglu_alpha: float = 1.0
    swiglu_beta: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None
    weights_on_input: bool = False

    @classmethod
    def of(cls, format: Format, w13: Weights, w2: Weights, **fields: Any) -> "Experts":
        """From what a format's `quantize` gives. `fields` are any other attributes."""
        stored = {
            name if part == "values" else f"{name}_{part}": tensor
            for name, weights in (("w13", w13), ("w2", w2))
            for part, tensor in weights.tensors().items()
        }
        stored["block_shape"] = format.block_shape
        stored["weight_format"] = format.name if format.name in formats.PACKED else None
        return cls(**stored | fields)

    def weights(self, name: str) -> Weights:
        """The tensors of "w13" or "w2"."""
        parts = (
            getattr(self, name + end) for end in ("", "_scale", "_zero_point", "_global_scale")
        )
        halves = name == "w13" and self.gated and not self.interleaved
        return Weights(*parts)._replace(halves=halves)

    @property
    def format(self) -> Format:
        if self.weight_format is not None:
            return formats.named(self.weight_format)
        return formats.told_by(Weights(self.w13, self.w13_scale), self.block_shape)

    @property
    def nbytes(self) -> int:
        """Of the weights with their scales."""
        parts = (self.weights(name).tensors().values() for name in ("w13", "w2"))
        return sum(tensor.nbytes for tensors in parts for tensor in tensors)

    @property
    def num_local(self) -> int:
        return self.w2.shape[0]

    @property
    def num_global(self) -> int:
        """How many experts an id can name."""
        return self.num_local if self.expert_map is None else self.expert_map.shape[0]

    @property
    def hidden(self) -> int:
        return self.w2.shape[1]

    @property
    def intermediate(self) -> int:
        return self.w13.shape[1] // 2 if self.gated else self.w13.shape[1]

    @property
    def operand_dtype(self) -> torch.dtype:
        """The type that both products multiply in: activations are rounded to it."""
        if self.weight_format is None:
            return self.w13.dtype
        return self.activation_dtype or torch.bfloat16

    @property
    def fp8_activations(self) -> bool:
        return self.operand_dtype == E4M3

    @property
    def group(self) -> int:
        """Consecutive activations under one dynamic scale: a weight block's width, or 128 bytes."""
        return self.block_shape[1] if self.block_shape else 128 // self.operand_dtype.itemsize
