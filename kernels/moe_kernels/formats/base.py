"""What every weight format offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from moe_kernels import expect

if TYPE_CHECKING:  # only a CPU needs Numba and LLVM
    from moe_kernels.cpu.vectors import Kernel, Row, Vectors


class Weights(NamedTuple):
    """One matrix for each expert, [experts, rows, columns], as a format stores them.

    Attributes:
        values: The weights. Packed ones have fewer columns than they stand for.
        scale: For each block, group, row or matrix.
        zero_point: Taken from each value before its scale multiplies it.
        global_scale: A second scale, for a whole matrix or for each of its halves.
        halves: The upper and the lower rows are two matrices, as gate and up are.
    """

    values: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    halves: bool = False

    def of_expert(self, expert: int) -> "Weights":
        """Views, with a first dimension of one."""
        return self._replace(**{k: v[expert : expert + 1] for k, v in self.tensors().items()})

    def tensors(self) -> dict[str, Any]:
        return {name: part for name, part in self._asdict().items() if isinstance(part, Tensor)}


class Scales(NamedTuple):
    """Element [..., r, c] of a matrix has the scale [..., r // height, c // width] of `grid`.

    Where the lower half's rows start a block of their own, they count from `rows / 2 + up_shift`.
    """

    grid: Tensor
    height: int
    width: int
    up_shift: int = 0


class Format(ABC):
    """A way to store weights. Subclasses are frozen dataclasses, so equal formats compare equal.

    Attributes:
        dtype: The type of `Weights.values`.
        block_shape: The rows and columns under one scale, for block FP8.
        quantizes_activations: Both products take their inputs in e4m3 too.
        parts: The fields of `Weights` that the format has, besides `values`.
    """

    dtype: torch.dtype
    block_shape: tuple[int, int] | None = None
    quantizes_activations: ClassVar[bool] = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def parts(self) -> tuple[str, ...]:
        return ("scale",)

    def columns(self, values: Tensor) -> int:
        """How many weights a row of `values` stands for."""
        return values.shape[-1] * 8 * self.dtype.itemsize // self.bits

    def validate(self, name: str, weights: Weights) -> None:
        """Raise a ValueError for a wrong type, shape or device. It reads no values."""
        values = weights.values
        expect.tensor(name, values, (self.dtype,), ("experts", "rows", "columns"), values.device)
        for part in sorted(weights.tensors().keys() - {"values", *self.parts}):
            raise ValueError(f"{name}_{part} is given; weights in {self.name} need it to be None")

    def check_values(self, name: str, weights: Weights) -> None:
        """Raise a ValueError for scales that are not finite. It waits for the device."""
        for part in ("scale", "global_scale"):
            if (scale := getattr(weights, part)) is not None:
                expect.finite(f"{name}_{part}", scale)

    def scales(self, name: str, weights: Weights) -> Scales | None:
        """`weights.scale` as a grid, if there is one. It only makes views."""
        return None

    @abstractmethod
    def quantize(self, matrices: Tensor) -> Weights:
        """Round floating-point [experts, rows, columns] to the nearest stored values."""

    @abstractmethod
    def dequantize(self, weights: Weights, rounded_to: torch.dtype = torch.float32) -> Tensor:
        """Float32 [experts, rows, columns].

        The kernels round a packed weight, times its group's scale, to the activations' type. Pass
        that as `rounded_to` for the very values that they multiply.
        """

    @abstractmethod
    def sample(self, size: tuple[int, int, int], generator: torch.Generator) -> Weights:
        """Random [experts, rows, columns] that keep inputs of unit size near unit size."""

    @property
    def decoding(self) -> "Format":
        """The format whose native kernel this one shares."""
        return self

    def prepare(self, vectors: "Vectors", row: "Row", groups: Any) -> list[Any]:
        """Emit the native code that works on the scales of up to 16 `groups` at once.

        Each result has a 32-bit word for each group, which `decode` finds at `row.prepared`.
        """
        return []

    @abstractmethod
    def decode(self, vectors: "Vectors", row: "Row") -> Iterator[list[Any]]:
        """Emit the native code that loads `Kernel.turn` weights of a row, one step at a time.

        Each step is a list of operands, whose columns are in the order that `order` gives.
        """

    def step(self, lanes: int, dot: bool) -> int:
        """The columns in a step of `decode`, with vectors of so many float32 lanes."""
        return 2 * lanes if dot else lanes

    def order(self, kernel: "Kernel") -> list[int]:
        return list(range(kernel.step))

    def factors(self, kernel: "Kernel") -> tuple[float, float]:
        """What makes up for a `decode` that gives a fixed multiple of the weights.

        The first multiplies float32 activations, and the second their scales.
        """
        return 1.0, 1.0


def interleaved(count: int) -> list[int]:
    """The order in which x86 interleaves bytes: the first eight of every 16, and then the rest."""
    return [i for half in (0, 1) for i in range(count) if i // 8 % 2 == half]


def uneven_scales(size: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Near one, but neighbours differ severalfold, so that reading the wrong one shows."""
    return (0.5 * torch.randn(size, generator=generator, device=generator.device)).exp()
