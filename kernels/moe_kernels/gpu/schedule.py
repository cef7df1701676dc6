"""Which tile a program of a persistent grid works on next."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # token tiles that sweep the weights together, to share them in L2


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
def expert_sizes(
    counts: tl.tensor,
    num_local: tl.tensor,
    capacity: tl.tensor,
    TOKENS: tl.constexpr,
    BINS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's rows, and how many token tiles they make in all."""
    expert = tl.arange(0, BINS)
    sizes = tl.load(counts + expert, expert < num_local, other=0)
    sizes = tl.minimum(tl.maximum(sizes, 0), capacity).to(tl.int32)
    return sizes, uniform(tl.sum(tl.cdiv(sizes, TOKENS)))


@triton.jit
def split_item(
    item: tl.tensor, token_tiles: tl.tensor, WEIGHT_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """An item's token tile and weight tile."""
    first = item // (BAND * WEIGHT_TILES) * BAND
    within = item % (BAND * WEIGHT_TILES)
    height = tl.minimum(token_tiles - first, BAND)
    return first + within % height, within // height


@triton.jit
def locate(
    sizes: tl.tensor, token_tile: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A token tile's expert, its first row among all and among the expert's, and its row count."""
    ends = tl.cumsum(tl.cdiv(sizes, TOKENS), 0)
    earlier = ends <= token_tile
    expert = uniform(tl.sum(earlier.to(tl.int32)))
    size = uniform(tl.sum(tl.where(tl.arange(0, sizes.shape[0]) == expert, sizes, 0)))
    offset = (token_tile - uniform(tl.max(tl.where(earlier, ends, 0)))) * TOKENS
    first = uniform(tl.sum(tl.where(earlier, sizes, 0))) + offset
    return expert, first, offset, tl.minimum(size - offset, TOKENS)
