"""The table of a batch's token tiles. The launch before the products writes it.

Rows are grouped by expert, and a tile is a run of one expert's rows. The table is int32, in rows of
four. The first row has the number of tiles and the next ticket to be drawn. Each later row is a
tile: its expert, its first row, how many rows it has, and how many of its gate-up items are done.
Only the Gluon kernel draws tickets and counts items.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.gpu.schedule import uniform

TILES, TICKETS = map(tl.constexpr, range(2))
EXPERT, FIRST, COUNT, DONE = map(tl.constexpr, range(4))
WIDTH = tl.constexpr(4)


class Tables(NamedTuple):
    """A table for each product. They are one tensor if their tiles are of one height."""

    gate_up: Tensor
    down: Tensor
    heights: tuple[int, int]

    @classmethod
    def new(cls, like: Tensor, rows: int, num_local: int, heights: tuple[int, int]) -> "Tables":
        """Room for every full tile, and for a remainder of each expert."""
        sizes = {height: 1 + rows // height + min(num_local, rows) for height in heights}
        made = {h: like.new_empty((n, WIDTH.value), dtype=torch.int32) for h, n in sizes.items()}
        return cls(made[heights[0]], made[heights[1]], heights)

    def arguments(self) -> dict[str, Any]:
        """What a kernel passes on to `write_tables`."""
        return {
            "gate_up_table": self.gate_up,
            "down_table": self.down,
            "GATE_UP_HEIGHT": self.heights[0],
            "DOWN_HEIGHT": self.heights[1],
        }


class TokenTile(NamedTuple):
    expert: Any
    first: Any
    count: Any


@triton.jit
def entry(table: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return table + (1 + tile) * WIDTH


@triton.jit
def count_tiles(table: tl.tensor) -> tl.tensor:
    return uniform(tl.load(table + TILES))


@triton.jit
def read_tile(table: tl.tensor, tile: tl.tensor) -> TokenTile:
    row = entry(table, tile)
    expert, first, count = tl.load(row + EXPERT), tl.load(row + FIRST), tl.load(row + COUNT)
    return TokenTile(uniform(expert), uniform(first), uniform(count))


@triton.jit
def has_height(tile: TokenTile, TILE: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    """Whether `tile` is computed as a tail, if `TAIL`, or else at the full height."""
    return (tile.count <= TILE.tail) == TAIL


@triton.jit
def write_tables(
    gate_up_table: tl.tensor,
    down_table: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    GATE_UP_HEIGHT: tl.constexpr,
    DOWN_HEIGHT: tl.constexpr,
) -> None:
    """From each expert's first row and row count. All programs along the first axis call it."""
    _write_table(gate_up_table, firsts, counts, GATE_UP_HEIGHT)
    if DOWN_HEIGHT != GATE_UP_HEIGHT:
        _write_table(down_table, firsts, counts, DOWN_HEIGHT)


@triton.jit
def _write_table(
    table: tl.tensor, firsts: tl.tensor, counts: tl.tensor, HEIGHT: tl.constexpr
) -> None:
    """Program p writes every expert's p-th tile."""
    tiles = tl.cdiv(counts, HEIGHT)
    if tl.program_id(0) == 0:
        tl.store(table + TILES, tl.sum(tiles))
        tl.store(table + TICKETS, 0)
    earlier = tl.cumsum(tiles, 0) - tiles
    for index in range(tl.program_id(0), tl.max(tiles), tl.num_programs(0)):
        row, exists = entry(table, earlier + index), index < tiles
        tl.store(row + EXPERT, tl.arange(0, counts.shape[0]), exists)
        tl.store(row + FIRST, firsts + index * HEIGHT, exists)
        tl.store(row + COUNT, tl.minimum(counts - index * HEIGHT, HEIGHT), exists)
        tl.store(row + DONE, 0, exists)
