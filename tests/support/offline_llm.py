"""vLLM's offline `LLM` class, in a process of its own and with its engine in another."""

import os
from concurrent.futures import ProcessPoolExecutor

import moe_plugin
from tests.support.server import FORKS


def status_and_load(model, prompts, **options):
    """What the plugin says once the model has read `prompts`, one at a time."""
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(_run, str(model), prompts, options).result()


def _run(model, prompts, options):
    os.environ.pop("VLLM_ALLOW_INSECURE_SERIALIZATION", None)
    os.environ.update(
        MOE_PLUGIN_LOAD="1", MOE_KERNELS_INTERPRET="0", VLLM_WORKER_MULTIPROC_METHOD="fork"
    )
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype="float32", kv_cache_memory_bytes=64 << 20, **options)
    try:
        for prompt in prompts:
            llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1))
        return moe_plugin.get_status(llm), moe_plugin.get_load(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()
