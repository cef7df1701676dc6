"""Stock vLLM's kernels on random weights, for the tuner and the benchmarks to set ours against."""
