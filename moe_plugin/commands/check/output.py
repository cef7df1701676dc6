"""The verdict on a model, its exit code, and the table or the JSON that shows it."""

import json
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from moe_plugin.log import printable

# From the worst down: the first that any layer has is the model's.
EXIT_CODES = {"refused": 3, "unverified": 4, "repaired": 1, "ok": 0}


def show(result: dict[str, Any], as_json: bool) -> int:
    found = {_outcome(layer) for layer in result["layers"]}
    outcome = next(name for name in EXIT_CODES if name in found)
    verdict = "refused" if _obstacle(result) else outcome
    if as_json:
        print(json.dumps({"model": result["model"], "verdict": verdict} | result, indent=2))
    else:
        _print_table(result["layers"])
        lines = [*_notes(result), _obstacle(result) or _last_line(outcome, result)]
        print("", *map(printable, lines), sep="\n")
    return EXIT_CODES[verdict]


def _outcome(layer: dict[str, Any]) -> str:
    """Our router gets some layers right that vLLM's does not, with nothing left to repair."""
    stock, plugin = layer["stock"]["verdict"], layer["plugin"]["verdict"]
    if plugin == "ok":
        return {"wrong": "repaired"}.get(stock, stock)
    return plugin


def _obstacle(result: dict[str, Any]) -> str | None:
    if result["split"] and not result["split"]["loads"]:
        return f"This split will not load: {result['split']['detail']}"
    if result["weights"] and result["weights"]["fault"]:
        return f"These weights will not serve: {result['weights']['fault']}."
    return None


def _notes(result: dict[str, Any]) -> list[str]:
    notes = []
    for layer in result["layers"]:
        said = layer["plugin"]["detail"] or layer["stock"]["detail"]
        notes += [f"{layer['layer']}: {said}"] if said else []
    if result["model_impl"] != "auto":
        notes.append(
            "vLLM has no code for this config.json. Serve it with --model-impl transformers."
        )
    if (split := result["split"]) and split["loads"]:
        but = (
            f", but for {' and '.join(split['not_built'])}, which needs a GPU"
            if split["not_built"]
            else ""
        )
        notes.append(
            f"The model builds at its real size with this split{but}. Memory was not checked."
        )
    if (weights := result["weights"]) and not weights["fault"]:
        notes.append(
            f"The MoE tensors of {weights['layers']} layers have the reference's names and shapes."
            if weights["layers"]
            else "The weights were not checked: no reference code knows their names."
        )
    return notes


def _last_line(outcome: str, result: dict[str, Any]) -> str:
    compared = (
        layer["plugin"]["compared_with"].partition(" and the ")[0] for layer in result["layers"]
    )
    reference = " and ".join(dict.fromkeys(filter(None, compared)))
    rank = f", on the first of {result['ranks']} ranks" if result["ranks"] > 1 else ""
    scope = f"with random unquantized weights{rank}"
    return {
        "refused": "The plugin will refuse to serve this model, for the reason above.",
        "unverified": "Some layers could not be compared whole.",
        "repaired": f"Stock vLLM's MoE blocks differ from {reference}. "
        f"With the plugin they match, {scope}.",
        "ok": f"vLLM's MoE blocks match {reference} with and without the plugin, {scope}.",
    }[outcome]


def _print_table(layers: list[dict[str, Any]]) -> None:
    def factor(value: float | None) -> str:
        return "-" if value is None else f"{value:.4g}"

    table = Table(
        "First layer", "Layers", "Expected", "Stock vLLM", "With plugin", box=None, pad_edge=False
    )
    table.columns[0].overflow = "fold"
    for layer in layers:
        sides = layer["stock"], layer["plugin"]
        table.add_row(
            Text(printable(layer["layer"])),
            str(layer["count"]),
            factor(layer["expected_factor"]),
            *(f"{factor(side['measured_factor'])} {side['verdict']}" for side in sides),
        )
    Console().print(table)
