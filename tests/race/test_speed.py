"""From times to ranges of token counts, on one rank and on several."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evals.speed.shapes import SHAPES
from moe_kernels import tiles
from moe_plugin.race import contest, speed, timing
from moe_plugin.race.speed import MOST_TOKENS, Point

MOST = 300
RACES = st.dictionaries(st.integers(2, 200), st.booleans()).flatmap(
    lambda wins: st.booleans().map(lambda first: dict(sorted((wins | {1: first}).items())))
)


def decided(wins, **options):
    points = [Point(tokens, 50 if won else 200, 100, won) for tokens, won in wins.items()]
    return speed.decide(points, MOST, **options)


def ours(result):
    return {n for n in range(1, MOST + 1) if speed.within(speed.our_ranges(result), n)}


@given(RACES)
def test_a_count_is_ours_only_if_we_won_on_both_sides_of_it(wins):
    def won_around(tokens):
        below = max(n for n in wins if n <= tokens)
        return wins[below] and wins[min((n for n in wins if n >= tokens), default=below)]

    result = decided(wins)
    assert ours(result) == set(filter(won_around, range(1, MOST + 1)))
    assert [n for span in result for n in range(span.first, span.last + 1)] == [*range(1, MOST + 1)]
    assert ours(decided(wins, one_kernel=True)) == (ours(result) if all(wins.values()) else set())


@given(st.lists(RACES, min_size=1, max_size=3))
def test_ranks_agree_on_what_all_of_them_chose(ranks):
    results = [decided(wins) for wins in ranks]
    agreed = speed.agree(results)
    assert ours(agreed) == set.intersection(*map(ours, results))
    assert speed.agree([agreed, results[0]]) == agreed == speed.agree(results[::-1])
    assert speed.agree([*results, ()]) == ()


def test_the_log_line_and_the_open_ends():
    result = decided({1: True, 16: True, 64: False, 128: True})
    assert speed.our_ranges(result) == ((0, 16), (128, MOST_TOKENS))
    assert speed.describe(result) == (
        "2.00× vLLM at 1 to 16 tokens, vLLM's at 17 to 127 tokens (ours 0.50×), "
        "2.00× vLLM at 128 to 300 tokens"
    )


def test_a_gpu_is_timed_wherever_a_contender_changes(monkeypatch):
    monkeypatch.setattr(tiles, "machine_of", lambda device: tiles.H100)
    layer = SHAPES["deepseek-v3-tp8"]
    course = contest.Course(layer, torch.device("cuda"), None, None, True, 6000, graph_tokens=496)
    counts = contest.token_counts(course)
    assert {1, 2, 4096, 496, 497, 6000} <= set(counts) and len(counts) < 26
    plans = {tiles.choose(layer, tokens, tiles.H100) for tokens in range(1, 6001)}
    assert {tiles.choose(layer, tokens, tiles.H100) for tokens in counts} == plans
    assert contest.token_counts(replace(course, max_tokens=10**6))[-1] == contest.LARGEST_TIMED


@pytest.mark.parametrize(
    ("turns", "best"),
    [
        ([900, 100, 50, 100, 60, 700, 55, 100], (50, 100)),  # two turns were disturbed
        ([10_000, 90_000], (10_000, 90_000)),  # slow calls and a clear lead need one turn
    ],
)
def test_contenders_take_turns_and_the_best_counts(monkeypatch, turns, best):
    order, sides = [], ([lambda: "ours"], [lambda: "vllm"])

    def time_calls(calls, graph):
        order.append(calls[0]())
        return turns[len(order) - 1], None

    monkeypatch.setattr(timing, "time_calls", time_calls)
    assert timing.time_in_turns(*sides, graph=False) == best
    assert order == ["ours", "vllm"] * (len(turns) // 2)
