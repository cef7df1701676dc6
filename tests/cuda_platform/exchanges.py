"""Collectives in a world where the other rank sends no tokens and adds zeros. Each is recorded."""

from types import SimpleNamespace

import torch

from moe_kernels import fp8

SENT = []  # the name of each collective, with the type and shape of each tensor that it was given
DONE = SimpleNamespace(event=None)


def record(name, *tensors):
    SENT.append((name, [(t.dtype, tuple(t.shape)) for t in tensors if t is not None]))


class Communicator:
    def __init__(self, cpu_group, *_, **__):
        size = torch.distributed.get_world_size(cpu_group)
        self.all2all_manager = SimpleNamespace(
            world_size=size,
            dp_world_size=size,
            rank=0,
            get_handle=lambda arguments: DeepEp(),
            max_sms_used=lambda: None,
        )

    def all_reduce(self, tensor):
        record("all_reduce", tensor)
        return tensor.clone()

    def dispatch(self, x, weights, ids, is_sequence_parallel=False, extra_tensors=None):
        record("dispatch", x, weights, ids, *(extra_tensors or ()))
        return (x, weights, ids) if extra_tensors is None else (x, weights, ids, extra_tensors)

    def dispatch_router_logits(self, x, logits, is_sequence_parallel=False, extra_tensors=None):
        record("dispatch_router_logits", x, logits, *(extra_tensors or ()))
        return (x, logits) if extra_tensors is None else (x, logits, extra_tensors)

    def allocate_combine_input(self, *_, **__):
        return None

    def combine(self, tensor, *_, **__):
        record("combine", tensor)
        return tensor

    def combine_into_output(self, tensor, output, *_, **__):
        output.copy_(self.combine(tensor))

    def destroy(self):
        pass


class DeepEp:
    """DeepEP's buffer in both its modes, with the layouts that its documentation gives."""

    ranks = 2
    get_dispatch_config = get_combine_config = staticmethod(lambda ranks: None)

    def capture(self):
        return DONE

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        self.local = num_experts // self.ranks
        return None, None, None, None, DONE

    def dispatch(self, x, topk_idx, topk_weights, **_):
        parts = x if isinstance(x, tuple) else (x,)
        record("dispatch", *parts, topk_idx, topk_weights)
        ids = topk_idx.masked_fill(topk_idx >= self.local, -1)
        here = (ids >= 0).any(1)
        counts = ids[ids >= 0].bincount(minlength=self.local).tolist()
        got = tuple(part.float()[here].to(part.dtype) for part in parts)
        return got if len(got) > 1 else got[0], ids[here], topk_weights[here], counts, here, DONE

    def combine(self, x, handle, **_):
        record("combine", x)
        return x.new_zeros(len(handle), x.shape[1]).index_put((handle,), x), None, DONE

    def low_latency_dispatch(self, x, ids, most, num_experts, use_fp8, use_ue8m0=False, **_):
        record(f"low_latency_dispatch(fp8={use_fp8}, ue8m0={use_ue8m0})", x, ids)
        local = num_experts // self.ranks
        places = [torch.where(ids == expert) for expert in range(local)]
        got = x.new_full((local, most * self.ranks, x.shape[1]), torch.nan)  # rubbish past a count
        for expert, (tokens, _slots) in enumerate(places):
            got[expert, : len(tokens)] = x[tokens]
        if use_fp8:
            values, scale = fp8.quantize(got.nan_to_num(1e30), (1, 128), ue8m0=use_ue8m0)
            got = values, (fp8.pack_ue8m0(scale) if use_ue8m0 else scale).mT.contiguous().mT
        counts = torch.tensor([len(tokens) for tokens, _slots in places], dtype=torch.int32)
        return got, counts, places, None, lambda: None

    def low_latency_combine(self, x, ids, weights, handle, out, **_):
        record("low_latency_combine", x, ids, weights)
        total = torch.zeros(out.shape)
        for expert, (tokens, slots) in enumerate(handle):
            total[tokens] += x[expert, : len(tokens)] * weights[tokens, slots, None]
        out.copy_(total)
        return out, None, lambda: None
