"""Comparisons with stock vLLM: speed, logprobs and GSM8K. Run from a clone; not installed."""
