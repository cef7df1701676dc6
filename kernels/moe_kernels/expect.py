"""Checks of one argument. Each raises a ValueError that names it, what it is and what it needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def tensor(
    name: str,
    value: Tensor | None,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device,
) -> Tensor:
    """A string in `shape` names a dimension of any size."""
    if value is None or value.dtype not in dtypes:
        got = "is None" if value is None else f"has dtype {value.dtype}"
        raise ValueError(f"{name} {got}; it needs {' or '.join(map(str, dtypes))}")
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for size, found in zip(shape, sizes, strict=False):
        fits = fits and (size == found or isinstance(size, str))
    if not fits:
        needed = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(sizes)}; it needs [{needed}]")
    on_device(name, value, device)
    return value


def on_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}; it needs to be on {device}")


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it needs to be one of {choices}")


def finite(name: str, values: Tensor) -> None:
    """This one reads the values, so it waits for the device."""
    if not values.is_meta and (bad := int((~values.float().isfinite()).sum())):
        raise ValueError(f"{name} has {bad} values that are not finite; it needs none")
