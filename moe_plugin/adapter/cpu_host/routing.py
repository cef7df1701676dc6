"""Stand-ins for the CUDA kernels behind vLLM's ungrouped routers."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from moe_plugin.adapter.cpu_host.stand_ins import provide


def install() -> None:
    provide("_moe_C", topk_softmax, topk_sigmoid, topk_softplus_sqrt)


def topk_softmax(
    weights: Tensor,
    ids: Tensor,
    _rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    padding: Tensor | None,
) -> None:
    _route(weights, ids, logits.float().softmax(-1), renormalize, bias, 1.0, padding)


def topk_sigmoid(
    weights: Tensor,
    ids: Tensor,
    _rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    factor: float,
    padding: Tensor | None,
) -> None:
    _route(weights, ids, logits.float().sigmoid(), renormalize, bias, factor, padding)


def topk_softplus_sqrt(
    weights: Tensor,
    ids: Tensor,
    _rows: Tensor,
    logits: Tensor,
    renormalize: bool,
    factor: float,
    bias: Tensor | None,
    token_ids: Tensor | None,
    hash_table: Tensor | None,
    padding: Tensor | None,
    image_bias: Tensor | None,
    _image_sentinel: int,
) -> None:
    if image_bias is not None:
        raise NotImplementedError("the CPU host cannot route image tokens")
    scores = softplus(logits.float()).sqrt()
    if hash_table is not None:  # a bias that no score can outweigh leaves only the table's choice
        bias = torch.zeros_like(scores).scatter(1, hash_table[token_ids].long(), torch.inf)
    _route(weights, ids, scores, renormalize, bias, factor, padding)


def _route(
    weights: Tensor,
    ids: Tensor,
    scores: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    factor: float,
    padding: Tensor | None,
) -> None:
    chosen = torch.topk(scores if bias is None else scores + bias, ids.shape[1]).indices
    ids.copy_(chosen)
    weights.copy_(scores.gather(1, chosen))
    weights *= factor / weights.sum(1, keepdim=True) if renormalize else factor
    if padding is not None:
        ids[padding], weights[padding] = -1, 0.0
