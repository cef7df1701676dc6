"""The `moe-plugin` command."""

import argparse
import sys
from importlib.metadata import version

from moe_plugin.commands import eval as evaluate
from moe_plugin.commands import load, tune
from moe_plugin.commands.check import command as check
from moe_plugin.commands.serve import serve
from moe_plugin.model_config import ConfigError
from moe_plugin.settings import SettingsError


def main() -> int:
    parser = argparse.ArgumentParser(prog="moe-plugin", description="MoE layers for vLLM.")
    parser.add_argument("--version", action="version", version=version("moe-plugin"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("serve", help="run `vllm serve [MODEL] [vLLM's arguments]` with the plugin")
    check.add_parser(commands)
    tune.add_parser(commands)
    evaluate.add_parser(commands)
    load.add_parser(commands)
    try:
        if sys.argv[1:2] == ["serve"]:  # the rest is vLLM's to parse, --help included
            serve(sys.argv[2:])
        if sys.argv[1:2] == ["eval"]:  # and here it is the tool's
            evaluate.run(parser.parse_args(sys.argv[1:3]).tool, sys.argv[3:])
        arguments = parser.parse_args()
        return arguments.run(arguments)
    except (ConfigError, SettingsError, OSError) as error:
        if "--verbose" in sys.argv:
            raise
        print(f"moe-plugin: {error}", file=sys.stderr)
        return 2
