"""The arguments of `moe-plugin tune`. Nothing heavy is imported until it runs."""

import argparse
import sys
from typing import Any

from moe_plugin import settings

BUDGET_SECONDS = 240


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("tune", help="tune the kernels for a model on this GPU")
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    add_layer_arguments(parser)
    parser.add_argument("--format", help="the weights' format, if not the config's, such as bf16")
    parser.add_argument(
        "--seconds",
        type=positive,
        default=BUDGET_SECONDS,
        help="the time to fit the work into (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    """How a model is built and split, spelled as for `vllm serve`."""
    parser.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=positive,
        default=1,
        metavar="N",
        help="the ranks that share a layer (default: 1); one GPU is enough to measure one of them",
    )
    parser.add_argument(
        "--enable-expert-parallel",
        "-ep",
        action="store_true",
        help="give each rank whole experts, and not a slice of each",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="fetch and run the model's own code"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    import torch

    if not torch.cuda.is_available():
        print("moe-plugin: tune times kernels on a CUDA GPU, and there is none", file=sys.stderr)
        return 2

    from moe_plugin.commands.model_layer import model_layer
    from moe_plugin.race import tuner
    from moe_plugin.race.journal import WorkerError

    layer = model_layer(arguments.model, arguments, arguments.format)
    device = torch.device("cuda", torch.cuda.current_device())
    try:
        tuner.tune(layer, device, vllms_layer, arguments.seconds)
    except (tuner.TuneError, WorkerError) as error:
        print(f"moe-plugin: nothing was saved: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def vllms_layer(workload: Any) -> Any:
    """The tuner's rival. This runs in the process that measures, which alone imports vLLM."""
    settings.set_defaults(settings.LOOPBACK | settings.NO_TELEMETRY)
    from moe_plugin.adapter.rivals.layer import VllmLayer

    return VllmLayer(workload, "auto").racing()
