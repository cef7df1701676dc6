import json
from dataclasses import replace

import pytest
import torch

from evals.speed.shapes import SHAPES
from moe_kernels import Layer, Routing, tiles
from tests.kernels.support import both_paths, make_case, only_triton, with_plan

DEEPSEEK = SHAPES["deepseek-v3-tp8"]

pytestmark = only_triton


@pytest.mark.parametrize("problem", SHAPES.values(), ids=SHAPES)
def test_a_few_token_counts_reach_every_plan(problem):
    other = tiles.candidates(problem, 100, tiles.H100)[-1]
    for tuning in (None, tiles.dump_tuning([(90, 110, other)])):
        counts = tiles.token_counts(problem, 8192, tiles.H100, tuning)
        every = {tiles.choose(problem, tokens, tiles.H100, tuning) for tokens in range(1, 8193)}
        assert {tiles.choose(problem, tokens, tiles.H100, tuning) for tokens in counts} == every
        assert len(counts) <= 8


@pytest.mark.parametrize("name", SHAPES)
def test_one_token_fills_the_gpu(name):
    shape, plan = SHAPES[name], tiles.choose(SHAPES[name], 1, tiles.H100)
    touched = shape.routing.top_k * (shape.num_local or shape.num_experts) // shape.num_experts
    fold = tiles.DECODE_TOKENS // plan.gate_up.tokens
    assert touched * 2 * shape.intermediate * fold // plan.gate_up.rows >= tiles.H100.sms
    parts = tiles.parts(shape.hidden, plan.down, tiles.H100)
    busy = min(parts, touched * shape.intermediate // 128)
    assert busy * shape.hidden // plan.down.rows >= tiles.H100.sms


def test_tuning_overrides_only_its_range():
    rule, *_, other = tiles.candidates(DEEPSEEK, 64, tiles.H100)
    tuning = tiles.dump_tuning([(33, 64, other)])
    assert tiles.load_tuning(tuning) == ((33, 64, other),)
    chosen = [tiles.choose(DEEPSEEK, tokens, tiles.H100, tuning) for tokens in (32, 33, 64, 65)]
    assert chosen == [rule, other, other, rule]


def test_tuning_needs_only_the_fields_of_the_first_release():
    tile = {"tokens": 64, "rows": 256, "warps": 4, "stages": 3, "occupancy": 1}
    entry = {"tokens": [33, 128], "path": "batch", "prefetch": False, "gate_up": tile, "down": tile}
    plan = tiles.choose(DEEPSEEK, 64, tiles.H100, json.dumps([entry]))
    assert plan == tiles.Plan("batch", tiles.Tile(**tile), tiles.Tile(**tile))


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("deepseek-v3-tp8", {"batch", "fused", "chunked"}),
        ("qwen3.5-35b", {"batch", "fused"}),
        ("deepseek-v3-ep8", {"batch", "chunked"}),
        ("qwen3-30b-a3b", {"batch"}),
    ],
)
def test_other_paths_are_offered_only_where_they_could_gain(name, paths):
    assert {plan.path for plan in tiles.candidates(SHAPES[name], 16384, tiles.H100)} == paths


def test_tuning_reaches_the_kernels(launches):
    case = make_case(2)
    case.experts = with_plan(case.experts, 2, tiles.choose(DEEPSEEK, 64, tiles.H100))
    case.run()
    assert "sort_kernel" in launches


@both_paths
def test_reserving_multiprocessors_shrinks_the_grid_and_keeps_the_bits(tokens, monkeypatch):
    from triton.runtime.jit import KernelInterface

    grids, stock = [], KernelInterface.__getitem__

    def record(kernel, grid):
        if kernel.__name__.endswith("gate_up_kernel"):
            grids.append(grid)
        return stock(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    monkeypatch.setattr(tiles, "machine_of", lambda device: replace(tiles.H100, sms=3))
    case = make_case(tokens)
    with tiles.reserve_multiprocessors(2):
        reserved = case.run()
    assert torch.equal(case.run(), reserved)
    assert grids[1] == (3 * grids[0][0],)


@pytest.mark.parametrize("tokens", [2, 70])
def test_every_candidates_shape_is_right(tokens):
    case = make_case(tokens, shape=Layer(2, 256, 128, Routing(1)))
    plans = tiles.candidates(tiles.Problem.of(case.experts, 1), tokens, tiles.H100)
    shapes_of = {
        (p.path, p.gate_up.tokens, p.gate_up.rows, p.down.tokens, p.down.rows): p for p in plans
    }
    assert len(shapes_of) > 3
    for plan in shapes_of.values():
        replace(case, experts=with_plan(case.experts, tokens, plan)).run()


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.pop("down"),
        lambda entry: entry.update(path="other"),
        lambda entry: entry.update(unknown=1),
        lambda entry: entry.update(path="decode"),
        lambda entry: entry.update(prefetch=True),
        lambda entry: entry["down"].update(rows=96),
        lambda entry: entry["down"].update(stages="3"),
        lambda entry: entry["down"].update(tokens=8),
        lambda entry: entry["gate_up"].update(rows=128),
        lambda entry: entry["down"].update(tail=16),
        lambda entry: entry["down"].update(tail=-1),
        lambda entry: entry.update(chunk=64),
        lambda entry: entry.update(path="chunked"),
        lambda entry: entry.update(path="chunked", chunk=100),
        lambda entry: entry.update(path="fused", specialized=True),
        lambda entry: entry.update(path="fused", down=entry["down"] | {"tokens": 32}),
    ],
)
def test_damaged_tuning_is_refused(damage):
    entries = json.loads(tiles.dump_tuning([(1, 99, tiles.choose(DEEPSEEK, 64, tiles.H100))]))
    damage(entries[0])
    with pytest.raises(ValueError, match=r"^tuning "):
        tiles.choose(DEEPSEEK, 64, tiles.H100, json.dumps(entries))
