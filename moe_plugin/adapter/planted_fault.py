"""Breaking a loaded model on purpose, to show that the accuracy gates can fail."""

from typing import Any

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_plugin.patching import wrap


def scale_routed_output(worker: Any, factor: float) -> None:
    """Once `worker` has loaded its model, multiply the routed experts' output in every layer.

    That is inside vLLM's opaque op, so the bug neither misses nor enters the compile cache.
    """

    def scaled(forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return (output[0], output[1] * factor) if isinstance(output, tuple) else output * factor

    def load_and_break(load_model: Any, *args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        for module in worker.get_model().modules():
            if isinstance(module, MoERunner):
                wrap(module, "_forward_impl", scaled)

    wrap(worker, "load_model", load_and_break)
