"""All that the plugin knows of particular models, each with its reason.

Names in lower case are values of `model_type`. The others are of classes in vLLM's model code.
"""

# transformers scores these with a sigmoid and adds a bias, whether or not the config says so. vLLM
# runs them through its DeepSeek-V2 code, which assumes softmax if `scoring_func` is missing.
SIGMOID_BY_DEFAULT = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2")
# These route as DeepSeek-V3 does too, and vLLM's code for them knows it. Each is a prefix.
BIASED_SIGMOID = (*SIGMOID_BY_DEFAULT, "glm4_moe", "minimax_m2")

# In these, topk_method="greedy" means that the groups play no part. vLLM uses them all the same.
GREEDY_IGNORES_GROUPS = ("deepseek_v2",)

# Blocks that never hand the factor to their layer, although transformers applies it.
OMITS_FACTOR = ("MiMoV2MoE",)

# Decoder layers that, in float16, keep the residual stream divided by the factor.
DEEPSEEK_DECODER = "DeepseekV2DecoderLayer.forward"
PANGU_DECODER = "OpenPanguDecoderLayer.forward"

# Models that normalize each expert's output through a hook of vLLM's own experts. Each is a prefix.
NORMS_EACH_EXPERT = ("ergo",)

# The ends of the names of modules that compute experts without vLLM's MoE layer.
BYPASSES_RUNNER = ("MegaMoEExperts",)
