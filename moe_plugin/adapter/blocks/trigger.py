"""Running the audit after every load and reload, and keeping what it found.

vLLM ends each load by calling `process_weights_after_loading` on every module, children first.
PyTorch tells us which block owns a runner, of any class, and we extend that block's method.
"""

import time
import weakref
from dataclasses import asdict, dataclass, replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moe_plugin import settings
from moe_plugin.adapter.blocks import sources
from moe_plugin.adapter.blocks.site import VllmSite
from moe_plugin.adapter.layers.served import ServedBy, served_by
from moe_plugin.adapter.layers.settle import settle
from moe_plugin.audit.report import Finding
from moe_plugin.audit.site import Source
from moe_plugin.audit.verdict import audit
from moe_plugin.log import logger, printable
from moe_plugin.quirks import BYPASSES_RUNNER


@dataclass(frozen=True)
class Report:
    """`source` is what a reload is compared with, if it does not come from files."""

    layer: str
    served: ServedBy
    finding: Finding
    seconds: float = 0.0
    source: Source | None = None


_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()
_reports: weakref.WeakKeyDictionary[nn.Module, Report] = weakref.WeakKeyDictionary()
_firsts: weakref.WeakValueDictionary[Any, nn.Module] = weakref.WeakValueDictionary()


class Refusal(RuntimeError):
    """This layer would serve wrong answers."""


def install() -> None:
    register_module_module_registration_hook(_on_child)


def report_of(layer: nn.Module) -> dict[str, Any]:
    report = _reports[layer]
    finding = {name: value for name, value in asdict(report.finding).items() if name != "whole"}
    seconds = round(report.seconds, 4)
    return {"layer": report.layer, **asdict(report.served), **finding, "audit_seconds": seconds}


def worker_status(worker: Any) -> dict[str, Any]:
    """Called on each worker, by name, through vLLM's `collective_rpc`."""
    return {
        "data_parallel_rank": worker.parallel_config.data_parallel_index,
        "pipeline_rank": get_pp_group().rank_in_group,
        "tensor_rank": get_tp_group().rank_in_group,
        "rank": worker.rank,
        "layers": [report_of(layer) for layer in _reports],
    }


def unaudited(model: nn.Module) -> list[tuple[Any, nn.Module]]:
    """The runners that have had no weights yet, each with its block."""
    runners = (m for m in model.modules() if isinstance(m, MoERunner) and m in _owners)
    return [(runner, _owners_of(runner)[0]) for runner in runners if runner not in _reports]


def follow(model: nn.Module) -> None:
    """Note what stands above each block, for models that get their runners after they are built."""
    for parent in reversed(list(model.modules())):
        for name, child in parent.named_children():
            _on_child(parent, name, child)


def audit_the_rest(model: nn.Module, load: sources.Load) -> None:
    """Audit what the hooks did not reach. A MoE model with no layer that we know is unverified."""
    for runner, _ in unaudited(model):
        _run(runner, load.vllm_config)
    whole = get_pp_group().world_size == 1 and load.model_config is load.vllm_config.model_config
    if whole and load.model_config.is_moe and not any(m in _reports for m in model.modules()):
        _report_bypass(model, "model")


def refuse(layer: str, finding: Finding, serving: bool) -> NoReturn:
    message = f"moe-plugin refuses to serve {layer}: "
    if finding.measured_factor is not None:
        message += (
            f"expected routed_scaling_factor {finding.expected_factor:g}, measured "
            f"{finding.measured_factor:.4g}; "
        )
    message = printable(f"{message}{finding.detail} MOE_PLUGIN_MODE=off serves it unchecked.")
    logger.error(message)
    # vLLM would hand an exception to whoever asked for the reload, and go on serving.
    raise SystemExit(message) if serving else Refusal(message)


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Models are built from the leaves up, so this follows each runner to the model's root."""
    if child is None or torch.compiler.is_compiling() or child in _owners:
        return
    if isinstance(child, MoERunner):
        _audit_after_loading(parent, child)
    elif type(child).__name__.endswith(BYPASSES_RUNNER):
        _report_bypass(child, name)
    elif not vars(child).get("_holds_moe"):
        return
    _owners[child] = weakref.ref(parent)
    vars(parent)["_holds_moe"] = True


