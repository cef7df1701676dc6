"""A planted bug, to show that a check can fail: the routed experts' output times 2.5.

    --on-args='--worker-extension-cls moe_evals.fault.ScaleRoutedOutput'

This is what DeepSeek-V3 suffers when its factor is applied twice. It is planted once the model
has loaded, and so after the plugin's audit, which would otherwise stop it.
"""

from typing import Any

from moe_plugin.adapter.planted_fault import scale_routed_output

FACTOR = 2.5


class ScaleRoutedOutput:
    @staticmethod
    def init_worker_extension(worker: Any) -> None:
        scale_routed_output(worker, FACTOR)
