"""Scores and tables, from made-up figures."""

import pytest

from evals.errors import EvalError
from evals.speed import cli, results, tables
from moe_plugin.race.journal import Journal

CELL = ("cell", "layer", "fp8_block", "made-up", "uniform")
FIGURES = {
    ("ceiling", "bytes_per_us"): {"rate": 1.0},
    (*CELL, 1, "floor"): {"bytes": 9, "operations": 0},
    (*CELL, 1, "ours"): {"us": 40.0, "workspace_bytes": 2**20, "row_error": 0.002},
    (*CELL, 1, "monomoe"): {"us": 20.0, "row_error": 0.03},
    (*CELL, 1, "deepgemm"): {"error": "RuntimeError: no nvcc"},
    (*CELL, 64, "ours"): {"error": "KernelMismatch: off"},
    ("sweep", "fp8_block", "made-up", 1): {"rule_us": 12.0, "tuned_us": 10.0},
    ("sweep", "fp8_block", "made-up", 2): {"rule_us": 10.0, "tuned_us": 10.0},
    ("serving", "m", "loads"): {
        "on": {"prefill": {"tokens_per_s": 150.0}},
        "off": {"prefill": {"tokens_per_s": 100.0}},
    },
    ("serving", "m", "stock-start"): {"start_seconds": 10.0},
    ("serving", "m", "plugin-start"): {"start_seconds": 12.0},
    ("serving", "m", "spread"): {"requests": 64, "distinct": 9.0, "uniform": 126.0},
}


@pytest.fixture
def report(tmp_path):
    journal = Journal(tmp_path / "journal")
    for key, result in FIGURES.items():
        journal.record(key, result)
    return results.save(tmp_path / "speed.json", {"gpu": "Made-up GPU", "versions": {}}, journal)


@pytest.mark.parametrize(
    ("ours", "floor", "expected"),
    [(50, 9, 1), (10, 9, 1), (100, 9, 0.5), (100, 72, 0.8), (None, 9, None), (50, None, None)],
)
def test_the_target_is_half_the_fastest_peer_or_near_the_floor(ours, floor, expected):
    cell = {"op": "layer", "ours_us": ours, "floor_us": floor, "peers_us": {"a": 300, "b": 100}}
    assert results.score(cell) == pytest.approx(expected)


def test_the_tables_hold_losses_and_failures_too(report):
    text = " ".join(tables.markdown(report).split())
    for expected in (
        "| 1 | 40.0 | 20.0 | monomoe | 9.0 | 0.50× | 0.25 | 1.0 |",
        "| fp8_block | ≤ 16 | 1 | 0.50× | 0.25 | 1 |",
        "| made-up | fp8_block | 1.10× | 1.20× | 1 | 1 of 2 |",
        "| m | prefill, tokens/s | 100.0 | 150.0 | 1.50× |",
        "| m | warm start, s | 10.0 | 12.0 | 1.20× |",
        "9 distinct experts",
        "deepgemm FAILED in 1 cells: RuntimeError: no nvcc",
        "64: KernelMismatch: off",
        tables.MONOMOE_NOTE,
    ):
        assert expected in text


def test_render_replaces_only_the_results_section(report, tmp_path, monkeypatch):
    page, before = tmp_path / "performance.md", cli.DOCS.read_text()
    page.write_text(before)
    monkeypatch.setattr(cli, "DOCS", page)
    for _ in range(2):
        assert cli.main(["render", "--out", str(tmp_path / "speed.json")]) == 0
    assert page.read_text().count("Made-up GPU") == 1
    section = tables.section("results")
    assert section.sub("", page.read_text()) == section.sub("", before)


def test_cpu_figures_go_only_to_their_own_section(report, tmp_path):
    page, on_cpu = tmp_path / "page.md", report | {"gpu": f"{results.CPU}Made-up"}
    page.write_text("<!-- results -->\n<!-- /results -->\n<!-- mine -->\n<!-- /mine -->\n")
    tables.update_docs(page, on_cpu, "mine")
    assert page.read_text().startswith("<!-- results -->\n<!-- /results -->\n<!-- mine -->\n**CPU")
    assert "| 0.04 (0.2%) | 0.02 (3.0%) |" in page.read_text()
    with pytest.raises(EvalError, match="no other section"):
        tables.update_docs(page, on_cpu, "other")


def test_toy_figures_never_reach_the_docs(report, tmp_path):
    with pytest.raises(EvalError, match="not measured on a GPU"):
        tables.update_docs(tmp_path / "performance.md", report | {"gpu": results.NO_GPU})
