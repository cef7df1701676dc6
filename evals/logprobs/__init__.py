"""The per-token check: `python -m evals.logprobs --help`."""
