"""Auditing the shrunken model twice: as stock vLLM builds it, then with the plugin."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_plugin import register
from moe_plugin.adapter.layers.routers import beyond_routing
from moe_plugin.audit import trigger
from moe_plugin.audit.expectation import given_factor
from moe_plugin.audit.site import Site
from moe_plugin.audit.verdict import audit
from moe_plugin.commands.check import build, shrink
from moe_plugin.model_config import ConfigError

LARGEST_BLOCK = 3 << 30  # bytes; loading it makes a second copy


def compare(model: str, config: dict[str, Any], dtype: str, trusted: bool) -> list[dict[str, Any]]:
    """One row for each kind of MoE layer."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shrink.write_config(folder, model, config, trusted)
        options = {"dtype": dtype, "trust_remote_code": trusted, "hf_overrides": shrink.shrink}

        rows = []
        for site, count in _layers(folder, model, options):
            build.load_random(site)
            stock = audit(site, may_repair=False)
            verdict = "wrong" if stock.verdict == "refused" else stock.verdict
            rows.append(
                {
                    "layer": site.runner.layer_name,
                    "count": count,
                    "expected_factor": stock.expected_factor,
                    "stock": _side(vars(stock) | {"verdict": verdict}),
                }
            )

        os.environ["MOE_PLUGIN_MODE"] = "full"
        register()
        for row, (site, _) in zip(rows, _layers(folder, model, options), strict=True):
            with contextlib.suppress(trigger.Refusal):
                build.load_random(site)  # which ends in the audit, as every load does
            row["plugin"] = _side(trigger.report_of(site.runner))
    return rows


def _side(report: dict[str, Any]) -> dict[str, Any]:
    return {key: report[key] for key in ("verdict", "measured_factor", "detail")}


def _layers(folder: Path, name: str, options: dict[str, Any]) -> Iterator[tuple[Site, int]]:
    """The first layer of each kind, and how many there are."""
    vllm_config, sites = None, []
    try:
        vllm_config = build.configure(folder, **options)
        sites = build.sites(build.construct(vllm_config), vllm_config)
    except Exception as error:
        if vllm_config is None:
            raise ConfigError(
                f"vLLM does not take the config of {name}: {_reason(error)}"
            ) from error
        if vllm_config.model_config.is_moe:
            raise ConfigError(f"vLLM cannot build {name} on a CPU: {_reason(error)}") from error
    if not sites:
        raise ConfigError(
            f"{name} has no MoE layers that vLLM routes, so there is nothing to check"
        )
    size = max(sum(p.nbytes for p in site.block.parameters()) for site in sites)
    if size > LARGEST_BLOCK:
        raise ConfigError(
            f"a MoE block of {name} still takes {size >> 30} GiB once shrunk; the limit is "
            f"{LARGEST_BLOCK >> 30} GiB"
        )
    kinds: dict[Any, list[Site]] = {}
    for site in sites:
        moe = site.runner.moe_config
        kind = type(site.block), beyond_routing(site.runner.router), given_factor(site)
        kinds.setdefault((*kind, moe.num_experts, moe.experts_per_token), []).append(site)
    return ((alike[0], len(alike)) for alike in kinds.values())


def _reason(error: Exception) -> str:
    if errors := getattr(error, "errors", None):  # pydantic's own text starts with a count
        error = errors()[0].get("ctx", {}).get("error", error)
    text = " ".join(str(error).split()).partition(" Supported architectures")[0]
    return f"{type(error).__name__}: {text[:400]}"
