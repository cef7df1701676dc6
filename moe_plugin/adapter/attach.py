"""Everything that the plugin changes in vLLM, in one place."""

import functools
from typing import Any

from transformers import PreTrainedConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.worker.worker_base import WorkerBase

from moe_plugin.adapter import expert_load
from moe_plugin.adapter.blocks import loaders, trigger
from moe_plugin.adapter.layers import routers, splits
from moe_plugin.adapter.layers.routed_experts import PluginRoutedExperts
from moe_plugin.adapter.layers.runner import PluginMoERunner
from moe_plugin.clean_config import with_float_factors
from moe_plugin.patching import wrap


@functools.cache
def attach() -> None:
    for stock, ours in routers.REPLACEMENTS.items():
        stock.register_oot(ours)
    RoutedExperts.register_oot(PluginRoutedExperts)
    MoERunner.register_oot(PluginMoERunner)
    trigger.install()
    loaders.install()
    expert_load.install()
    # vLLM has no seam for the rest. It allows one worker extension, and the user may need that.
    WorkerBase.moe_plugin_status = trigger.worker_status
    wrap(FusedMoEConfig, "__post_init__", splits.check_then_init)
    wrap(EngineArgs, "create_model_config", _with_float_overrides)
    read_json = PreTrainedConfig._dict_from_json_file
    PreTrainedConfig._dict_from_json_file = staticmethod(
        lambda path: with_float_factors(read_json(path))
    )


def _with_float_overrides(create_model_config: Any, arguments: Any) -> Any:
    arguments.hf_overrides = with_float_factors(arguments.hf_overrides)
    return create_model_config(arguments)
