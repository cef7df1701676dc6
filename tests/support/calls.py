"""Seeing, in this process, which of the library's functions the plugin calls."""

import moe_kernels

NAMES = ("grouped_topk", "fused_experts", "fused_moe", "fused_moe_with_ids", "batched_experts")


def library_calls(monkeypatch):
    """A list that receives the name of each one that runs."""
    names = []

    def record(name, real):
        def recorded(*args, **kwargs):
            names.append(name)
            return real(*args, **kwargs)

        monkeypatch.setattr(moe_kernels, name, recorded)

    for name in NAMES:
        record(name, getattr(moe_kernels, name))
    return names
