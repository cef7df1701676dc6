"""`moe-plugin eval`: the evaluations, each a program of its own in the package `moe_evals`."""

import os
import sys
from importlib.util import find_spec
from typing import Any, NoReturn

from moe_plugin.settings import SettingsError

TOOLS = {
    "logprobs": "compare logprobs with the plugin off and on, and with transformers'",
    "gsm8k": "score GSM8K with the plugin off and on",
    "speed": "time the layer and the server beside their peers",
}
GSM8K_NEEDS = ("lm_eval", "scipy")


def add_parser(commands: Any) -> None:
    """Only for the help and for a wrong name: each tool parses its own arguments."""
    parser = commands.add_parser("eval", help="compare accuracy or speed with stock vLLM")
    tools = parser.add_subparsers(dest="tool", required=True)
    for name, summary in TOOLS.items():
        tools.add_parser(name, help=summary)


def run(tool: str, arguments: list[str]) -> NoReturn:
    if tool == "gsm8k" and (missing := [name for name in GSM8K_NEEDS if not find_spec(name)]):
        raise SettingsError(
            f"GSM8K needs {' and '.join(missing)}. Install moe-plugin with its `evals` extra: "
            "pip install '/path/to/the/clone[evals]'"
        )
    # -P keeps the user's working folder from hiding a module.
    os.execv(sys.executable, [sys.executable, "-P", "-m", f"moe_evals.{tool}", *arguments])
