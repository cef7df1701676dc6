"""The one case in which we change vLLM's choice of back end.

Marlin reorders int4 weights into a layout that our kernels cannot read, so the two cannot stand
side by side. Where `moe-plugin tune` has timed ours faster than it at every size, the layer takes
vLLM's Triton back end instead, which leaves the weights in rows.
"""

from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

from moe_kernels import Layer, Routing
from moe_plugin import settings
from moe_plugin.adapter.layers import device
from moe_plugin.adapter.layers.readers import int4
from moe_plugin.race import store

# These read the checkpoint. Others hand over weights that are converted already, for Marlin.
LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "dummy")


def needs_rows(method: Any, moe: Any) -> bool:
    """Whether the layer for which vLLM has made `method` should take the Triton back end."""
    if type(method).__name__ != int4.COMPRESSED_TENSORS or not (format := int4.format_of(method)):
        return False
    unlike_tuning = (
        *(settings.mode() == "audit", settings.cpu_host(), device.unsupported()),
        *(moe.moe_backend != "auto", moe.is_lora_enabled, moe.has_bias, envs.VLLM_BATCH_INVARIANT),
        moe.moe_parallel_config.use_all2all_kernels,
        get_current_vllm_config().load_config.load_format not in LOAD_FORMATS,
    )
    if any(unlike_tuning):
        return False
    if settings.mode() == "force":
        return True
    sizes = moe.num_experts, moe.hidden_dim, moe.intermediate_size_per_partition
    routing = Routing(moe.experts_per_token)
    layer = Layer(*sizes, routing, num_local=moe.num_local_experts, format=format)
    tuned = store.lookup_tuning(layer, device.current_device())
    return tuned is not None and tuned.beats_default
