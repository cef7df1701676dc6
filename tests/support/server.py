"""Real `vllm serve` processes, forked from one that has already imported vLLM."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import httpx
import torch

from tests.support.checkpoints import PROMPT

START_SECONDS = 400
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "vllm.entrypoints.cli.main",
        "vllm.entrypoints.cli.serve",
        "vllm.entrypoints.cli.benchmark.main",
        "vllm.entrypoints.cli.run_batch",
        "vllm.v1.engine.core",
        "vllm.v1.worker.gpu_worker",
        "vllm.v1.worker.gpu.model_runner",
        "vllm.model_executor.models.deepseek_v2",
        "tests.support.server",
        "tests.support.frozen_heap",
    ]
)


class DidNotStart(Exception):
    """The message is the server's log."""


class Server:
    def __init__(self, url, log_path, pid):
        self.url, self.log_path, self.pid = url, log_path, pid
        self.http = httpx.Client(base_url=url, timeout=300)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def logprobs(self, tokens=PROMPT):
        """The logprob of each token after the first."""
        request = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        choice = self.post("/v1/completions", request)["choices"][0]
        rows = zip(choice["prompt_logprobs"][1:], tokens[1:], strict=True)
        return torch.tensor([row[str(token)]["logprob"] for row, token in rows])

    def generate(self, tokens=PROMPT, count=4):
        """Greedy token ids, and their logprobs."""
        request = {"prompt": tokens, "max_tokens": count, "temperature": 0, "logprobs": 0}
        request |= {"return_token_ids": True, "ignore_eos": True}
        choice = self.post("/v1/completions", request)["choices"][0]
        return choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"])

    def ranks(self):
        return self.http.get("/v1/moe/status").raise_for_status().json()["ranks"]

    def layers(self):
        return [layer for rank in self.ranks() for layer in rank["layers"]]

    def rpc(self, method):
        return self.post("/collective_rpc", {"method": method})["results"]

    def take_counts(self):
        """What the first rank's library ran since the last call. See `spy`."""
        return self.rpc("take_counts")[0]

    def post(self, path, body):
        return self.http.post(path, json=body).raise_for_status().json()


@contextlib.contextmanager
def serve(model, *arguments, extension="tests.support.spy.Spy", **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["vllm", "serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--kv-cache-memory-bytes", "64M", "--worker-extension-cls", extension, *arguments]
    environment = {
        "VLLM_PLUGINS": "moe_plugin",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "MOE_KERNELS_INTERPRET": "0",
        "MOE_PLUGIN_MODE": "force",  # so that no test depends on the clock
    } | environment
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = FORKS.Process(target=_run_vllm, args=(command, environment, log.name))
        process.start()
        server = Server(f"http://127.0.0.1:{port}", Path(log.name), process.pid)
        try:
            _wait_until_ready(server, process)
            server.take_counts()
            yield server
        finally:
            print(server.log[-12000:])  # shown if the test fails
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def run_forked(command):
    """Run a `moe-plugin` command. Its exit code, output and errors."""
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        process = FORKS.Process(target=_run_plugin, args=(command, output.name, errors.name))
        process.start()
        process.join()
        return process.exitcode, output.read(), errors.read()


def _run_plugin(command, *paths):
    from moe_plugin.cli import main

    _become(command, {}, paths)
    sys.exit(main())


def _run_vllm(command, environment, log_path):
    from vllm.entrypoints.cli.main import main

    from moe_plugin.adapter.offline import import_model

    _become(command, environment, [log_path] * 2)
    import_model(Path(command[2]))
    main()


def _become(command, environment, paths):
    os.setsid()
    for stream, path in enumerate(paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    sys.argv = command


def _wait_until_ready(server, process):
    deadline = time.monotonic() + START_SECONDS
    while process.is_alive() and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/health", timeout=2).is_success:
                return
        time.sleep(0.2)
    if process.is_alive():
        raise TimeoutError("the server neither started nor stopped")
    raise DidNotStart(server.log)
