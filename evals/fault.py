"""A planted bug, to show that a check can fail: the routed experts' output times 2.5.

    --on-args='--worker-extension-cls evals.fault.ScaleRoutedOutput'

This is what DeepSeek-V3 suffers when its factor is applied twice. It is planted once the model
has loaded, and so after the plugin's audit, which would otherwise stop it.
"""

from typing import Any

FACTOR = 2.5


class ScaleRoutedOutput:
    @staticmethod
    def init_worker_extension(worker: Any) -> None:
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        load_model = worker.load_model

        def load_and_break(*args: Any, **kwargs: Any) -> None:
            load_model(*args, **kwargs)
            for module in worker.get_model().modules():
                if isinstance(module, MoERunner):
                    _scale(module)

        worker.load_model = load_and_break


def _scale(runner: Any) -> None:
    """Inside vLLM's opaque op, so that the bug neither misses nor enters the compile cache."""
    forward = runner._forward_impl

    def scaled(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        return (output[0], output[1] * FACTOR) if isinstance(output, tuple) else output * FACTOR

    runner._forward_impl = scaled
