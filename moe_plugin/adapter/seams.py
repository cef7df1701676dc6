"""Checking that vLLM still has every name and signature that `seams.toml` lists."""

import dis
import functools
import inspect
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

SEAMS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
ABSENT: Any = object()
MEMBER = re.compile(r"([\w.]+)(\([^)]*\))?")


class SeamError(RuntimeError):
    """This vLLM differs from those that the plugin was written for."""

    def __str__(self) -> str:
        return (
            f"moe-plugin cannot attach to this build of vLLM {version('vllm')}: "
            f"{'; '.join(self.args)}. Install a released vLLM that the plugin supports, or set "
            "MOE_PLUGIN_MODE=off to run without the plugin."
        )


@contextmanager
def checked(section: str) -> Iterator[None]:
    """Import the adapter inside this. Raises `SeamError`, which lists all that is missing."""
    try:
        yield
        check(section)
    except ImportError as error:
        if not (error.name or "").startswith("vllm"):
            raise
        raise SeamError(str(error).partition(" (/")[0]) from error


def check(section: str) -> None:
    modules = [name for name in SEAMS[section] if section != "loaded" or name in sys.modules]
    if faults := [fault for name in modules for fault in _faults(section, name)]:
        raise SeamError(*faults)


@functools.cache  # once, before the adapter may have wrapped anything
def _faults(section: str, module_name: str) -> list[str]:
    module = import_module(module_name)
    faults: list[str] = []
    for name, members in SEAMS[section][module_name].items():
        if owner := getattr(module, name.rstrip("?"), None) if name else module:
            faults += filter(None, (_fault(owner, *member) for member in MEMBER.findall(members)))
        elif not name.endswith("?"):
            faults.append(f"{module_name}.{name} is missing")
    return faults


def _fault(owner: Any, name: str, listed: str) -> str | None:
    found = functools.reduce(lambda at, part: getattr(at, part, ABSENT), name.split("."), owner)
    if found is ABSENT and (listed or name not in _instance_attributes(owner)):
        return f"{owner.__name__}.{name} is missing"
    if not listed:
        return None
    wanted, parameters = re.findall(r"\w+", listed), inspect.signature(found).parameters.values()
    named = [p for p in parameters if p.name != "self" and "VAR" not in p.kind.name]
    if [p.name for p in named if p.name in wanted or p.default is p.empty] != wanted:
        takes = ", ".join(p.name for p in named)
        return f"{owner.__name__}.{name} takes ({takes}), and not ({', '.join(wanted)})"
    return None


def _instance_attributes(owner: Any) -> Iterator[Any]:
    """A class's fields, and what its methods set: by assignment, or by a name in a string."""
    for cls in getattr(owner, "__mro__", ()):
        yield from vars(cls).get("__annotations__", ())
        for method in filter(inspect.isfunction, vars(cls).values()):
            code = inspect.unwrap(method).__code__
            yield from code.co_consts
            yield from (s.argval for s in dis.get_instructions(code) if s.opname == "STORE_ATTR")
