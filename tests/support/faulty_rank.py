"""A worker extension that doubles the factor on the last rank only: at once, or when told."""

import os

from vllm.distributed import get_ep_group

import moe_kernels
from tests.support.spy import Spy

_real = moe_kernels.fused_moe


def _doubled(*args, **kwargs):
    return _real(*args, **kwargs) * (2.5 if get_ep_group().is_last_rank else 1.0)


class Faulty(Spy):
    def double_the_factor(self):
        moe_kernels.fused_moe = _doubled


if os.environ.get("FAULTY_FROM_THE_START"):
    Faulty().double_the_factor()
