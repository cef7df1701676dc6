"""What the accuracy commands share: the options that name two servers, and the exit codes."""

import argparse
import os
import shlex
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from moe_plugin.commands.serve import DEFAULT_MODEL
from moe_plugin.commands.tune import positive
from moe_plugin.settings import SettingsError

from . import command_name
from .endpoint import Endpoint
from .errors import EvalError
from .output import say
from .sides import Running, Side, Started, confirm

PASSED, FAILED, ERROR, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130
OUR_FLAGS = ("--host", "--port", "--uds", "--model")


def make_parser(tool: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command_name(tool),
        usage="%(prog)s [MODEL] [options] [vLLM's arguments]",
        description=description,
        epilog=f"MODEL defaults to {DEFAULT_MODEL}. Other arguments go to both servers. "
        f"Exit codes: {PASSED} passed, {FAILED} failed, {ERROR} error, "
        f"{INCONCLUSIVE} inconclusive, {INTERRUPTED} interrupted.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("servers").add_argument
    add("--off-url", type=_url, metavar="URL", help="a running server without the plugin")
    add("--on-url", type=_url, metavar="URL", help="a running `moe-plugin serve`")
    add(
        "--on-args",
        type=shlex.split,
        default=[],
        metavar="'ARGS'",
        help="vLLM arguments for the server with the plugin only, as --on-args='...'",
    )
    add(
        "--api-key",
        default=os.environ.get("VLLM_API_KEY"),
        metavar="KEY",
        help="for both servers (default: $VLLM_API_KEY)",
    )
    add(
        "--timeout",
        type=positive,
        default=7200,
        metavar="SECONDS",
        help="for one request (default: %(default)s)",
    )
    add = parser.add_argument_group("results").add_argument
    add(
        "--output",
        type=Path,
        default=Path(".evals_cache", tool),
        metavar="DIR",
        help="for finished halves and server logs (default: %(default)s)",
    )
    add("--fresh", action="store_true", help="do not reuse finished halves")
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str] | None) -> argparse.Namespace:
    """Adds `model` (`None` if not given) and `vllm_arguments`."""
    options, rest = parser.parse_known_args(words)
    options.model = rest.pop(0) if rest and not rest[0].startswith("-") else None
    options.vllm_arguments, given = rest, rest + options.on_args
    if bool(options.off_url) != bool(options.on_url):
        parser.error("give both --off-url and --on-url, or neither")
    if options.off_url and given:
        parser.error(f"running servers take no vLLM arguments: {shlex.join(given)}")
    if taken := [word for word in given if word.partition("=")[0] in OUR_FLAGS]:
        parser.error(f"{taken[0]} is not passed on: MODEL comes first, and we choose the address")
    return options


def make_sides(options: argparse.Namespace) -> tuple[Side, Side]:
    if options.off_url:
        off = Running("off", Endpoint(options.off_url, options.api_key, options.model))
        on = Running("on", Endpoint(options.on_url, options.api_key, options.model))
        for side in (off, on):  # now, not after the first half
            confirm(side.name, side.endpoint)
        return off, on
    model, both, logs = options.model or DEFAULT_MODEL, options.vllm_arguments, options.output
    return (
        Started("off", model, both, logs / "off.log", options.api_key),
        Started("on", model, both + options.on_args, logs / "on.log", options.api_key),
    )


def exit_code(passes: Callable[[], bool | None]) -> int:
    """Only a verdict gives `FAILED`, although Python's own code for a crash is the same.

    `passes` returns None if it could not tell.
    """
    try:
        return {True: PASSED, False: FAILED, None: INCONCLUSIVE}[passes()]
    except KeyboardInterrupt:
        say("interrupted. Finished halves are kept: run the same command to go on.")
        return INTERRUPTED
    except (EvalError, SettingsError, OSError) as error:
        say(f"error: {error}")
    except Exception:  # noqa: BLE001 - a crash would exit with 1, which is a verdict
        traceback.print_exc()
    return ERROR


def _url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} does not start with http:// or https://")
    return text.rstrip("/").removesuffix("/completions").removesuffix("/v1")
