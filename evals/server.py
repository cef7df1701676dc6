"""Starting `moe-plugin serve` on 127.0.0.1, and stopping it whatever happens."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType

import httpx

from moe_plugin import settings

from .errors import EvalError

LAUNCHER = "from moe_plugin.cli import main; raise SystemExit(main())"
COMMAND = (sys.executable, "-c", LAUNCHER, "serve")
START_SECONDS = 7200  # a first start may download hundreds of gigabytes
STOP_SECONDS = 30
LOG_LINES = 40
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def serve(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    start_seconds: float = START_SECONDS,
) -> Iterator[str]:
    """Yield the URL of a healthy server. `arguments` are the model, then vLLM's."""
    with starting(arguments, environment, log) as wait:
        yield wait(start_seconds)


@contextlib.contextmanager
def starting(
    arguments: Sequence[str], environment: Mapping[str, str], log: Path
) -> Iterator[Callable[[float], str]]:
    """Yield a function that waits some seconds for the server to be healthy, and returns its URL.

    Call it on the main thread: while the server runs, SIGTERM and SIGHUP act like Ctrl-C.
    """
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    log.parent.mkdir(parents=True, exist_ok=True)
    with _on_stop_signals(_interrupt), log.open("wb") as output:
        process = subprocess.Popen(
            [*COMMAND, *arguments, "--host", "127.0.0.1", "--port", str(port)],
            env={**settings.LOOPBACK, **settings.NO_TELEMETRY, **os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # one process group, with the engine and its workers
        )
        try:
            yield functools.partial(_wait_until_healthy, process, url, log)
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until_healthy(process: subprocess.Popen, url: str, log: Path, seconds: float) -> str:
    deadline = time.monotonic() + seconds
    with httpx.Client(timeout=5, trust_env=False) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if http.get(f"{url}/health").is_success:
                    return url
            time.sleep(0.25)
    if process.returncode is None:
        what = f"was not ready after {seconds:g} s"
    else:
        what = f"exited with code {process.returncode} before it was ready"
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES:])
    raise EvalError(f"the server {what}. The end of {log}:\n{tail}")


def _stop(process: subprocess.Popen) -> None:
    """Ask first, so that vLLM frees its shared memory. A second Ctrl-C only cuts the wait short."""
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def _on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}  # nohup stays nohup
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
