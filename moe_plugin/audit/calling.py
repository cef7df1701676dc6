"""Calling a model's block or decoder layer without its attention, whoever wrote the model."""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_plugin.audit.fit import fit, same
from moe_plugin.patching import patched

BESIDE_THE_BLOCK = re.compile(r"(Attention|Attn|MLA|DeltaNet|Mixer2?|Mamba\w*|Conv|MLP)$")
INPUT_NAMES = ("hidden_states", "x", "layer_input")
RESIDUAL_SIZE = 2.0**-6  # small, so that adding to it rounds little of the block's output away


def call(
    module: nn.Module,
    x: Tensor,
    batched: bool,
    token_ids: Tensor | None = None,
    whole: bool = False,
) -> Any:
    """Call `module` on [tokens, hidden], with None for each other argument that it requires.

    Args:
        batched: Whether it takes [batch, tokens, hidden], as transformers' modules do.
        token_ids: For a block that routes by them. They count from 0 by default.
        whole: Whether to return all of a tuple of results, and not only the first.
    """
    parameters = inspect.signature(type(module).forward).parameters
    names = [name for name, p in parameters.items() if "VAR" not in p.kind.name][1:]
    arguments: dict[str, Any] = {
        name: None for name in names if parameters[name].default is inspect.Parameter.empty
    }
    counting = torch.arange(len(x), device=x.device)
    known = {
        "positions": counting,
        "input_ids": counting if token_ids is None else token_ids,
        "per_layer_input": x.new_zeros(len(x), 1),
    }
    arguments |= {name: value for name, value in known.items() if name in names}
    arguments[next((name for name in names if name in INPUT_NAMES), names[0])] = x.clone()
    if batched:
        # Two sequences, so that the zeros of `silenced` also unpack as attention's pair of results.
        shape = (2, -1) if len(x) % 2 == 0 else (1, -1)
        arguments = {n: v if v is None else v.unflatten(0, shape) for n, v in arguments.items()}
    output = module.forward(**arguments)
    if isinstance(output, tuple) and not whole:
        output = output[0]
    return output.flatten(0, -2) if isinstance(output, Tensor) and output.ndim > 2 else output


def beside(layer: nn.Module, inner: nn.Module) -> dict[str, nn.Module]:
    """A decoder layer's attention and dense MLPs: the large parts that do not hold `inner`."""
    parts = {}
    for name, child in layer.named_children():
        inside = child.named_children() if isinstance(child, nn.ModuleList) else [("", child)]
        for number, part in inside:
            holds = any(module is inner for module in part.modules())
            if not holds and BESIDE_THE_BLOCK.search(type(part).__name__):
                parts[f"{name}.{number}".rstrip(".")] = part
    # With no attention this is a block, and its MLP is its shared expert.
    return {} if all(type(part).__name__.endswith("MLP") for part in parts.values()) else parts


@contextmanager
def silenced(parts: dict[str, nn.Module]) -> Iterator[None]:
    """Make these modules give zeros."""

    def zeros(*args: Any, **kwargs: Any) -> Tensor:
        if isinstance(output := kwargs.get("output"), Tensor):
            return output.zero_()
        tensors = (v for v in (kwargs.get("hidden_states"), *args, *kwargs.values()))
        return torch.zeros_like(
            next(v for v in tensors if isinstance(v, Tensor) and v.is_floating_point())
        )

    with ExitStack() as stack:
        for part in parts.values():
            stack.enter_context(patched(part, forward=zeros))
        yield


def decoder_gain(decoder: nn.Module, block: nn.Module, like: Tensor, batched: bool) -> float | None:
    """How many times `decoder` adds the block's output to its own.

    None if its output is no multiple of the block's, as after a norm.

    Args:
        like: Gives the shape, the type and the device of the hidden states.
    """
    generator = torch.Generator().manual_seed(0)
    x, given = (torch.randn(like.shape, generator=generator).to(like) for _ in range(2))
    given = given.chunk(2)[0].repeat(2, 1)  # so that it too may be unpacked as a pair

    def output(multiple: float) -> Tensor:
        def forward(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
            return (given * multiple).view_as(hidden_states)

        with silenced(beside(decoder, block)), patched(block, forward=forward):
            return call(decoder, x * RESIDUAL_SIZE, batched).double()

    silent = output(0.0)
    if silent.shape != given.shape:
        return None
    whole, half = (fit(output(multiple) - silent, given) for multiple in (1.0, 0.5))
    return whole.gain if whole.holds and same(2 * half.gain, whole.gain) else None
