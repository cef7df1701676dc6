"""The expert load that transformers' own routers give, to compare a server's with."""

import torch
import transformers


def reference_load(folder, prompts):
    """For each MoE layer, how many of the prompts' tokens choose each expert."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    counts = {}

    def count(experts, arguments):
        chosen = arguments[1].flatten().bincount(minlength=experts.num_experts)
        counts[experts] = counts.get(experts, 0) + chosen

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(count)
    with torch.no_grad():
        for prompt in prompts:
            model(torch.tensor([prompt]))
    return [chosen.tolist() for chosen in counts.values()]


def served_load(server):
    layers = server.http.get("/v1/moe/load").raise_for_status().json()["layers"]
    return [layer["tokens_per_expert"] or layer["not_counted"] for layer in layers]
