"""Who computes a layer: our kernels or vLLM's, for each token count.

That is decided here, once the layer is loaded: before the audit, before vLLM measures its memory,
and before it captures CUDA graphs.
"""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed import get_dp_group, get_pcp_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_kernels import reference
from moe_plugin import settings
from moe_plugin.adapter import seams
from moe_plugin.adapter.layers import device
from moe_plugin.adapter.layers.experts import Beside
from moe_plugin.adapter.layers.own_classes import adopt
from moe_plugin.adapter.layers.readers import Unreadable
from moe_plugin.adapter.layers.routed_experts import PluginRoutedExperts
from moe_plugin.adapter.layers.routers import PluginRouter
from moe_plugin.adapter.layers.stage import Stage
from moe_plugin.race import speed, store
from moe_plugin.race.speed import EVERY_COUNT, Ranges, Speed
from moe_plugin.race.trial import Failed

COLD_LAYERS = 4  # the race's calls take turns on up to this many layers of one kind


@dataclass(frozen=True)
class Outcome:
    """What one kind of layer gets.

    Attributes:
        refusal: Why our experts do not serve at all, whatever the times.
        router_refusal: The same for our routing.
        untimed: Why there was no race, where ours serve without one.
        experts, routing: The times, and who serves. Empty if there was no race.
        tuning: This rank's tiles.
    """

    refusal: str | None = None
    router_refusal: str | None = None
    untimed: str | None = None
    experts: Speed = ()
    routing: Speed = ()
    tuning: str | None = None

    @property
    def ranges(self) -> Ranges:
        """The token counts that our experts serve."""
        if self.refusal:
            return ()
        return speed.our_ranges(self.experts) if self.experts else EVERY_COUNT


_outcomes: dict[str, Outcome] = {}  # by kind of layer


def settle(runner: Any, vllm_config: Any) -> None:
    """Call this after every load of the runner's weights. It may be called more than once.

    The first call decides, together with the other ranks. After a reload the decision stands,
    because CUDA graphs have captured it.
    """
    seams.check("loaded")
    layer, router = runner.routed_experts, runner.router
    adopt(layer)
    if not (isinstance(layer, PluginRoutedExperts) or isinstance(router, PluginRouter)):
        return
    stage, refusal = _stage(runner, vllm_config)
    first = outcome_of(runner) is None
    if first:
        vars(runner)["_outcome"] = _decide(stage, refusal)
        if isinstance(router, PluginRouter):
            router.settle(runner._outcome.routing, runner._outcome.router_refusal)
    elif refusal and not runner._outcome.refusal:
        vars(runner)["_outcome"] = replace(runner._outcome, refusal=refusal)
    if (beside := stage.beside) is not None:
        beside.tune(runner._outcome.tuning)
        beside.ranges = runner._outcome.ranges
        if first:
            _leave_room_for_vllm(stage, runner._outcome)
    if isinstance(layer, PluginRoutedExperts):
        layer.beside = None if runner._outcome.refusal else beside


def outcome_of(runner: Any) -> Outcome | None:
    """None until the runner is settled."""
    return vars(runner).get("_outcome")


def _stage(runner: Any, vllm_config: Any) -> tuple[Stage, str | None]:
    """The runner's stage, and why our experts are not on it if they are not."""
    layer, beside = runner.routed_experts, None
    refusal: str | None
    if settings.mode() == "audit":
        refusal = "MOE_PLUGIN_MODE=audit"
    elif not isinstance(layer, PluginRoutedExperts):
        refusal = f"the model has its own {type(layer).__name__}"
    elif not (refusal := device.unsupported()):
        try:
            beside = Beside(layer, vllm_config)
        except Unreadable as reason:
            refusal = str(reason)
    return Stage(runner, beside, vllm_config), refusal


def _decide(stage: Stage, refusal: str | None) -> Outcome:
    mine, news = _on_this_rank(stage)
    if mine.refusal and stage.beside is not None:  # our routing may still do
        refusal, stage = mine.refusal, Stage(stage.runner, None, stage.vllm_config)
        mine, news = _on_this_rank(stage)
    router_refusal = getattr(stage.runner.router, "stock_reason", None) or mine.refusal
    mine = replace(mine, refusal=refusal, router_refusal=router_refusal)
    agreed = _agree(mine, stage.vllm_config)
    # With every rank's times in the file, a later start chooses the same whichever rank wrote it.
    if news is not None and _fits(agreed, stage):
        raced = store.Raced(experts=agreed.experts, routing=agreed.routing)
        store.save_race(news, stage.device, raced)
    return agreed


