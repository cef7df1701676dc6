"""With no GPU, or with MOE_PLUGIN_CPU=1, everything runs on the CPU host and in the interpreter."""

import gc
import os
import tempfile

from moe_plugin import settings

_TUNING = tempfile.TemporaryDirectory()  # no race that a test runs is remembered in the real folder
os.environ["MOE_PLUGIN_TUNING_DIR"] = _TUNING.name
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.set_defaults(settings.LOOPBACK | settings.NO_TELEMETRY)
# That tier gives vLLM another platform, which a process can choose only once.
ON_CUDA_PLATFORM = os.environ.get("MOE_TESTS_CUDA_PLATFORM") == "1"
if ON_CUDA_PLATFORM:
    os.environ.update(MOE_PLUGIN_CPU="0", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
else:
    collect_ignore = ["cuda_platform"]
if settings.cpu_host():
    settings.enter_cpu_host()

import torch  # noqa: E402

if not (ON_CUDA_PLATFORM or torch.cuda.is_available()):
    os.environ["MOE_PLUGIN_CPU"] = "1"
    settings.enter_cpu_host()


def pytest_collection_finish():
    if not ON_CUDA_PLATFORM:  # that tier finds vLLM's caches through the collector
        gc.freeze()  # see `support.frozen_heap`
