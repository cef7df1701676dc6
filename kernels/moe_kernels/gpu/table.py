"""The table of a batch's tiles, which the sort writes for the warp-specialized kernel.

It is int32, in rows of four. The first row has the number of tiles and the next ticket to be drawn.
Each later row is a tile: its expert, its first sorted row, how many rows it has, and how many of
its gate-up items are done.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILES, TICKETS = map(tl.constexpr, range(2))
EXPERT, FIRST, COUNT, DONE = map(tl.constexpr, range(4))
WIDTH = tl.constexpr(4)


def new_table(like: Tensor, pairs: int, num_local: int, tile_rows: int) -> Tensor:
    """Room for every full tile, and for a remainder of each expert."""
    rows = 1 + pairs // tile_rows + min(num_local, pairs)
    return like.new_empty((rows, WIDTH.value), dtype=torch.int32)


@triton.jit
def entry(table: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return table + (1 + tile) * WIDTH


@triton.jit
def write_table(
    table: tl.tensor, firsts: tl.tensor, counts: tl.tensor, TILE_ROWS: tl.constexpr
) -> None:
    """From each expert's first row and row count. Program p writes every expert's p-th tile."""
    tiles = tl.cdiv(counts, TILE_ROWS)
    if tl.program_id(0) == 0:
        tl.store(table + TILES, tl.sum(tiles))
        tl.store(table + TICKETS, 0)
    earlier = tl.cumsum(tiles, 0) - tiles
    for index in range(tl.program_id(0), tl.max(tiles), tl.num_programs(0)):
        row, exists = entry(table, earlier + index), index < tiles
        tl.store(row + EXPERT, tl.arange(0, counts.shape[0]), exists)
        tl.store(row + FIRST, firsts + index * TILE_ROWS, exists)
        tl.store(row + COUNT, tl.minimum(counts - index * TILE_ROWS, TILE_ROWS), exists)
        tl.store(row + DONE, 0, exists)
