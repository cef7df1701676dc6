"""MoE blocks as a model author would write them, on vLLM's real layer, and whole tiny models."""

import itertools
from dataclasses import replace

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_default_torch_dtype

from moe_kernels import Experts, Routing, reference
from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks import sources, trigger
from moe_plugin.adapter.blocks.site import VllmSite
from moe_plugin.audit.site import Source

HIDDEN = 128
EXPERTS = 16
TOP_K = 4
SIGMOID = {"bias": True, "scoring_func": "sigmoid"}
IN_ROUTER = SIGMOID | {"routed_scaling_factor": 2.5, "shared": True}
IN_RUNNER = IN_ROUTER | {"routed_scale_mode": RoutedScaleMode.OUTPUT}
_numbers = itertools.count()


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Linear(HIDDEN, 64, bias=False)
        self.down_proj = nn.Linear(32, HIDDEN, bias=False)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(nn.functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config, bias=False, shared=False, experts=EXPERTS, **layer):
        super().__init__()
        self.config = {"model_type": "toy", "hidden_size": HIDDEN} | config
        self.gate = nn.Linear(HIDDEN, experts, bias=False)
        self.bias = nn.Parameter(torch.empty(experts, dtype=torch.float32)) if bias else None
        self.shared = Shared() if shared else None
        sizes = {"top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": 128}
        self.experts = FusedMoEFactory(
            num_experts=experts,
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
        """A block whose config names `factor`, and agrees with `layer` but for `config`."""
        said = {
            "routed_scaling_factor": factor,
            "num_experts_per_tok": TOP_K,
            "hidden_act": layer.get("activation", "silu"),
            "scoring_func": layer.get("scoring_func", "softmax"),
            "norm_topk_prob": layer.get("renormalize", True),
            "n_group": layer.get("num_expert_group"),
            "topk_group": layer.get("topk_group"),
        }
        config = said | (config or {})
        with self.current(), set_default_torch_dtype(torch.bfloat16):
            return cls(config, **layer).requires_grad_(False)

    def current(self):
        return set_current_vllm_config(self.vllm_config)

    def load(self, block, real_weights=True):
        """Give it weights, which ends in the audit. The report, if there was one."""
        load = sources.Load(self.vllm_config, self.vllm_config.model_config, dummy=not real_weights)
        load.without_files = Source(block.config)
        with sources.loading(load):
            offline.load_random((block,), self.vllm_config)
        return trigger.report_of(block.experts) if block.experts in trigger._reports else None

    def site(self, block):
        return VllmSite(block.experts, (block,), self.vllm_config, Source(block.config))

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


def load_model(folder, rank=0, **options):
    """Load a checkpoint as one worker does. Its MoE layers' sites."""
    vllm_config = offline.configure(folder, **options)
    with offline.as_rank(vllm_config, rank):
        return sites_of(get_model(vllm_config=vllm_config), vllm_config)


def sites_of(model, vllm_config):
    source = sources.source_of(vllm_config, vllm_config.model_config)
    return [VllmSite(*found, vllm_config, source) for found in offline.runners(model)]


def reports(sites):
    return [trigger.report_of(site.runner) for site in sites]


def scale_result(monkeypatch, target, name, fault, index=None):
    real = getattr(target, name)

    def faulty(*args, **kwargs):
        result = real(*args, **kwargs)
        if index is None:
            return result * fault
        return tuple(part * fault if i == index else part for i, part in enumerate(result))

    monkeypatch.setattr(target, name, faulty)
