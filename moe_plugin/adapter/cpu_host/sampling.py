"""PyTorch forms of the sampler's Triton kernels that walk the whole vocabulary.

The interpreter gets them right, but takes longer over them than over the model.
"""

import collections
from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker.gpu.sample import logprob, sampler


def install() -> None:
    sampler.gumbel_sample = _sample
    logprob.compute_token_logprobs = _token_logprobs
    logprob._ranks_kernel = collections.defaultdict(lambda: _ranks)  # whatever the grid
    topk_topp_triton.is_supported = lambda vocab_size: False
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch


def _sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    **_: Any,
) -> Tensor:
    """A token's draw depends only on its request's seed and its position."""
    sampled = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request >= 0 and (temperature := float(temperatures[request])) > 0:
            scores = logits[row].double() / (temperature if apply_temperature else 1.0)
            generator = torch.Generator().manual_seed(
                hash((int(seeds[request]), int(positions[row])))
            )
            waits = torch.empty_like(scores).exponential_(generator=generator)
            sampled[row] = (scores - waits.log()).argmax()
    return sampled


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


def _ranks(
    ranks: Tensor, logits: Tensor, _stride: int, token_ids: Tensor, _vocab: int, **_: Any
) -> None:
    """How many tokens are at least as likely as each row's own."""
    own = logits.gather(1, token_ids.long().view(-1, 1)[: len(logits)])
    torch.sum(logits >= own, 1, out=ranks)
