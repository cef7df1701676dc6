"""Checking, at start, that vLLM still has every name and signature that the adapter uses.

Each module of the adapter declares its own, below its imports:

    seams.need(MoERunner, "_shared_experts", "_maybe_apply_shared_experts(input, order)")

A bare name is an attribute of the module, of the class or of its instances. A name with brackets is
a function that takes those parameters, in that order, and needs no others.
"""

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

_DECLARED: list[tuple[Any, str]] = []


class SeamError(RuntimeError):
    """This vLLM differs from those that the plugin was written for."""


def need(owner: Any, *members: str) -> None:
    """Declare what is used of `owner`, one of vLLM's classes or modules."""
    _DECLARED.extend((owner, member) for member in members)


@contextmanager
def checked() -> Iterator[None]:
    """Import the adapter inside this. Raises `SeamError`, which lists all that is missing."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("vllm"):
            raise
        raise _error([str(error).partition(" (/")[0]]) from error
    # Each is checked once, before the adapter may have wrapped it.
    declared, _DECLARED[:] = list(_DECLARED), []
    if faults := [fault for owner, member in declared if (fault := _fault(owner, member))]:
        raise _error(faults)


def _error(faults: list[str]) -> SeamError:
    return SeamError(
        f"moe-plugin cannot attach to this build of vLLM {version('vllm')}: {'; '.join(faults)}. "
        "Install a released vLLM that the plugin supports, or set MOE_PLUGIN_MODE=off to run "
        "without the plugin."
    )


def _fault(owner: Any, member: str) -> str | None:
    name, is_function, listed = member.rstrip(")").partition("(")
    place = f"{owner.__name__}.{name}"
    if not (hasattr(owner, name) or (not is_function and name in _instance_attributes(owner))):
        return f"{place} is missing"
    if not is_function:
        return None
    wanted = listed.replace(",", " ").split()
    parameters = inspect.signature(getattr(owner, name)).parameters.values()
    named = [p for p in parameters if p.name != "self" and "VAR" not in p.kind.name]
    if [p.name for p in named if p.name in wanted or p.default is p.empty] != wanted:
        return f"{place} takes ({', '.join(p.name for p in named)}), and not ({listed})"
    return None


def _instance_attributes(owner: Any) -> set[str]:
    """The fields that a class declares, and the attributes that its constructors set."""
    names: set[str] = set()
    for cls in getattr(owner, "__mro__", ()):
        names.update(vars(cls).get("__annotations__", ()))
        if inspect.isfunction(constructor := inspect.unwrap(cls.__init__)):
            steps = dis.get_instructions(constructor)
            names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return names
