"""`make mutations`: plant faults in a copy of our code, one at a time. Tests must catch each."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
KERNELS = "kernels/moe_kernels/gpu"
ROUTING = f"{KERNELS}/routing.py", "tests/kernels/test_routing.py"
PATHS_TESTS = "tests/kernels/test_batch_paths.py"
VARIANTS_TESTS = "tests/kernels/test_gpu_variants.py"
HOPPER_TESTS = "tests/kernels/test_hopper.py"
# fault: (source file, the tests that should notice, right text, wrong text)
FAULTS = {
    "factor dropped": (*ROUTING, "weight *= ROUTER.factor", "weight *= 1.0"),
    "factor doubled": (
        "moe_plugin/adapter/layers/runner.py",
        "tests/plugin/test_against_vllm.py",
        "        if self._shared_experts is None:\n",
        "        routed *= self.routed_scaling_factor\n        if self._shared_experts is None:\n",
    ),
    "bias added twice": (*ROUTING, "biased += tl.load(", "biased += 2 * tl.load("),
    "bias in the weights": (
        *ROUTING,
        "    weight = weigh(scores, slot >= 0, ROUTER)\n",
        "    if bias is not None:\n"
        "        scores += tl.load(bias + expert, exists, other=0.0).to(tl.float32)\n"
        "    weight = weigh(scores, slot >= 0, ROUTER)\n",
    ),
    "groups masked with zero": (*ROUTING, "ROUTER), keys, EXCLUDED)", "ROUTER), keys, 0)"),
    "gate and up swapped": (
        f"{KERNELS}/arithmetic.py",
        "tests/kernels/test_experts.py",
        "    if LAYER.limit > 0:\n",
        "    gate, up = up, gate\n    if LAYER.limit > 0:\n",
    ),
    "a block scale off by one": (
        f"{KERNELS}/weights.py",
        "tests/kernels/test_experts.py",
        "        index = group\n",
        "        index = tl.maximum(group - 1, 0)\n",
    ),
    "UE8M0 read as signed": (
        f"{KERNELS}/operands.py",
        "tests/kernels/test_formats.py",
        "scale.to(tl.int32) << 23",
        "scale.to(tl.int8).to(tl.int32) << 23",
    ),
    "a down item that does not wait for its input": (
        f"{KERNELS}/hopper/queue.py",
        HOPPER_TESTS,
        'sem="acquire") < WORK.gate_up_parts:',
        'sem="acquire") < WORK.gate_up_parts - 1:',
    ),
    "a stage released while it is read": (
        f"{KERNELS}/hopper/ring.py",
        HOPPER_TESTS,
        "        product = hopper.warpgroup_mma_wait(0, deps=(pending,))\n"
        "        _release(ring, stage)\n",
        "        _release(ring, stage)\n"
        "        product = hopper.warpgroup_mma_wait(0, deps=(pending,))\n",
    ),
    "streamed up rows under the gate's scale": (
        f"{KERNELS}/hopper/decode.py",
        HOPPER_TESTS,
        "scales + group + INNER // GROUP * GROUPS",
        "scales + group",
    ),
    "decode drops a part's sum": (
        f"{KERNELS}/decode.py",
        "tests/kernels/test_experts.py",
        "tl.static_range(PARTS)",
        "tl.static_range(1, PARTS)",
    ),
    "the sort counts a chunk before itself": (
        f"{KERNELS}/sort.py",
        "tests/kernels/test_experts.py",
        "chunk < program, found",
        "chunk <= program, found",
    ),
    "a grouped product takes the next group's scale": (
        f"{KERNELS}/grouped_tile.py",
        "tests/kernels/test_experts.py",
        "index = group * LAYER.group // X_GROUP",
        "index = (group + 1) % GROUPS * LAYER.group // X_GROUP",
    ),
    "the sort ranks pairs backwards": (
        f"{KERNELS}/sort.py",
        PATHS_TESTS,
        "index[:, None] < index[None, :]",
        "index[:, None] > index[None, :]",
    ),
    "a tail takes one row too many": (
        f"{KERNELS}/table.py",
        PATHS_TESTS,
        "(tile.count <= TILE.tail) == TAIL",
        "(tile.count <= TILE.tail + 1) == TAIL",
    ),
    "the fused product reuses a group's scale": (
        f"{KERNELS}/grouped_tile.py",
        PATHS_TESTS,
        "scale = inner[group][1]",
        "scale = inner[0][1]",
    ),
    "every chunk takes the first columns": (
        f"{KERNELS}/grouped_gemm.py",
        PATHS_TESTS,
        "first_tile=first_column // tile.rows",
        "first_tile=0",
    ),
    "every band of a folded tile adds the bias": (
        f"{KERNELS}/decode.py",
        VARIANTS_TESTS,
        "biased=row_band == 0",
        "biased=None",
    ),
    "rows swap their zero points": (
        f"{KERNELS}/formats/int4.py",
        VARIANTS_TESTS,
        "rows % 2 == 0",
        "rows % 2 == 1",
    ),
    "a CPU tile drops its earlier columns": (
        "kernels/moe_kernels/cpu/intrinsics.py",
        "tests/kernels/test_native.py",
        "builder.select(is_first, sums, total)",
        "sums",
    ),
    "cached CPU variants share a name": (
        "kernels/moe_kernels/cpu/native.py",
        "tests/kernels/test_native.py::test_the_cache_keeps_formats_apart_and_may_be_damaged",
        "repr((variant, cpu))",
        "repr(cpu)",
    ),
    "the audit passes any factor": (
        "moe_plugin/audit/measure.py",
        "tests/plugin/test_audit.py",
        "not wrong and same(self.factor, factor) and",
        "not wrong and",
    ),
    "the audit passes a scaled shared expert": (
        "moe_plugin/audit/measure.py",
        "tests/plugin/test_planted_routing.py",
        "(self.rest is None or same(self.rest, 1))",
        "True",
    ),
    "the audit passes any expert": (
        "moe_plugin/audit/one_expert.py",
        "tests/plugin/test_every_expert.py",
        "return near and (",
        "return True or (",
    ),
    "the audit passes any activation": (
        "moe_plugin/audit/one_expert.py",
        "tests/plugin/test_checkpoints.py",
        "if doubt < MOST_DOUBT",
        "if False",
    ),
    "the audit passes any slice": (
        "moe_plugin/audit/parts.py",
        "tests/plugin/test_every_expert.py",
        "if error > oracle.facts.noise",
        "if False",
    ),
    "the audit misses an unwritten parameter": (
        "moe_plugin/adapter/blocks/written.py",
        "tests/plugin/test_checkpoints.py",
        "if left.any():",
        "if False:",
    ),
    "the race gives ours a tie": (
        "moe_plugin/race/contest.py",
        "tests/plugin/test_race.py",
        "won = ours <= (1 - MARGIN) * (vllm - saved)",
        "won = ours <= vllm - saved",
    ),
    "the last token skipped": (
        f"{KERNELS}/combine.py",
        "tests/kernels/test_experts.py",
        "(token < tokens) & ",
        "(token < tokens - 1) & ",
    ),
}


def first_failure(copy, *tests):
    """The first test that fails in the copy, or None."""
    paths = {"PYTHONPATH": f"{copy}{os.pathsep}{copy / 'kernels'}", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-rf", "--tb=no", *tests],
        cwd=copy,
        env=os.environ | paths | {"MOE_PLUGIN_CPU": "1"},
        capture_output=True,
        text=True,
    )
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED ")]
    if done.returncode and not failures:
        sys.exit(f"the tests did not run:\n{done.stdout}{done.stderr}")
    return failures[0].removeprefix("FAILED ").partition(" - ")[0] if failures else None


def main():
    survivors = 0
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("evals", "kernels", "moe_plugin", "tests"):
            shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for fault in sys.argv[1:] or FAULTS:
            source, tests, right, wrong = FAULTS[fault]
            text = (ROOT / source).read_text()
            if text.count(right) != 1:
                sys.exit(f"{source} no longer holds {right!r} once; update this fault")
            (copy / source).write_text(text.replace(right, wrong))
            failure = first_failure(copy, tests)
            (copy / source).write_text(text)
            if failure and first_failure(copy, failure):
                sys.exit(f"{failure} fails even without a fault")
            survivors += failure is None
            print(f"{fault}: {f'caught by {failure}' if failure else 'NOT CAUGHT'}", flush=True)
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
