"""transformers' own block for a checkpoint's architecture, and its names for the tensors."""

import functools
import importlib
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from moe_plugin import quirks
from moe_plugin.audit import keys
from moe_plugin.audit.reference import remote
from moe_plugin.audit.reference.base import ExpertsCall, Reference, Tensors
from moe_plugin.audit.site import Source, Unmeasurable, unmeasurable_on_error
from moe_plugin.patching import patched

LAYER_NUMBER = re.compile(r"\.(\d+)\.")
# The ways in which checkpoints name a layer. Some of transformers' renamings need one of them.
PREFIXES = ("model.layers.0.", "layers.0.", "model.language_model.layers.0.")
NOT_OF_THE_BLOCK = ("quantization_config", "compression_config", "auto_map")

_built: weakref.WeakKeyDictionary[Source, dict[int, Reference]] = weakref.WeakKeyDictionary()


def references(source: Source) -> dict[int, Reference]:
    """The model's MoE blocks by their layers' numbers. Empty if there is no code for it."""
    if source not in _built:
        model = None
        with suppress(Unmeasurable), unmeasurable_on_error("building transformers' model"):
            model = _model(source)
        _built[source] = {} if model is None else dict(_blocks(source, model))
    return _built[source]


def reference_for(source: Source, layer: int | None) -> Reference | None:
    """The block of this layer, or for a draft's extra layer the last one."""
    blocks = references(source)
    if layer in blocks and not source.draft:
        return blocks[layer]
    return blocks[max(blocks)] if blocks else None


class Names:
    """transformers' rules for loading a checkpoint: renamings, and converters that join tensors."""

    def __init__(self, model_types: list[str]) -> None:
        mappings = map(get_checkpoint_conversion_mapping, dict.fromkeys(model_types))
        self.mappings: list[list[Any]] = [[], *filter(None, mappings)]
        self.mappings.append([rule for mapping in self.mappings for rule in mapping])
        self.targets = functools.cache(self._targets)

    def _targets(self, rest: str) -> list[tuple[str, str, Any]]:
        """Each name in a layer that the tensor may become, with its part and its converter."""
        found = []
        for mapping in reversed(self.mappings):
            renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
            converters = [rule for rule in mapping if isinstance(rule, WeightConverter)]
            for prefix in PREFIXES:
                name, part = rename_source_key(prefix + rest, renamings, converters)
                converter = next((c for c in converters if part in c.source_patterns), None)
                found.append((LAYER_NUMBER.split(name, 1)[-1], part or "", converter))
        return found


class TransformersBlock(Reference):
    """Its experts are one module, whose tensors have the expert as their first dimension."""

    def __init__(self, block: nn.Module, decoder: nn.Module, path: str, names: Names) -> None:
        super().__init__(f"transformers' {type(block).__name__}", block, decoder, path)
        self.transposed = getattr(self.experts, "is_transposed", self.transposed)
        self._names = names
        self._converters: dict[str, Any] = {}

    def run_expert(self, x: Tensor, weights: Tensor, tensors: Tensors) -> Tensor:
        first = torch.zeros_like(weights, dtype=torch.long)
        return torch.func.functional_call(
            self.experts, self._as_first(tensors), (x, first, weights)
        )

    def _as_first(self, tensors: Tensors) -> dict[str, Tensor]:
        own = dict(self.experts.named_parameters())
        return {n: t[None] if t.ndim < own[n].ndim else t for n, t in tensors.items()}

    def locate(self, rest: str) -> tuple[str, str] | None:
        # Quantizers store experts one by one, and transformers joins those only in an `mlp`.
        paths = [self.path, "mlp."] if rest.startswith(f"{self.path}experts.0.") else [self.path]
        for path in paths:
            for target, part, converter in self._names.targets(rest.replace(self.path, path, 1)):
                name = target.removeprefix(path)
                if target.startswith(path) and name in self.names:
                    if converter is not None:
                        self._converters[name] = converter
                    return name, part
        return None

    def is_joined(self, name: str, part: str) -> bool:
        operations = self._converters[name].operations if part else ()
        return any(isinstance(operation, Concatenate) for operation in operations)

    def join(self, name: str, parts: Tensors, stacked: bool) -> Tensor:
        if "" in parts:
            return parts[""]
        converter, by_expert = self._converters[name], name.startswith("experts.")
        tensors: Any = {
            part: [tensor[None] if stacked else tensor] for part, tensor in parts.items()
        }
        like = self.expert_tensors[name][:1] if by_expert else self.block.get_parameter(name)
        for operation in converter.operations:
            tensors = operation.convert(
                tensors,
                source_patterns=converter.source_patterns,
                target_patterns=converter.target_patterns,
                full_layer_name=name,
                model=SimpleNamespace(get_parameter=lambda _: like),
                config=getattr(self.experts, "config", None),
            )
        (joined,) = tensors.values()
        return joined[0] if by_expert else joined


