"""vLLM's Triton experts with searched tiles, for the block-FP8 layers that it ships none for."""

import contextlib
import math
from functools import partial

from triton.runtime.errors import OutOfResources
from vllm.model_executor.layers import fused_moe as package
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

from moe_kernels import reference
from moe_plugin.adapter.rivals.layer import VllmLayer
from moe_plugin.adapter.rivals.triton_launches import default_tiles
from moe_plugin.patching import patched
from moe_plugin.race import timing
from moe_plugin.race.journal import Result, Unavailable
from moe_plugin.race.workload import Case, Workload

DTYPE = "fp8_w8a8"
Tiles = dict[str, int]


class TunedTriton(VllmLayer):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, "triton", e8m0=False)
        experts = workload.copies[0]
        if experts.block_shape is None:
            raise Unavailable("its tiles are searched for block FP8 only")
        if get_moe_configs(experts.num_local, experts.intermediate, DTYPE, *experts.block_shape):
            raise Unavailable("vLLM ships tiles for this layer, and vllm-triton uses them")
        self.best: dict[int, Tiles] = {}

    def measure(self, case: Case) -> Result:
        if case.tokens not in self.best:
            with self.running():
                self.best[case.tokens] = self._search(case)
        with _using(self.best[case.tokens]):
            return super().measure(case) | {"tiles": self.best[case.tokens]}

    def _search(self, case: Case) -> Tiles:
        """From vLLM's default: first the size of a tile, then its pipeline and order."""
        default = default_tiles(self.workload.copies[0], self.workload.layer.top_k, case.tokens)
        usual = default["BLOCK_SIZE_M"]
        shapes = [
            {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "num_warps": 8 if m * n >= 128 * 128 else 4}
            for m in (16, 32, 64, 128)
            for n in (64, 128, 256)
            if usual // 4 <= m <= 2 * usual and m * n <= 128 * 128
        ]
        pipelines = [{"num_stages": stages} for stages in (3, 4, 5)]
        orders = [{"GROUP_SIZE_M": group} for group in (1, 32)]
        best = self._fastest(case, [default | change for change in shapes])
        return self._fastest(case, [best | change for change in pipelines + orders])

    def _fastest(self, case: Case, candidates: list[Tiles]) -> Tiles:
        # While compiling no Triton kernel runs, so the ids must not come from one.
        batch = case.batches[0]
        choices = reference.grouped_topk(batch.logits, self.workload.routing)

        def launch(tiles: Tiles) -> None:
            with _using(tiles):
                self.experts(batch, *choices)

        def microseconds(tiles: Tiles) -> float:
            with _using(tiles), contextlib.suppress(OutOfResources):
                return case.time(self)[0]
            return math.inf

        timing.compile_together(partial(launch, tiles) for tiles in candidates)
        return min(candidates, key=microseconds)


def _using(tiles: Tiles) -> contextlib.AbstractContextManager[object]:
    """vLLM's `override_config` would leave them in force after an error."""
    return patched(package, _config=tiles)
