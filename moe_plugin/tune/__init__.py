"""`moe-plugin tune`: sweep a layer's tiles on this GPU, race vLLM, and keep the outcome.

`model_shape` reads the layer from a config, `workload` makes its inputs, `timing` times a
contender, `sweep` picks tiles, and `store` holds what the plugin reads at start-up.
"""
