"""A running server, and what it says about itself."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx

from .errors import EvalError

QUERY_SECONDS = 120
STATUS = "/v1/moe/status"


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)
    wanted_model: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @cached_property
    def model(self) -> dict[str, Any]:
        """The entry of `/v1/models` to send requests to."""
        models = self.call("/v1/models")["data"]
        for model in models:
            if self.wanted_model in (None, model["id"], model.get("root")):
                return model
        served = ", ".join(model["id"] for model in models) or "no model"
        raise EvalError(f"{self.url} serves {served}, not {self.wanted_model}")

    def status(self) -> dict[str, Any] | None:
        """`None` if the server has no status route."""
        response = self.send(STATUS)
        return None if response.status_code == httpx.codes.NOT_FOUND else self._json(response)

    def layers(self) -> list[dict[str, Any]]:
        """Those of every rank's status."""
        return [layer for rank in self.call(STATUS)["ranks"] for layer in rank["layers"]]

    def start_time(self) -> str | None:
        """When the server's process started, which tells it from an earlier one at this URL."""
        lines = self.send("/metrics").text.splitlines()
        return next((line for line in lines if line.startswith("process_start_time_seconds")), None)

    def call(self, path: str, body: Any = None, seconds: float = QUERY_SECONDS) -> Any:
        return self._json(self.send(path, body, seconds))

    def send(self, path: str, body: Any = None, seconds: float = QUERY_SECONDS) -> httpx.Response:
        method, url = "GET" if body is None else "POST", self.url + path
        try:  # No proxy from the environment, as in lm_eval's client.
            return httpx.request(
                method, url, json=body, headers=self.headers, timeout=seconds, trust_env=False
            )
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise EvalError(f"no answer from {url}: {error!r}") from error

    def _json(self, response: httpx.Response) -> Any:
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise EvalError(f"{self.url} wants an API key, or another one. Set VLLM_API_KEY.")
        if not response.is_success:
            raise EvalError(f"{response.url} gave {response.status_code}: {response.text[:500]}")
        try:
            return response.json()
        except ValueError as error:
            raise EvalError(f"{response.url} gave no JSON. Is this a vLLM server?") from error
