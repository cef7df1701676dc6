"""Checking the names and shapes of a folder's MoE tensors, from the headers of its files."""

from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from moe_plugin.audit import stored
from moe_plugin.audit.checkpoint import Checkpoint
from moe_plugin.audit.reference.base import EXPERT_NUMBER, Reference
from moe_plugin.audit.reference.library import references
from moe_plugin.audit.site import Broken, Source
from moe_plugin.audit.weights import ALL, StoredLayer, stored_layers
from moe_plugin.log import first_fault
from moe_plugin.model_config import MISTRAL_NAME, ConfigError


class _Index(BaseModel):
    weight_map: dict[str, str]


def check_headers(
    config_file: Path, config: dict[str, Any], trusted: bool
) -> dict[str, Any] | None:
    """None if there are no weights beside the config."""
    folder = config_file.parent
    if not (files := _files(folder, mistral=config_file.name == MISTRAL_NAME)):
        return None
    if absent := [file.name for file in files if not file.exists()]:
        return {"layers": 0, "fault": f"the index names {absent[0]}, which is not there"}
    try:
        checkpoint = Checkpoint(files)
    except SafetensorError as error:
        return {"layers": 0, "fault": f"a weights file cannot be read: {error}"}
    source = Source(config, name=str(folder), checkpoint=checkpoint, trusted=trusted)
    layers = {
        number: (reference, stored_layers(source, f"model.layers.{number}.mlp", reference))
        for number, reference in references(source).items()
    }
    if not any(found for _, found in layers.values()):  # no reference code knows these names
        return {"layers": 0, "fault": None}
    try:
        for number, (reference, found) in layers.items():
            if not found:
                raise Broken(f"the checkpoint has no router for layer {number}")
            _check_layer(found[0], reference)
    except Broken as fault:
        return {"layers": 0, "fault": str(fault)}
    return {"layers": len(layers), "fault": None}


def _files(folder: Path, mistral: bool) -> list[Path]:
    stem = "consolidated" if mistral else "model"
    index = folder / f"{stem}.safetensors.index.json"
    if not index.exists():
        files = sorted(folder.glob("*.safetensors"))
        return [file for file in files if file.name.startswith("consolidated") == mistral]
    try:
        names = _Index.model_validate_json(index.read_bytes()).weight_map.values()
    except ValidationError as invalid:
        raise ConfigError(f"{index} is not an index of weights: {first_fault(invalid)}") from None
    return [folder / name for name in sorted(set(names))]


def _check_layer(layer: StoredLayer, reference: Reference) -> None:
    count, experts = reference.num_experts, reference.expert_tensors
    layer.check_complete(count)
    shared = reference.shared_tensors if reference.has_shared else {}
    for name, like in (reference.small_tensors | shared | experts).items():
        if name not in layer.sources:
            if name in experts and layer.sources.keys().isdisjoint(experts):
                continue  # they are there, in a layout that only vLLM knows
            raise Broken(f"the checkpoint lacks {layer.prefix}{reference.path}{name}")
        parts = [*next(iter(layer.sources[name].values())).values()]
        for part in parts:
            if (
                not stored.is_plain(values := layer.files[part])
                and values.itemsize == 1
                and not layer.companions(part)
            ):
                raise Broken(f"the checkpoint has no scales for {part}")
        try:
            shape = layer.read(name, torch.device("meta"), 0 if name in experts else ALL).shape
        except stored.Unreadable:
            continue
        except RuntimeError as error:
            raise Broken(f"{' and '.join(parts)} do not fit together") from error
        needed = like.shape[-len(shape) :] if name in experts else like.shape
        if [size for size in shape if size != 1] != [size for size in needed if size != 1]:
            raise Broken(
                f"{' and '.join(parts)} hold {list(shape)}, and the config needs {list(needed)}"
            )
    for full in layer.names.values():
        first = EXPERT_NUMBER.sub("0", full, 1)
        if first in layer.files and (own := layer.files.shape(full)) != layer.files.shape(first):
            raise Broken(f"{full} has shape {own}, and {first} has {layer.files.shape(first)}")
