"""The layers and the token counts that the benchmarks measure."""

from dataclasses import replace

from moe_kernels import Layer, Routing

TOKENS = (1, 2, 4, 8, 16, 64, 256, 1024, 4096, 16384)

_DEEPSEEK_V3 = Routing(8, 8, 4, "sigmoid", routed_scaling_factor=2.5)
_KIMI_K2 = Routing(8, scoring_func="sigmoid", routed_scaling_factor=2.827)
_DEEPSEEK_V2 = Routing(6, 8, 3, renormalize=False, routed_scaling_factor=16)


def _named(layers: dict[str, Layer]) -> dict[str, Layer]:
    return {name: replace(layer, name=name) for name, layer in layers.items()}


SHAPES = _named(
    {
        "deepseek-v3-tp8": Layer(256, 7168, 256, _DEEPSEEK_V3, biased=True),
        "deepseek-v3-ep8": Layer(256, 7168, 2048, _DEEPSEEK_V3, biased=True, num_local=32),
        "kimi-k2-tp8": Layer(384, 7168, 256, _KIMI_K2, biased=True),
        "deepseek-v2-tp4": Layer(160, 5120, 384, _DEEPSEEK_V2),
        "qwen3-30b-a3b": Layer(128, 2048, 768, Routing(8)),
        "qwen3.5-35b": Layer(256, 2048, 512, Routing(8)),
        "qwen3-next-tp2": Layer(512, 2048, 256, Routing(10)),
    }
)
# The rule for tiles was written with `SHAPES` in view, and without these.
HELD_OUT = _named(
    {
        "glm-4.5-air": Layer(128, 4096, 1408, Routing(8, scoring_func="sigmoid"), biased=True),
        "qwen3-235b-tp4": Layer(128, 4096, 384, Routing(8)),
        "mixtral-8x7b-tp4": Layer(8, 4096, 3584, Routing(2)),
    }
)
# gpt-oss has its sizes here, with a plain SwiGLU and no biases, so that every peer can compute it.
_FOR_CPUS = {
    "granite-1b": Layer(32, 1024, 512, Routing(8)),
    "gpt-oss-20b": Layer(32, 2880, 2880, Routing(4), format="mxfp4"),
}
KNOWN = SHAPES | HELD_OUT | _named(_FOR_CPUS)
