"""Time our kernels against every peer: the Triton kernels on a GPU, or else the native CPU ones.

With no GPU, `all`, `--tuned` and `--toy` rehearse the GPU's flow at toy sizes in the interpreter.

modes:
  layers    the layer and routing benchmark (default)
  serve     `vllm serve` with the plugin on and off; on a CPU, Granite beside transformers
  all       the GPU tests and every measurement; run it again to go on where it stopped
  inspect   count what the compiled GPU kernels are made of, with no GPU
  render    put the results in --out into docs/performance.md, or a CPU's into cpu-performance.md

exit codes: 0 done; 1 done, but something of ours failed; 2 could not run; 3 out of time
"""

import argparse
import contextlib
import dataclasses
import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from moe_plugin import settings
from moe_plugin.commands.model_layer import in_format, model_layer
from moe_plugin.commands.tune import add_layer_arguments, positive
from moe_plugin.model_config import ConfigError
from moe_plugin.race import store
from moe_plugin.race.journal import Journal, WorkerError
from moe_plugin.race.workload import SKEWS

from .. import IN_CLONE, command_name
from ..errors import EvalError
from . import bootstrap, models, peers, results, suite, tables
from .cpu_serving import CpuServing
from .serving import STARTS, Serving
from .shapes import SHAPES
from .steps import Session

