"""The order of a batch's work, and the mailbox through which a program's warps learn their share.

An item is a tile of up to 128 sorted rows times some weights: the gate and up rows of one group of
features, or a span of the rows of `w2`. Programs draw numbered tickets, each of which stands for an
item. A tile's down items come after all its gate-up items, so a program only ever waits for work
that a running program has already drawn, however few programs the GPU runs at once.

The two kinds alternate, with the down items some way behind. The first kind is bound by arithmetic
and the second by its stores, so together they keep both the matrix units and the memory busy.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_kernels.gpu import table as tile_table
from moe_kernels.gpu.hopper.ring import PLAIN_LAYOUT, SIDE_ROWS, make_barriers, sync_warps
from moe_kernels.gpu.schedule import BAND, split_item

SLOTS = tl.constexpr(4)


class Item(NamedTuple):
    """`count` is zero when no work is left. `part` counts gate-up items first, then down items."""

    tile: Any
    part: Any
    expert: Any
    first: Any
    count: Any


FIELDS = tl.constexpr(len(Item._fields))


class Mailbox(NamedTuple):
    fields: Any  # [SLOTS * FIELDS, 1]
    rows: Any  # [SLOTS * 2, SIDE_ROWS]: the rows of activations that each side reads, or −1
    posted: Any  # a barrier for each slot, as are the next two
    finished: Any
    free: Any
    wanted: Any  # one barrier: the loaders are near the end of their item


@gluon.jit
def make_mailbox() -> Mailbox:
    return Mailbox(
        gl.allocate_shared_memory(gl.int32, [SLOTS * FIELDS, 1], PLAIN_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [SLOTS * 2, SIDE_ROWS], PLAIN_LAYOUT),
        make_barriers(SLOTS, 1),
        make_barriers(SLOTS, 2),
        make_barriers(SLOTS, 1),
        make_barriers(1, 1),
    )


@gluon.jit
def draw_items(mail: Mailbox, table: gl.tensor, order: gl.tensor, WORK: gl.constexpr) -> None:
    """One warp's whole job: draw tickets, and post each item once its input is there."""
    BY_LANE: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    tiles = gl.load(table + tile_table.TILES)
    tickets = tiles * (WORK.gate_up_parts + WORK.down_parts)
    number = 0
    ticket = gl.atomic_add(table + tile_table.TICKETS, 1, sem="relaxed")
    while ticket < tickets:
        tile, part = _item_of(ticket, tiles, WORK)
        entry = tile_table.entry(table, tile)
        expert = gl.load(entry + tile_table.EXPERT)
        first = gl.load(entry + tile_table.FIRST)
        count = gl.load(entry + tile_table.COUNT)
        low = gl.arange(0, SIDE_ROWS, BY_LANE)
        high = low + SIDE_ROWS
        low_rows, high_rows = first + low, first + high
        if part < WORK.gate_up_parts:
            low_rows = gl.load(order + low_rows, low < count) // WORK.top_k
            high_rows = gl.load(order + high_rows, high < count) // WORK.top_k
        else:
            while gl.atomic_add(entry + tile_table.DONE, 0, sem="acquire") < WORK.gate_up_parts:
                pass
        slot = _free_slot(mail, number)
        mail.rows.index(2 * slot).store(gl.where(low < count, low_rows, -1))
        mail.rows.index(2 * slot + 1).store(gl.where(high < count, high_rows, -1))
        _post(mail, slot, Item(tile, part, expert, first, count))

        # A ticket that is drawn early would wait here while other programs stand idle.
        mbarrier.wait(mail.wanted.index(0), number % 2)
        ticket = gl.atomic_add(table + tile_table.TICKETS, 1, sem="relaxed")
        number += 1
    _post(mail, _free_slot(mail, number), Item(0, 0, 0, 0, 0))


@gluon.jit
def report_items(mail: Mailbox, table: gl.tensor, WORK: gl.constexpr) -> None:
    """One warp's whole job: tell other programs of finished gate-up items.

    The release waits until the item's stores have reached L2, which the multipliers need not.
    """
    number = 0
    item = receive(mail, number)
    while item.count > 0:
        mbarrier.wait(mail.finished.index(number % SLOTS), number // SLOTS % 2)
        if item.part < WORK.gate_up_parts:
            gl.atomic_add(tile_table.entry(table, item.tile) + tile_table.DONE, 1, sem="release")
        mbarrier.arrive(mail.free.index(number % SLOTS))
        number += 1
        item = receive(mail, number)


@gluon.jit
def receive(mail: Mailbox, number: gl.tensor) -> Item:
    """Wait for this program's `number`-th item."""
    mbarrier.wait(mail.posted.index(number % SLOTS), number // SLOTS % 2)
    at = number % SLOTS * FIELDS
    return Item(
        _read(mail, at),
        _read(mail, at + 1),
        _read(mail, at + 2),
        _read(mail, at + 3),
        _read(mail, at + 4),
    )


@gluon.jit
def finish(mail: Mailbox, number: gl.tensor) -> None:
    sync_warps()  # one thread arrives for the stores of all four warps
    mbarrier.arrive(mail.finished.index(number % SLOTS))


@gluon.jit
def _item_of(
    ticket: gl.tensor, tiles: gl.tensor, WORK: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A ticket's tile and part: `lead` tiles of gate-up, then both kinds in turn, then down."""
    gl.static_assert(WORK.lead >= BAND, "a band's gate-up items must precede its down items")
    GATE_UP: gl.constexpr = WORK.gate_up_parts
    DOWN: gl.constexpr = WORK.down_parts
    lead = gl.minimum(tiles, WORK.lead)
    later = gl.maximum(ticket - lead * GATE_UP, 0)
    turn, within = later // (GATE_UP + DOWN), later % (GATE_UP + DOWN)
    downs_before = gl.maximum(
        turn * DOWN + gl.maximum(within - GATE_UP, 0), ticket - tiles * GATE_UP
    )
    if (within < GATE_UP) & (ticket - downs_before < tiles * GATE_UP):
        tile, part = split_item(ticket - downs_before, tiles, GATE_UP)
    else:
        tile, part = split_item(downs_before, tiles, DOWN)
        part += GATE_UP
    return tile, part


@gluon.jit
def _free_slot(mail: Mailbox, number: gl.tensor) -> gl.tensor:
    mbarrier.wait(mail.free.index(number % SLOTS), (number // SLOTS + 1) % 2)
    return number % SLOTS


@gluon.jit
def _post(mail: Mailbox, slot: gl.tensor, item: Item) -> None:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    for field in gl.static_range(FIELDS):
        mail.fields.index(slot * FIELDS + field).store(gl.full([1], item[field], gl.int32, ONE))
    sync_warps()
    mbarrier.arrive(mail.posted.index(slot))


@gluon.jit
def _read(mail: Mailbox, index: gl.tensor) -> gl.tensor:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(mail.fields.index(index).load(ONE), 0)
