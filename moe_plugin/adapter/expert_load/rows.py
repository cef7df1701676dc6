"""Which rows of a layer's routing this rank counts, so that all ranks count each token once."""

from dataclasses import dataclass

from vllm.forward_context import ForwardContext


@dataclass(frozen=True)
class Share:
    """This rank's place in a layer.

    Data-parallel ranks each have a batch of their own. The tensor-parallel ranks under one of them
    either all route that whole batch, or (sequence parallelism) route one of `pieces` equal pieces.
    """

    data_rank: int
    tensor_rank: int
    pieces: int

    def rows(self, routed: int, context: ForwardContext) -> tuple[slice, int] | None:
        """Which of the `routed` rows to count, and where the first of them lies in the batch.

        None if there are none, or if the rows are in no known order. The reader notices the latter,
        because the counts then fall short of the tokens.
        """
        if self.tensor_rank >= self.pieces:
            return None  # The first tensor-parallel rank counts the same rows.
        if context.dp_metadata is not None and context.dp_metadata.local_sizes is not None:
            sizes = context.dp_metadata.local_sizes
            place = self.data_rank * self.pieces + self.tensor_rank
        elif context.batch_descriptor is not None:
            sizes = [-(-context.batch_descriptor.num_tokens // self.pieces)] * self.pieces
            place = self.tensor_rank
        else:  # vLLM gives no size while it captures a whole pass in one CUDA graph.
            sizes, place = [routed] * self.pieces, self.tensor_rank

        own = sizes[place]
        if routed == own:
            start = 0
        elif routed == sum(sizes):  # Some back ends gather every rank's rows before they route.
            start = sum(sizes[:place])
        else:
            return None
        return slice(start, start + own), self.tensor_rank * own
