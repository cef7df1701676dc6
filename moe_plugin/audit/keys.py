"""What a config's keys say of its MoE blocks, in each spelling that models use."""

from collections.abc import Mapping
from typing import Any

SECTIONS = ("thinker_config", "llm_config", "text_config", "ffn_config", "moe")
SPELLINGS = {
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    "num_expert_group": ("n_group", "num_expert_group", "num_expert_groups"),
    "topk_group": ("topk_group", "num_expert_groups_per_tok"),
    "scoring_func": (
        "scoring_func",
        "score_func",
        "score_function",
        "expert_selection_fn",
        "moe_router_activation",
        "moe_router_activation_func",
    ),
    "renormalize": ("norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"),
    "biased": (
        "moe_router_enable_expert_bias",
        "use_routing_bias",
        "use_expert_bias",
        "use_moe_router_bias",
    ),
    "shared": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "activation": ("mlp_hidden_act", "hidden_act", "hidden_activation"),
    "latent": ("routed_expert_hidden_size", "moe_latent_size"),
    "latent_norm": ("latent_moe_use_norm",),
}


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, and with the language model's keys over the outer ones."""
    flat = {key: value for key, value in config.items() if value is not None}
    for section in SECTIONS:
        if isinstance(inner := config.get(section), dict):
            flat |= flatten(inner)
    return flat


def impossible(config: Mapping[str, Any]) -> str | None:
    """A sentence on keys that no model can follow, if there are any."""
    said = stated(config)
    if {"topk_group", "num_expert_group"} <= said.keys():
        (kept_key, kept), (count_key, count) = said["topk_group"], said["num_expert_group"]
        if isinstance(kept, int) and isinstance(count, int) and kept > count > 0:
            return f"the config's {kept_key} is {kept}, which is more than its {count_key}, {count}"
    return None


def stated(config: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """For each of `SPELLINGS` that the config settles, the key that does and what it means."""
    flat = flatten(config)
    found: dict[str, tuple[str, Any]] = {}
    for meaning, keys in SPELLINGS.items():
        key = next((key for key in keys if key in flat), None)
        if key is not None and not isinstance(flat[key], list | dict):  # a list is by layer
            value = flat[key]
            found[meaning] = (key, int(value) if isinstance(value, float) else value)
    if method := flat.get("topk_method"):
        found.setdefault("biased", ("topk_method", method == "noaux_tc"))
    if method == "greedy" or flat.get("use_grouped_topk") is False:
        key = "topk_method" if method == "greedy" else "use_grouped_topk"
        found |= dict.fromkeys(("num_expert_group", "topk_group"), (key, 1))
    return found
