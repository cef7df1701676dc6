"""`python -m tests.load_cost`: how much slower counting the expert load makes Granite's decoding.

Two servers would differ by more than the cost itself. So one engine decodes, and counting is
switched on and off between its steps.
"""

import os
import random
import statistics
import time

os.environ.update(MOE_PLUGIN_CPU="1", MOE_PLUGIN_LOAD="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

from vllm import LLM, SamplingParams

import moe_plugin
from moe_plugin.commands.serve import DEFAULT_MODEL

PAIRS = {1: 400, 8: 60}  # of steps, for so many requests at once


def main():
    llm = LLM(DEFAULT_MODEL, quantization="fp8_per_block", max_model_len=1024)
    (counting,) = llm.collective_rpc(lambda worker: worker.moe_plugin_counting)
    listeners = {layer.router: layer.router.capture_fn for layer in counting._layers}
    engine, draw = llm.llm_engine, random.Random(0)

    def step(counted):
        counting._serving = counted
        for router, listener in listeners.items():
            router.capture_fn = listener if counted else None
        began = time.perf_counter()
        engine.step()
        return time.perf_counter() - began

    for requests, pairs in PAIRS.items():
        options = SamplingParams(max_tokens=2 * pairs + 8, temperature=0, ignore_eos=True)
        for index in range(requests):
            prompt = {"prompt_token_ids": draw.sample(range(100, 40000), 16)}
            engine.add_request(f"{requests}-{index}", prompt, options)
        for counted in (True, False) * 2:
            step(counted)
        times = [{on: step(on) for on in draw.sample([False, True], 2)} for _ in range(pairs)]
        while engine.has_unfinished_requests():
            step(True)

        off = statistics.median(pair[False] for pair in times)
        extra = [100 * (pair[True] - pair[False]) / off for pair in times]
        medians = [statistics.median(draw.choices(extra, k=pairs)) for _ in range(1000)]
        low, *_, high = statistics.quantiles(medians, n=40)
        print(
            f"{requests} requests: a step takes {off * 1e3:.1f} ms, and counting adds "
            f"{statistics.median(extra):.1f}% (95% interval {low:.1f} to {high:.1f})"
        )
    assert all(layer["tokens"] for layer in moe_plugin.get_load(llm)["layers"])


if __name__ == "__main__":
    main()