def _on_this_rank(stage: Stage) -> tuple[Outcome, dict[str, Any] | None]:
    """The outcome, and the conditions to remember it under if it has only just been raced."""
    if stage.beside is None and stage.router is None:
        return Outcome(), None
    untimed = "MOE_PLUGIN_MODE=force" if settings.mode() == "force" else None
    if device.interpreted():
        untimed = untimed or "MOE_KERNELS_INTERPRET=1"
    key = json.dumps([stage.conditions, untimed, device.implementation(), str(store.folder())])
    if key in _outcomes:
        return _outcomes[key], None
    if stage.beside is not None and not _gives_numbers(stage.beside):
        return Outcome("the weights are zero or not finite, so ours cannot be checked"), None

    tuned = None
    if stage.beside is not None and not (stage.layer.batched or stage.layer.batch_invariant):
        tuned = store.lookup_tuning(stage.layer, stage.device)
    tuning, conceded = (tuned.tuning, tuned.conceded) if tuned else (None, ())
    conditions = stage.conditions | {"tuning": tuning, "conceded": conceded}
    known: Any = None if untimed else store.lookup_race(conditions, stage.device)
    races = not untimed and not (known and _fits(known, stage))

    def check_and_race() -> Outcome:
        with stage.running():
            if stage.beside is not None and (races or untimed or speed.our_ranges(known.experts)):
                stage.beside.tune(tuning)
                stage.check()
            if untimed:
                return Outcome(untimed=untimed, tuning=tuning)
            result = stage.race(_alike(stage), tuning, conceded) if races else known
        return Outcome(experts=result.experts, routing=result.routing, tuning=tuning)

    what = "experts kernels" if stage.beside is not None else "routing kernel"
    try:
        if races and (reason := _cannot_race(stage)):
            raise Failed(reason)
        outcome = device.trial(what, stage.layer.facts() | {"tuning": tuning}, check_and_race)
    except Failed as failure:
        outcome = Outcome(refusal=str(failure))
    if stage.device.type == "cuda":
        torch.cuda.empty_cache()
    _outcomes[key] = outcome
    return outcome, conditions if races and not outcome.refusal else None


def _fits(result: Outcome | store.Raced, stage: Stage) -> bool:
    """Whether `result` has times for just the parts of ours that are on the stage."""
    return (bool(result.experts), bool(result.routing)) == (bool(stage.beside), bool(stage.router))


def _cannot_race(stage: Stage) -> str | None:
    if stage.graph_tokens and stage.vllm_config.model_config.enable_cumem_allocator:
        return (
            "CUDA graphs cannot be timed while weights load into sleep mode's memory pool; start "
            "once without it, and the race's result is remembered"
        )
    return None


def _gives_numbers(beside: Beside) -> bool:
    """Weights that the checkpoint lacks are the audit's to report, and are no fault of ours."""
    matrices = (reference.matrix(beside.experts, name, 0) for name in ("w13", "w2"))
    return all(matrix.isfinite().all() and matrix.any() for matrix in matrices)


def _alike(stage: Stage) -> list[Stage]:
    """Other loaded layers of the same kind."""
    layers = stage.vllm_config.compilation_config.static_forward_context.values()
    stages = (
        _stage(runner, stage.vllm_config)[0]
        for runner in layers
        if isinstance(runner, MoERunner) and runner is not stage.runner and not outcome_of(runner)
    )
    same = (other for other in stages if other.beside and other.conditions == stage.conditions)
    return list(itertools.islice(same, COLD_LAYERS - 1)) if stage.beside else []


def _agree(mine: Outcome, vllm_config: Any) -> Outcome:
    """Ranks that share a layer must route alike, or their shards would add up different experts.

    Every rank comes here once for each layer, whatever it has found, so none waits in vain.
    """
    groups = [get_tp_group(), get_pcp_group()]
    if not vllm_config.parallel_config.enable_elastic_ep:  # there, new ranks load on their own
        groups.append(get_dp_group())
    for group in groups:
        if len(outcomes := gather(mine, group.cpu_group)) > 1:
            mine = replace(
                mine,
                refusal=mine.refusal or _elsewhere(each.refusal for each in outcomes),
                router_refusal=mine.router_refusal
                or _elsewhere(each.router_refusal for each in outcomes),
                experts=speed.agree([each.experts for each in outcomes]),
                routing=speed.agree([each.routing for each in outcomes]),
            )
    return mine


def gather(mine: Outcome, group: Any) -> list[Outcome]:
    outcomes = [mine] * torch.distributed.get_world_size(group)
    if len(outcomes) > 1:
        torch.distributed.all_gather_object(outcomes, mine, group=group)
    return outcomes


def _elsewhere(refusals: Any) -> str | None:
    reason = next(filter(None, refusals), None)
    return reason and f"on another rank, {reason.removeprefix('on another rank, ')}"


def _leave_room_for_vllm(stage: Stage, outcome: Outcome) -> None:
    """Run vLLM's experts once on the largest batch that they will get, if a larger one is ours."""
    theirs = [span.last for span in outcome.experts if not span.ours]
    if theirs and speed.within(outcome.ranges, stage.max_tokens) and not settings.cpu_host():
        with stage.running():
            stage.size_vllms_workspace(min(theirs[-1], stage.moe.max_num_tokens))
