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
from vllm.model_executor.models import ModelRegistry

from moe_plugin.audit.factor import KEYS

MOE_CLASS = re.compile(r"^class \w*(Experts|MoE|Moe|MOE)\w*\(", re.MULTILINE)
# What a published config.json has, and transformers' default lacks or leaves empty.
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
        if architecture in ModelRegistry.models
        and any(
            MOE_CLASS.search(source.read_text())
            for source in (models / model_type_to_module_name(model_type)).glob("modeling_*.py")
        )
    }


def config_of(model_type: str, architecture: str) -> dict[str, Any]:
    config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    config["architectures"] = [architecture]
    text = config.get("text_config") or config
    text.update({key: 2.5 for key in KEYS if text.get(key) == 1})
    text.update(MISSING.get(model_type, {}))
    return config


def check(config: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        command = [str(Path(sys.executable).with_name("moe-plugin")), "check", ".", "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        return "not built: " + done.stderr.strip().rpartition("\n")[2]
    result = json.loads(done.stdout)
    notes = (
        f"expected {layer['expected_factor']}, stock {layer['stock']['measured_factor']}, "
        f"plugin {layer['plugin']['measured_factor']} {layer['plugin']['detail']}".strip()
        for layer in result["layers"]
    )
    return f"{result['verdict']}: {'; '.join(notes)}"


def main() -> int:
    known = families()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    chosen = parser.parse_args().model_types or list(known)
    if unknown := set(chosen) - known.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}; known: {', '.join(known)}")
    refused = False
    for model_type in chosen:
        outcome = check(config_of(model_type, known[model_type]))
        refused |= outcome.startswith("refused")
        print(f"{model_type}: {outcome}", flush=True)
    return int(refused)


if __name__ == "__main__":
    sys.exit(main())
