"""`moe-plugin tune`: sweep a layer's tiles on this GPU, race vLLM, and keep the outcome.

`spec` reads the layer from a config, `workload` checks and times a contender on it, `sweep` picks
tiles, `tuner` decides, and `store` holds what the plugin reads at start-up.
"""
