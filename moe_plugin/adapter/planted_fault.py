"""Breaking a loaded model on purpose, to show that the accuracy gates can fail."""

from typing import Any

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def scale_routed_output(worker: Any, factor: float) -> None:
    """Once `worker` has loaded its model, multiply the routed experts' output in every layer."""
    load_model = worker.load_model

    def load_and_break(*args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        for module in worker.get_model().modules():
            if isinstance(module, MoERunner):
                _scale(module, factor)

    worker.load_model = load_and_break


def _scale(runner: MoERunner, factor: float) -> None:
    """Inside vLLM's opaque op, so that the bug neither misses nor enters the compile cache."""
    forward = runner._forward_impl

    def scaled(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return (output[0], output[1] * factor) if isinstance(output, tuple) else output * factor

    runner._forward_impl = scaled
