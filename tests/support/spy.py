"""A worker extension that counts what our library runs, so that tests can tell that it did."""

import collections

from triton.runtime import interpreter

from moe_kernels import ops
from tests.support.calls import NAMES

COUNTS = collections.Counter()


def _count_triton_launches():
    launch = interpreter.GridExecutor.__call__

    def counted(self, *args, **kwargs):
        if self.fn.__module__.startswith("moe_kernels"):
            COUNTS["triton"] += 1
        return launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = counted


def _count_calls(name):
    import moe_kernels

    def counted(*args, **kwargs):
        COUNTS[name] += 1
        return getattr(ops, name)(*args, **kwargs)

    setattr(moe_kernels, name, counted)


_count_triton_launches()
for _name in NAMES:
    _count_calls(_name)


class Spy:
    def take_counts(self):
        counts = dict(COUNTS)
        COUNTS.clear()
        return counts

    def is_compiled(self):
        return any(vars(module).get("compiled") is True for module in self.get_model().modules())
