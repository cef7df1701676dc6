"""A block from the code that comes with a checkpoint. It runs only under `--trust-remote-code`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from moe_plugin.audit import calling
from moe_plugin.audit.reference.base import ExpertsCall, Reference
from moe_plugin.audit.site import Source
from moe_plugin.patching import patched


def build(source: Source) -> Any:
    config_class, model_class = (
        get_class_from_dynamic_module(
            source.config["auto_map"][auto.__name__], source.name, revision=source.revision
        )
        for auto in (AutoConfig, AutoModelForCausalLM)
    )
    stored = {key: value for key, value in source.config.items() if key != "quantization_config"}
    config = config_class.from_dict(stored)
    config._attn_implementation = "eager"
    return model_class(config).float()  # whatever default type the server has set


class ListBlock(Reference):
    """Its experts are a list of MLPs, which its own code calls one by one and then weighs.

    The weights are read from its output while each expert answers with a column of its own.
    """

    def __init__(self, block: nn.Module, decoder: nn.Module, path: str) -> None:
        super().__init__(f"the model's own {type(block).__name__}", block, decoder, path)
        self.one_expert = self.experts[0]

    def _run(self, x: Tensor, experts: ExpertsCall) -> Tensor:
        hidden, count = x.shape[1], len(self.experts)

        def column(first: int, expert: int, rows: Tensor) -> Tensor:
            columns = torch.arange(first, first + hidden, device=rows.device)
            return (columns == expert).to(rows).expand_as(rows)

        rest = self._with(x, lambda _, rows: torch.zeros_like(rows))
        parts = [self._with(x, partial(column, first)) - rest for first in range(0, count, hidden)]
        shares = torch.cat(parts, 1)[:, :count]
        chosen = shares.topk(int((shares != 0).sum(1).max()))
        return rest + experts(x, chosen.values, chosen.indices)

    def _with(self, x: Tensor, answer: Callable[[int, Tensor], Tensor]) -> Tensor:
        with ExitStack() as stack:
            for number, expert in enumerate(self.experts):
                stack.enter_context(patched(expert, forward=partial(answer, number)))
            return calling.call(self.block, x, batched=True)
