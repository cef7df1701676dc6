"""What a layer is: how it routes, and its experts' weights."""

from dataclasses import dataclass

from torch import Tensor

MAX_EXPERTS = 1024
MAX_TOP_K = 32
SCORING_FUNCS = ("softmax", "sigmoid", "sqrtsoftplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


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
    """The gated MLPs that this rank holds: `w2 @ (activation(gate @ x) * (up @ x))`.

    Attributes:
        w13: [experts, 2 * intermediate, hidden], gate rows first. e4m3, bf16, fp16 or float32.
        w2: [experts, hidden, intermediate], of the same type.
        w13_scale, w2_scale: For e4m3 weights, as floats or UE8M0. One per block if there is a
            `block_shape`; else [experts, rows], [experts, rows, 1] or [experts].
        block_shape: (rows, columns) of weights under one scale. Columns are 32, 64 or 128.
        a13_scale, a2_scale: One static scale to quantize each product's input with. Without
            it, every `group` values of a token get their own.
        activation: One of `ACTIVATIONS`.
        swiglu_limit: Before the activation, gate is capped at it and up is kept within ± it.
        expert_map: [all experts] integers: the index in `w13`, or −1 if on another rank.
        ue8m0_activations: Round dynamic activation scales up to powers of two.
        batch_invariant: A token's bits do not depend on the batch or its size.
        tuning: Tiles for ranges of token counts, from `tiles.dump_tuning`.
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
        return self.w2.shape[2]

    @property
    def quantized(self) -> bool:
        return self.w13.dtype.itemsize == 1

    @property
    def group(self) -> int:
        """Consecutive activations under one dynamic scale: a weight block's width, or 128 bytes."""
        return self.block_shape[1] if self.block_shape else 128 // self.w13.dtype.itemsize
