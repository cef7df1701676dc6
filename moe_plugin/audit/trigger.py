"""Running the audit after every load and reload, and keeping what it found.

vLLM ends each load by calling `process_weights_after_loading` on every module, children first.
PyTorch tells us which block owns a runner, of any class, and we extend that block's method.
"""

import time
import weakref
from dataclasses import asdict, replace
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_plugin.adapter.layers.settle import settle
from moe_plugin.audit.report import Finding, Parts, describe, parts_of
from moe_plugin.audit.site import Site
from moe_plugin.audit.verdict import audit
from moe_plugin.log import logger
from moe_plugin.quirks import BYPASSES_RUNNER

_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
_reports: weakref.WeakKeyDictionary[nn.Module, tuple[str, Parts, Finding, float]]
_reports = weakref.WeakKeyDictionary()
_firsts: weakref.WeakValueDictionary[Any, nn.Module] = weakref.WeakValueDictionary()


class Refusal(RuntimeError):
    """This layer would serve wrong answers."""


def install() -> None:
    register_module_module_registration_hook(_on_child)


def report_of(layer: nn.Module) -> dict[str, Any]:
    name, parts, finding, seconds = _reports[layer]
    return {"layer": name, **asdict(parts), **asdict(finding), "audit_seconds": round(seconds, 4)}


def worker_status(worker: Any) -> dict[str, Any]:
    """Called on each worker, by name, through vLLM's `collective_rpc`."""
    return {
        "data_parallel_rank": worker.parallel_config.data_parallel_index,
        "pipeline_rank": get_pp_group().rank_in_group,
        "tensor_rank": get_tp_group().rank_in_group,
        "rank": worker.rank,
        "layers": [report_of(layer) for layer in _reports],
    }


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Models are built from the leaves up, so this follows each runner to the model's root."""
    if child is None or child in _owners:
        return
    if isinstance(child, MoERunner):
        _audit_after_loading(parent, child)
    elif type(child).__name__.endswith(BYPASSES_RUNNER):
        _report_bypass(child, name)
    elif not vars(child).get("_holds_moe"):
        return
    _owners[child] = weakref.ref(parent)
    vars(parent)["_holds_moe"] = True


def _audit_after_loading(block: nn.Module, runner: MoERunner) -> None:
    own_hook = getattr(block, "process_weights_after_loading", lambda: None)
    vllm_config = get_current_vllm_config()

    def hook() -> None:
        own_hook()
        settle(runner, vllm_config)
        owners = [block]
        while owners[-1] in _owners and (owner := _owners[owners[-1]]()) is not None:
            owners.append(owner)
        _run(Site(runner, tuple(owners), vllm_config))

    vars(block)["process_weights_after_loading"] = hook


def _run(site: Site) -> None:
    runner, started = site.runner, time.perf_counter()
    earlier = _reports[runner][2] if runner in _reports else None
    # A captured graph would go on replaying the layer as it was.
    graphs = site.vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    captured = earlier is not None and graphs
    kind = (type(site.block), type(site.method), type(site.kernel))
    finding = audit(
        site,
        thorough=_is_first(site, kind),
        may_repair=not captured,
        earlier_repairs=earlier.repairs if earlier else (),
    )
    if captured and finding.verdict == "refused":
        advice = "No repair reaches CUDA graphs already captured: restart with these weights."
        finding = replace(finding, detail=f"{finding.detail} {advice}")
    parts = parts_of(site)
    _reports[runner] = (runner.layer_name, parts, finding, time.perf_counter() - started)

    if finding.verdict == "refused":
        _refuse(runner.layer_name, finding, serving=earlier is not None)
    elif _is_first(site, (parts, finding.verdict, finding.expected_factor, finding.detail)):
        log = logger.info if finding.verdict == "ok" else logger.warning
        log("moe-plugin: %s and layers like it: %s", runner.layer_name, describe(parts, finding))


def _is_first(site: Site, kind: Any) -> bool:
    return _firsts.setdefault((id(site.owners[-1]), kind), site.runner) is site.runner


def _refuse(layer: str, finding: Finding, serving: bool) -> None:
    message = f"moe-plugin refuses to serve {layer}: "
    if finding.expected_factor is not None:
        measured = (
            "nothing" if finding.measured_factor is None else f"{finding.measured_factor:.4g}"
        )
        message += (
            f"expected routed_scaling_factor {finding.expected_factor:g}, measured {measured}; "
        )
    message += f"{finding.detail} MOE_PLUGIN_MODE=off serves it unchecked."
    logger.error(message)
    # vLLM would hand an exception to whoever asked for the reload, and go on serving.
    raise SystemExit(message) if serving else Refusal(message)


def _report_bypass(module: nn.Module, name: str) -> None:
    kind, reason = type(module).__name__, "it goes around vLLM's MoE layer"
    parts, finding = Parts(kind, kind, reason, kind, reason), Finding("unverified", detail=reason)
    _reports[module] = (getattr(module, "prefix", name), parts, finding, 0.0)
    if _firsts.setdefault(kind, module) is module:
        logger.warning("moe-plugin: %s", describe(parts, finding))
