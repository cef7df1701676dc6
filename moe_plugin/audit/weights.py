"""A reference block's weights: from the checkpoint's files, or else those that were loaded."""

import re
from collections import defaultdict
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import Tensor

from moe_plugin.audit import checkpoint, keys, stored
from moe_plugin.audit.checkpoint import Checkpoint
from moe_plugin.audit.reference.base import EXPERT_NUMBER, Reference, Tensors
from moe_plugin.audit.reference.library import reference_for
from moe_plugin.audit.site import Broken, Site, Source

ALL = -1  # in place of an expert's number, for a tensor that is not one expert's
GATE_NAMES = re.compile(r"gate_up|input_linear|gate_proj|w1")
UP_NAMES = re.compile(r"up_proj|w3")


class StoredLayer:
    """The tensors under one layer's name in a checkpoint, sorted by what the reference calls them.

    Attributes:
        sources: For each of the reference's tensors and each expert, its parts' stored names.
    """

    def __init__(
        self, source: Source, prefix: str, names: dict[str, str], reference: Reference
    ) -> None:
        assert source.checkpoint is not None
        self.files: Checkpoint = source.checkpoint
        self.prefix, self.names, self.reference = prefix, names, reference
        self.quantization = keys.flatten(source.config).get("quantization_config") or {}
        self.sources: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        self._by_expert: dict[int, list[str]] = defaultdict(list)
        for rest, full in names.items():
            self._by_expert[_expert_of(rest)].append(full)
            if place := reference.locate(stored.plain_name(EXPERT_NUMBER.sub("0", rest))):
                self.sources[place[0]][_expert_of(rest)][place[1]] = full

    def read(
        self, name: str, device: torch.device, expert: int = ALL, sliced: bool = False
    ) -> Tensor:
        """In float32, unless it is a table of integers. Raises `stored.Unreadable`."""
        stacked = expert != ALL and expert not in self.sources.get(name, ())
        sources = self.sources.get(name, {}).get(ALL if stacked else expert)
        if not sources:
            raise stored.Unreadable
        row = expert if stacked else None
        files = self.files.slices if sliced else self.files
        parts = {part: self._decode(files, full, row, device) for part, full in sources.items()}
        return self.reference.join(name, parts, stacked)

    def size(self, names: Tensors, num_experts: int = 1) -> float:
        """The stored bytes of these tensors, or of one expert's share of them."""
        total = 0.0
        for name in names:
            for expert, parts in list(self.sources.get(name, {}).items())[:1]:
                size = sum(self.files[full].nbytes for full in parts.values())
                total += size / num_experts if expert == ALL else size
        return total

    def check_complete(self, num_experts: int) -> None:
        """Raise `Broken` if the routed or the shared experts lack a tensor.

        Where none of their names are the reference's, only that there are some is checked.
        """
        by_expert: dict[str, set[int]] = defaultdict(set)
        for full in self.names.values():
            if number := EXPERT_NUMBER.search(full):
                by_expert[EXPERT_NUMBER.sub("{}", full, 1)].add(int(number[0]))
        for pattern, present in by_expert.items():
            absent = set(range(num_experts)) - present
            if absent and self.reference.locate(self._rest(pattern)):
                raise Broken(f"the checkpoint lacks {pattern.replace('{}', str(min(absent)))}")
        reference, block = self.reference, self.prefix + self.reference.path
        if not by_expert and all(len(self.files.shape(full)) < 3 for full in self.names.values()):
            raise Broken(f"the checkpoint has no tensors under {block}experts")
        if reference.has_shared and not any("share" in rest for rest in self.names):
            raise Broken(f"the checkpoint has no tensors under {block}{reference.shared_name}")
        for wanted in (
            (reference.expert_tensors, reference.shared_tensors) if reference.is_code else ()
        ):
            matrices = {name for name in wanted if "bias" not in name and "norm" not in name}
            if set() < (lacking := matrices - self.sources.keys()) < matrices:
                raise Broken(f"the checkpoint lacks {block}{min(lacking)}")
            for name in matrices - lacking:
                parts = next(iter(self.sources[name].values()))
                if len(parts) == 1 and reference.is_joined(name, *parts):
                    raise Broken(f"the checkpoint lacks the other half of {min(parts.values())}")

    def companions(self, full: str) -> dict[str, str]:
        """The names of the scales and the like that are stored with a tensor, by their ends."""
        plain = stored.plain_name(full)
        stem = plain.removesuffix(".weight")
        starts = (f"{stem}.",) if stem != plain else (f"{stem}.", f"{stem}_")
        others = (name for name in self._by_expert[_expert_of(full)] if name.startswith(starts))
        return {name[len(stem) + 1 :]: name for name in others if name != full}

    def _rest(self, pattern: str) -> str:
        """The name in its layer of the weight that an expert's tensor is, or is stored with."""
        return pattern.removeprefix(self.prefix).replace("{}", "0").rpartition(".")[0] + ".weight"

    def _decode(
        self, files: Checkpoint | Tensors, full: str, row: int | None, device: torch.device
    ) -> Tensor:
        def load(name: str) -> Tensor:
            if name not in files:
                raise stored.Unreadable
            tensor = files[name]
            tensor = tensor if row is None or tensor.numel() == 1 else tensor[row]
            return tensor if name.endswith(("_shape", "g_idx")) else tensor.to(device)

        values, plain = load(full), stored.plain_name(full)
        if stored.is_plain(values) or not (plain.endswith(".weight") or row is not None):
            return values.float() if values.is_floating_point() else values
        others = {end: load(name) for end, name in self.companions(full).items()}
        decoded = stored.decode(values, others, self.quantization)
        return decoded.T if full.endswith("_blocks") and self.reference.transposed else decoded


