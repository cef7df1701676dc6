"""A worker extension that doubles the factor on the last rank only."""

from vllm.distributed import get_ep_group

import moe_kernels
from tests.support.spy import Spy  # noqa: F401

_real = moe_kernels.fused_moe


def _doubled(*args, **kwargs):
    return _real(*args, **kwargs) * (2.5 if get_ep_group().is_last_rank else 1.0)


moe_kernels.fused_moe = _doubled