MODES = ("layers", "serve", "all", "inspect", "render")
STEPS = ("tests", "layers", "sweep", "tune", "serve")
TESTS = [bootstrap.ROOT / "tests" / name for name in ("kernels", "gpu")]
DOCS = bootstrap.ROOT / "docs" / "performance.md"
CPU_DOCS = DOCS.with_name("cpu-performance.md")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command_name("speed"),
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument

    def many(flag: str, help: str, **options: Any) -> None:
        add(flag, nargs="+", help=help, **options)

    add("mode", nargs="?", default="layers", choices=MODES)
    add("--out", type=Path, metavar="FILE", help="the JSON; the plot goes beside it")
    many("--shapes", "names, or experts,hidden,shard,top_k[,local experts]", default=[])
    many("--models", "hub names, folders or config.json files", default=[])
    add_layer_arguments(parser)
    many("--formats", "such as fp8_block, fp8_tensor+static or bf16+gelu")
    many("--tokens", "token counts", type=positive)
    many("--ops", "what to time", choices=suite.OPS)
    many("--routing", "how tokens choose experts", choices=SKEWS, dest="draws")
    many(
        "--peers",
        "whom to time",
        choices=[*peers.LAYER, *peers.ROUTING, *peers.CPU, "none"],
        metavar="PEER",
    )
    add("--tuned", action="store_true", help="compare the rule's tiles with a sweep's")
    many("--served", "the models to serve", choices=models.MODELS, default=list(models.MODELS))
    many("--starts", "what to measure of each served model", choices=STARTS, default=STARTS)
    add("--vllm-arguments", type=shlex.split, default=[], metavar="'...'", help="for the servers")
    steps = [step for step in STEPS if IN_CLONE or step != "tests"]  # the tests are not installed
    many("--steps", "the steps of `all`, in this order", choices=steps, default=steps)
    many("--tests", "the tests of `all`", type=Path, default=TESTS, metavar="PATH")
    add("--toy", action="store_true", help="with no GPU, rehearse the GPU's flow at toy sizes")
    add("--threads", type=positive, metavar="N", help="for every contender on a CPU")
    add("--seconds", type=positive, help="stop after this long")
    add("--work", type=Path, metavar="DIR", help="keep progress and logs here, and go on from them")
    add("--retry", action="store_true", help="attempt again what failed or was missing")
    add("--processes", type=positive, metavar="N", help="how many layers compile at once")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        if arguments.mode == "inspect":
            return inspect(arguments)
        return render(arguments.out) if arguments.mode == "render" else run(arguments)
    except (EvalError, ConfigError, WorkerError, OSError) as error:
        print(f"{command_name('speed')}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def run(arguments: argparse.Namespace) -> int:
    device = torch.device("cpu" if settings.cpu_host() else "cuda:0")
    everything = arguments.mode == "all"
    toy = device.type == "cpu" and (everything or arguments.toy or arguments.tuned)
    native = device.type == "cpu" and not toy
    os.environ[bootstrap.INTERPRET] = str(int(toy))
    if arguments.threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(arguments.threads)
        torch.set_num_threads(arguments.threads)
    machine = results.describe(device, native)
    name = store.slug(machine["gpu"] if native else store.device_name(device))
    published = IN_CLONE and everything and not toy
    home = bootstrap.ROOT / "evals" / "results" if published else bootstrap.BUILD
    out = arguments.out or home / f"{'speed' if everything else arguments.mode}-{name}.json"
    work = arguments.work or (bootstrap.BUILD if everything else None)
    deadline = arguments.seconds and time.time() + arguments.seconds

    with contextlib.nullcontext(work) if work else tempfile.TemporaryDirectory() as root:
        # Figures from another GPU or other kernels are never taken up.
        folder = Path(root, f"{name}-{machine['versions']['kernels']}").resolve()
        session = Session(device, folder, out, deadline, arguments.processes, native)
        steps = plan(arguments, session, toy)
        print(machine["gpu"], flush=True)
        if arguments.retry:
            Journal(session.journal).forget_failures()
        results.save(out, machine, Journal(session.journal))  # a bad path fails before the work
        try:
            finished = all(step() for step in steps)
        finally:
            report = results.save(out, machine, Journal(session.journal))

    print(tables.markdown(report), f"Wrote {out}", sep="\n\n")
    draw(report, out)
    if not finished:
        print("Out of time. " + ("Run it again to go on." if work else "With --work it can go on."))
        return 3
    return int(any(results.our_failures(report)))


def plan(arguments: argparse.Namespace, session: Session, toy: bool) -> list[Callable[[], bool]]:
    def sized(jobs: Sequence[suite.Job]) -> list[suite.Job]:
        jobs = [suite.native(job) if session.native else job for job in jobs]
        given = {name: getattr(arguments, name) for name in ("tokens", "ops", "draws", "peers")}
        changes = {name: value for name, value in given.items() if value}
        jobs = [dataclasses.replace(job, **changes) for job in jobs]
        return [suite.toy(job) if toy else job for job in jobs]

    def swept(jobs: Sequence[suite.Job], **changes: Any) -> list[suite.Job]:
        return [dataclasses.replace(job, tuned=True, **changes) for job in jobs]

    chosen = chosen_jobs(arguments, session.native)
    on_gpu = suite.standard() + suite.longest() + suite.other_formats()
    timed = sized(chosen or (suite.on_cpu() if session.native else on_gpu))
    sweeps = swept(sized(chosen or suite.held_out() + suite.standard()), ops=())
    serving = Serving(
        arguments.served, session.folder, toy, arguments.vllm_arguments, arguments.starts
    )
    steps = {
        "tests": lambda: session.test(arguments.tests),
        "layers": lambda: session.measure(timed),
        "sweep": lambda: session.measure(sweeps),
        "tune": lambda: session.tune(timed[0]),
        "serve": lambda: session.run(CpuServing(session.folder) if session.native else serving),
    }
    if arguments.mode == "all":
        return [steps[name] for name in arguments.steps]
    if arguments.mode == "layers" and arguments.tuned:
        return [lambda: session.measure(swept(sized(chosen or suite.held_out())))]
    return [steps[arguments.mode]]


def chosen_jobs(arguments: argparse.Namespace, native: bool = False) -> list[suite.Job]:
    """Each shape and model in each format. Empty if the arguments name none of the three."""
    if not (arguments.shapes or arguments.models or arguments.formats):
        return []
    named = [suite.named_layer(text) for text in arguments.shapes]
    if not named and not arguments.models:
        named = [suite.named_layer(name) for name in (suite.CPU_SHAPES if native else SHAPES)]
    labels = arguments.formats or [None]
    named += [model_layer(model, arguments, labels[0]) for model in arguments.models]
    return [
        suite.Job(in_format(layer, label), ops=["layer"] if index else suite.OPS)
        for index, label in enumerate(labels)
        for layer in named
    ]


def inspect(arguments: argparse.Namespace) -> int:
    from . import counts

    described = [job.layer for job in chosen_jobs(arguments) or suite.standard()[:1]]
    print(counts.inspect(described, arguments.tokens or counts.TOKENS))
    return 0


def render(path: Path | None) -> int:
    if not IN_CLONE:
        raise EvalError("render updates the project's own docs, so it needs a clone")
    if path is None:
        raise EvalError("render needs the results, as --out FILE")
    try:
        report = json.loads(path.read_bytes())
        page = CPU_DOCS if report["gpu"].startswith(results.CPU) else DOCS
        tables.update_docs(page, report, path.stem)
    except (ValueError, LookupError, TypeError) as error:
        raise EvalError(f"{path} is not a results file: {error!r}") from error
    print(f"Updated {page}")
    return 0


def draw(report: results.Report, out: Path) -> None:
    try:
        from .plot import plot
    except ImportError as error:
        print(f"No plot: {error}")
        return
    if path := plot(report, out.with_suffix(".png")):
        print(f"Wrote {path}")
