"""Tiny random checkpoints, made by transformers' own classes, which are also the oracle."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 320
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
DEEPSEEK = {
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": None,
    "kv_lora_rank": 512,  # vLLM's MLA on a CPU takes no other latent or rotary size
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
FAMILIES = {
    "deepseek_v3": DEEPSEEK | SIGMOID,
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy", "norm_topk_prob": False},
    "qwen3_moe": {"num_experts": 16, "norm_topk_prob": True, "head_dim": 64},
    "glm4_moe": {key: DEEPSEEK[key] for key in list(DEEPSEEK)[:6]} | {"head_dim": 64},
    "mimo_v2_flash": SIGMOID
    | {
        "n_routed_experts": 16,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "head_dim": 64,
        "v_head_dim": 64,
    },
    "cohere2_moe": {"num_experts": 16, "head_dim": 64},
    "longcat_flash": {key: DEEPSEEK[key] for key in list(DEEPSEEK)[7:]}
    | {
        "num_layers": 1,
        "n_routed_experts": 8,
        "zero_expert_num": 8,
        "zero_expert_type": "identity",
        "moe_topk": 4,
        "ffn_hidden_size": 128,
        "expert_ffn_hidden_size": 64,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 64,
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "gpt_oss": {"num_local_experts": 16, "head_dim": 64, "sliding_window": 8},
    "granitemoe": {"num_local_experts": 16},
    "llama4_text": {"num_local_experts": 16, "num_experts_per_tok": 1, "head_dim": 64},
    "llama": {},
}
# For kernels that run in the interpreter, where the audit takes a second over each expert.
FEW_EXPERTS = {
    "deepseek_v3": {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2},
}
PROMPT = torch.randint(256, (24,), generator=torch.Generator().manual_seed(1)).tolist()


def make_checkpoint(folder: Path, family: str, **overrides) -> Path:
    """Save a float32 model whose experts matter to its output, with a byte-level tokenizer."""
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            spread = 1.0 if "embed" in name else tensor.shape[-1] ** -0.5
            tensor.normal_(std=spread, generator=generator)
        elif "bias" in name:
            tensor.normal_(std=0.1, generator=generator)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def edit_config(folder: Path, **changes) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder: Path, change) -> None:
    """Store `change(name, tensor)` for each tensor, or drop it if that is None."""
    path = folder / "model.safetensors"
    changed = {name: change(name, tensor.clone()) for name, tensor in load_file(path).items()}
    save_file(
        {n: t.contiguous() for n, t in changed.items() if t is not None}, path, {"format": "pt"}
    )


def add_draft_layer(folder: Path) -> None:
    """Give a two-layer DeepSeek checkpoint an MTP layer, made from its last layer."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    norm, hidden = tensors["model.norm.weight"], COMMON["hidden_size"]
    draft = {name.split(".", 3)[3]: t for name, t in tensors.items() if ".layers.1." in name} | {
        "enorm.weight": norm,
        "hnorm.weight": norm,
        "eh_proj.weight": torch.eye(hidden, 2 * hidden),
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "shared_head.norm.weight": norm,
        "shared_head.head.weight": tensors["lm_head.weight"],
    }
    tensors |= {f"model.layers.2.{name}": tensor.clone() for name, tensor in draft.items()}
    save_file(tensors, path, {"format": "pt"})
    edit_config(folder, num_nextn_predict_layers=1)


def reference_logprobs(folder: Path, tokens=PROMPT, **overrides) -> torch.Tensor:
    """transformers' logprob, in float32, of each token after the first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **overrides
    )
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0]


def _tokenizer():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    words += [f"<{index}>" for index in range(len(words), VOCAB)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