def layer_number(name: str) -> int | None:
    match = checkpoint.IN_A_LAYER.fullmatch(name)
    return int(match[2]) if match else None


def stored_layers(source: Source, name: str, reference: Reference) -> list[StoredLayer]:
    """Those with this layer's number that hold a gate, the likeliest first by their names."""
    number = layer_number(name)
    if source.checkpoint is None or number is None:
        return []
    prefixes = source.checkpoint.layers[number]
    layers = [
        StoredLayer(source, f"{prefix}{number}.", prefixes[prefix], reference)
        for prefix in sorted(prefixes, key=lambda p: -_likeness(p, name.partition(f"{number}.")[0]))
    ]
    gates = [n for n, tensor in reference.small_tensors.items() if tensor.ndim == 2]
    return [layer for layer in layers if not layer.sources.keys().isdisjoint(gates)]


def counterparts(wanted: Tensors, loaded: Tensors) -> dict[str, str]:
    """For each wanted tensor, the loaded one of the same shape whose name is most like its own."""
    pairs = [
        (_likeness(name, other), name, other)
        for name, tensor in wanted.items()
        for other, candidate in loaded.items()
        if candidate.squeeze().shape == tensor.squeeze().shape
    ]
    matched: dict[str, str] = {}
    for _, name, other in sorted(pairs, reverse=True):
        if name not in matched and other not in matched.values():
            matched[name] = other
    return matched


def homeless_bias(
    source: Source, name: str, served: Tensors, num_experts: int
) -> tuple[str, Tensor] | None:
    """The name and the value of a router's bias that the reference has, and `served` has not.

    Without files, it is taken that the checkpoint has the bias unless the config denies it.
    """
    if any("bias" in other and tensor.numel() == num_experts for other, tensor in served.items()):
        return None
    reference = reference_for(source, layer_number(name))
    if reference is None:
        return None
    for own, tensor in reference.small_tensors.items():
        if own.endswith("_bias") and tensor.numel() == num_experts:
            if source.checkpoint is None:
                biased = keys.stated(source.config).get("biased", ("", True))[1]
                return (own, torch.zeros(tensor.shape)) if biased else None
            for layer in stored_layers(source, name, reference)[:1]:
                if own in layer.sources:
                    return own, layer.read(own, torch.device("cpu")).clone()
    return None


