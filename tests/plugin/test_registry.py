"""Everything in vLLM that can change how a MoE layer runs has a row in docs/quantization.md."""

import collections
import functools
import re
from pathlib import Path

import pytest
import vllm
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from moe_plugin.adapter.layers import readers
from tests.support.releases import NEWEST

PAGE = Path(__file__).parents[2] / "docs" / "quantization.md"
CLASS = re.compile(r"^\s*class (\w+)\(([^)]*)\):", re.MULTILINE)


@functools.cache
def children():
    """Read from the source: many of these modules cannot be imported without their GPU."""
    found = collections.defaultdict(set)
    for source in Path(vllm.__file__).parent.rglob("*.py"):
        if "third_party" not in source.parts:
            for name, bases in CLASS.findall(source.read_text()):
                for base in re.findall(r"\w+", bases):
                    found[base].add(name)
    return found


def descendants(base):
    names, queue = set(), [base]
    while queue:
        new = children()[queue.pop()] - names
        names |= new
        queue += new
    return names


def documented(heading):
    """The names in the first column of the table under `heading`."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    return set(re.findall(r"`([\w-]+)`", " ".join(cells)))


def test_every_quantization_name():
    assert documented("Quantization names") == set(QUANTIZATION_METHODS)


@pytest.mark.parametrize(
    ("heading", "base"),
    [
        ("MoE methods", "FusedMoEMethodBase"),
        ("Routers", "FusedMoERouter"),
        ("Runners", "MoERunner"),
        ("Experts layers", "RoutedExperts"),
        ("Kernels that route for themselves", "FusedMoEExpertsMonolithic"),
    ],
)
def test_every_subclass(heading, base):
    assert documented(heading) >= descendants(base)
    assert documented(heading) == descendants(base) or not NEWEST


@pytest.mark.skipif(not NEWEST, reason="older releases lack some of them")
def test_the_methods_that_we_compute_exist():
    assert readers.READERS.keys() <= descendants("FusedMoEMethodBase")
