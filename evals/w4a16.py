"""`python -m evals.w4a16 FOLDER`: the default model, with its experts rounded to int4.

The checkpoint is in compressed-tensors' format. Each weight goes to the nearest value, with no
calibration, so it serves to time and check the kernels and is not the best that four bits allow.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from moe_kernels.formats.int4 import Int4
from moe_plugin.commands.serve import DEFAULT_MODEL

FORMAT = Int4(group_size=32)
# Granite stores each of these for all of a layer's experts, with the projections stacked.
PROJECTIONS = {"input_linear.weight": ("gate", "up"), "output_linear.weight": ("down",)}
WEIGHTS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": FORMAT.group_size}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"experts": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*gate$"],
}


def write(folder: Path) -> Path:
    source = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"]))
    tensors = load_file(source / "model.safetensors")
    for name in list(tensors):
        for ending, projections in PROJECTIONS.items():
            if name.endswith(ending):
                parts = tensors.pop(name).chunk(len(projections), 1)
                for projection, part in zip(projections, parts, strict=True):
                    tensors |= _packed(f"{name.removesuffix(ending)}experts", projection, part)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in source.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    return folder


def _packed(prefix: str, projection: str, matrices: torch.Tensor) -> dict[str, torch.Tensor]:
    weights = FORMAT.quantize(matrices)
    shapes = torch.tensor(matrices.shape[1:]).expand(len(matrices), 2)
    parts = {"packed": weights.values.view(torch.int32), "scale": weights.scale, "shape": shapes}
    return {
        f"{prefix}.{expert}.{projection}_proj.weight_{part}": one.clone()
        for part, stacked in parts.items()
        for expert, one in enumerate(stacked)  # type: ignore[arg-type]
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write(parser.parse_args().folder)
