"""Auditing a narrowed model twice: as stock vLLM builds it, then with the plugin."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from moe_plugin import register, settings
from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks import loaders, sources, trigger
from moe_plugin.adapter.blocks.site import VllmSite
from moe_plugin.audit import keys
from moe_plugin.audit.verdict import audit
from moe_plugin.log import reason_of
from moe_plugin.model_config import BUILD_ERRORS, ConfigError, read_config
from moe_plugin.quirks import NEEDS_GPU_EXPERTS

WIDTH = 32  # of every MLP, on each rank
MLP_WIDTH = re.compile(r"intermediate_size|ffn_hidden_size|ffn_dim|expert_(hidden_)?dim")
HIDDEN, INTERPRETED_HIDDEN = re.compile(r"^(moe_)?hidden_size$"), 256
LARGEST_BLOCK = 2 << 30  # bytes
SIDE = ("verdict", "measured_factor", "detail", "compared_with", "rounding_share")


def compare(folder: Path, model: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    """One row for each kind of MoE layer. `options` are vLLM's engine arguments."""
    ranks = options.get("tensor_parallel_size", 1)
    interpreted = read_config(str(folder)).get("model_type") in NEEDS_GPU_EXPERTS
    widths = {MLP_WIDTH: WIDTH * ranks} | ({HIDDEN: INTERPRETED_HIDDEN} if interpreted else {})
    given = options["hf_overrides"]
    options = options | {
        "hf_overrides": lambda config: narrow(offline.override(config, given), widths)
    }
    if interpreted:
        options |= {"moe_backend": "triton", "max_num_batched_tokens": 8, "max_num_seqs": 1}
    try:
        vllm_config = offline.configure(folder, **options)
    except BUILD_ERRORS as error:
        raise ConfigError(
            f"vLLM does not take the config of {model}: {reason_of(error)}"
        ) from error
    load = sources.Load(vllm_config, vllm_config.model_config)
    with offline.as_rank(vllm_config), sources.loading(load):
        rows = [_stock_row(*kind, load) for kind in _kinds(model, load)]
        os.environ["MOE_PLUGIN_MODE"] = "force"
        register()
        for row, (runner, owners, _) in zip(rows, _kinds(model, load), strict=True):
            with contextlib.suppress(trigger.Refusal):
                offline.load_random(
                    owners, vllm_config
                )  # which ends in the audit, as every load does
            report = trigger.report_of(runner)
            row["plugin"] = {key: report[key] for key in SIDE}
    return rows


def narrow(config: Any, widths: dict[re.Pattern[str], int]) -> Any:
    """Cap the sizes whose keys match, which leaves the routing as it is."""
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            narrow(value, widths)
        for pattern, width in widths.items():
            if pattern.search(key):
                vars(config)[key] = _at_most(value, width)
    return config


def _at_most(value: Any, width: int) -> Any:
    if isinstance(value, list | tuple):
        return [_at_most(each, width) for each in value]
    return min(value, width) if isinstance(value, int) else value


def _stock_row(runner: Any, owners: Any, count: int, load: sources.Load) -> dict[str, Any]:
    offline.load_random(owners, load.vllm_config)
    finding = audit(VllmSite(runner, owners, load.vllm_config, load.source), may_repair=False)
    stock = {key: getattr(finding, key) for key in SIDE}
    return {
        "layer": runner.layer_name,
        "count": count,
        "expected_factor": finding.expected_factor,
        "stock": stock | {"verdict": "wrong"} if finding.verdict == "refused" else stock,
    }


def _kinds(model: str, load: sources.Load) -> list[tuple[Any, Any, int]]:
    """The first layer of each kind, the modules above it, and how many there are."""
    vllm_config, runners = load.vllm_config, []
    try:
        built = offline.construct(vllm_config)
        runners = offline.runners(built)
    except BUILD_ERRORS as error:
        if vllm_config.model_config.is_moe or "top_k" in keys.stated(load.source.config):
            raise ConfigError(f"vLLM cannot build {model} on a CPU: {reason_of(error)}") from error
    if not runners:
        raise ConfigError(
            f"{model} has no MoE layers that vLLM routes, so there is nothing to check"
        )
    if settings.mode() != "off":
        trigger.follow(built)
    kinds: dict[Any, list[Any]] = {}
    for runner, owners in runners:
        kinds.setdefault((type(owners[0]), offline.kind_of(runner)), []).append((runner, owners))
    firsts = [(alike[0][0], alike[0][1], len(alike)) for alike in kinds.values()]
    size = sum(p.nbytes for _, owners, _ in firsts for p in owners[0].parameters() if not p.is_meta)
    if size > LARGEST_BLOCK:
        raise ConfigError(
            f"the MoE blocks of {model} still take {size / 2**30:.1f} GiB once narrowed; the limit "
            f"is {LARGEST_BLOCK >> 30} GiB"
        )
    for runner, owners, _ in firsts:
        loaders.give_bias_a_place(owners[0], runner, load.source)
    return firsts
