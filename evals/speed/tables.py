"""A results file as Markdown, for the terminal and for the docs."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from moe_kernels.tiles import DECODE_TOKENS
from moe_plugin.race.journal import Result

from ..errors import EvalError
from .results import CPU, NO_GPU, Report, fastest_peer, our_failures, score, speed_up
from .serving import STARTS

RULE_SLACK = 1.1
MONOMOE_NOTE = (
    "ptxas 13.0 warns that it serializes `monomoe`'s matrix instructions, which may understate it."
)


def markdown(report: Report) -> str:
    """The details come first, because a terminal shows the end."""
    parts = (_cells, _sweeps, _serving, _cpu_serving, _absent, _summary)
    return "\n\n".join(block for part in parts for block in part(report))


def update_docs(page: Path, report: Report, name: str = "results") -> None:
    """Fill in the section between `<!-- results -->` marks, or for a CPU those that say `name`."""
    if report["gpu"] == NO_GPU:
        raise EvalError("these results were not measured on a GPU, so they stay out of the docs")
    name = name if report["gpu"].startswith(CPU) else "results"
    parts = (_summary, _serving, _cpu_serving, _sweeps, _absent, _cells)
    text = "\n\n".join(block for part in parts for block in part(report))
    content, found = section(name).subn(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text())
    if not found:
        raise EvalError(f"{page} has no {name} section")
    page.write_text(content)


def section(name: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- {re.escape(name)} -->\n).*(<!-- /{re.escape(name)} -->)", re.DOTALL)


def _summary(report: Report) -> Iterator[str]:
    versions = ", ".join(f"{name} {v}" for name, v in report["versions"].items() if v)
    yield f"**{report['gpu']}** ({versions})."
    units = {"bytes_per_us": "TB/s", "fp8_per_us": "FP8 TFLOP/s", "bf16_per_us": "bf16 TFLOP/s"}
    if rates := [f"{rate / 1e6:.4g} {units[name]}" for name, rate in report["ceilings"].items()]:
        yield f"Measured ceilings: {', '.join(rates)}."
    groups = collections.defaultdict(list)
    for cell in report["cells"]:
        if speed_up(cell):
            size = "≤" if cell["tokens"] <= DECODE_TOKENS else ">"
            groups[_what(cell), f"{size} {DECODE_TOKENS}"].append(cell)
    yield from table(
        ("what", "tokens", "cells", "speed-up", "score", "slower than a peer"),
        (
            (
                *group,
                len(cells),
                _ratio(_mean(map(speed_up, cells))),
                _ratio(_mean(map(score, cells)), ""),
                sum((speed_up(cell) or 1) < 1 for cell in cells),
            )
            for group, cells in groups.items()
        ),
    )
    if any("monomoe" in cell["peers_us"] for cell in report["cells"]):
        yield MONOMOE_NOTE
    if tests := report["tests"]:
        yield f"{sum('error' not in row for row in tests)} of {len(tests)} test files passed."
    for row in report["tune"]:
        if "seconds" in row:
            yield f"`moe-plugin tune` took {row['seconds']:.0f} s on {row['shape']}."
    if failures := list(our_failures(report)):
        yield "Failed:\n" + "\n".join(f"- {line}" for line in failures)


def _cells(report: Report) -> Iterator[str]:
    return (_cpu_cells if report["gpu"].startswith(CPU) else _gpu_cells)(report)


def _cpu_cells(report: Report) -> Iterator[str]:
    """Every contender's time, and in brackets its worst row's distance from the reference."""
    names = ["ours", *dict.fromkeys(name for c in report["cells"] for name in c["peers_us"])]

    def row(cell: Result) -> tuple[Any, ...]:
        times, errors = cell["peers_us"] | {"ours": cell["ours_us"]}, cell["row_errors"]
        shown = (times.get(n) and f"{times[n] / 1e3:.2f} ({errors[n]:.1%})" for n in names)
        floor = cell["floor_us"] and f"{cell['floor_us'] / 1e3:.2f}"
        place = cell["shape"], _what(cell), cell["routing"], cell["tokens"]
        return (*place, *shown, floor, _ratio(speed_up(cell)), _ratio(score(cell), ""))

    header = ("shape", "what", "routing", "tokens", *(f"{name}, ms" for name in names))
    yield from table((*header, "floor, ms", "speed-up", "score"), map(row, report["cells"]))


def _gpu_cells(report: Report) -> Iterator[str]:
    def row(cell: Result) -> tuple[Any, ...]:
        name, peer_us = fastest_peer(cell) or (None, None)
        memory = {who: size / 2**20 for who, size in cell["workspace_bytes"].items()}
        return (
            cell["shape"],
            _what(cell),
            cell["routing"],
            cell["tokens"],
            *(cell["ours_us"], cell.get("gluon_us"), peer_us, name, cell["floor_us"]),
            *(_ratio(speed_up(cell)), _ratio(score(cell), "")),
            *(memory.get("ours"), memory.get("vllm-triton")),
        )

    times = ("ours µs", "in Gluon", "best peer µs", "which", "floor µs", "speed-up", "score")
    header = ("shape", "what", "routing", "tokens", *times, "our MiB", "vLLM's MiB")
    yield from table(header, map(row, report["cells"]))


def _sweeps(report: Report) -> Iterator[str]:
    layers: dict[tuple[str, str], dict[int, float]] = collections.defaultdict(dict)
    for row in report["sweeps"]:
        if "rule_us" in row:
            layers[row["shape"], row["format"]][row["tokens"]] = row["rule_us"] / row["tuned_us"]
    yield from table(
        ("shape", "format", "rule's time ÷ tuned", "worst", "at tokens", "within 10%"),
        (
            (
                *layer,
                _ratio(_mean(gaps.values())),
                _ratio(max(gaps.values())),
                max(gaps, key=gaps.__getitem__),
                f"{sum(gap <= RULE_SLACK for gap in gaps.values())} of {len(gaps)}",
            )
            for layer, gaps in layers.items()
        ),
    )
    if rejected := sum(len(row.get("rejected", ())) for row in report["sweeps"]):
        yield f"{rejected} candidate tiles failed or were wrong. The JSON has the reasons."


def _serving(report: Report) -> Iterator[str]:
    starts = {(row["model"], row["start"]): row for row in report["serving"]}
    rows, notes = [], []
    for model in dict.fromkeys(model for model, _ in starts):
        loads, stock_start, plugin_start, spread = (
            starts.get((model, start), {}) for start in STARTS
        )
        stock, plugin = loads.get("off", {}), loads.get("on", {})
        pairs = {
            f"{name}, tokens/s": (load, plugin[name], "tokens_per_s")
            for name, load in stock.items()
        }
        pairs["warm start, s"] = (stock_start, plugin_start, "start_seconds")
        pairs["left for the KV cache, GiB"] = (stock_start, plugin_start, "kv_cache_gib")
        for what, (off, on, field) in pairs.items():
            if off.get(field) and on.get(field):
                rows.append((model, what, off[field], on[field], _ratio(on[field] / off[field])))
        if "experts" in loads:
            notes.append(f"With the plugin, {model}'s experts: {'; '.join(loads['experts'])}.")
        if "distinct" in spread:
            notes.append(
                f"Its random weights send {spread['requests']} requests to "
                f"{spread['distinct']:.0f} distinct experts in a step; uniform routing would "
                f"reach {spread['uniform']:.0f}."
            )
    yield from table(("model", "what", "stock", "plugin", "ratio"), rows)
    if notes:
        yield " ".join(notes)


def _cpu_serving(report: Report) -> Iterator[str]:
    fields = ("decode", "decode_8", "prefill", "start_seconds", "audit_seconds")
    rows = ((row["who"], *map(row.get, fields)) for row in report["cpu_serving"])
    header = ("tokens/s", "decode", "decode, 8 requests", "prefill of 700")
    yield from table((*header, "start, s", "of that, the audit"), rows)


def _absent(report: Report) -> Iterator[str]:
    counts = collections.Counter(
        (peer, verb, reason)
        for cell in report["cells"]
        for field, verb in (("errors", "FAILED"), ("skipped", "was left out"))
        for peer, reason in cell[field].items()
        if peer != "ours"
    )
    lines = [f"- {peer} {verb} in {n} cells: {why}" for (peer, verb, why), n in counts.items()]
    if lines:
        yield "\n".join(lines)


def _what(cell: Result) -> str:
    names = {"layer": cell["format"], "routing": "routing", "shared": "with the shared expert"}
    return names[cell["op"]]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _ratio(value: float | None, sign: str = "×") -> str | None:
    return None if value is None else f"{value:.2f}{sign}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Without its empty columns, and padded so that it reads unrendered. Nothing, if no rows."""

    def text(value: Any) -> str:
        return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    if body := [[text(value) for value in row] for row in rows]:
        filled = [any(cell != "-" for cell in column) for column in zip(*body, strict=True)]
        header, *body = (list(itertools.compress(line, filled)) for line in (header, *body))
        widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
        lines = [header, ["-" * width for width in widths], *body]
        yield "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
