"""A real model on the CPU host, beside transformers' `generate` on the same cores.

The machine's speed drifts, so every contender stays loaded and they take turns.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch

from moe_plugin.commands.serve import DEFAULT_MODEL
from moe_plugin.race.journal import Journal, Result

from .. import server, w4a16
from ..endpoint import Endpoint

SMALL_CACHE = ["--kv-cache-memory-bytes", "512M"]  # so that all the servers fit in memory
SHORT_PROMPT, LONG_PROMPT, STEPS, REQUESTS, ROUNDS = 16, 700, 48, 8, 3

# Completes these prompts together, with so many tokens each.
Generate = Callable[[list[list[int]], int], object]


@dataclass(frozen=True)
class CpuServing:
    folder: Path

    def __call__(self, journal: Journal) -> None:
        found = journal.attempt(("cpu_serving_turns",), self._take_turns, hang=0)
        for name, result in ({"every contender": found} if "error" in found else found).items():
            journal.record(("cpu_serving", name), result)

    def _take_turns(self) -> Result:
        servers = {
            "moe-plugin, bf16": [],
            "moe-plugin, block FP8": ["--quantization", "fp8_per_block"],
            "moe-plugin, W4A16": [str(w4a16.write(self.folder / "w4a16"))],
        }
        contenders, starts = {}, {}
        with ExitStack() as stack:
            for number, (name, arguments) in enumerate(servers.items()):
                served = _served(arguments, self.folder / f"granite-{number}.log")
                contenders[name], starts[name] = stack.enter_context(served)
            found = rates(contenders | _with_transformers())
        return {name: result | starts.get(name, {}) for name, result in found.items()}


def rates(contenders: dict[str, Generate]) -> dict[str, Result]:
    """Tokens per second, each the median of a few rounds. Decode leaves out its prompt's time."""
    draw = random.Random(0)

    def seconds(generate: Generate, requests: int, prompt: int, count: int) -> float:
        prompts = [[draw.randrange(100, 40000) for _ in range(prompt)] for _ in range(requests)]
        began = time.perf_counter()
        generate(prompts, count)
        return time.perf_counter() - began

    def decode(requests: int, generate: Generate) -> float:
        whole, first = (seconds(generate, requests, SHORT_PROMPT, n) for n in (STEPS + 1, 1))
        return requests * STEPS / (whole - first)

    def prefill(generate: Generate) -> float:
        return LONG_PROMPT / seconds(generate, 1, LONG_PROMPT, 1)

    loads = {
        "decode": partial(decode, 1),
        "decode_8": partial(decode, REQUESTS),
        "prefill": prefill,
    }
    for generate in contenders.values():
        seconds(generate, 1, LONG_PROMPT, 2)
    found: dict[str, Any] = {name: {load: [] for load in loads} for name in contenders}
    for _, load, name in itertools.product(range(ROUNDS), loads, contenders):
        found[name][load].append(loads[load](contenders[name]))  # type: ignore[operator]
    return {
        name: {load: statistics.median(rounds) for load, rounds in by_load.items()}
        for name, by_load in found.items()
    }


@contextmanager
def _served(arguments: list[str], log: Path) -> Iterator[tuple[Generate, Result]]:
    """Also gives what is known of its start."""
    began = time.monotonic()
    with (
        server.serve([*arguments, *SMALL_CACHE], {}, log) as url,
        httpx.Client(base_url=url, timeout=600, trust_env=False) as http,  # keeps its connections
        ThreadPoolExecutor(REQUESTS) as pool,
    ):
        seconds, layers = time.monotonic() - began, Endpoint(url).layers()
        start = {
            "start_seconds": seconds,
            "audit_seconds": sum(layer["audit_seconds"] for layer in layers),
            "experts": layers[0]["experts_reason"],
        }

        def complete(count: int, prompt: list[int]) -> None:
            body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
            http.post("/v1/completions", json=body).raise_for_status()

        yield lambda prompts, count: list(pool.map(partial(complete, count), prompts)), start


def _with_transformers() -> dict[str, Generate]:
    from transformers import AutoModelForCausalLM

    from moe_kernels.transformers import NAME

    def generate(model: Any, prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    load = partial(AutoModelForCausalLM.from_pretrained, DEFAULT_MODEL, dtype=torch.bfloat16)
    return {
        "transformers, bf16": partial(generate, load()),
        "transformers with our experts": partial(generate, load(experts_implementation=NAME)),
    }
