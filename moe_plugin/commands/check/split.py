"""Whether vLLM, with the plugin, can build a model at its real size over so many ranks."""

from pathlib import Path
from typing import Any

import torch

from moe_plugin.adapter import offline
from moe_plugin.log import reason_of
from moe_plugin.model_config import BUILD_ERRORS

ONE_RANK = {"tensor_parallel_size": 1, "enable_expert_parallel": False}


def check_split(quantized: Path, plain: Path, options: dict[str, Any]) -> dict[str, Any]:
    """What fails with the split and not without it. The two folders hold the same model.

    Most quantization methods need a GPU even to be built. Then the split is tried without.
    """
    folder, alone = quantized, _failures(quantized, options | ONE_RANK)
    if None in alone.values() and not _same(quantized, plain):
        folder, alone = plain, _failures(plain, options | ONE_RANK)
    caused = [reason for reason in _failures(folder, options) if reason not in alone]
    left_out = [part for part in alone.values() if part] + ["the quantization"] * (folder is plain)
    return {"loads": not caused, "detail": caused[0] if caused else "", "not_built": left_out}


def _failures(folder: Path, options: dict[str, Any]) -> dict[str, str | None]:
    """Each reason, with the class of the part that it stopped, or None if it stopped the model."""
    parts: set[str] = set()
    try:
        vllm_config = offline.configure(folder, **options)
        with offline.as_rank(vllm_config), torch.device("meta"):
            offline.construct(vllm_config, parts)
    except BUILD_ERRORS as error:
        return {reason_of(error): None}
    return {reason: reason.partition(":")[0] for reason in sorted(parts)}


def _same(first: Path, second: Path) -> bool:
    return all(
        file.read_bytes() == (second / file.name).read_bytes() for file in first.glob("*.json")
    )
