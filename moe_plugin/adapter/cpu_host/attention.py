"""Stand-ins for vLLM's paged attention kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from moe_plugin.adapter.cpu_host import paged
from moe_plugin.adapter.cpu_host.stand_ins import provide


def install() -> None:
    paged.compiled()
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
    kv_heads, page_size = key_cache.shape[1:3]
    starts = query_starts.tolist()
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
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (age >= 0) & (age < (window if window > 0 else length))
        # The heads that share a key head attend together, as extra rows of one query.
        rows = query[start:end].transpose(0, 1).reshape(kv_heads, -1, query.shape[-1])
        visible = visible.repeat(query.shape[1] // kv_heads, 1)
        attended = scaled_dot_product_attention(
            rows[None], keys[None], values[None], visible, scale=scale
        )[0]
        if sinks is not None:  # one more score in each softmax, with no value behind it
            scores = (rows.float() @ keys.float().mT * scale).masked_fill(~visible, -torch.inf)
            sink = sinks.repeat_interleave(end - start).view(kv_heads, -1)
            attended = attended * (scores.logsumexp(-1) - sink).sigmoid()[..., None]
        output[start:end] = attended.reshape(query.shape[1], end - start, -1).transpose(0, 1)


def mla_decode_kvcache(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, page_table: Tensor, lengths: Tensor
) -> None:
    """One new token per request, against latents [pages, page size, value dim + rotary dim]."""
    for request, length in enumerate(lengths.tolist()):
        pages = page_table[request, : -(-length // cache.shape[1])]
        latents = cache[pages].flatten(0, 1)[:length].float()
        attention = torch.softmax(query[request].float() @ latents.T * scale, -1)
        output[request] = attention @ latents[:, : output.shape[-1]]
