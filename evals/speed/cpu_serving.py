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
import psutil
import torch

from moe_plugin.commands.serve import DEFAULT_MODEL
from moe_plugin.race.journal import Journal, Result

from .. import server, w4a16

SERVERS = {"moe-plugin, bf16": [], "moe-plugin, block FP8": ["--quantization", "fp8_per_block"]}
FOUR_BITS = "moe-plugin, W4A16"
# With the `experts_implementation` of each.
IN_PROCESS = {"transformers, bf16": None, "transformers with our experts": "moe_kernels"}
SHORT_PROMPT, LONG_PROMPT, STEPS, REQUESTS, ROUNDS = 16, 700, 48, 8, 3

# Completes these prompts together, with so many tokens each.
Generate = Callable[[list[list[int]], int], object]


@dataclass(frozen=True)
class CpuServing:
    folder: Path

    def __call__(self, journal: Journal) -> None:
        for name, arguments in SERVERS.items():
            journal.attempt(("cpu_serving", name), partial(self._served, arguments), hang=0)
        journal.attempt(("cpu_serving", FOUR_BITS), self._in_four_bits, hang=0)
        for name, experts in IN_PROCESS.items():
            journal.attempt(("cpu_serving", name), partial(_with_transformers, experts), hang=0)

    def _in_four_bits(self) -> Result:
        return self._served([str(w4a16.write(self.folder / "w4a16"))])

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
            (rank,) = http.get("/v1/moe/status").raise_for_status().json()["ranks"]
            return found | {
                "start_seconds": seconds,
                "audit_seconds": sum(layer["audit_seconds"] for layer in rank["layers"]),
                "experts": rank["layers"][0]["experts_reason"],
                "gib": _memory_of_children() / 2**30,
            }


def _memory_of_children() -> int:
    """Resident bytes, with those that several processes share counted once."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))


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


def _with_transformers(experts: str | None) -> Result:
    from transformers import AutoModelForCausalLM

    import moe_kernels.transformers  # noqa: F401

    model = AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype=torch.bfloat16, experts_implementation=experts
    )

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    return rates(generate)
