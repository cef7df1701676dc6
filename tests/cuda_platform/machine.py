"""vLLM's real CUDA platform class on CPU tensors, as rank 0 of two, with any compute capability.

Import this before anything of vLLM's. What it replaces is the driver, the other rank and DeepEP.
"""

import ctypes
import functools
import gc
import importlib.machinery
import subprocess
import sys
import tempfile
from types import ModuleType, SimpleNamespace

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.cuda_platform import exchanges

CAPABILITIES = {"A100": (8, 0), "H200": (9, 0), "B200": (10, 0)}
# vLLM's extension needs these to load, and then registers the schemas of its real ops.
DRIVER_SYMBOLS = """CtxGetCurrent CtxSetCurrent DeviceGetAttribute DevicePrimaryCtxRetain
DriverGetVersion GetErrorString GetProcAddress_v2 MemAddressFree MemAddressReserve MemCreate
MemGetAllocationGranularity MemMap MemRelease MemSetAccess MemUnmap PointerGetAttribute
TensorMapEncodeTiled"""
NO_DEVICE = 100
REMEMBER = ("vllm.logger", "vllm.model_executor.models")  # their caches know nothing of the GPU

GPU = SimpleNamespace(
    name="NVIDIA H200",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    is_integrated=False,
)


def use_gpu(name):
    """vLLM caches what it learns of the GPU, so that has to be forgotten."""
    if not GPU.name.endswith(name):
        GPU.name, (GPU.major, GPU.minor) = f"NVIDIA {name}", CAPABILITIES[name]
        forget()


def forget():
    from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

    for cached in gc.get_objects():
        module = cached.__module__ if type(cached) is functools._lru_cache_wrapper else ""
        if module.startswith("vllm.") and not module.startswith(REMEMBER):
            cached.cache_clear()
    DeepGemmQuantScaleFMT._oracle_cache = None


def join_ranks(vllm_config):
    """Make the process groups of this deployment, and an empty workspace."""
    from vllm.distributed import parallel_state
    from vllm.v1.worker import workspace

    parallel = vllm_config.parallel_config
    tensor, size = parallel.tensor_parallel_size, parallel.world_size_across_dp
    if torch.distributed.is_initialized():
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    parallel_state.init_distributed_environment(tensor, 0, local_rank=0, backend="fake")
    parallel_state.ensure_model_parallel_initialized(tensor, 1)
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(torch.device("cpu"), 1, 2)


def _load_driver():
    source = "".join(f"int cu{name}() {{ return {NO_DEVICE}; }}" for name in DRIVER_SYMBOLS.split())
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        command = ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _offer_deep_ep():
    module = sys.modules["deep_ep"] = ModuleType("deep_ep")
    module.__spec__ = importlib.machinery.ModuleSpec("deep_ep", None)
    module.Buffer, module.Config, module.EventOverlap = exchanges.DeepEp, object, object


def _become_cuda():
    torch.cuda.get_device_capability = lambda *_, **__: (GPU.major, GPU.minor)
    torch.cuda.get_device_properties = lambda *_, **__: GPU
    torch.cuda.get_device_name = lambda *_, **__: GPU.name
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.current_device_index = lambda: 0

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        device_type, dispatch_key, simple_compile_backend = "cpu", "CPU", "eager"
        device_count = classmethod(lambda cls: 2)
        is_pin_memory_available = classmethod(lambda cls: False)
        num_compute_units = classmethod(lambda cls, device_id=0: GPU.multi_processor_count)
        get_device_communicator_cls = classmethod(lambda cls: f"{exchanges.__name__}.Communicator")

    vllm.platforms._current_platform = Platform()
    Platform.import_kernels()


def _be_alone():
    import vllm.v1.worker.cpu.shm  # noqa: F401  (turns CUDA streams and events into no-ops)
    from vllm.distributed import parallel_state
    from vllm.utils import torch_utils

    torch_utils._current_stream_tls.value = torch.cuda.Stream()
    new_group, coordinate = torch.distributed.new_group, parallel_state.GroupCoordinator.__init__
    torch.distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
    parallel_state._node_count = lambda group: 1
    parallel_state.GroupCoordinator.__init__ = lambda *arguments, **options: coordinate(
        *arguments, **options | {"use_message_queue_broadcaster": False}
    )


_load_driver()
_offer_deep_ep()
_become_cuda()
_be_alone()
