"""Changing an object's attributes for a while, or a method for good."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Set instance attributes for a while. Goes past `nn.Module`, which would register them."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on a call of `owner`'s method is `wrapper(the original method, ...)`."""
    real = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(real, *args, **kwargs)

    setattr(owner, name, functools.wraps(real)(wrapped))