class Weights:
    """
    Attributes:
        small: The reference's `small_tensors`.
        loaded: The server's counterparts of those, where it has them.
        borrowed: The names of those that are the server's copies, as the files did not give them.
        unmatched: Tensors that only one of the two blocks has. Then they are not the same block.
        layer: None if the files cannot be read again, or do not hold this layer.
    """

    def __init__(self, site: Site, reference: Reference) -> None:
        self.site, self.reference = site, reference
        wanted, served = reference.small_tensors, site.small_tensors()
        matched = counterparts(wanted, served)
        # A norm of each expert's output lies in the reference's experts, but in the served block.
        rest = {name: tensor for name, tensor in served.items() if name not in matched.values()}
        known = {*matched.values(), *counterparts(reference.expert_tensors, rest).values()}
        self.loaded = {name: served[other] for name, other in matched.items()}
        self.layer = self._find_layer()
        self.small: dict[str, Tensor] = {}
        self.borrowed: list[str] = []
        self._zeroed: list[str] = []
        self.unmatched = [
            name
            for name, tensor in served.items()
            if isinstance(tensor, torch.nn.Parameter) and name not in known
        ]
        for name, like in wanted.items():
            tensor = self._stored(self.layer, name)
            if tensor is None and name in self.loaded and self.loaded[name].itemsize > 1:
                tensor = self.loaded[name]
                self.borrowed.append(name)
            if tensor is None:
                tensor = torch.zeros(like.shape, dtype=like.dtype)  # as transformers fills a bias
                (self._zeroed if "bias" in name else self.unmatched).append(name)
            self.small[name] = tensor.to(site.facts.device, like.dtype).reshape(like.shape)

    def check_bias(self) -> None:
        """Raise `Broken` if the files lack a bias that the reference uses and the config allows."""
        biased = keys.stated(self.site.source.config).get("biased", ("", True))[1]
        if self.layer is not None and self._zeroed and biased:
            name = self.layer.prefix + self.reference.path + self._zeroed[0]
            raise Broken(f"the checkpoint lacks {name}, which {self.reference.described} uses")

    def _find_layer(self) -> StoredLayer | None:
        """A draft's layer may have any name in the files, so its gate has to be the loaded one."""
        source = self.site.source
        layers = stored_layers(source, self.site.facts.name, self.reference)
        if len(layers) > 1 or source.draft:
            name = next((name for name, t in self.loaded.items() if t.ndim == 2), "")
            for layer in layers:
                gate = self._stored(layer, name)
                if gate is not None and torch.equal(gate.to(self.loaded[name]), self.loaded[name]):
                    return layer
        return layers[0] if layers and not source.draft else None

    def _stored(self, layer: StoredLayer | None, name: str) -> Tensor | None:
        if layer is None:
            return None
        try:
            tensor = layer.read(name, self.site.facts.device)
        except stored.Unreadable:
            return None
        return tensor if tensor.numel() == self.reference.small_tensors[name].numel() else None

    def loaded_mlp(self, expert: int | None) -> dict[str, Tensor] | None:
        """The server's copy of an expert, or of the shared one, under the reference's names."""
        reference = self.reference
        wanted = reference.shared_tensors if expert is None else reference.expert_tensors
        loaded = self.site.loaded_mlp(expert)
        if loaded is None:
            return None
        transposed = expert is not None and reference.transposed
        apart = any(UP_NAMES.search(n) and not GATE_NAMES.search(n) for n in wanted)
        apart = apart and any(GATE_NAMES.search(n.removeprefix("experts.")) for n in wanted)
        tensors: dict[str, Any] = {}
        for name in wanted:
            is_gate, is_up = bool(GATE_NAMES.search(name)), bool(UP_NAMES.search(name))
            role = ("gate_up" if is_gate or is_up else "down") + "_bias" * name.endswith("bias")
            if (role := "norm" if "norm" in name else role) not in loaded:
                return None
            tensor = loaded[role].float()
            if apart and (is_gate or is_up):
                tensor = tensor.chunk(2)[not is_gate]
            tensors[name] = tensor.T if transposed and tensor.ndim == 2 else tensor
        return tensors


def _expert_of(name: str) -> int:
    return int(number[0]) if (number := EXPERT_NUMBER.search(name)) else ALL


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()
