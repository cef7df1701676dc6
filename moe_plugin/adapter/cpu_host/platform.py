"""The platform class, and the defaults that the host needs."""

import os
from ctypes import CDLL
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

from moe_plugin.adapter import releases

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KV_CACHE_BYTES = 2 << 30
OMP_PAUSE_SOFT = 1
BLOCK_FP8_LINEAR = {"0.35": "CPUFp8BlockScaledMMKernel", "0.36": "CPUFp8BlockLinearKernel"}
# This package's modules with an `install()`. Most import vLLM, which needs its platform first.
STAND_INS = (
    "attention",
    "bookkeeping",
    "experts",
    "linear",
    "load_balancing",
    "pointwise",
    "quantization",
    "routing",
    "sampling",
    "triton_experts",
)

# With AMX vLLM would pick attention and linear kernels that have no stand-in here.
torch.cpu._is_amx_tile_supported = lambda: False
# A child would wait for ever for OpenMP threads that only its parent has, so they end first.
os.register_at_fork(before=partial(CDLL(torch._C.__file__).omp_pause_resource_all, OMP_PAUSE_SOFT))


class CpuHostPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would need a C++ compiler

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has none for a CPU. Workers get stand-ins, below."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        if not isinstance(compilation.mode, int):  # the user has not chosen one
            compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False  # interpreted kernels never compile
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = KV_CACHE_BYTES

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # CpuPlatform starts a fresh worker process to bind its threads, which we do not do.
        executor = vllm_config.parallel_config.distributed_executor_backend
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
        if vllm_config.parallel_config.data_parallel_size > 1:
            os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")  # ranks may share a memory node
        vllm_config.compilation_config.custom_ops = ["none"]  # each op's PyTorch form

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "moe_plugin.adapter.cpu_host.communicator.HostCommunicator"

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Runs in each worker, before it builds the model."""
        from vllm.model_executor.kernels import linear
        from vllm.model_executor.layers.fused_moe.router import router_factory
        from vllm.model_executor.layers.fused_moe.runner import moe_runner

        from moe_kernels import interpreter

        interpreter.mend()
        for name in STAND_INS:
            import_module(f"moe_plugin.adapter.cpu_host.{name}").install()
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]
        getattr(linear, BLOCK_FP8_LINEAR[releases.series()]).is_supported = classmethod(_supported)
        # The GPU's routers, and a layer that is opaque to torch.compile as it is on a GPU.
        router_factory.current_platform = moe_runner.current_platform = _NotCpu()


class _NotCpu(CpuHostPlatform):
    def is_cpu(self) -> bool:
        return False


def _supported(*_: Any, **__: Any) -> tuple[bool, None]:
    return True, None
