"""The counts, kept on the device.

Counting has two parts. During a forward pass, each layer copies the ids of the experts it chose
into a fixed buffer. That copy is all that a CUDA graph holds. After the pass, one sum adds the
buffer's rows to the counts, for all layers at once. The sum is made only for a batch of real
requests, and only over its real rows, so padding and dummy batches are never counted. Neither part
waits for the device.
"""

import torch
from torch import Tensor

NO_EXPERT = -1


class Counter:
    def __init__(
        self, layers: int, experts: int, top_k: int, max_tokens: int, device: torch.device
    ) -> None:
        """`experts` and `top_k` are the largest of any layer."""
        self.tokens = 0
        self._experts, self._max_tokens = experts, max_tokens
        self._ids = torch.empty((layers, max_tokens, top_k), dtype=torch.int32, device=device)
        # Each layer's part of the buffer for the last batch. Slicing costs more than the copy does.
        self._window = 0, 0, 0
        self._targets: tuple[Tensor, ...] = ()
        # Each layer has a spare bin at either end, for the ids that name no expert.
        self._bins = torch.zeros((layers, experts + 2), dtype=torch.int64, device=device)
        first_bins = torch.arange(layers, dtype=torch.int32, device=device) * (experts + 2) + 1
        self._first_bins = first_bins[:, None, None]
        self._one = self._bins.new_ones(1)

    def begin(self, tokens: int) -> None:
        """Erase earlier passes, so that a row which no layer writes counts for no expert."""
        self._ids[:, :tokens].fill_(NO_EXPERT)

    def record(self, layer: int, first_row: int, ids: Tensor) -> None:
        """`ids` is [rows, top_k]. Rows past the end of the buffer can only be padding."""
        rows, top_k = ids.shape
        if (first_row, rows, top_k) != self._window:
            self._window = first_row, rows, top_k
            self._targets = self._ids[:, first_row : first_row + rows, :top_k].unbind()
        room = self._max_tokens - first_row
        self._targets[layer].copy_(ids if rows <= room else ids[: max(room, 0)])

    def add(self, tokens: int) -> None:
        """Count the first `tokens` rows of the pass."""
        bins = self._ids[:, :tokens].clamp(NO_EXPERT, self._experts).add_(self._first_bins)
        self._bins.view(-1).index_add_(0, bins.flatten(), self._one.expand(bins.numel()))
        self.tokens += tokens

    def read(self) -> list[list[int]]:
        """[layers, experts]. This alone waits for the device."""
        return self._bins[:, 1:-1].tolist()
