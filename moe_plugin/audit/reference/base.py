"""Running a reference block with stand-ins for its two large parts, or one of those parts alone."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from moe_plugin.audit import calling
from moe_plugin.audit.factor import KEYS
from moe_plugin.patching import patched

Tensors = Mapping[str, Tensor]
ExpertsCall = Callable[[Tensor, Tensor, Tensor], Tensor]  # hidden states, weights, ids
SharedCall = Callable[[Tensor], Tensor]
DOWN_NAMES = ("down_proj", "w2", "output_linear")
EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


def shared_mlp(block: nn.Module) -> tuple[str, nn.Module | None]:
    """The name of a block's shared expert and its module, in transformers' code or a server's."""
    for name, module in block.named_modules():
        if "share" in name and any(hasattr(module, down) for down in DOWN_NAMES):
            return name, module
    return "", None


def down_projection(mlp: nn.Module) -> Any:
    return next(getattr(mlp, name) for name in DOWN_NAMES if hasattr(mlp, name))


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


class Reference:
    """A block whose `experts` take hidden states, ids and weights.

    Attributes:
        described: What it is, for the status.
        is_code: Whether it is the model's code, and not only our reading of the config.
        gap: What it leaves unsaid, so that agreeing with it does not show a block to be right.
        path: The block's name in its decoder layer, with a last dot.
        one_expert: The module that `run_expert` gives one expert's weights.
        transposed: Whether those have the input's dimension first.
    """

    is_code = True
    gap: str | None = None
    transposed = False

    def __init__(
        self, described: str, block: nn.Module, decoder: nn.Module | None = None, path: str = ""
    ) -> None:
        self.described, self.block, self.decoder, self.path = described, block, decoder, path
        self.experts: Any = block.get_submodule("experts")
        self.one_expert: Any = self.experts
        self.shared_name, self.shared = shared_mlp(block)
        self.beside = calling.beside(block, self.experts) if block is decoder else {}

    @cached_property
    def shared_tensors(self) -> dict[str, Tensor]:
        """The shared expert's matrices and their biases, by their names in the block."""
        children = self.shared.named_children() if self.shared else ()
        return {
            f"{self.shared_name}.{child_name}.{name}": tensor
            for child_name, child in children
            if isinstance(child, nn.Linear)
            for name, tensor in child.named_parameters()
        }

    @cached_property
    def small_tensors(self) -> dict[str, Tensor]:
        """Everything else that is not the experts': the gate, its bias, norms and projections."""
        large = tuple(f"{name}." for name in ("experts", *self.beside))
        return {
            name: tensor
            for name, tensor in tensors_of(self.block).items()
            if not name.startswith(large) and name not in self.shared_tensors
        }

    @property
    def num_experts(self) -> int:
        is_list = isinstance(self.experts, nn.ModuleList)
        return len(
            self.experts if is_list else next(p for p in self.experts.parameters() if p.ndim == 3)
        )

    @property
    def has_shared(self) -> bool:
        return self.shared is not None and down_projection(self.shared).weight.numel() > 0

    def run(self, x: Tensor, small: Tensors, experts: ExpertsCall, shared: SharedCall) -> Tensor:
        """The block's output. `shared` stands in for the shared expert's down projection."""
        with (
            _reparametrize_module(self.block, dict(small)),
            self._shared_stand_in(shared),
            calling.silenced(self.beside),
        ):
            return self._run(x, experts)

    def _run(self, x: Tensor, experts: ExpertsCall) -> Tensor:
        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return experts(hidden_states, top_k_weights, top_k_index)

        with patched(self.experts, forward=forward):
            return calling.call(self.block, x, batched=True)

    def run_expert(self, x: Tensor, weights: Tensor, tensors: Tensors) -> Tensor:
        """One expert's output for [tokens, 1] `weights`. `tensors` are those of `one_expert`."""
        assert self.one_expert is not None
        return torch.func.functional_call(self.one_expert, dict(tensors), x) * weights

    def run_shared(self, x: Tensor, small: Tensors, tensors: Tensors) -> Tensor:
        """What the shared expert's down projection gives."""
        assert self.shared is not None
        outputs = []
        hook = down_projection(self.shared).register_forward_hook(
            lambda _, __, output: outputs.append(output.clone())
        )
        with hook, _reparametrize_module(self.block, {**small, **tensors}):
            self.shared(x)
        return outputs[0]

    def locate(self, rest: str) -> tuple[str, str] | None:
        """Which of the block's tensors a checkpoint's tensor belongs to, and as which part.

        Args:
            rest: Its name after the layer's number. An expert's number in it is always 0.
        """
        name = rest.removeprefix(self.path).replace("experts.0.", "experts.")
        return (name, "") if rest.startswith(self.path) and name in self.names else None

    def is_joined(self, name: str, part: str) -> bool:
        """Whether a tensor that is stored as this part has another part too."""
        return False

    def join(self, name: str, parts: Tensors, stacked: bool) -> Tensor:
        """One of the block's tensors from its parts, or one expert's share of it.

        Args:
            stacked: Whether the parts were cut from tensors that hold all the experts.
        """
        return parts[""]

    @cached_property
    def expert_tensors(self) -> dict[str, Tensor]:
        own = tensors_of(self.one_expert) if self.one_expert else {}
        return {f"experts.{name}": tensor for name, tensor in own.items()}

    @cached_property
    def names(self) -> set[str]:
        return {*self.small_tensors, *self.shared_tensors, *self.expert_tensors}

    def decoder_gain(self, hidden: int) -> float | None:
        """As `Site.decoder_gain`. The norms' weights play no part in a gain, so they are ones."""
        if self.decoder is None or self.decoder is self.block:
            return None
        large = tuple(f"{name}." for name in calling.beside(self.decoder, self.block))
        small = {
            name: tensor
            for name, tensor in tensors_of(self.decoder).items()
            if not name.startswith((self.path, *large))
        }
        if not all("norm" in name for name in small):
            return None
        ones = {name: torch.ones(tensor.shape) for name, tensor in small.items()}
        with _reparametrize_module(self.decoder, ones):
            return calling.decoder_gain(self.decoder, self.block, torch.empty(4, hidden), True)

    @contextmanager
    def without_factor(self, factor: float) -> Iterator[None]:
        """Set each scale that the block has copied from its config, if it is `factor`, to 1."""
        with ExitStack() as stack:
            for module in self.block.modules():
                for holder in filter(None, (module, getattr(module, "config", None))):
                    names = [n for n in vars(holder) if n in KEYS or "scal" in n]
                    copies = [n for n in names if isinstance(vars(holder)[n], int | float)]
                    ones = {name: 1.0 for name in copies if vars(holder)[name] == factor}
                    stack.enter_context(patched(holder, **ones))
            yield

    @contextmanager
    def _shared_stand_in(self, shared: SharedCall) -> Iterator[None]:
        """The shared expert's own code runs, but its products are not computed."""
        if self.shared is None:
            yield
            return
        inputs, down = [], down_projection(self.shared)

        def first_product(x: Tensor) -> Tensor:
            inputs.append(x)
            return x.new_zeros(*x.shape[:-1], 2)

        def last_product(_: Tensor) -> Tensor:
            x = inputs[0]
            return shared(x.flatten(0, -2)).view_as(x) if self.has_shared else torch.zeros_like(x)

        with ExitStack() as stack:
            for child in self.shared.children():
                if isinstance(child, nn.Linear):
                    product = last_product if child is down else first_product
                    stack.enter_context(patched(child, forward=product))
            yield
