"""A real model on the CPU host, beside transformers' `generate` on the same cores."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import torch

from moe_plugin.commands.serve import DEFAULT_MODEL
from moe_plugin.race.journal import Journal, Result

from .. import server

SERVERS = {"moe-plugin, bf16": [], "moe-plugin, block FP8": ["--quantization", "fp8_per_block"]}
PEER = "transformers, bf16"
SHORT_PROMPT, LONG_PROMPT, STEPS, REQUESTS, ROUNDS = 16, 700, 48, 8, 3

# Completes these prompts together, with so many tokens each.
Generate = Callable[[list[list[int]], int], object]


@dataclass(frozen=True)
class CpuServing:
    folder: Path

    def __call__(self, journal: Journal) -> None:
        for name, arguments in SERVERS.items():
            journal.attempt(("cpu_serving", name), partial(self._served, arguments), hang=0)
        journal.attempt(("cpu_serving", PEER), _with_transformers, hang=0)

    def _served(self, arguments: list[str]) -> Result:
        began = time.monotonic()
        with (
            server.serve(arguments, {}, self.folder / "granite.log") as url,
            httpx.Client(base_url=url, timeout=600, trust_env=False) as http,
            ThreadPoolExecutor(REQUESTS) as pool,
        ):
            seconds = time.monotonic() - began

            def complete(count: int, prompt: list[int]) -> None:
                body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
                http.post("/v1/completions", json=body).raise_for_status()

            found = rates(lambda prompts, count: list(pool.map(partial(complete, count), prompts)))
            return found | {"start_seconds": seconds}


def rates(generate: Generate) -> Result:
    """Tokens per second, each the median of a few rounds. Decode leaves out its prompt's time."""
    draw = random.Random(0)

    def seconds(requests: int, prompt: int, count: int) -> float:
        prompts = [[draw.randrange(100, 40000) for _ in range(prompt)] for _ in range(requests)]
        began = time.perf_counter()
        generate(prompts, count)
        return time.perf_counter() - began

    def decode(requests: int) -> float:
        whole, first = (seconds(requests, SHORT_PROMPT, count) for count in (STEPS + 1, 1))
        return requests * STEPS / (whole - first)

    seconds(1, SHORT_PROMPT, 2)
    loads: dict[str, Callable[[], float]] = {
        "decode": partial(decode, 1),
        "decode_8": partial(decode, REQUESTS),
        "prefill": lambda: LONG_PROMPT / seconds(1, LONG_PROMPT, 1),
    }
    return {name: statistics.median(load() for _ in range(ROUNDS)) for name, load in loads.items()}


def _with_transformers() -> Result:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    return rates(generate)
