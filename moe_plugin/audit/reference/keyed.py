"""The block that a config's keys describe, for models that have no reference code."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS, ACT2FN

from moe_kernels import Routing, reference
from moe_plugin import quirks
from moe_plugin.audit import keys, rule
from moe_plugin.audit.reference.base import Reference
from moe_plugin.audit.site import Facts

NEEDED = {
    "top_k": "how many experts a token gets",
    "scoring_func": "how they are scored",
    "renormalize": "whether their weights are renormalized",
}
GROUPS = ("num_expert_group", "topk_group")
CLAMPS = re.compile(r"swiglu|clamp|clip")
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
ROLES = {
    r"(^|\.)(gate|router)\.weight$": "gate.weight",
    r"(correction|expert|router)_bias$": "bias",
    r"(routed_expert_down|fc1_latent)_proj\.weight$": "routed_expert_down_proj.weight",
    r"(routed_expert_up|fc2_latent)_proj\.weight$": "routed_expert_up_proj.weight",
    r"routed_expert_norm\.weight$": "routed_expert_norm.weight",
}
MLP_MATRIX = re.compile(r"(experts\.0|share\w*)\.(\w+)\.weight$")


class Mlp(nn.Module):
    """Its width is that of the weights that it is given."""

    def __init__(self, hidden: int, activation: nn.Module, gated: bool) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj = nn.Linear(hidden, 1, bias=False) if gated else None
        self.up_proj, self.down_proj = nn.Linear(hidden, 1, False), nn.Linear(1, hidden, False)

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(x)))
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, facts: Facts, routing: Routing, said: dict[str, Any], eps: float) -> None:
        super().__init__()
        self.routing, self.routed_scaling_factor = routing, routing.routed_scaling_factor
        self.gate = nn.Linear(facts.hidden, facts.num_experts, bias=False)
        self.bias = nn.Buffer(torch.empty(facts.num_experts)) if said["biased"] else None
        name, latent = said.get("activation"), said.get("latent")
        activation, gated = ACT2FN[name] if name in ACT2CLS else nn.Identity(), name != "relu2"
        self.experts = Mlp(latent or facts.hidden, activation, gated)
        self.shared_experts = Mlp(facts.hidden, activation, gated) if said["shared"] else None
        self.routed_expert_down_proj: nn.Module = nn.Identity()
        self.routed_expert_norm: nn.Module = nn.Identity()
        self.routed_expert_up_proj: nn.Module = nn.Identity()
        if latent:
            self.routed_expert_down_proj = nn.Linear(facts.hidden, latent, bias=False)
            self.routed_expert_up_proj = nn.Linear(latent, facts.hidden, bias=False)
        if latent and said.get("latent_norm"):
            self.routed_expert_norm = nn.RMSNorm(latent, eps)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        routing = replace(
            self.routing,
            routed_scaling_factor=self.routed_scaling_factor,
            e_score_correction_bias=self.bias,
        )
        weights, ids = reference.grouped_topk(self.gate(x), routing)
        routed = self.experts(self.routed_expert_down_proj(x), ids, weights)
        routed = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class KeyedBlock(Reference):
    """Where the keys are silent it follows `declared`, the server's reading, and has a `gap`."""

    is_code = False

    def __init__(self, config: dict[str, Any], facts: Facts, declared: Routing, factor: float):
        said = {meaning: value for meaning, (_, value) in keys.stated(config).items()}
        said = dict.fromkeys(GROUPS, 1) | quirks.implied(config) | said
        stated: dict[str, Any] = {name: said[name] for name in (*NEEDED, *GROUPS) if name in said}
        routing = replace(declared, **stated, routed_scaling_factor=factor)
        groups = routing.num_expert_group, routing.topk_group
        if not rule.usable(*groups, facts.num_experts, routing.top_k):
            routing = replace(routing, num_expert_group=1, topk_group=1)
        silent = [question for name, question in NEEDED.items() if name not in said]
        said.setdefault("biased", declared.e_score_correction_bias is not None)
        said.setdefault("shared", facts.has_shared)
        flat = keys.flatten(config)
        with torch.device("meta"):
            block = Block(facts, routing, said, flat.get("rms_norm_eps", 1e-6))
        super().__init__("the config's keys", block)
        if silent:
            self.gap = (
                f"it has no reference code, and its config does not say {' or '.join(silent)}"
            )
        clamped = any(CLAMPS.search(key) and value for key, value in flat.items())
        if said.get("activation") not in ACT2CLS or clamped or not facts.plain_activation:
            self.one_expert = None  # the keys do not say what an expert computes

    def locate(self, rest: str) -> tuple[str, str] | None:
        name = next((name for pattern, name in ROLES.items() if re.search(pattern, rest)), None)
        if matrix := MLP_MATRIX.search(rest):
            owner = "experts" if matrix[1] == "experts.0" else "shared_experts"
            name = f"{owner}.{PROJECTIONS.get(matrix[2], matrix[2])}.weight"
        return (name, "") if name in self.names else None
