"""`moe-plugin load`: a running server's expert load, as a heat map."""

import argparse
import bisect
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from rich.console import Console
from rich.text import Text

from moe_plugin import load
from moe_plugin.log import printable

DEFAULT_URL = "http://127.0.0.1:8000"
ROUTE = "/v1/moe/load"
TIMEOUT_SECONDS = 120  # the workers answer between two steps
# A cell shows an expert's tokens over its layer's mean. Each level differs from the others both
# in its character and in its colour, so the map can be read without colours.
IDLE = ("·", "grey50")
LEVELS = (("▁", "blue"), ("▂", "cyan"), ("▄", "green"), ("▆", "yellow"), ("█", "red"))
BOUNDS = (0.25, 0.5, 2, 4)
LEGEND = ("under ¼", "to ½", "to 2", "to 4", "more")
RULER_STEP = 8


class Layer(BaseModel):
    layer: str
    tokens: NonNegativeInt | None
    tokens_per_expert: Annotated[list[NonNegativeInt], Field(min_length=1)] | None
    not_counted: str = ""


class Load(BaseModel):
    layers: list[Layer]


class NoLoad(Exception):
    """The message says why the server gave none."""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "load",
        help="draw the tokens that each expert of a running server has got",
        description="The server needs MOE_PLUGIN_LOAD=1. If it has an API key, set VLLM_API_KEY.",
    )
    parser.add_argument(
        "url", nargs="?", default=DEFAULT_URL, metavar="URL", help="default: %(default)s"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        layers = fetch(arguments.url)
    except NoLoad as error:
        print(f"moe-plugin: {printable(str(error))}", file=sys.stderr)
        return 2
    console = Console()
    for line in draw(layers, console.width):
        console.print(line, soft_wrap=True)
    return 0


def fetch(server: str) -> list[Layer]:
    base = server.rstrip("/").removesuffix(ROUTE).removesuffix("/v1")
    url = (base if "://" in base else f"http://{base}") + ROUTE
    key = os.environ.get("VLLM_API_KEY", "").strip()
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    try:  # No proxy from the environment gets to see the key.
        response = httpx.get(url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)
    except (httpx.RequestError, httpx.InvalidURL) as error:
        raise NoLoad(f"no answer from {url}: {error}") from error
    advice = {
        401: "it wants an API key, or another one. Set VLLM_API_KEY.",
        404: "start it with `moe-plugin serve`, or with VLLM_PLUGINS=moe_plugin.",
        409: str(load.NotCounting()),
    }
    if not response.is_success:
        reason = advice.get(response.status_code, response.text[:200])
        raise NoLoad(f"{url} gave {response.status_code}: {reason}")
    try:
        layers = Load.model_validate_json(response.content).layers
    except ValidationError as error:
        raise NoLoad(f"{url} did not answer with expert load. Is this a vLLM server?") from error
    if not layers:
        raise NoLoad("the model has no MoE layers")
    return layers


def draw(layers: list[Layer], width: int) -> Iterator[Text]:
    """A row for each layer. Experts that do not fit in `width` go on in further blocks of rows."""
    names = _short_names([printable(layer.layer) for layer in layers])
    margin = max(map(len, [*names, "layer"])) + 2
    figures = "  imbalance  idle"
    columns = max((width - margin - len(figures)) // RULER_STEP, 1) * RULER_STEP
    experts = max(len(layer.tokens_per_expert or [0]) for layer in layers)
    tokens = max(layer.tokens or 0 for layer in layers)

    yield Text(f"{tokens:,} tokens. A column is an expert, drawn against its layer's mean:")
    key = zip((IDLE, *LEVELS), ("none", *LEGEND), strict=True)
    yield Text("   ").join(Text.assemble(cell, f" {meaning}") for cell, meaning in key)
    for first in range(0, experts, columns):
        count = min(columns, experts - first)
        ruler = "".join(f"{n:<{RULER_STEP}}" for n in range(first, first + count, RULER_STEP))
        yield Text()
        yield Text(f"{'layer':{margin}}{ruler}{'' if first else figures}".rstrip())
        for name, layer in zip(names, layers, strict=True):
            row, counts = Text(f"{name:>{margin - 2}}  "), layer.tokens_per_expert
            if counts is None:
                if not first:
                    yield row.append(f"not counted: {printable(layer.not_counted)}")
                continue
            mean = sum(counts) / len(counts)
            row.append_tokens(_cell(value, mean) for value in counts[first : first + count])
            if mean and not first:
                row.pad_right(margin + len(ruler) - len(row))
                row.append(f"{load.imbalance(counts):11.1f}{load.idle_experts(counts):6}")
            yield row


def _cell(tokens: int, mean: float) -> tuple[str, str]:
    return LEVELS[bisect.bisect_right(BOUNDS, tokens / mean)] if tokens else IDLE


def _short_names(names: list[str]) -> list[str]:
    """Without the dotted parts that all of them start or end with."""
    parts = [name.split(".") for name in names]
    for end in (0, -1):
        while len(parts) > 1 and all(len(one) > 1 and one[end] == parts[0][end] for one in parts):
            for one in parts:
                del one[end]
    return [".".join(one) for one in parts]
