"""Stand-ins for vLLM's paged attention kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from moe_plugin.adapter.cpu_host import paged, prefill
from moe_plugin.adapter.cpu_host.stand_ins import provide


def install() -> None:
    paged.compiled()
    if model := getattr(get_current_vllm_config_or_none(), "model_config", None):
        prefill.compiled(model.dtype)
    provide(
        "_C",
        get_scheduler_metadata,
        cpu_attn_reshape_and_cache,
        cpu_attention_with_kv_cache,
        mla_decode_kvcache,
    )


def get_scheduler_metadata(*_: Any) -> None:
    """The compiled kernel's plan for its threads. Ours needs none."""


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, *_: Any
) -> None:
    """Write [tokens, heads, dim] into [pages, heads, page size, dim]. Slot −1 is padding."""
    if key_cache.dtype != key.dtype:
        raise NotImplementedError("the CPU host has no quantized KV cache; drop --kv-cache-dtype")
    if paged.takes(key_cache, value_cache, key, value):
        return paged.write(key, value, key_cache, value_cache, slots)
    tokens = torch.where(slots >= 0)[0]
    page_size = key_cache.shape[2]
    pages, offsets = slots[tokens] // page_size, slots[tokens] % page_size
    key_cache[pages, :, offsets] = key[tokens]
    value_cache[pages, :, offsets] = value[tokens]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    window: int,
    page_table: Tensor,
    softcap: float,
    _plan: None,
    sinks: Tensor | None,
    dynamic_causal: Tensor | None,
    *_: Any,
) -> None:
    if not causal or softcap or alibi_slopes is not None or dynamic_causal is not None:
        raise NotImplementedError("the CPU host has only causal attention, without ALiBi or caps")
    page_size, starts = key_cache.shape[2], query_starts.tolist()
    decoding = starts == list(range(query.shape[0] + 1)) and len(starts) > 1
    if (
        decoding
        and window <= 0
        and sinks is None
        and paged.takes(key_cache, value_cache, query, output)
    ):
        return paged.attend(query, key_cache, value_cache, output, lengths, page_table, scale)
    spans = pairwise(starts)
    for (start, end), length, pages in zip(spans, lengths.tolist(), page_table, strict=False):
        if start == end:
            continue
        pages = pages[: -(-length // page_size)]
        keys, values = (
            cache.transpose(0, 1)[:, pages].flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        output[start:end] = prefill.attend(query[start:end], keys, values, scale, window, sinks)


def mla_decode_kvcache(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, page_table: Tensor, lengths: Tensor
) -> None:
    """One new token per request, against latents [pages, page size, value dim + rotary dim]."""
    for request, length in enumerate(lengths.tolist()):
        pages = page_table[request, : -(-length // cache.shape[1])]
        latents = cache[pages].flatten(0, 1)[:length].float()
        attention = torch.softmax(query[request].float() @ latents.T * scale, -1)
        output[request] = attention @ latents[:, : output.shape[-1]]
