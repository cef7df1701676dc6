"""The command's arguments, and the order of its steps. Nothing heavy is imported until it runs."""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from typing import Any

from moe_plugin import settings
from moe_plugin.audit import keys
from moe_plugin.audit.factor import FactorError, configured_factor
from moe_plugin.commands.check import output
from moe_plugin.commands.tune import add_layer_arguments
from moe_plugin.log import summary
from moe_plugin.model_config import (
    ConfigError,
    check_limits,
    json_object,
    locate,
    overridden,
    read_file,
)

MOST_RANKS = 1024
NO_CLASS = "No model architectures are specified"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="tell whether vLLM's MoE blocks are right for a model, from its config.json",
        epilog="Exit codes: 0 right; 1 right only with the plugin; 2 could not check; "
        "3 wrong and refused by the plugin, or will not load; 4 not measurable.",
    )
    parser.add_argument("model", help="a hub name, a folder, a config.json or a params.json")
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=["auto", "bfloat16", "float16", "float32"],
        help="as for vllm serve; some faults are in float16 only",
    )
    add_layer_arguments(parser)
    parser.add_argument("--hf-overrides", default="{}", metavar="JSON", help="as for vllm serve")
    parser.add_argument("--json", action="store_true", help="print JSON and not a table")
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log and tracebacks")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        result = _check(arguments)
    except (ConfigError, settings.SettingsError, OSError) as error:
        if arguments.json:
            print(json.dumps({"model": arguments.model, "verdict": None, "error": str(error)}))
        raise
    return output.show(result, arguments.json)


def _check(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.tensor_parallel_size > MOST_RANKS:
        raise ConfigError(f"-tp is {arguments.tensor_parallel_size}; the limit is {MOST_RANKS}")
    path = locate(arguments.model)
    arguments.hf_overrides = json_object(arguments.hf_overrides, "--hf-overrides")
    config = overridden(read_file(path), arguments.hf_overrides)
    check_limits(config)
    try:
        configured_factor({key: value for key, value in config.items() if value != 1})
    except FactorError as error:
        raise ConfigError(str(error)) from error
    if fault := keys.impossible(config):
        raise ConfigError(fault)
    os.environ.update(MOE_PLUGIN_CPU="1", MOE_PLUGIN_MODE="off", MOE_KERNELS_INTERPRET="0")
    os.environ.update(MOE_PLUGIN_STRICT="0", MOE_PLUGIN_LOAD="0")
    os.environ.update(VLLM_PLUGINS="moe_plugin", VLLM_TARGET_DEVICE="cuda")
    if not arguments.verbose:
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
    settings.validate()
    settings.enter_cpu_host()
    with contextlib.redirect_stdout(sys.stderr):
        try:
            return {"model": arguments.model} | _build_and_compare(arguments, path, config)
        except ConfigError:
            raise
        except Exception as error:  # a traceback would exit with 1, which is a verdict
            raise ConfigError(f"vLLM cannot run this model on a CPU: {summary(error)}") from error


def _build_and_compare(arguments: argparse.Namespace, path: Any, config: Any) -> dict[str, Any]:
    from moe_plugin.clean_config import with_float_factors
    from moe_plugin.commands.check import blocks, headers, split
    from moe_plugin.commands.model_folder import model_folder

    model, trusted = arguments.model, arguments.trust_remote_code
    options = {
        "dtype": arguments.dtype,
        "hf_overrides": with_float_factors(arguments.hf_overrides),
        "trust_remote_code": trusted,
        "tensor_parallel_size": arguments.tensor_parallel_size,
        "enable_expert_parallel": arguments.enable_expert_parallel,
    }
    ranks = arguments.tensor_parallel_size
    with (
        model_folder(model, trusted, quantized=False, config=config) as plain,
        model_folder(model, trusted, config=config) as quantized,
    ):
        try:
            layers = blocks.compare(plain, model, options)
        except ConfigError as error:
            if NO_CLASS in str(error):
                options["model_impl"] = "transformers"
                layers = blocks.compare(plain, model, options)
            elif ranks > 1:  # then the split is at fault, unless this fails too
                layers, ranks = blocks.compare(plain, model, options | split.ONE_RANK), 1
            else:
                raise
        tried = arguments.tensor_parallel_size > 1
        return {
            "layers": layers,
            "ranks": ranks,
            "model_impl": options.get("model_impl", "auto"),
            "split": split.check_split(quantized, plain, options) if tried else None,
            "weights": headers.check_headers(path, with_float_factors(config), trusted)
            if os.path.isdir(os.path.expanduser(model))  # noqa: PTH111, PTH112
            else None,
        }
