"""Measuring one side, and keeping the result so that an interruption does not lose it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from time import monotonic
from typing import Any

from pydantic import BaseModel, ValidationError

from moe_plugin.files import write_json

from .endpoint import Endpoint
from .fingerprint import digest
from .output import say
from .sides import Side, confirm

FORMAT = 1


@dataclass(frozen=True)
class Half:
    server: str
    finished: str
    seconds: float
    results: Any


class Saved(BaseModel):
    key: dict[str, Any]
    half: Half


def measure_half(
    side: Side,
    work: dict[str, Any],
    measure: Callable[[Endpoint], Any],
    folder: Path,
    fresh: bool,
) -> Half:
    """`work` must hold everything, the server aside, that decides what `measure` returns."""
    key = {"format": FORMAT} | side.identity() | work
    path = folder / f"{side.name}-{digest(key)}.json"
    if not fresh and (half := _load(path, key)):
        say(f"{side.name}: reusing {path}, finished {half.finished}. --fresh runs it again.")
        return half
    folder.mkdir(parents=True, exist_ok=True)
    with side.connect() as endpoint:
        server = confirm(side.name, endpoint)
        say(f"{side.name}: {server}")
        started = monotonic()
        results = measure(endpoint)
        now = datetime.now().astimezone().isoformat(" ", "seconds")
        half = Half(server, now, monotonic() - started, results)
        write_json(path, {"key": key, "half": asdict(half)})
    say(f"{side.name}: took {half.seconds:.0f} s; saved in {path}")
    return half


def _load(path: Path, key: dict[str, Any]) -> Half | None:
    try:
        saved = Saved.model_validate_json(path.read_bytes()) if path.exists() else None
    except ValidationError:
        say(f"{path} is damaged, so this half runs again")
        return None
    return saved.half if saved and saved.key == key else None
