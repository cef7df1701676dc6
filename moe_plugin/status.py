"""`GET /v1/moe/status` and `GET /v1/moe/load`, in vLLM's front end."""

import asyncio
from argparse import Namespace
from importlib.metadata import version
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, HTTPException, Response
from starlette.datastructures import State

from moe_plugin import load, settings
from moe_plugin.adapter.engine_client import ask_workers
from moe_plugin.gauges import LoadGauges, StatusGauges
from moe_plugin.log import logger

REFRESH_SECONDS = 60  # how stale the gauges may be
RECENT_REFRESHES = 5  # how far back the load's gauges look
BEST_TO_WORST = ("ok", "repaired", "unverified", "refused")


def summarize(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """The status, from each worker's report. With no layer to judge, the verdict is None."""
    verdicts = [layer["verdict"] for rank in ranks for layer in rank["layers"]]
    return {
        "verdict": max(verdicts, key=BEST_TO_WORST.index, default=None),
        "version": version("moe-plugin"),
        "mode": settings.mode(),
        "ranks": ranks,
    }


class StatusPlugin:
    name = "moe_plugin"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        router = APIRouter()
        router.add_api_route("/v1/moe/status", self.get_status, summary="Each MoE layer's audit")
        router.add_api_route("/v1/moe/load", self.get_load, summary="The tokens of each expert")
        app.include_router(router)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        self.engine = engine_client
        self.status_gauges, self.load_gauges = StatusGauges(), LoadGauges(RECENT_REFRESHES)

    async def start(self, state: State) -> None:
        await self._status()
        self.refresher = asyncio.create_task(self._refresh())

    async def stop(self, state: State) -> None:
        self.refresher.cancel()

    async def get_status(
        self, response: Response, at_least: Literal["ok", "repaired", "unverified"] | None = None
    ) -> dict[str, Any]:
        """With `at_least`, a worse verdict gives 503, for probes that read only the HTTP code."""
        status = await self._status()
        if at_least and status["verdict"] not in BEST_TO_WORST[: BEST_TO_WORST.index(at_least) + 1]:
            response.status_code = 503
        return status

    async def get_load(self) -> dict[str, Any]:
        try:
            return await self._load()
        except load.NotCounting as error:
            raise HTTPException(409, str(error)) from error

    async def _status(self) -> dict[str, Any]:
        ranks = await self._ask("moe_plugin_status")
        self.status_gauges.update(ranks)
        return summarize(ranks)

    async def _load(self, ends_period: bool = False) -> dict[str, Any]:
        merged = load.merge(await self._ask("moe_plugin_load"))
        self.load_gauges.update(merged["layers"], ends_period)
        return merged

    async def _ask(self, method: str) -> list[Any]:
        if self.engine is None or settings.mode() == "off":
            return []
        return await ask_workers(self.engine, method)

    async def _refresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await self._status()
                if settings.count_load():
                    await self._load(ends_period=True)
            except Exception:  # noqa: BLE001 - vLLM raises a worker's error as a plain Exception
                logger.debug("moe-plugin: the workers gave no status", exc_info=True)
