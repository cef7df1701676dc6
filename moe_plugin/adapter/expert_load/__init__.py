"""Counting the tokens that each expert gets, in vLLM's workers (`MOE_PLUGIN_LOAD=1`)."""

import functools
from typing import Any

from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from moe_plugin import settings
from moe_plugin.adapter import seams


def install() -> None:
    WorkerBase.moe_plugin_load = _report
    if not settings.count_load():
        return
    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_device_and_count(wrapper: Any) -> None:
        init_device(wrapper)
        worker = wrapper.worker
        with seams.checked("counting"):
            from moe_plugin.adapter.expert_load.worker import Counting
        worker.moe_plugin_counting = Counting(worker)

    WorkerWrapperBase.init_device = init_device_and_count


def _report(worker: Any) -> list[dict[str, Any]] | None:
    """Called on each worker, by name, through vLLM's `collective_rpc`. None unless it counts."""
    counting = getattr(worker, "moe_plugin_counting", None)
    return counting and counting.report()
