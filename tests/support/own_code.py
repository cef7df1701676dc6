"""A model's own code, as a checkpoint brings it along. Only its MoE block computes anything."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


class OwnConfig(PreTrainedConfig):
    model_type = "own"


class Mlp(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class OwnBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        sizes, count = (config.hidden_size, config.moe_intermediate_size), config.n_routed_experts
        self.top_k, self.routed_scaling_factor = (
            config.num_experts_per_tok,
            config.routed_scaling_factor,
        )
        self.gate = nn.Linear(config.hidden_size, count, bias=False)
        self.gate.e_score_correction_bias = nn.Parameter(torch.empty(count))
        self.experts = nn.ModuleList(Mlp(*sizes) for _ in range(count))
        self.shared_experts = Mlp(*sizes)

    def forward(self, batch):
        x = batch.flatten(0, 1)
        scores = self.gate(x).sigmoid()
        ids = (scores + self.gate.e_score_correction_bias).topk(self.top_k).indices
        weights = scores.gather(1, ids)
        weights = weights / weights.sum(1, keepdim=True) * self.routed_scaling_factor
        total = self.shared_experts(x)
        for number, expert in enumerate(self.experts):
            rows, choices = torch.where(ids == number)
            total = total.index_add(0, rows, expert(x[rows]) * weights[rows, choices, None])
        return total.view_as(batch)


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = nn.Module()
        self.model.layers = nn.ModuleList(
            nn.ModuleDict({"mlp": OwnBlock(config)}) for _ in range(config.num_hidden_layers)
        )
