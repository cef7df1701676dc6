"""The command's arguments, output and exit codes."""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moe_plugin import settings
from moe_plugin.audit.factor import FactorError, configured_factor
from moe_plugin.log import summary
from moe_plugin.model_config import ConfigError, read_config

# From the worst down: the first that any layer has is the model's.
OUTCOMES = {
    "refused": (3, "Stock vLLM gets this model wrong, and the plugin will refuse to serve it."),
    "repaired": (1, "Stock vLLM gets this model wrong. With the plugin it is right."),
    "unverified": (4, "Some layers could not be measured."),
    "ok": (0, "vLLM routes this model right, with and without the plugin."),
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="tell whether vLLM routes a model right, from its config.json",
        epilog="Exit codes: 0 right; 1 right only with the plugin; 2 could not check; "
        "3 wrong, and refused by the plugin; 4 not measurable.",
    )
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "bfloat16", "float16", "float32"],
        help="as for vllm serve; some faults are in float16 only",
    )
    parser.add_argument("--json", action="store_true", help="print JSON and not a table")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="fetch and run the model's config class"
    )
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log and tracebacks")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    config = read_config(arguments.model)
    try:
        configured_factor({key: value for key, value in config.items() if value != 1})
    except FactorError as error:
        raise ConfigError(str(error)) from error
    os.environ.update(MOE_PLUGIN_CPU="1", MOE_PLUGIN_MODE="off", MOE_KERNELS_INTERPRET="0")
    os.environ.update(VLLM_PLUGINS="moe_plugin", VLLM_TARGET_DEVICE="cuda")
    if not arguments.verbose:
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
    settings.validate()
    settings.enter_cpu_host()

    with contextlib.redirect_stdout(sys.stderr):
        from moe_plugin.commands.check.compare import compare

        try:
            layers = compare(arguments.model, config, arguments.dtype, arguments.trust_remote_code)
        except ConfigError:
            raise
        except Exception as error:  # a traceback would exit with 1, which is a verdict
            raise ConfigError(f"vLLM cannot run this model on a CPU: {summary(error)}") from error
    found = {_outcome(layer) for layer in layers}
    outcome = next(name for name in OUTCOMES if name in found)
    code, sentence = OUTCOMES[outcome]
    if arguments.json:
        print(
            json.dumps({"model": arguments.model, "verdict": outcome, "layers": layers}, indent=2)
        )
    else:
        _print_table(layers, sentence)
    return code


def _outcome(layer: dict[str, Any]) -> str:
    """Our router gets some layers right that vLLM's does not, with nothing left to repair."""
    verdicts = layer["stock"]["verdict"], layer["plugin"]["verdict"]
    return "repaired" if verdicts == ("wrong", "ok") else verdicts[1]


def _print_table(layers: list[dict[str, Any]], sentence: str) -> None:
    def factor(value: float | None) -> str:
        return "-" if value is None else f"{value:.4g}"

    table = Table(
        "First layer", "Layers", "Expected", "Stock vLLM", "With plugin", box=None, pad_edge=False
    )
    table.columns[0].overflow = "fold"
    notes = []
    for layer in layers:
        sides = layer["stock"], layer["plugin"]
        table.add_row(
            Text(layer["layer"]),
            str(layer["count"]),
            factor(layer["expected_factor"]),
            *(f"{factor(side['measured_factor'])} {side['verdict']}" for side in sides),
        )
        if detail := layer["plugin"]["detail"] or layer["stock"]["detail"]:
            notes.append(f"{layer['layer']}: {detail}")
    Console().print(table)
    print("", *notes, sentence, sep="\n")
