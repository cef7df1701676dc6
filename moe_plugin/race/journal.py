"""Measuring in a worker process that may die, and going on from where it did.

After an illegal memory access every later CUDA call in a process fails, and a kernel that hangs
cannot be interrupted. So each attempt is noted in a file before it starts. When the worker dies,
that attempt is blamed, and a new worker passes over all that the file already answers.
"""

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from moe_kernels import KernelMismatch
from moe_plugin.log import summary
from moe_plugin.race.trial import device_fault

Key = tuple[str | int, ...]
Result = dict[str, Any]

HANG_SECONDS = 180  # room for a peer's own compiler
STOP_SECONDS = 40
INTERRUPTED = 130


class Unavailable(Exception):
    """A contender is not installed, or does not do this work. That is not a failure."""


class WorkerError(RuntimeError):
    """The worker died outside any attempt, so another would do the same."""


class Journal:
    """Results by key, in a file of JSON lines. A failure has "error", an absence "skipped"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[Key, Result] = {}
        self._banned: dict[str, str] = {}
        self._last: dict[str, Any] = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            with suppress(ValueError):  # a line that a kill cut short
                self._take(json.loads(line))

    def attempt(
        self, key: Key, work: Callable[[], Result], suspect: str = "", hang: float = HANG_SECONDS
    ) -> Result:
        """`work()`, unless it has been done or an attempt by the same `suspect` ended a worker."""
        if key in self.results:
            return self.results[key]
        if suspect in self._banned:
            return self.record(key, {"error": self._banned[suspect]})
        self._append({"began": key, "suspect": suspect})
        if hang:
            faulthandler.dump_traceback_later(hang, exit=True, file=2)
        try:
            result = work()
        except Unavailable as error:
            result = {"skipped": str(error)}
        except Exception as error:  # noqa: BLE001 - a peer or a compiler may raise anything
            result = {"error": summary(error)[:300]}
            if not isinstance(error, KernelMismatch):
                sys.excepthook(type(error), error, error.__traceback__)
            if device_fault(error):
                self._append({"began": key, "suspect": suspect, **result})
                os._exit(1)  # tearing down a broken context can hang
        finally:
            if hang:
                faulthandler.cancel_dump_traceback_later()
        return self.record(key, result)

    def record(self, key: Key, result: Result) -> Result:
        self._append({"key": key, "result": result})
        return result

    def forget_failures(self) -> None:
        """Keep only the successes, so that the rest are attempted again."""
        known, self.results, self._banned = self.results, {}, {}
        self.path.unlink(missing_ok=True)
        for key, result in known.items():
            if not result.keys() & {"error", "skipped"}:
                self.record(key, result)

    def blame(self, exit_code: int) -> bool:
        """Fail the attempt that a dead worker left open, if there is one."""
        last = self._last
        if "began" not in last:
            return False
        error = last.get("error", f"it crashed or hung its process (exit code {exit_code})")
        self._append({"key": last["began"], "result": {"error": error}, "ban": last["suspect"]})
        return True

    def _append(self, entry: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write("\n" + json.dumps(entry))
        self._take(entry)

    def _take(self, entry: dict[str, Any]) -> None:
        self._last = entry
        if "key" in entry:
            self.results[tuple(entry["key"])] = entry["result"]
        if entry.get("ban"):
            self._banned[entry["ban"]] = entry["result"]["error"]


def supervise(job: Callable[[Journal], None], path: Path, deadline: float | None = None) -> bool:
    """Run `job` in new processes until it returns. False if `deadline`, a `time.time()`, came."""
    while deadline is None or time.time() < deadline:
        Journal(path)._append({})  # whatever an earlier run left open is not this worker's doing
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(job, path))
        worker.start()
        try:
            worker.join(deadline and max(deadline - time.time(), 0))
            code = worker.exitcode
        finally:
            worker.terminate()
            worker.join(STOP_SECONDS)
            worker.kill()
        if code in (0, None):
            return code == 0
        if code == INTERRUPTED:
            raise KeyboardInterrupt
        if not Journal(path).blame(code):
            raise WorkerError(f"the measuring process ended with exit code {code}")
    return False


def _work(job: Callable[[Journal], None], path: Path) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops what it started
    try:
        job(Journal(path))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
