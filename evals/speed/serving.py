"""`vllm serve` with the plugin on and off, loaded by `vllm bench serve`, on random weights."""

import base64
import collections
import contextlib
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moe_plugin.race.journal import Journal, Result, Unavailable

from .. import server
from ..endpoint import Endpoint
from ..errors import EvalError
from . import bootstrap, models
from .shapes import SHAPES


@dataclass(frozen=True)
class Load:
    concurrency: int
    requests: int
    prompt: int
    output: int


LOADS = {
    "decode-1": Load(1, 1, 32, 256),
    "decode-64": Load(64, 64, 32, 128),
    "prefill": Load(8, 32, 4096, 1),
}
TOY_LOADS = {
    "decode-1": Load(1, 1, 4, 4),
    "decode-64": Load(4, 4, 4, 4),
    "prefill": Load(2, 2, 32, 1),
}
# "loads" fills the compile caches for the two warm starts, which give start-up time and memory.
# "spread" looks at where the random weights send tokens, which needs a server of its own.
STARTS = ("loads", "stock-start", "plugin-start", "spread")
MODES = {"off": "off", "on": "full"}
ROUNDS = 2  # the better one counts, because the first is also the warm-up
ARGUMENTS = (
    "--load-format random --worker-extension-cls moe_plugin.adapter.random_weights.Register "
    "--max-model-len 4224 --max-num-seqs 64"
)
TIMED_ARGUMENTS = "--no-enable-prefix-caching"
SIDE_BY_SIDE_ARGUMENTS = "--kv-cache-memory-bytes 3584M --gpu-memory-utilization 0.1"
SPREAD_ARGUMENTS = "--enforce-eager --enable-return-routed-experts"
SPREAD_REQUESTS = 64
# DeepGEMM serves only the dense layers here, and compiles for minutes or in mid-request.
DEFAULTS = {"VLLM_USE_DEEP_GEMM": "0"}
TIMEOUT_SECONDS = 480


@dataclass(frozen=True)
class Serving:
    """Models are keys of `models.MODELS`. Their files and the logs go under `folder`."""

    names: Sequence[str]
    folder: Path
    toy: bool
    vllm_arguments: Sequence[str] = ()
    starts: Sequence[str] = STARTS

    def __call__(self, journal: Journal) -> None:
        work: dict[str, Callable[[str], Result]] = {
            "loads": self.loads,
            "stock-start": partial(self.warm_start, side="off"),
            "plugin-start": partial(self.warm_start, side="on"),
            "spread": self.spread,
        }
        for start, name in itertools.product(self.starts, self.names):
            key = ("serving", f"toy-{name}" if self.toy else name, start)
            journal.attempt(key, partial(work[start], name), hang=0)

    def loads(self, name: str, loads: Sequence[str] = tuple(LOADS)) -> Result:
        """Both servers share the GPU and take turns, so that a drifting clock favours neither."""
        extra = TIMED_ARGUMENTS if self.toy else f"{TIMED_ARGUMENTS} {SIDE_BY_SIDE_ARGUMENTS}"
        with contextlib.ExitStack() as stack:
            waits = {side: stack.enter_context(self._start(name, side, extra)) for side in MODES}
            urls = {side: wait(TIMEOUT_SECONDS) for side, wait in waits.items()}
            _experts(urls["off"], "off")
            result: Result = {"experts": _experts(urls["on"], "on"), "off": {}, "on": {}}
            for load in loads:
                sizes = (TOY_LOADS if self.toy else LOADS)[load]
                runs = collections.defaultdict(list)
                for _, side in itertools.product(range(ROUNDS), MODES):
                    runs[side].append(_bench(urls[side], self.folder / name, sizes))
                for side, found in runs.items():
                    result[side][load] = max(found, key=lambda run: run["tokens_per_s"])
        return result

    def warm_start(self, name: str, side: str) -> Result:
        began = time.monotonic()
        with self._start(name, side, TIMED_ARGUMENTS, f"warm-{side}") as wait:
            url = wait(TIMEOUT_SECONDS)
            seconds = time.monotonic() - began
            _experts(url, side)
        log = (self.folder / name / f"warm-{side}.log").read_text(errors="replace")
        free = re.search(r"Available KV cache memory: ([\d.]+) GiB", log)
        return {"start_seconds": seconds, "kv_cache_gib": free and float(free[1])}

    def spread(self, name: str) -> Result:
        if self.toy and "kv_lora_rank" in models.MODELS[name]:
            raise Unavailable("it needs prefix caching, which vLLM's MLA lacks on a CPU")
        with self._start(name, "on", SPREAD_ARGUMENTS, "spread") as wait:
            return _spread(Endpoint(wait(TIMEOUT_SECONDS)), self.folder / name, self.toy)

    def _start(self, name: str, side: str, extra: str, log: str = "") -> Any:
        print(f"Serving {name}: {log or side}", flush=True)
        model = self.folder / name
        if not model.exists():  # the other side's server may be reading it
            models.write(name, model, self.toy)
        arguments = [str(model), *ARGUMENTS.split(), *extra.split(), *self.vllm_arguments]
        environment = {key: os.environ.get(key, value) for key, value in DEFAULTS.items()}
        # A rehearsal has to reach our kernels, whatever a race at toy sizes would say.
        mode = "force" if self.toy and side == "on" else MODES[side]
        environment |= {"MOE_PLUGIN_MODE": mode, bootstrap.INTERPRET: "0"}
        return server.starting(arguments, environment, model / f"{log or side}.log")


