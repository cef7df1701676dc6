"""The public functions, and the custom ops under `torch.ops.moe_plugin` that they call.

An op takes a `Routing` or an `Experts` as its fields, in order. The ops check their own arguments,
so a compiled graph is as safe as an eager call.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from moe_kernels import checks
from moe_kernels.backend import backend_of, interpreting
from moe_kernels.config import Experts, Routing


def grouped_topk(
    logits: Tensor, routing: Routing, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts from `logits`, [tokens, experts].

    Returns float32 weights and int32 ids, both [tokens, top_k], best first. Ties go to the lowest
    id and NaN ranks as −inf, so a token's ids are always distinct and in range. A score that is not
    finite weighs nothing. Rows where the bool [tokens] `padding` is true get id −1 and weight 0.
    """
    if _needs_no_dispatch((logits, padding), routing):
        return backend_of(logits).grouped_topk(logits, routing, padding=padding)
    return torch.ops.moe_plugin.grouped_topk(logits, padding, *routing_arguments(routing))


def fused_experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Sum `weights[t, k] * expert[ids[t, k]](x[t])` over k, for `x` of [tokens, hidden].

    An id that names no expert on this rank, such as −1, adds nothing. `x` may be e4m3, with an
    `x_scale` per group, per token or for all; `out` or `out_dtype` then gives the result's type.
    `out` may be `x`.
    """
    out = checks.output_for(x, out, out_dtype)
    if _needs_no_dispatch((x, x_scale, weights, ids, out), experts):
        return backend_of(x).fused_experts(x, weights, ids, experts, x_scale=x_scale, out=out)
    torch.ops.moe_plugin.fused_experts(out, x, x_scale, weights, ids, *experts_arguments(experts))
    return out


def fused_moe(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> Tensor:
    """`grouped_topk` then `fused_experts`, in the fewest launches."""
    if _needs_no_dispatch((x, logits, padding), routing, experts):
        return backend_of(x).fused_moe(x, logits, routing, experts, padding=padding)
    return torch.ops.moe_plugin.fused_moe(
        x, logits, padding, *routing_arguments(routing), *experts_arguments(experts)
    )


def fused_moe_with_ids(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, *, padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`fused_moe`, and the ids that it chose. On a CPU they cost nothing more."""
    if _needs_no_dispatch((x, logits, padding), routing, experts):
        native: Any = backend_of(x)
        return native.fused_moe_with_ids(x, logits, routing, experts, padding=padding)
    weights, ids = grouped_topk(logits, routing, padding=padding)
    checks.check_fused_moe(x, logits, routing, experts, padding)
    return fused_experts(x, weights, ids, experts), ids


