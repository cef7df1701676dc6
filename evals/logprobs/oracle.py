"""The same logprobs from transformers' own model classes, in float32 on the CPU."""

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moe_plugin.log import summary
from moe_plugin.model_config import BUILD_ERRORS

from ..errors import EvalError

HEADROOM = 1.6  # loading holds some of the 16-bit weights beside the float32 ones


def transformers_logprobs(name: str, revision: str | None, tokens: list[list[int]]) -> list[float]:
    source = {"revision": revision, "trust_remote_code": False}
    try:
        _check_fit(AutoConfig.from_pretrained(name, **source))
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **source)
        with torch.inference_mode():
            return [value for ids in tokens for value in _logprobs(model, torch.tensor(ids))]
    except BUILD_ERRORS as error:
        raise EvalError(f"transformers cannot run {name}: {summary(error)}") from error


def _check_fit(config: AutoConfig) -> None:
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    needed = empty.num_parameters() * torch.float32.itemsize * HEADROOM
    if needed > (free := psutil.virtual_memory().available):
        raise EvalError(
            f"transformers needs about {needed / 2**30:.0f} GiB of RAM for this model, "
            f"and {free / 2**30:.0f} GiB are free"
        )


def _logprobs(model: torch.nn.Module, ids: torch.Tensor) -> list[float]:
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].tolist()