def _experts(url: str, side: str) -> list[str]:
    """Who computes the experts, and the audit's verdicts. Raises if it is the wrong server."""
    layers = Endpoint(url).layers()
    if bool(layers) == (side == "off"):
        raise EvalError(f"the plugin reports {len(layers)} layers in the {side!r} server")
    return sorted({f"{x['experts']} ({x['experts_reason']}), {x['verdict']}" for x in layers})


def _bench(url: str, model: Path, load: Load) -> Result:
    """Load the server with `vllm bench serve`."""
    os.environ.update(MOE_PLUGIN_MODE="off", no_proxy="127.0.0.1")
    from moe_plugin.adapter.bench_serve import bench_serve

    options = {
        "base-url": url,
        "model": model,
        "dataset-name": "random",
        "random-input-len": load.prompt,
        "random-output-len": load.output,
        "num-prompts": load.requests,
        "max-concurrency": load.concurrency,
        "temperature": 1,  # so that the requests differ, and choose different experts
    }
    words = ["--ignore-eos", "--disable-tqdm", *(f"--{k}={v}" for k, v in options.items())]
    with (model / "bench.log").open("a") as log, contextlib.redirect_stdout(log):
        found = bench_serve(words)
    if found["completed"] != load.requests:
        raise EvalError(f"only {found['completed']} of {load.requests} requests were answered")
    rate = found["output_throughput" if load.output > 1 else "total_token_throughput"]
    return {"tokens_per_s": rate} | {
        key: found[key] for key in ("median_ttft_ms", "median_tpot_ms")
    }


def _spread(endpoint: Endpoint, model: Path, toy: bool) -> Result:
    """The distinct experts of a layer in one decode step, beside what uniform routing gives."""
    prompts = np.random.default_rng(0).integers(3, 512, (SPREAD_REQUESTS, 32)).tolist()
    request = {"prompt": prompts, "max_tokens": 4, "temperature": 1, "ignore_eos": True}
    choices = endpoint.call("/v1/completions", request, TIMEOUT_SECONDS)["choices"]
    routes = [np.load(io.BytesIO(base64.b64decode(c["routed_experts"]))) for c in choices]
    last_step = np.stack([route[-1] for route in routes], 1)  # [layers, requests, top_k]
    shape = SHAPES[model.name]
    experts = models.TOY["num_experts"] if toy else shape.num_experts
    missed = (1 - shape.top_k / experts) ** SPREAD_REQUESTS
    return {
        "requests": SPREAD_REQUESTS,
        "distinct": float(np.mean([len(np.unique(layer)) for layer in last_step])),
        "uniform": experts * (1 - missed),
    }