def batched_experts(
    x: Tensor,
    counts: Tensor,
    experts: Experts,
    *,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Apply expert e to `x[e, :counts[e]]`, for `x` of [local experts, capacity, hidden].

    Later rows are neither read nor written; they are zero in an output made here. The keyword
    arguments are those of `fused_experts`.
    """
    out = checks.output_for(x, out, out_dtype, zeroed=True)
    torch.ops.moe_plugin.batched_experts(out, x, x_scale, counts, *experts_arguments(experts))
    return out


_ROUTING_FIELDS = tuple(field.name for field in dataclasses.fields(Routing))
_EXPERTS_FIELDS = tuple(field.name for field in dataclasses.fields(Experts))
_ROUTING = (
    "int top_k, int num_expert_group, int topk_group, str scoring_func, bool renormalize, "
    "float? routed_scaling_factor, Tensor? e_score_correction_bias"
)
_EXPERTS = (
    "Tensor w13, Tensor w2, Tensor? w13_scale, Tensor? w2_scale, int[]? block_shape, "
    "Tensor? a13_scale, Tensor? a2_scale, str activation, float? swiglu_limit, "
    "Tensor? expert_map, bool ue8m0_activations, bool batch_invariant, str? tuning, "
    "str? weight_format=None, ScalarType? activation_dtype=None, Tensor? w13_zero_point=None, "
    "Tensor? w2_zero_point=None, Tensor? w13_global_scale=None, Tensor? w2_global_scale=None, "
    "Tensor? w13_bias=None, Tensor? w2_bias=None, bool gated=True, bool interleaved=False, "
    "bool up_first=False, float swiglu_alpha=1.0, float swiglu_beta=0.0, float? gate_cap=None, "
    "float? up_cap=None, bool weights_on_input=False"
)


def routing_arguments(routing: Routing) -> list[Any]:
    checks.check_field_types(routing)
    return [getattr(routing, name) for name in _ROUTING_FIELDS]


def experts_arguments(experts: Experts) -> list[Any]:
    checks.check_field_types(experts)
    return [getattr(experts, name) for name in _EXPERTS_FIELDS]


_PLAIN = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple, torch.dtype}
_PLAIN_CALLS: set[tuple[type, ...]] = set()


def _needs_no_dispatch(tensors: tuple[Tensor | None, ...], *descriptions: Any) -> bool:
    """Whether a call is eager inference on plain CPU tensors, with nothing that would record it.

    Then torch's dispatcher would only pass it on, and take a fifth of a small layer's time to.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    types = tuple(map(type, itertools.chain(tensors, *[vars(d).values() for d in descriptions])))
    if types not in _PLAIN_CALLS:
        checks.check_field_types(*descriptions)
        if not _PLAIN.issuperset(types):
            return False
        _PLAIN_CALLS.add(types)
    first = tensors[0]
    return (
        first is not None
        and first.is_cpu
        and not (is_in_torch_dispatch_mode() or has_torch_function_unary(first))
        and not (torch.autograd.profiler._is_profiler_enabled or torch.jit.is_tracing())
        and not interpreting()
    )


def _grouped_topk(logits: Tensor, padding: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    return backend_of(logits).grouped_topk(logits, Routing(*fields), padding=padding)


def _fake_grouped_topk(
    logits: Tensor, padding: Tensor | None, top_k: int, *fields: Any
) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _fused_experts(
    out: Tensor, x: Tensor, x_scale: Tensor | None, weights: Tensor, ids: Tensor, *fields: Any
) -> None:
    backend_of(x).fused_experts(x, weights, ids, Experts(*fields), x_scale=x_scale, out=out)


def _fused_moe(x: Tensor, logits: Tensor, padding: Tensor | None, *fields: Any) -> Tensor:
    split = len(_ROUTING_FIELDS)
    routing, experts = Routing(*fields[:split]), Experts(*fields[split:])
    return backend_of(x).fused_moe(x, logits, routing, experts, padding=padding)


def _batched_experts(
    out: Tensor, x: Tensor, x_scale: Tensor | None, counts: Tensor, *fields: Any
) -> None:
    backend_of(x).batched_experts(x, counts, Experts(*fields), x_scale=x_scale, out=out)


_LIBRARY = torch.library.Library("moe_plugin", "FRAGMENT")


def _register(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CPU")
    _LIBRARY.impl(name, real, "CUDA")
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]

    def checked_fake(*arguments: Any) -> Any:
        # torch also comes here when only one argument is on the meta device.
        checks.check_one_device(dict(zip(names, arguments, strict=False)))
        return fake(*arguments)

    torch.library.register_fake(f"moe_plugin::{name}", checked_fake, lib=_LIBRARY)


_register(
    f"grouped_topk(Tensor logits, Tensor? padding, {_ROUTING}) -> (Tensor, Tensor)",
    _grouped_topk,
    _fake_grouped_topk,
)
_register(
    "fused_experts(Tensor(a!) out, Tensor x, Tensor? x_scale, Tensor weights, Tensor ids, "
    f"{_EXPERTS}) -> ()",
    _fused_experts,
    lambda *arguments: None,
)
_register(
    f"fused_moe(Tensor x, Tensor logits, Tensor? padding, {_ROUTING}, {_EXPERTS}) -> Tensor",
    _fused_moe,
    lambda x, *arguments: x.new_empty(x.shape),
)
_register(
    f"batched_experts(Tensor(a!) out, Tensor x, Tensor? x_scale, Tensor counts, {_EXPERTS}) -> ()",
    _batched_experts,
    lambda *arguments: None,
)
