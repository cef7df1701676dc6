"""MoE blocks as a model author would write them, on vLLM's real layer, and whole tiny models."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_kernels import Experts, Routing, reference
from moe_plugin.audit import trigger
from moe_plugin.audit.site import Site
from moe_plugin.commands.check import build

HIDDEN = 128
EXPERTS = 16
TOP_K = 4
_numbers = itertools.count()


class Block(nn.Module):
    def __init__(self, config, bias=False, shared=False, **layer):
        super().__init__()
        self.config = SimpleNamespace(**{"model_type": "toy", "hidden_size": HIDDEN} | config)
        self.gate = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.bias = nn.Parameter(torch.empty(EXPERTS, dtype=torch.float32)) if bias else None
        self.shared = nn.Linear(HIDDEN, HIDDEN, bias=False) if shared else None
        sizes = {"hidden_size": HIDDEN, "intermediate_size": 128}
        self.experts = FusedMoEFactory(
            num_experts=EXPERTS,
            top_k=TOP_K,
            prefix=f"toy.{next(_numbers)}.experts",
            e_score_correction_bias=self.bias,
            shared_experts=self.shared,
            **sizes | layer,
        )

    def forward(self, x):
        return self.experts(x, self.gate(x))


class Toys:
    def __init__(self, vllm_config):
        self.vllm_config = vllm_config

    def build(self, factor=2.5, cls=Block, config=None, **layer):
        """A block whose config names `factor`. Its layer gets only what `layer` says."""
        config = {"routed_scaling_factor": factor} if config is None else config
        with self.current(), set_default_torch_dtype(torch.bfloat16):
            return cls(config, **layer).requires_grad_(False)

    def current(self):
        return set_current_vllm_config(self.vllm_config)

    def load(self, block):
        """Give it weights, which ends in the audit. The report, if there was one."""
        build.load_random(self.site(block))
        return trigger.report_of(block.experts) if block.experts in trigger._reports else None

    def site(self, block):
        return Site(block.experts, (block,), self.vllm_config)

    def run(self, block, x):
        return run_block(block, x, self.vllm_config)

    def error(self, block, tokens=40, **routing):
        """How far the median token is from what this routing gives, relative to its size."""
        x = inputs(tokens)
        layer = block.experts.routed_experts
        routing = replace(Routing(TOP_K, **routing), e_score_correction_bias=block.bias)
        experts = Experts(layer.w13_weight.float(), layer.w2_weight.float())
        right = reference.fused_moe(x.float(), block.gate(x), routing, experts)
        if block.shared is not None:
            right += block.shared(x)
        return float(((self.run(block, x) - right).norm(dim=1) / right.norm(dim=1)).median())


def inputs(tokens, dtype=torch.bfloat16):
    return torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(7)).to(dtype)


@torch.no_grad()
def run_block(block, x, vllm_config, **context):
    with set_forward_context(None, vllm_config, **context):
        return block(x.clone())


def load_model(folder, **options):
    """Load a checkpoint as a worker does. Its MoE layers' sites."""
    vllm_config = build.configure(folder, **options)
    with set_current_vllm_config(vllm_config):
        return build.sites(get_model(vllm_config=vllm_config), vllm_config)


def reports(sites):
    return [trigger.report_of(site.runner) for site in sites]
