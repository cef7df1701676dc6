"""`python -m evals.families`: `moe-plugin check` on each MoE family of both vLLM and transformers.

A family's config is transformers' default. Where it has a factor of 1, that becomes 2.5.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from moe_plugin.adapter import offline
from moe_plugin.audit.factor import KEYS

MOE_CLASS = re.compile(r"^class \w*(Experts|MoE|Moe|MOE)\w*\(", re.MULTILINE)
# What vLLM needs in order to build a family at all, and transformers' default config lacks.
MISSING: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())


def families() -> dict[str, str]:
    """Each model type, with its architecture."""
    heads = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    models = Path(transformers.__file__).parent / "models"
    return {
        model_type: architecture
        for model_type, architecture in sorted(heads.items())
        if offline.has_architecture(architecture)
        and any(
            MOE_CLASS.search(source.read_text())
            for source in (models / model_type_to_module_name(model_type)).glob("modeling_*.py")
        )
    }


def write_model(folder: Path, model_type: str, architecture: str) -> list[str]:
    """Write the family's files. Returns the arguments that check it."""
    config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    config["architectures"] = [architecture]
    if config.get("vision_config", {}) is None:  # vLLM builds such a model only with its tower
        config["vision_config"] = {}
    text = config.get("text_config") or config
    text.update({key: 2.5 for key in KEYS if text.get(key) == 1})
    arguments = [str(folder)]
    for key, value in MISSING.get(model_type, {}).items():
        if key.startswith("--"):
            arguments += [key, json.dumps(value)]
        elif key.endswith(".json"):
            (folder / key).write_text(json.dumps(value))
        else:
            text[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    return arguments


def check(arguments: list[str]) -> str:
    command = [str(Path(sys.executable).with_name("moe-plugin")), "check", *arguments, "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    if result["verdict"] is None:
        return f"not built: {result['error']}"
    sides = (layer["plugin"] for layer in result["layers"])
    notes = (f"{side['detail']} [{side['compared_with']}]".strip() for side in sides)
    return f"{result['verdict']}: {'; '.join(notes)}"


def main() -> int:
    known = families()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help="a model type or a folder (default: every type)"
    )
    chosen = parser.parse_args().models or list(known)
    if unknown := [name for name in chosen if name not in known and not Path(name).is_dir()]:
        parser.error(f"unknown: {', '.join(unknown)}; known: {', '.join(known)}")
    refused = False
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            outcome = check(
                write_model(Path(folder), name, known[name]) if name in known else [name]
            )
        refused |= outcome.startswith("refused")
        print(f"{name}: {outcome}", flush=True)
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())
