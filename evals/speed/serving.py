"""`vllm serve` with the plugin on and off, loaded by `vllm bench serve`, on dummy weights."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from evals import server
from evals.errors import EvalError
from evals.speed import bootstrap, models
from moe_plugin.race.journal import Journal, Result, Unavailable
from moe_plugin.race.spec import model_spec


@dataclass(frozen=True)
class Load:
    concurrency: int
    requests: int
    prompt: int
    output: int


LOADS = {
    "decode-1": Load(1, 4, 32, 256),
    "decode-64": Load(64, 128, 32, 256),
    "prefill": Load(8, 64, 4096, 1),
}
TOY_LOADS = {
    "decode-1": Load(1, 1, 4, 4),
    "decode-64": Load(4, 4, 4, 4),
    "prefill": Load(2, 2, 32, 1),
}
# "on" fills the compile caches, so start-up time and memory compare "off" with "restart".
# "spread" looks at where dummy weights send tokens, which needs a server of its own.
STARTS = ("on", "off", "restart", "spread")
ARGUMENTS = "--load-format dummy --max-model-len 4224 --max-num-seqs 64"
TIMED_ARGUMENTS = "--no-enable-prefix-caching"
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

    def __call__(self, journal: Journal) -> None:
        for name in self.names:
            for start in STARTS:
                key = ("serving", f"toy-{name}" if self.toy else name, start)
                journal.attempt(key, partial(self.measure, name, start), hang=0)

    def measure(self, name: str, start: str, loads: Sequence[str] = tuple(LOADS)) -> Result:
        if start == "spread" and self.toy and "kv_lora_rank" in models.MODELS[name]:
            raise Unavailable("it needs prefix caching, which vLLM's MLA lacks on a CPU")
        print(f"Serving {name}: {start}", flush=True)
        model = models.write(name, self.folder / name, self.toy)
        arguments = [str(model), *ARGUMENTS.split(), *self.vllm_arguments]
        arguments += (SPREAD_ARGUMENTS if start == "spread" else TIMED_ARGUMENTS).split()
        environment = {key: os.environ.get(key, value) for key, value in DEFAULTS.items()}
        environment["MOE_PLUGIN_MODE"] = "off" if start == "off" else "full"
        log, began = model / f"{start}.log", time.monotonic()
        with (
            server.serve(
                arguments, environment | {bootstrap.INTERPRET: "0"}, log, TIMEOUT_SECONDS
            ) as url,
            httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as http,
        ):
            result: Result = {"start_seconds": time.monotonic() - began, "environment": environment}
            ranks = http.get("/v1/moe/status").raise_for_status().json()["ranks"]
            layers = [layer for rank in ranks for layer in rank["layers"]]
            if bool(layers) == (start == "off"):
                raise EvalError(f"the plugin reports {len(layers)} layers in the {start!r} server")
            result["experts"] = sorted({f"{x['experts']} ({x['experts_reason']})" for x in layers})
            if start == "spread":
                result |= _spread(http, model)
            elif start != "restart":
                table = TOY_LOADS if self.toy else LOADS
                result["loads"] = {name: _bench(url, model, table[name]) for name in loads}
        free = re.search(
            r"Available KV cache memory: ([\d.]+) GiB", log.read_text(errors="replace")
        )
        return result | {"kv_cache_gib": free and float(free[1])}


def _bench(url: str, model: Path, load: Load) -> Result:
    options = {
        "base-url": url,
        "model": model,
        "dataset-name": "random",
        "random-input-len": load.prompt,
        "random-output-len": load.output,
        "num-prompts": load.requests,
        "max-concurrency": load.concurrency,
        "num-warmups": load.concurrency,
        "temperature": 1,  # so that the requests differ, and choose different experts
        "result-filename": model / "bench.json",
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", "--save-result"]
    command += ["--ignore-eos", *(f"--{name}={value}" for name, value in options.items())]
    environment = os.environ | {"MOE_PLUGIN_MODE": "off", "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    if done.returncode:
        raise EvalError(f"vllm bench serve exited with code {done.returncode}:\n{done.stderr}")
    found = json.loads((model / "bench.json").read_text())
    if found["completed"] != load.requests:
        raise EvalError(f"only {found['completed']} of {load.requests} requests were answered")
    rate = found["output_throughput" if load.output > 1 else "total_token_throughput"]
    return {"tokens_per_s": rate} | {
        key: found[key] for key in ("median_ttft_ms", "median_tpot_ms")
    }


def _spread(http: httpx.Client, model: Path) -> Result:
    """The distinct experts of a layer in one decode step, beside what uniform routing gives."""
    prompts = np.random.default_rng(0).integers(3, 512, (SPREAD_REQUESTS, 32)).tolist()
    request = {"prompt": prompts, "max_tokens": 4, "temperature": 1, "ignore_eos": True}
    choices = http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    routes = [np.load(io.BytesIO(base64.b64decode(c["routed_experts"]))) for c in choices]
    last_step = np.stack([route[-1] for route in routes], 1)  # [layers, requests, top_k]
    shape = model_spec(str(model), 1, False).shape
    missed = (1 - shape.routing.top_k / shape.num_experts) ** SPREAD_REQUESTS
    return {
        "requests": SPREAD_REQUESTS,
        "distinct": float(np.mean([len(np.unique(layer)) for layer in last_step])),
        "uniform": shape.num_experts * (1 - missed),
    }
