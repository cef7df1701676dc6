"""All that the plugin knows of particular models, each with its reason.

Names in lower case are values of `model_type`. The others are of classes in a model's code.
"""

from collections.abc import Mapping
from typing import Any

# Keys that transformers' class ignores, with the values that it implements. The authors' own code
# follows the keys (`MoEGate` in deepseek/modeling_deepseek.py of github.com/deepseek-ai/ESFT), so
# with any other value the audit takes the config's keys as its reference.
_DEEPSEEK_V3 = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
_HARD_CODED: dict[str, dict[str, tuple[Any, ...]]] = {
    "deepseek_v2": {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
}

# Blocks of transformers that multiply an expert's input by its weight, and not its output.
WEIGHS_THE_INPUT = ("Llama4TextMoe",)

# Decoder layers of vLLM that, in float16, keep the residual stream divided by the factor.
DEEPSEEK_DECODER = "DeepseekV2DecoderLayer.forward"
PANGU_DECODER = "OpenPanguDecoderLayer.forward"

# Blocks of vLLM that return their parts for the decoder layer to add, as
# `routed + sigmoid(shared_gate) * shared`.
GATED_PARTS = "GatedSharedMoEOutput"
# And those that return `(routed, shared)`, with the weight of the norm that `shared` still needs.
NORM_OF_SHARED_PART = {"ErgoMoE": "shared_expert_output_norm.scale"}

# Models that normalize each expert's output through a hook of vLLM's own experts. Each is a prefix.
NORMS_EACH_EXPERT = ("ergo",)

# Models whose experts need one of vLLM's GPU kernels. `check` interprets the Triton one.
NEEDS_GPU_EXPERTS = ("ergo",)

# Architectures for which vLLM gives a CPU a stub, with the module that has the real class.
STUBBED_ON_A_CPU = {"HYV4VLForConditionalGeneration": "vllm.models.hy_v4.common.vl_model"}

# The ends of the names of modules that compute experts without vLLM's MoE layer.
BYPASSES_RUNNER = ("MegaMoEExperts", "Inkling2Experts", "FlintNvfp4Experts")


def transformers_misreads(model_type: str, config: Mapping[str, Any]) -> bool:
    implemented = _HARD_CODED.get(model_type, {})
    return any(key in config and config[key] not in values for key, values in implemented.items())


def implied(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a config's format settles without a key, by the meanings in `audit.keys`.

    DeepSeek-V2's own code has no scoring but softmax. Mistral's `params.json` has no keys for
    these. Its MoE takes the softmax of the best logits, and
    SwiGLU (`moe.py` and `transformer_layers.py` of github.com/mistralai/mistral-inference).
    """
    if not is_mistral(config):
        return {"scoring_func": "softmax"} if config.get("model_type") == "deepseek_v2" else {}
    return {"scoring_func": "softmax", "renormalize": True, "activation": "silu"}


def is_mistral(config: Mapping[str, Any]) -> bool:
    return "model_type" not in config and {"dim", "n_layers"} <= config.keys()


def ambiguity(config: Mapping[str, Any]) -> str | None:
    """Why the implementations of this model disagree on what the config means, if they do."""
    factor = config.get("routed_scaling_factor", 1)
    if config.get("model_type") == "deepseek_v2" and config.get("norm_topk_prob") and factor != 1:
        return (
            "with norm_topk_prob, DeepSeek-V2's own code renormalizes and leaves the factor out, "
            "transformers applies only the factor, and vLLM does both. Use --hf-overrides to set "
            "routed_scaling_factor to 1 for the first, or norm_topk_prob to false for the second"
        )
    return None
