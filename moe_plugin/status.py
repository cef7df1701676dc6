"""`GET /v1/moe/status` and the Prometheus gauges, in vLLM's front end."""

import asyncio
from argparse import Namespace
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import Gauge
from starlette.datastructures import State

from moe_plugin import settings
from moe_plugin.log import logger

REFRESH_SECONDS = 60  # how stale the gauges may be after a weight reload
PLACE = ("data_parallel_rank", "rank", "layer")
FACTS = ("quantization", "router", "experts", "verdict")


class Gauges:
    def __init__(self) -> None:
        def gauge(name: str, meaning: str, labels: tuple[str, ...] = PLACE) -> Gauge:
            return Gauge(f"moe_plugin_{name}", meaning, labels, multiprocess_mode="livemostrecent")

        self.factors = {
            "expected_factor": gauge("expected_factor", "routed_scaling_factor in the config."),
            "measured_factor": gauge("measured_factor", "The factor the audit measured, or NaN."),
        }
        self.info = gauge("layer_info", "1 for what is true of the layer now.", PLACE + FACTS)
        self.current: set[tuple[Any, ...]] = set()

    def update(self, ranks: list[dict[str, Any]]) -> None:
        rows = [rank | layer for rank in ranks for layer in rank["layers"]]
        for row in rows:
            for name, gauge in self.factors.items():
                value = float("nan") if row[name] is None else row[name]
                gauge.labels(*(row[label] for label in PLACE)).set(value)
        current = {tuple(row[label] for label in PLACE + FACTS) for row in rows}
        for labels in sorted(self.current | current):  # several front ends cannot remove one
            self.info.labels(*labels).set(labels in current)
        self.current = current


class StatusPlugin:
    name = "moe_plugin"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        router = APIRouter()
        router.add_api_route("/v1/moe/status", self.status, summary="MoE layers and their audit")
        app.include_router(router)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        self.engine = engine_client
        self.gauges = Gauges()

    async def start(self, state: State) -> None:
        await self.status()
        self.refresher = asyncio.create_task(self._refresh())

    async def stop(self, state: State) -> None:
        self.refresher.cancel()

    async def status(self) -> dict[str, Any]:
        ranks = []
        if self.engine is not None and settings.mode() != "off":
            # The engine's own `collective_rpc` answers for the first data-parallel rank only.
            engines = await self.engine.engine_core.call_utility_all_async(
                "collective_rpc", "moe_plugin_status", None, (), None
            )
            ranks = [worker for workers in engines for worker in workers]
        self.gauges.update(ranks)
        return {"version": version("moe-plugin"), "mode": settings.mode(), "ranks": ranks}

    async def _refresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await self.status()
            except Exception:
                logger.debug("moe-plugin: the workers gave no status", exc_info=True)