class WeighedInputBlock(TransformersBlock):
    """Llama 4's block runs every expert on every token, scaled by a score that is mostly zero.

    This runs its router and its shared expert, and skips those zeros.
    """

    transposed = True

    def _run(self, x: Tensor, experts: ExpertsCall) -> Tensor:
        block: Any = self.block
        chosen = block.router(x)[0].topk(block.top_k)
        return experts(x, chosen.values, chosen.indices) + block.shared_expert(x)

    def run_expert(self, x: Tensor, weights: Tensor, tensors: Tensors) -> Tensor:
        with patched(self.experts, hidden_size=x.shape[1]):  # which is less in a slice
            return torch.func.functional_call(self.experts, self._as_first(tensors), x * weights)

    def join(self, name: str, parts: Tensors, stacked: bool) -> Tensor:
        """Experts that are stored one by one are linear layers, with the output first."""
        joined = super().join(name, parts, stacked)
        return joined.T if name.startswith("experts.") and not stacked else joined


def _model(source: Source) -> Any:
    """With no weights. None if there is no code for it."""
    with torch.device("meta"), no_init_weights(), torch.random.fork_rng([]):
        if (config := _config(source)) is None:
            return remote.build(source) if source.trusted and "auto_map" in source.config else None
        return _model_class(config)._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )


def _blocks(source: Source, model: Any) -> Iterator[tuple[int, Reference]]:
    outer = [*(source.config.get("architectures") or ()), source.config.get("model_type")]
    inner = [type(model).__name__, _model_type(type(model.config))]
    names = Names([*filter(None, outer), *inner, "qwen2_moe"])
    for name, block in model.eval().named_modules():
        experts = getattr(block, "experts", None)
        if not isinstance(experts, nn.Module) or not (number := LAYER_NUMBER.search(f".{name}.")):
            continue
        decoder = model.get_submodule(name[: number.end() - 2])
        path = f".{name}."[number.end() :]
        if isinstance(experts, nn.ModuleList):
            yield int(number[1]), remote.ListBlock(block, decoder, path)
        else:
            weighs_input = type(block).__name__ in quirks.WEIGHS_THE_INPUT
            kind = WeighedInputBlock if weighs_input else TransformersBlock
            yield int(number[1]), kind(block, decoder, path, names)


def _config(source: Source) -> Any:
    """The language model's config in transformers' own class, which a server may have replaced."""
    stored = transformers.PreTrainedConfig._decode_special_floats(source.config)
    sections = [stored]
    while inner := next(filter(None, map(sections[-1].get, keys.SECTIONS[:3])), None):
        sections.append(inner)
    for section in reversed(sections):
        if kind := _config_class(section, source.model_type if section is stored else ""):
            if quirks.transformers_misreads(_model_type(kind), keys.flatten(stored)):
                return None
            settled = {k: v for k, v in section.items() if k not in NOT_OF_THE_BLOCK}
            return kind.from_dict(settled | {"model_type": kind.model_type}).get_text_config()
    return None


def _config_class(section: dict[str, Any], otherwise: str) -> Any:
    """By the model type, or else by the architecture: Kimi-K2 is a `DeepseekV3ForCausalLM`."""
    architectures = section.get("architectures") or ()
    if name := CONFIG_MAPPING_NAMES.get(section.get("model_type") or (architectures and otherwise)):
        return getattr(transformers, name)
    known = (getattr(transformers, architecture, None) for architecture in architectures)
    return next((model.config_class for model in known if model is not None), None)


def _model_type(config_class: type) -> str:
    """Not the class's own attribute, which vLLM overwrites when it lends it to another model."""
    return next(
        (t for t, name in CONFIG_MAPPING_NAMES.items() if name == config_class.__name__), ""
    )


def _model_class(config: Any) -> Any:
    if isinstance(name := MODEL_MAPPING_NAMES.get(_model_type(type(config))), str):
        return getattr(transformers, name)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return next(
        model
        for name, model in vars(module).items()
        if name.endswith(type(config).__name__.removesuffix("Config") + "Model")
        or (
            name.endswith("Model")
            and not name.endswith("PreTrainedModel")
            and getattr(model, "config_class", None) is type(config)
        )
    )
