"""Importing this module lets transformers compute a model's experts with our kernels.

    import moe_kernels.transformers

    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="moe_kernels")

transformers describes the layout of a module's weights with flags, but its activation only with
code. So we run that code on a grid of numbers, and use the activation of ours that gives the same.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import moe_kernels
from moe_kernels import Experts, Routing, reference
from moe_kernels.config import ACTIVATIONS
from moe_kernels.fp8 import E4M3

NAME = "moe_kernels"
DTYPES = (torch.bfloat16, torch.float16, torch.float32, E4M3)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
VERIFIED_TOKENS = 8192  # the Triton kernels for batches up to this size are checked before use

_verified: set[tuple[Any, ...]] = set()


class Unsupported(NotImplementedError):
    def __init__(self, module: nn.Module, reason: str) -> None:
        super().__init__(
            f'experts_implementation="{NAME}" cannot run {type(module).__name__}: {reason}. '
            'Use experts_implementation="eager".'
        )


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What transformers calls in place of an experts module's `forward`."""
    if "moe_kernels_activation" not in vars(module):
        _prepare(module, top_k_index.shape[-1], hidden_states.dtype)
    experts = _experts(module, module.moe_kernels_activation)
    with torch.no_grad():
        # Under autocast, the input may have another type than the weights.
        x = hidden_states if experts.w13.dtype == E4M3 else hidden_states.to(experts.w13.dtype)
        output = moe_kernels.fused_experts(
            x, top_k_weights, top_k_index, experts, out_dtype=hidden_states.dtype
        )
    if torch.is_grad_enabled():
        return _NoBackward.apply(output, module, hidden_states, top_k_weights, *module.parameters())
    return output


class _NoBackward(torch.autograd.Function):
    """Without this, training would run, and leave the experts out of every gradient."""

    @staticmethod
    def forward(context: Any, output: Tensor, module: nn.Module, *inputs: Tensor) -> Tensor:
        context.module = module
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise Unsupported(context.module, "the kernels have no backward pass, so it cannot train")


def _experts(module: Any, activation: dict[str, Any]) -> Experts:
    """Read anew on each call, because the weights may have been moved or replaced."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w13, w2 = getattr(module, first), module.down_proj
    fields = {"gated": module.has_gate, "interleaved": not module.is_concatenated, **activation}
    if module.is_transposed:
        w13, w2 = w13.mT, w2.mT
    if module.has_bias:
        fields |= {"w13_bias": getattr(module, f"{first}_bias"), "w2_bias": module.down_proj_bias}
    if w13.dtype == E4M3:
        fields |= {
            "w13_scale": getattr(module, f"{first}_scale_inv"),
            "w2_scale": module.down_proj_scale_inv,
            "block_shape": tuple(module.block_size),
        }
    return Experts(w13, w2, **fields)


@torch.compiler.disable(reason="Call the model once before compiling it with fullgraph=True.")
def _prepare(module: Any, top_k: int, dtype: torch.dtype) -> None:
    """On a module's first call: raise unless we compute it, and note its activation."""
    weights = [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]
    for weight in weights:
        if reason := _why_not(module, weight):
            raise Unsupported(module, reason)
    activation = _find_activation(module)
    if module.is_transposed:
        # The kernels read each output's weights as one run of memory. This reorders the memory and
        # keeps no copy. The parameter's shape and values stay as they are.
        for weight in weights:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT
    if moe_kernels.runs_triton(weights[0].device):
        _verify(module, activation, top_k, dtype)
    module.moe_kernels_activation = activation


def _why_not(module: Any, weight: Tensor) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "it normalizes each expert's output"
    if type(weight) not in (Tensor, nn.Parameter):
        return f"its weights are a {type(weight).__name__}, and not a plain tensor"
    if weight.device.type not in ("cpu", "cuda") or (weight.is_cuda and torch.version.hip):
        return f"its weights are on {weight.device}, and the kernels are for CPUs and NVIDIA GPUs"
    if weight.dtype not in DTYPES:
        return f"its weights are {weight.dtype}"
    if weight.dtype == E4M3 and getattr(module, "block_size", None) is None:
        return "its FP8 weights are not scaled in blocks"
    if weight.dtype == E4M3 and module.activation_scheme != "dynamic":
        return "its FP8 activations have static scales"
    return None


def _find_activation(module: Any) -> dict[str, Any]:
    """The fields of `Experts` with which our reference gives what the module's own code gives."""
    function = getattr(module, "act_fn", None)
    if isinstance(function, nn.Module) and any(True for _ in function.parameters()):
        raise Unsupported(module, "its activation has weights of its own")
    sizes = torch.logspace(-2, 4, 31, dtype=torch.float32, device="cpu")  # past any limit or cap
    gate, up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).T
    if module.has_gate:
        both = torch.stack([gate, up], dim=0 if module.is_concatenated else 1)
        theirs = module._apply_gate(both.reshape(1, -1))[0]
    else:
        theirs, up = module.act_fn(gate.clone()), torch.ones_like(up)
    for fields in _activations(module):
        ours = reference.activate(gate, up, Experts(gate, gate, **fields))
        # An error in the gate's factor is multiplied by up.
        if ((ours - theirs).abs() <= 1e-5 * (theirs.abs() + up.abs())).all():
            return fields
    raise Unsupported(module, "its activation is none of those that the kernels have")


def _activations(module: Any) -> Iterator[dict[str, Any]]:
    """Our activations, with the constants that transformers' modules are known to keep."""

    def constant(*names: str) -> float | None:
        places = itertools.product((module, module.config), names)
        values = (getattr(owner, name, None) for owner, name in places)
        return next((float(value) for value in values if isinstance(value, int | float)), None)

    yield from ({"activation": name} for name in ACTIVATIONS)
    limit = constant("limit", "swiglu_limit")
    yield from ({"activation": name, "swiglu_limit": limit} for name in ACTIVATIONS)
    if alpha := constant("alpha", "swiglu_alpha"):
        yield {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": 1.0}
    caps = {"gate_cap": constant("mlp_gate_softcap"), "up_cap": constant("mlp_up_softcap")}
    yield {"activation": "situ", **caps}


def _verify(module: Any, activation: dict[str, Any], top_k: int, dtype: torch.dtype) -> None:
    """Compare the Triton kernels with the reference, once for each kind of layer."""
    experts = _experts(module, activation)
    w13, count = experts.w13, experts.num_local
    dtype = dtype if w13.dtype == E4M3 else w13.dtype
    kind = (type(module), w13.shape, w13.dtype, w13.device, top_k, dtype, *activation.items())
    if kind in _verified:
        return
    try:
        moe_kernels.verify(
            Routing(min(top_k, count)),
            experts,
            num_experts=count,
            dtype=dtype,
            logits_dtype=torch.float32,
            max_tokens=VERIFIED_TOKENS,
        )
    except (ValueError, moe_kernels.KernelMismatch) as error:
        raise Unsupported(module, str(error)) from error
    _verified.add(kind)


def _checked_choice(model: Any, requested: str | None) -> str:
    """transformers would accept our name for a model that never asks for it, and ignore it."""
    for part in model.modules() if requested == NAME else ():
        if isinstance(part, PreTrainedModel) and not part._can_set_experts_implementation():
            config = getattr(part.config, "ffn_config", part.config)
            if any(getattr(config, key, None) not in (None, 0, 1) for key in EXPERT_COUNTS):
                raise Unsupported(part, "its code does not let transformers replace its experts")
    return _stock_choice(model, requested)


_stock_choice = PreTrainedModel.get_correct_experts_implementation
PreTrainedModel.get_correct_experts_implementation = _checked_choice
ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
