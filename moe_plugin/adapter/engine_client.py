"""Asking every worker behind one of vLLM's front ends."""

from typing import Any

from moe_plugin.adapter import seams


async def ask_workers(engine_client: Any, method: str) -> list[Any]:
    """What `method` returns on each worker, of every data-parallel rank that this front end has."""
    seams.check("loaded")
    # The client's own `collective_rpc` answers for the first data-parallel rank only.
    engines = await engine_client.engine_core.call_utility_all_async(
        "collective_rpc", method, None, (), None
    )
    return [answer for workers in engines for answer in workers]
