"""The GSM8K regression gate: `python -m evals.gsm8k --help`."""
