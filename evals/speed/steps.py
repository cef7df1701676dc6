"""The steps of a run. Each returns whether it finished, and passes over what the journal has."""

import hashlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from moe_plugin.commands.tune import BUDGET_SECONDS, vllms_layer
from moe_plugin.race import timing, tuner
from moe_plugin.race.journal import Journal, Result, supervise

from .. import server
from ..errors import EvalError
from . import bootstrap, layers, results
from .suite import Job

REHEARSAL_BYTES = 10 * 2**30  # of GPU memory, for the widest layer at the most tokens
TEST_FILE_SECONDS = 480


@dataclass(frozen=True)
class Session:
    """`folder` holds the journals and the logs. `deadline` is a `time.time()`."""

    device: torch.device
    folder: Path
    out: Path
    deadline: float | None = None
    processes: int | None = None
    native: bool = False

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    def run(self, job: Callable[[Journal], None]) -> bool:
        return supervise(job, self.journal, self.deadline)

    def measure(self, jobs: Sequence[Job]) -> bool:
        save = partial(results.save, self.out, results.describe(self.device, self.native))
        if self.native:  # a process for each layer, because peers keep their copies of its weights
            return all(self.run(partial(layers.measure, [job], self.device, save)) for job in jobs)
        return self._rehearse(jobs) and self.run(partial(layers.measure, jobs, self.device, save))

    def test(self, paths: Sequence[Path]) -> bool:
        files = [file for p in paths for file in (sorted(p.rglob("test_*.py")) or [p])]
        return self.run(partial(_test_files, files, self.folder))

    def tune(self, job: Job) -> bool:
        """`moe-plugin tune` as a user gets it, but its file is only for this run's servers."""
        journal, key = Journal(self.journal), ("tune", job.layer.name)
        if key in journal.results:
            return True
        seconds = BUDGET_SECONDS
        if self.deadline and self.deadline - time.time() < seconds:
            return False
        counts = tuner.TOKENS if self.device.type == "cuda" else job.tokens
        os.environ["MOE_PLUGIN_TUNING_DIR"] = str(self.folder / "tuning")
        work = partial(tuner.tune, job.layer, self.device, vllms_layer, seconds, counts)
        journal.attempt(key, work, hang=0)
        return True

    def _rehearse(self, jobs: Sequence[Job]) -> bool:
        """Compiling takes far longer than timing, and unlike timing it can share the GPU."""
        processes = self.processes or 1
        if self.device.type == "cuda" and not self.processes:
            memory = torch.cuda.get_device_properties(self.device).total_memory
            processes = min(timing.cores() // 2, memory // REHEARSAL_BYTES)
        if min(processes, len(jobs)) < 2:
            return True

        def rehearse(job: Job) -> bool:
            path = self.folder / f"rehearsal-{hashlib.sha256(repr(job).encode()).hexdigest()[:12]}"
            if ("done",) not in Journal(path).results:
                if not supervise(partial(layers.rehearse, job, self.device), path, self.deadline):
                    return False
                Journal(path).record(("done",), {})
            return True

        print(f"Compiling for {len(jobs)} layers in {processes} processes", flush=True)
        pool = ThreadPoolExecutor(processes)
        try:
            return all(list(pool.map(rehearse, jobs)))
        finally:
            pool.shutdown(cancel_futures=True)


def _test_files(files: Sequence[Path], logs: Path, journal: Journal) -> None:
    for file in files:
        name = os.path.relpath(file, bootstrap.ROOT)
        journal.attempt(("tests", name), partial(_test_file, name, logs), hang=0)


def _test_file(name: str, logs: Path) -> Result:
    print(f"Testing {name}", flush=True)
    command = [sys.executable, "-m", "pytest", "-q", name]
    # The kernels' tests mostly wait for the compiler. The others may need the whole GPU.
    if name.startswith("tests/kernels") and find_spec("xdist") and timing.cores() >= 4:
        command += ["-n", str(min(timing.cores() // 2, 8))]
    environment = {key: value for key, value in os.environ.items() if key != bootstrap.INTERPRET}
    log = logs / f"{name.replace('/', '-')}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=bootstrap.ROOT, env=environment, stdout=output, stderr=output
        )
        try:
            code = process.wait(TEST_FILE_SECONDS)
        finally:
            process.send_signal(signal.SIGINT)  # lets the tests stop their own servers
            with suppress(subprocess.TimeoutExpired):
                process.wait(server.STOP_SECONDS)
            process.kill()
    lines = log.read_text(errors="replace").strip().splitlines() or ["no output"]
    if code:
        raise EvalError("\n".join([f"{lines[-1]} (see {log})", *lines[-20:-1]]))
    return {"summary": lines[-1]}
