"""The results file, made from a journal, and the scores that follow from it."""

import itertools
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from moe_plugin.files import write_json
from moe_plugin.race import store
from moe_plugin.race.journal import Journal, Result

from .floor import floor_us

NO_GPU = "NOT A GPU: toy sizes in Triton's interpreter, whose times mean nothing"
GLUON = "gluon"  # our Gluon kernels, which the rule does not choose
CPU = "CPU: "
PACKAGES = (
    *("moe-plugin", "torch", "triton", "vllm", "flashinfer-python"),
    *("numba", "transformers", "kt-kernel", "zentorch"),
)
CELL = ("op", "format", "shape", "routing", "tokens")
PEER_FACTOR = 2
FLOOR_SHARE = 0.9

Report = dict[str, Any]


def describe(device: torch.device, native: bool = False) -> Report:
    """`gpu` names the hardware, which with `native` is a CPU."""
    versions = store.versions(*PACKAGES) | {"cuda": torch.version.cuda}
    versions["python"] = platform.python_version()
    hardware = store.device_name(device) if device.type == "cuda" else NO_GPU
    if native:
        import cpuinfo

        brand, threads = cpuinfo.get_cpu_info()["brand_raw"], torch.get_num_threads()
        hardware = f"{CPU}{brand}, {threads} thread{'s' * (threads > 1)}"
    return {
        "gpu": hardware,
        "versions": versions | {"kernels": store.kernels_digest("cpu" if native else "gpu")},
    }


def save(path: Path, machine: Report, journal: Journal) -> Report:
    def rows(kind: str, *names: str) -> list[Result]:
        found = [(key[1:], result) for key, result in journal.results.items() if key[0] == kind]
        return [dict(zip(names, key, strict=True)) | result for key, result in found]

    ceilings = {row["name"]: row["rate"] for row in rows("ceiling", "name") if "rate" in row}
    cells: dict[tuple[Any, ...], dict[str, Result]] = {}
    for (kind, *place), result in journal.results.items():
        if kind == "cell":
            cells.setdefault(tuple(place[:-1]), {})[str(place[-1])] = result
    report = machine | {
        "ceilings": ceilings,
        "cells": [_cell(key, found, ceilings) for key, found in cells.items() if "ours" in found],
        "sweeps": rows("sweep", "format", "shape", "tokens"),
        "tests": rows("tests", "file"),
        "tune": rows("tune", "shape"),
        "serving": rows("serving", "model", "start"),
        "cpu_serving": rows("cpu_serving", "who"),
    }
    write_json(path, report)
    return report


def fastest_peer(cell: Result) -> tuple[str, float] | None:
    return min(cell["peers_us"].items(), key=lambda peer: peer[1], default=None)


def speed_up(cell: Result) -> float | None:
    peer = fastest_peer(cell)
    return peer[1] / cell["ours_us"] if peer and cell["ours_us"] else None


def score(cell: Result) -> float | None:
    """1 at twice the fastest peer's speed, or at 90% of the floor's where that is less."""
    peer = fastest_peer(cell)
    if not (cell["op"] != "routing" and peer and cell["ours_us"] and cell["floor_us"]):
        return None
    return min(1, max(peer[1] / PEER_FACTOR, cell["floor_us"] / FLOOR_SHARE) / cell["ours_us"])


def our_failures(report: Report) -> Iterator[str]:
    """What went wrong on our side, a line for each. A peer's failure is not among them."""
    for cell in report["cells"]:
        for error in filter(None, map(cell["errors"].get, ("ours", GLUON))):
            yield f"{', '.join(str(cell[name]) for name in CELL)}: {error}"
    names = ("file", "who", "model", "start", "format", "shape", "tokens")
    kinds = ("sweeps", "tests", "tune", "serving", "cpu_serving")
    for row in itertools.chain(*(report[kind] for kind in kinds)):
        if "error" in row:
            yield f"{', '.join(str(row[name]) for name in names if name in row)}: {row['error']}"


def _cell(key: tuple[Any, ...], found: dict[str, Result], ceilings: dict[str, float]) -> Result:
    def field(name: str) -> dict[str, Any]:
        return {who: result[name] for who, result in found.items() if result.get(name) is not None}

    times = field("us")
    return dict(zip(CELL, key, strict=True)) | {
        "ours_us": times.pop("ours", None),
        "gluon_us": times.pop(GLUON, None),
        "peers_us": times,
        "floor_us": floor_us(found.get("floor", {}), ceilings),
        "row_errors": field("row_error"),
        "workspace_bytes": field("workspace_bytes"),
        "backends": field("backend"),
        "tiles": field("tiles"),
        "errors": field("error"),
        "skipped": field("skipped"),
    }
