"""Loading and running one DeepSeek block on the CUDA platform, and noting what vLLM did."""

import functools
import hashlib
import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import DPMetadata, create_forward_context, override_forward_context
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.v1.worker.worker_base import WorkerBase

from moe_plugin.adapter import offline
from moe_plugin.adapter.blocks import sources
from tests.cuda_platform import exchanges, kernels, machine
from tests.support.checkpoints import make_checkpoint
from tests.support.quantized import quantize_checkpoint

MOST_TOKENS = 16
DATA = {"data_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "data": DATA | {"all2all_backend": "allgather_reducescatter"},
    "deepep_ht": DATA | {"all2all_backend": "deepep_high_throughput"},
    "deepep_ll": DATA | {"all2all_backend": "deepep_low_latency"},
}
SIZES = {"num_hidden_layers": 1, "n_routed_experts": 8, "num_experts_per_tok": 3}


@dataclass(frozen=True)
class Case:
    """`scheme` is "bf16" or one of `quantized.SCHEMES`. `options` are more engine arguments."""

    gpu: str
    scheme: str
    layout: str
    options: tuple = ()

    @property
    def hidden(self):
        return 2048 if self.layout == "deepep_ll" else 512  # the narrowest that DeepEP's mode takes

    def __str__(self):
        return f"{self.gpu}-{self.scheme}-{self.layout}"


@dataclass
class Seen:
    """What must not depend on the plugin. `stopped` is the step that failed, and how."""

    chosen: tuple = ()
    weights: dict = field(default_factory=dict)
    sent: list = field(default_factory=list)
    stopped: tuple | None = None
    output: torch.Tensor | None = field(default=None, compare=False)


class Deployment:
    def __init__(self, case):
        machine.use_gpu(case.gpu)
        self.case, self.config = case, _configure(case)
        with set_current_vllm_config(self.config):
            machine.join_ranks(self.config)
            self.model = offline.construct(self.config)
        ((self.runner, (self.block, *_)),) = offline.runners(self.model)
        self.layer = self.runner.routed_experts

    def load(self):
        """As vLLM's loader would, which lets the audit know the file."""
        file = checkpoint(self.case.scheme, self.case.hidden) / "model.safetensors"
        tensors = (item for item in load_file(file).items() if ".mlp." in item[0])
        with sources.loading(sources.Load(self.config, self.config.model_config, files=[file])):
            with set_current_vllm_config(self.config):
                self.model.load_weights(tensors)
            return self.finish()

    def finish(self):
        with set_current_vllm_config(self.config):
            process_weights_after_loading(self.block, self.config.model_config, torch.device("cpu"))
        return self

    def report(self):
        """This layer's entry in the status."""
        worker = SimpleNamespace(parallel_config=self.config.parallel_config, rank=0)
        return WorkerBase.moe_plugin_status(worker)["layers"][-1]

    def run(self, tokens=5):
        x = torch.randn(tokens, self.case.hidden, generator=torch.Generator().manual_seed(7))
        context = create_forward_context(None, self.config)
        if self.config.parallel_config.data_parallel_size > 1:
            context.dp_metadata = DPMetadata(torch.tensor([tokens, 0]))
        kernels.RAN.clear()
        with torch.inference_mode(), override_forward_context(context):
            return self.block(x.bfloat16()).float()


def observe(case):
    """Go as far as this case can with no GPU. What was seen, and the deployment if it was built."""
    seen, deployment = Seen(), None
    with _until_it_stops(seen) as steps:
        steps.append("build")
        deployment = Deployment(case)
        method = deployment.layer.quant_method
        seen.chosen = (type(method).__name__, getattr(method, "experts_cls", type).__name__)
        exchanges.SENT.clear()
        steps.append("load")
        deployment.load()
        kernel = method.moe_kernel
        seen.chosen += type(kernel.fused_experts).__name__, type(kernel.prepare_finalize).__name__
        seen.weights = {name: _digest(p) for name, p in deployment.layer.named_parameters()}
        steps.append("run")
        seen.output = deployment.run()
    seen.sent = list(exchanges.SENT) if deployment else []
    return seen, deployment


def observe_stock(case):
    """For a process in which the plugin has never been attached."""
    return observe(case)[0]


def converted_weights(case):
    """What `vllm preload`'s daemon holds. It loads no plugins."""
    return {name: p.data for name, p in Deployment(case).load().block.named_parameters()}


@functools.cache
def checkpoint(scheme, hidden):
    folder = Path(os.environ["MOE_TESTS_CHECKPOINTS"], f"{scheme}-{hidden}")
    if scheme == "bf16":
        inner = 256 if hidden < 2048 else 128
        sizes = SIZES | {"hidden_size": hidden, "moe_intermediate_size": inner}
        return folder if folder.exists() else make_checkpoint(folder, "deepseek_v3", **sizes)
    if not folder.exists():
        quantize_checkpoint(checkpoint("bf16", hidden), folder, scheme)
    return folder / "quantized"


@functools.lru_cache(maxsize=1)
def _configure(case):
    folder = checkpoint(case.scheme, case.hidden)
    offline.import_model(folder)
    options = {"max_model_len": MOST_TOKENS, "max_num_batched_tokens": MOST_TOKENS}
    options |= {"max_num_seqs": 4, "dtype": "bfloat16", "enforce_eager": True}
    options |= LAYOUTS[case.layout] | dict(case.options)
    return EngineArgs(model=str(folder), skip_tokenizer_init=True, **options).create_engine_config()


@contextmanager
def _until_it_stops(seen):
    steps = []
    try:
        yield steps
    except Exception as error:
        seen.stopped = steps[-1], type(error).__name__, str(error).partition("\n")[0][:90]


def _digest(tensor):
    data = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), hashlib.sha256(data).hexdigest()
