"""Timing our kernels against vLLM's, and the files that remember it. Nothing here imports vLLM.

`contest` runs the race on a course that the adapter lays out, `speed` turns its times into ranges
of token counts, `trial` guards it, and `store` keeps the result. `moe-plugin tune` is `tuner`: it
first tries other tiles (`sweep`) on random weights (`workload`), in a process that may die
(`journal`).
"""
