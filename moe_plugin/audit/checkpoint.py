"""A checkpoint's files, read one tensor at a time and within a budget."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

IN_A_LAYER = re.compile(r"(.*?\.)(\d+)\.(.+)")
# The experts that are read may add up to this share of each layer, after a start that lets the
# first layer be read, and a small checkpoint whole.
SHARE_OF_LAYER = 0.03
FIRST_SHARE, FIRST_BYTES = 0.005, 8 << 20


class Checkpoint:
    """The files are mapped, so that only what is used of a tensor is read from the disk.

    Attributes:
        layers: For each layer's number and each prefix before it, the tensors' names by their rest.
        allowance: The bytes of experts that may still be read.
        times_read: For each expert, the layers in which it was.
        slices: What `slices.keeping_slices` cut from the experts' tensors, by their names.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files: dict[str, Any] = {}
        self.layers: dict[int, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        size = 0
        for path in paths:
            size += path.stat().st_size
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
            else:
                file = torch.load(path, "cpu", weights_only=True, mmap=True)
            self._files |= dict.fromkeys(file.keys(), file)
        for name in self._files:
            if match := IN_A_LAYER.fullmatch(name):
                self.layers[int(match[2])][match[1]][match[3]] = name
        self.allowance = max(FIRST_SHARE * size, FIRST_BYTES)
        self.times_read: Counter[int | None] = Counter()
        self.slices: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def shape(self, name: str) -> list[int]:
        file = self._files[name]
        return (
            list(file[name].shape) if isinstance(file, dict) else file.get_slice(name).get_shape()
        )

    def __getitem__(self, name: str) -> Tensor:
        file = self._files[name]
        return file[name] if isinstance(file, dict) else file.get_tensor(name)
