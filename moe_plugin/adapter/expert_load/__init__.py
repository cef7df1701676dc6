"""Counting the tokens that each expert gets, in vLLM's workers (`MOE_PLUGIN_LOAD=1`)."""

from typing import Any

from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from moe_plugin import settings
from moe_plugin.adapter import seams
from moe_plugin.patching import wrap


def install() -> None:
    WorkerBase.moe_plugin_load = _report
    if settings.count_load():
        wrap(WorkerWrapperBase, "init_device", _init_device)


def _init_device(init_device: Any, wrapper: Any) -> None:
    init_device(wrapper)
    with seams.checked("counting"):
        from moe_plugin.adapter.expert_load.worker import Counting
    wrapper.worker.moe_plugin_counting = Counting(wrapper.worker)


def _report(worker: Any) -> list[dict[str, Any]] | None:
    """Called on each worker, by name, through vLLM's `collective_rpc`. None unless it counts."""
    counting = getattr(worker, "moe_plugin_counting", None)
    return counting and counting.report()
