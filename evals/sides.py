"""The two sides of a comparison: servers that we start, or that are already running."""

import contextlib
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from moe_plugin import settings

from .endpoint import STATUS, Endpoint
from .errors import EvalError
from .fingerprint import digest, fingerprint
from .output import say
from .server import serve

Name = Literal["off", "on"]
OURS = "moe-plugin"  # in the status


@dataclass(frozen=True)
class Started:
    name: Name
    model: str
    arguments: list[str]
    log: Path
    api_key: str | None = field(repr=False)

    @property
    def mode(self) -> str:
        """`force` tests our kernels even where vLLM's are faster. The user may ask for another."""
        if self.name == "off":
            return "off"
        asked = os.environ.get("MOE_PLUGIN_MODE", "").strip()
        return settings.mode().replace("off", "force") if asked else "force"

    def identity(self) -> dict[str, Any]:
        # A digest, as the arguments may hold a token.
        own = {"model": self.model, "mode": self.mode, "arguments": digest(self.arguments)}
        return own | fingerprint(self.model, self.arguments)

    @contextlib.contextmanager
    def connect(self) -> Iterator[Endpoint]:
        say(f"{self.name}: starting {self.model}; its log is {self.log}")
        environment = {"MOE_PLUGIN_MODE": self.mode, "VLLM_API_KEY": self.api_key or ""}
        with serve([self.model, *self.arguments], environment, self.log) as url:
            yield Endpoint(url, self.api_key)


@dataclass(frozen=True)
class Running:
    name: Name
    endpoint: Endpoint

    def identity(self) -> dict[str, Any]:
        """Its arguments and code are hidden from us, so only the same process counts as same."""
        return {
            "url": self.endpoint.url,
            "model": self.endpoint.model["id"],
            "status": digest(self.endpoint.status()),  # changes when weights are reloaded
            "process": self.endpoint.start_time() or uuid.uuid4().hex,
        }

    @contextlib.contextmanager
    def connect(self) -> Iterator[Endpoint]:
        yield self.endpoint


Side = Started | Running


def confirm(name: Name, endpoint: Endpoint) -> str:
    """Raise unless the plugin is as `name` says. Otherwise, describe what the server runs."""
    status, model = endpoint.status(), endpoint.model["id"]
    if status is None:
        if name == "off":
            return f"{model}, taken to be stock vLLM: it has no {STATUS} to confirm that"
        raise EvalError(
            f"{endpoint.url} has no {STATUS}, so nothing shows that it runs the plugin. "
            "Start it with `moe-plugin serve`."
        )
    if (status["mode"] == "off") != (name == "off"):
        raise EvalError(
            f"the plugin should be {name} at {endpoint.url}, and its mode is {status['mode']}"
        )
    if name == "off":
        return f"{model}, stock vLLM"
    if not (layers := endpoint.layers()):
        raise EvalError(f"the plugin found no MoE layer in {model}, so there is nothing to compare")
    kinds = [f"{count} layers: {kind}" for kind, count in Counter(map(_who_ran, layers)).items()]
    if all(layer["experts"] != OURS for layer in layers):
        kinds.append("so this does NOT test the plugin's kernels for the experts")
    return f"{model}, mode {status['mode']}, " + "; ".join(kinds)


def _who_ran(layer: dict[str, Any]) -> str:
    experts = f"{layer['experts']} ({layer['experts_reason']})"
    lost = [row["tokens"] for row in layer.get("speed") or [] if row["serves"] != OURS]
    if lost and layer["experts"] == OURS:
        ranges = ", ".join(f"{first} to {last}" for first, last in lost)
        experts += f", but by vLLM for batches of {ranges} tokens"
    return f"routing by {layer['router']}, experts by {experts}, audit {layer['verdict']}"
