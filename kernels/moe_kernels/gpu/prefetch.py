"""Asking L2 for weights that a later launch will read, so that the memory works in between."""

import triton
import triton.language as tl

LINE = tl.constexpr(128)  # bytes


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start fetching the line at each of `pointers`. It changes no result."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [pointers.to(tl.int64, bitcast=True)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
