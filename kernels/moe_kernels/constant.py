"""The base of the frozen dataclasses that kernels take as `tl.constexpr`."""

from typing import Any


class Constant(dict[str, Any]):
    """Also a dict of its fields, because Triton turns constants into JSON for any compile hook.

    vLLM installs such a hook once it serves, and a plain dataclass would make it raise.
    """

    def __post_init__(self) -> None:
        self.update(vars(self))
