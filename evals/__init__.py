"""Comparisons with stock vLLM: speed, logprobs and GSM8K.

This folder is `evals` in a clone. It is installed as `moe_evals`, because another project owns the
name `evals`. Its modules therefore import each other by relative names.
"""

from pathlib import Path

PACKAGE = __name__
IN_CLONE = Path(__file__).resolve().parent.name == "evals"  # also true of an editable install


def command_name(tool: str) -> str:
    """What the user typed to start `tool`."""
    return f"python -m evals.{tool}" if PACKAGE == "evals" else f"moe-plugin eval {tool}"
