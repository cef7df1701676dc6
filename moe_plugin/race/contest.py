"""The race: at which token counts the contenders are timed, and what it takes to win."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from moe_kernels import KernelMismatch, Layer, tiles
from moe_kernels.accuracy import row_errors
from moe_plugin.race import speed, timing
from moe_plugin.race.speed import MARGIN, Point, Ranges, Speed

LARGEST_TIMED = 16384  # beyond it both contenders' times grow with the tokens
CPU_COUNTS = (1, 16, 256)  # a CPU is bound by Python, by memory and by arithmetic in turn
COMPARED_TOKENS = 64


@dataclass(frozen=True)
class Heat:
    """The contenders' calls on the same batches, and whether they will run in a CUDA graph."""

    ours: Sequence[timing.Call]
    vllm: Sequence[timing.Call]
    graph: bool


Heats = Callable[[int], Heat]  # by token count


@dataclass(frozen=True)
class Course:
    """One kind of layer, ready to be raced.

    Attributes:
        experts, routing: None where ours cannot take part.
        includes_routing: The calls of `experts` start from the router's logits.
        max_tokens: The largest batch.
        graph_tokens: The largest batch that runs in a CUDA graph.
        conceded: Token counts that stay with vLLM's experts whatever the times are.
    """

    layer: Layer
    device: torch.device
    experts: Heats | None
    routing: Heats | None
    includes_routing: bool
    max_tokens: int
    graph_tokens: int
    tuning: str | None = None
    conceded: Ranges = ()


@dataclass(frozen=True)
class Result:
    """An empty speed means that this part was not raced."""

    experts: Speed = ()
    routing: Speed = ()


def run(course: Course, counts: Sequence[int] | None = None) -> Result:
    """Experts are ours where they win by the margin, and routing unless it loses by the margin."""
    if course.experts is not None:
        _compare(course.experts(min(COMPARED_TOKENS, course.max_tokens)), course.layer)
    routing, experts = [], []
    for tokens in counts or token_counts(course):
        saved = 0.0
        if course.routing is not None:
            ours, vllm = _time(course.routing(tokens))
            routing.append(Point(tokens, ours, vllm, won=vllm > (1 - MARGIN) * ours))
            # vLLM's experts would get our routing too, so that gain is not our experts' to claim.
            saved = max(vllm - ours, 0) if course.includes_routing else 0
        if course.experts is not None:
            ours, vllm = _time(course.experts(tokens))
            won = ours <= (1 - MARGIN) * (vllm - saved)
            experts.append(
                Point(tokens, ours, vllm, won and not speed.within(course.conceded, tokens))
            )

    def decide(points: list[Point]) -> Speed:
        uniform = course.layer.batch_invariant
        return speed.decide(points, course.max_tokens, one_kernel=uniform) if points else ()

    return Result(decide(experts), decide(routing))


def token_counts(course: Course) -> list[int]:
    """Powers of two, and the counts at which one of the contenders begins to run differently."""
    if course.device.type == "cpu":
        largest, counts = min(course.max_tokens, CPU_COUNTS[-1]), set(CPU_COUNTS)
    else:
        largest = min(course.max_tokens, LARGEST_TIMED)
        counts = {2**power for power in range(largest.bit_length())}
        counts |= {course.graph_tokens, course.graph_tokens + 1}
        if not course.layer.batched:  # a plan is at its worst on the fewest tokens that it gets
            machine = tiles.machine_of(course.device)
            counts.update(tiles.token_counts(course.layer, largest, machine, course.tuning))
    counts.update(first for first, _ in course.conceded)
    return sorted(tokens for tokens in counts | {largest} if 1 <= tokens <= largest)


def peer_error(layer: Layer) -> float:
    """A peer rounds at other points than we do, so a row is held to this share of its length.

    Two right FP8 layers differ by about 0.07, and a layer that drops one of eight experts by 0.3.
    """
    return 0.15 if layer.weight_format.bits < 16 else 0.03


def _time(heat: Heat) -> tuple[float, float]:
    return timing.time_in_turns(heat.ours, heat.vllm, heat.graph)


def _compare(heat: Heat, layer: Layer) -> None:
    """The reference reads the weights as our kernels do, so only vLLM can show a misread layout.

    The median row decides, because the two may break a tie between experts in different ways.
    """
    theirs = heat.vllm[0]().clone()  # it may lie in a workspace that the next call writes
    ours = heat.ours[0]()
    used = theirs.any(1) | ours.any(1)
    if not used.any():
        raise KernelMismatch("ours and vLLM's both gave only zeros, so they could not be compared")
    error = float(row_errors(ours[used], theirs[used]).median())
    if error > peer_error(layer):
        raise KernelMismatch(f"ours differ from vLLM's by {error:.2g} of the median row's length")
