"""Which path and tiles a call gets: a deterministic rule, and overrides from a sweep.

The rule is reasoned from Hopper's limits. It has not been fitted to measurements.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from moe_kernels.fp8 import E4M3, cdiv
from moe_kernels.layer import Layer
from moe_kernels.plans import DECODE_TOKENS as DECODE_TOKENS
from moe_kernels.plans import MMA_ROWS as MMA_ROWS
from moe_kernels.plans import Plan as Plan
from moe_kernels.plans import Tile as Tile
from moe_kernels.plans import can_decode, can_fuse, lacking, step_of
from moe_kernels.plans import dump_tuning as dump_tuning
from moe_kernels.plans import load_tuning as load_tuning

SPECIALIZED_BLOCK = 128  # the only side of a weight block that the Gluon kernels take
_TAIL = 32  # tokens; a narrower tail would wait for its weights for just as long
_MAX_PARTS = 16
_MOST_TOKENS = 2**30
_STEPS_PER_ITEM = 16
_SCRATCH = 4 * 1024  # shared memory per program for scales, reductions and the driver


@dataclass(frozen=True)
class Machine:
    sms: int
    shared_memory: int  # bytes that one program can get
    dependent_launch: bool
    hopper: bool = False
    l2: int = 0  # bytes


H100 = Machine(sms=132, shared_memory=232448, dependent_launch=True, hopper=True, l2=50 * 2**20)
INTERPRETER = Machine(sms=1, shared_memory=H100.shared_memory, dependent_launch=False)


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if device.type != "cuda":
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    memory = gpu.shared_memory_per_block_optin
    sms, l2 = gpu.multi_processor_count, gpu.L2_cache_size
    return Machine(sms, memory, dependent_launch=gpu.major >= 9, hopper=gpu.major == 9, l2=l2)


_reserved = ContextVar("reserved multiprocessors", default=0)


@contextlib.contextmanager
def reserve_multiprocessors(count: int) -> Iterator[None]:
    """Size this thread's persistent grids for a GPU with `count` fewer multiprocessors.

    It is for kernels that run at the same time, such as those that exchange tokens. Plans and bits
    stay the same, and nothing is compiled anew.
    """
    if count < 0:
        raise ValueError(f"count is {count}; it needs to be at least 0")
    token = _reserved.set(count)
    try:
        yield
    finally:
        _reserved.reset(token)


def persistent_programs(device: torch.device, occupancy: int = 1) -> int:
    """The size of a grid whose programs all run at once and share the work out."""
    return max(machine_of(device).sms - _reserved.get(), 1) * occupancy


Problem = Layer  # what the tiles are chosen for: `Problem.of(experts, top_k)`


def choose(layer: Layer, tokens: int, machine: Machine, tuning: str | None = None) -> Plan:
    """The plan that a call gets: `tuning`'s if it covers `tokens`, else the rule's."""
    for first, last, plan in load_tuning(tuning) if tuning is not None else ():
        if first <= tokens <= last:
            if fault := lacking(plan, layer, tokens):
                raise ValueError(
                    f"tuning for {first} to {last} tokens cannot run: it needs {fault}"
                )
            return plan if _can_specialize(layer, machine) else replace(plan, specialized=False)
    if tokens <= DECODE_TOKENS and can_decode(layer):
        return _decode_plan(layer, next(t for t in (4, 8, 16) if t >= tokens), machine)
    return _batch_plan(layer, _token_tile(layer, tokens), machine)


def token_counts(
    layer: Layer, max_tokens: int, machine: Machine, tuning: str | None = None
) -> list[int]:
    """The lowest token count that gets each of the plans used up to `max_tokens`."""
    edges = {1, 5, 9, DECODE_TOKENS + 1}
    edges |= {most + 1 for _, most in _token_tile_limits(layer)}
    for first, last, _ in load_tuning(tuning) if tuning is not None else ():
        edges |= {first, last + 1}
    lowest: dict[Plan, int] = {}
    for tokens in sorted(edge for edge in edges if 1 <= edge <= max_tokens):
        lowest.setdefault(choose(layer, tokens, machine, tuning), tokens)
    return list(lowest.values())


def candidates(layer: Layer, tokens: int, machine: Machine) -> list[Plan]:
    """Plans worth timing, the rule's first.

    Other kernels and paths come next. Each of the rest differs from the rule's plan in one product,
    so the best `gate_up` and the best `down` can be combined.
    """
    rule = choose(layer, tokens, machine)
    if layer.batch_invariant:
        return [rule]
    plans = [rule]
    if rule.path == "decode":
        plans.append(replace(rule, prefetch=not rule.prefetch))
        plans.append(_batch_plan(layer, 16, machine))
    if _can_specialize(layer, machine):
        plans += [replace(plan, specialized=True) for plan in plans]
    if rule.path == "batch":
        plans += _paired_plans(rule, layer, machine)
        plans += _fused_plans(rule, layer, machine)
        plans += _chunked_plans(rule, layer, tokens, machine)
    for name in ("gate_up", "down"):
        for tile in _neighbours(rule, name, layer, machine):
            gate_up, down = (tile, rule.down) if name == "gate_up" else (rule.gate_up, tile)
            plans.append(replace(rule, gate_up=gate_up, down=down))
    return [plan for plan in dict.fromkeys(plans) if not lacking(plan, layer, tokens)]


def specialized_tuning(layer: Layer, machine: Machine) -> str:
    """`Experts.tuning` that takes the Gluon kernels at every token count, where they can run."""
    firsts = token_counts(layer, _MOST_TOKENS, machine)
    lasts = [first - 1 for first in firsts[1:]] + [_MOST_TOKENS]
    plans = (replace(choose(layer, first, machine), specialized=True) for first in firsts)
    return dump_tuning(zip(firsts, lasts, plans, strict=True))


def chunk_bytes(layer: Layer, tokens: int, columns: int) -> int:
    """What the chunked path touches between two writes to its buffer, with even routing.

    That is the intermediate of `tokens` tokens, and `columns` of their outputs, result and `w2`.
    """
    pairs = tokens * layer.top_k * layer.num_held // layer.num_experts
    w2 = layer.num_held * columns * layer.intermediate * layer.weight_format.bits // 8
    inner = pairs * layer.intermediate * layer.operand_dtype.itemsize
    return inner + w2 + (pairs + tokens) * columns * max(layer.operand_dtype.itemsize, 2)


def parts(hidden: int, tile: Tile, machine: Machine) -> int:
    """How many programs share each weight tile of decode's down product."""
    return max(1, min(machine.sms * tile.occupancy // cdiv(hidden, tile.rows), _MAX_PARTS))


def span(columns: int, intermediate: int, group: int, tile: Tile) -> int:
    """How many weight tiles make one item of a batch's down product.

    In a narrow shard one tile has too few steps to fill the pipeline, so an item takes several.
    """
    row_tiles, most = cdiv(columns, tile.rows), max(1, _STEPS_PER_ITEM // cdiv(intermediate, group))
    return max(count for count in range(1, most + 1) if row_tiles % count == 0)


def _can_specialize(layer: Layer, machine: Machine) -> bool:
    block = SPECIALIZED_BLOCK
    return (
        machine.hopper
        and not (layer.batched or layer.expert_biases or layer.weights_on_input)
        and (layer.gated, layer.interleaved) == (True, False)
        and (layer.weight_dtype, layer.scale_rows, step_of(layer)) == (E4M3, block, block)
        and (layer.hidden % (2 * block), layer.intermediate % block) == (0, 0)
    )


def _token_tile_limits(layer: Layer) -> list[tuple[int, int]]:
    """Each token tile but the widest, and the most tokens that it serves."""
    if layer.batched:  # the capacity is a worst case, far above the usual count
        return [(16, 16), (32, 128)]
    # Narrow tiles leave room for the busier experts, since a second tile reads the weights again.
    # From 64 on the products are bound by arithmetic, and padding is what costs.
    mean_rows = {16: 8, 32: 20, 64: 96}
    return [(tile, rows * layer.num_experts // layer.top_k) for tile, rows in mean_rows.items()]


def _token_tile(layer: Layer, tokens: int) -> int:
    widest = 128
    if layer.operand_dtype.itemsize == 4:  # no matrix instruction multiplies float32 exactly
        widest = 16
    elif layer.batched or layer.batch_invariant or (layer.scale_rows or 64) % 64:
        widest = 64
    if layer.batch_invariant:
        return widest
    fitting = [tile for tile, most in _token_tile_limits(layer) if tokens <= most]
    return min([*fitting, widest])


@functools.cache
def _decode_plan(layer: Layer, tokens: int, machine: Machine) -> Plan:
    # Several programs to a multiprocessor: while one multiplies, the others' copies are in flight.
    down = Tile(DECODE_TOKENS, 2 * MMA_ROWS, warps=4, stages=5, occupancy=2)
    if layer.weight_format.bits < 8:  # a tile is unpacked into registers
        down = Tile(DECODE_TOKENS, MMA_ROWS, warps=4, stages=5, occupancy=3)
    gate_up = down
    # A tile with room for fewer tokens is folded, so there are more tiles. That is only needed if
    # one token's experts would not fill the GPU.
    rows = (1 + layer.gated) * layer.intermediate * layer.top_k * layer.num_held
    if rows // layer.num_experts < machine.sms * down.occupancy * down.rows:
        gate_up = replace(down, tokens=tokens)
        if tokens == 4:
            gate_up = Tile(tokens, MMA_ROWS, warps=4, stages=5, occupancy=3)
    gate_up = _fit(gate_up, "decode", "gate_up", layer, machine)
    down = _fit(down, "decode", "down", layer, machine)
    return Plan("decode", gate_up, down, prefetch=True)


@functools.cache
def _batch_plan(layer: Layer, tokens: int, machine: Machine) -> Plan:
    rows = 256
    if layer.operand_dtype.itemsize == 4 or (layer.scale_rows or 128) % 128:
        rows = 2 * max(step_of(layer), 64)
    tail = _tail(layer, tokens)
    gate_up = Tile(tokens, rows, warps=8, stages=4, occupancy=1, tail=tail)
    if tokens < MMA_ROWS:
        gate_up = Tile(tokens, rows, warps=4, stages=6, occupancy=2)
    down = Tile(tokens, 128, warps=4, stages=6, occupancy=2, tail=tail)
    if tokens > MMA_ROWS or (tokens == MMA_ROWS and layer.weight_format.bits < 8):
        # Storing from within the loop, or weighing fp16 first, leaves registers for one subtile.
        narrow = span(layer.hidden, layer.intermediate, step_of(layer), gate_up) > 1
        one_subtile = narrow or layer.operand_dtype == torch.float16
        down = replace(gate_up, rows=128, stages=6) if one_subtile else gate_up
    return Plan(
        "batch",
        _fit(gate_up, "batch", "gate_up", layer, machine),
        _fit(down, "batch", "down", layer, machine),
    )


def _tail(layer: Layer, tokens: int) -> int:
    """A tail is not batch invariant: the rest of the batch decides which tile a token is in."""
    return _TAIL if tokens > _TAIL and not layer.batch_invariant else 0


def _paired_plans(rule: Plan, layer: Layer, machine: Machine) -> Iterator[Plan]:
    """Two programs to a multiprocessor, so that one multiplies while the other scales or stores.

    Each has half the tokens, so the weights cross from L2 twice as often.
    """
    if rule.gate_up.occupancy == 1 and layer.weight_format.bits >= 8:
        gate_up = replace(rule.gate_up, tokens=MMA_ROWS, warps=4, occupancy=2)
        if _stages(gate_up, "batch", "gate_up", layer, machine) >= 2:
            down = _batch_plan(layer, MMA_ROWS, machine).down
            yield Plan("batch", _fit(gate_up, "batch", "gate_up", layer, machine), down)


def _fused_plans(rule: Plan, layer: Layer, machine: Machine) -> Iterator[Plan]:
    """This saves a launch and the intermediate's traffic, but has fewer items to share out."""
    if not can_fuse(layer):
        return
    tokens = min(rule.gate_up.tokens, MMA_ROWS)  # with more, the sums leave no registers over
    step = step_of(layer)
    tile = Tile(tokens, 2 * step, warps=8, stages=6, occupancy=1, tail=_tail(layer, tokens))
    # The intermediate takes room from both pipelines, and the outputs' way to memory from one.
    width = cdiv(layer.intermediate, step) * step
    room = machine.shared_memory - tokens * width * layer.operand_dtype.itemsize
    gate_up = _fit(tile, "batch", "gate_up", layer, replace(machine, shared_memory=room))
    stages = (room - _SCRATCH - 2 * tokens * 128) // (128 * width * layer.weight_format.bits // 8)
    rows, stages = (128, stages) if stages > 2 else (64, 2 * stages)
    if gate_up.stages > 2 and stages > 1:
        yield Plan("fused", gate_up, replace(tile, rows=rows, stages=min(stages, tile.stages)))


def _chunked_plans(rule: Plan, layer: Layer, tokens: int, machine: Machine) -> Iterator[Plan]:
    """This keeps the outputs out of memory, but reads the weights once for each chunk."""
    down = _batch_plan(layer, min(rule.down.tokens, MMA_ROWS), machine).down
    sizes = (2**power for power in range(10, 20))
    chunk = max((n for n in sizes if chunk_bytes(layer, n, down.rows) <= machine.l2), default=0)
    pairs = tokens * layer.top_k * layer.num_held // layer.num_experts
    outputs = pairs * layer.hidden * max(layer.operand_dtype.itemsize, 2)
    matrices = layer.num_held * (2 + layer.gated)
    weights = matrices * layer.hidden * layer.intermediate * layer.weight_format.bits // 8
    if chunk and outputs > machine.l2 and (cdiv(tokens, chunk) - 1) * weights < 2 * outputs:
        yield Plan("chunked", rule.gate_up, down, chunk=chunk)


def _fit(tile: Tile, path: str, name: str, layer: Layer, machine: Machine) -> Tile:
    """`tile` with as many of its stages as shared memory holds, and two at least."""
    stages = min(tile.stages, _stages(tile, path, name, layer, machine))
    return replace(tile, stages=max(2, stages))


def _stages(tile: Tile, path: str, name: str, layer: Layer, machine: Machine) -> int:
    """How many stages of the product `name` fit in shared memory."""
    step, operand = step_of(layer), layer.operand_dtype.itemsize
    spare = machine.shared_memory // tile.occupancy - _SCRATCH
    stage = tile.rows * step * layer.weight_format.bits // 8
    if path == "decode":  # activations wait unquantized, in one buffer fewer
        waiting = DECODE_TOKENS * step * (4 if name == "down" else max(operand, 2))
        stage, spare = stage + waiting, spare + waiting
    else:
        stage += tile.tokens * step * operand
        if name == "down" and span(layer.hidden, layer.intermediate, step, tile) > 1:
            # Outputs pass through shared memory while the next tile's copies are in flight.
            spare -= min(2 * tile.tokens * tile.rows, 32 * 1024)
    return spare // stage


def _neighbours(rule: Plan, name: str, layer: Layer, machine: Machine) -> Iterator[Tile]:
    base: Tile = getattr(rule, name)
    yield replace(base, tail=0)
    if rule.path == "decode":
        shapes = [(base.tokens, 64, 4), (base.tokens, 128, 4), (base.tokens, 128, 8)]
        occupancies = [1, 2, 3, 4]
    else:
        widths = [t for t in (base.tokens // 2, base.tokens, base.tokens * 2) if 16 <= t <= 128]
        shapes = list(itertools.product(widths, (128, 256), (4, 8)))
        occupancies = [1, 2, 3]
    for (tokens, rows, warps), occupancy in itertools.product(shapes, occupancies):
        # Two accumulators and a block's product, against the registers that a thread can get.
        needed = 3 * tokens * rows // 2 // (32 * warps) + 60
        if needed <= min(255, 65536 // (32 * warps * occupancy)):
            tile = Tile(tokens, rows, warps, 7, occupancy, _tail(layer, tokens))
            if _stages(tile, rule.path, name, layer, machine) > 2:
                yield _fit(tile, rule.path, name, layer, machine)