def _owners_of(module: nn.Module) -> tuple[nn.Module, ...]:
    owner = _owners[module]() if module in _owners else None
    return () if owner is None else (owner, *_owners_of(owner))


def _audit_after_loading(block: nn.Module, runner: MoERunner) -> None:
    own_hook = getattr(block, "process_weights_after_loading", lambda: None)
    vllm_config = get_current_vllm_config()

    def hook() -> None:
        own_hook()
        _run(runner, vllm_config)

    vars(block)["process_weights_after_loading"] = hook


def _run(runner: Any, vllm_config: Any) -> None:
    if torch.get_default_device().type != "cpu":  # as in some reloads; never while serving
        with torch.device("cpu"):
            return _run(runner, vllm_config)
    settle(runner, vllm_config)  # the audit has to see the kernels that will serve
    started, earlier, load = time.perf_counter(), _reports.get(runner), sources.current.get()
    if load is None and earlier is None:  # a loader that we do not follow
        load = sources.Load(vllm_config, vllm_config.model_config)
    kept = load.without_files if load else earlier.source if earlier else None
    assert kept is not None
    source = load.source if load else kept
    site = VllmSite(runner, _owners_of(runner), vllm_config, source, reloaded=earlier is not None)
    # A captured graph would go on replaying the layer as it was.
    graphs = vllm_config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    captured = earlier is not None and graphs
    with torch.compiler.set_stance("force_eager"):  # or vLLM's ops would compile for the probes
        finding = audit(
            site,
            first=_is_first(site, (site.facts.block, site.facts.kernel, site.facts.own_routing)),
            may_repair=not captured,
            earlier_repairs=earlier.finding.repairs if earlier else (),
        )
    if captured and finding.verdict == "refused":
        advice = "No repair reaches CUDA graphs already captured: restart with these weights."
        finding = replace(finding, detail=f"{finding.detail} {advice}")
    served, finding = served_by(runner), _strictly(finding)
    _reports[runner] = Report(
        runner.layer_name, served, finding, time.perf_counter() - started, kept
    )

    if finding.verdict == "refused":
        refuse(runner.layer_name, finding, serving=earlier is not None)
    elif _is_first(site, (served, finding.verdict, finding.expected_factor, finding.detail)):
        log = logger.info if finding.verdict == "ok" else logger.warning
        log("moe-plugin: %s and layers like it: %s", runner.layer_name, _describe(served, finding))
    return None


def _describe(served: ServedBy, finding: Finding) -> str:
    return printable(
        f"weights {served.quantization}; routing by {served.router} ({served.router_reason}); "
        f"experts by {served.experts} ({served.experts_reason}); {finding.describe()}"
    )


def _strictly(finding: Finding) -> Finding:
    if finding.whole or finding.verdict == "refused" or not settings.strict():
        return finding
    detail = f"MOE_PLUGIN_STRICT=1 is set, and the block could not be verified: {finding.detail}."
    return replace(finding, verdict="refused", detail=detail)


def _is_first(site: VllmSite, kind: Any) -> bool:
    return _firsts.setdefault((id(site.owners[-1]), kind), site.runner) is site.runner


def _report_bypass(module: nn.Module, name: str) -> None:
    kind, reason = type(module).__name__, "it goes around vLLM's MoE layer"
    served = ServedBy(kind, kind, reason, kind, reason)
    report = Report(
        getattr(module, "prefix", name), served, _strictly(Finding("unverified", detail=reason))
    )
    _reports[module] = report
    if report.finding.verdict == "refused":
        refuse(report.layer, report.finding, serving=False)
    if _firsts.setdefault(kind, module) is module:
        logger.warning("moe-plugin: %s", _describe(served, report.finding))
