"""Which tile a program of a persistent grid works on next."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # token tiles that sweep the weights together, to share them in L2
# With no more weight tiles than this, several token tiles run at once anyway, and need no bands.
FEW_WEIGHT_TILES = tl.constexpr(32)


@triton.jit
def uniform(value: tl.tensor) -> tl.tensor:
    """`value`, a count that all threads agree on, in a form that lets ptxas see so.

    What follows from it (loop counters, addresses, matrix descriptors) then stays in the warp's
    uniform registers, and out of the 255 that the accumulators need.
    """
    return tl.max(tl.where(tl.arange(0, 32) == 0, value, 0))


@triton.jit
def my_items(items: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's range of work items: start, stop and step.

    No more programs work than the number of rounds needs. A last round with only a few would have
    too few loads in flight to use the memory's bandwidth.
    """
    rounds = tl.maximum(tl.cdiv(items, tl.num_programs(0)), 1)
    workers = tl.maximum(tl.cdiv(items, rounds), 1)
    return tl.program_id(0), tl.where(tl.program_id(0) < workers, items, 0), workers


@triton.jit
def split_item(
    item: tl.tensor, token_tiles: tl.tensor, WEIGHT_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An item's token tile and weight tile."""
    if WEIGHT_TILES <= FEW_WEIGHT_TILES:
        token_tile = (tl.cast(item, tl.uint32) // WEIGHT_TILES).to(tl.int32)
        weight_tile = item - token_tile * WEIGHT_TILES
    else:
        first = item // (BAND * WEIGHT_TILES) * BAND
        within = item % (BAND * WEIGHT_TILES)
        height = tl.minimum(token_tiles - first, BAND)
        token_tile, weight_tile = first + within % height, within // height
    return token_tile, weight_tile
