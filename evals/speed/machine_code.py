"""Counting what a compiled kernel's machine code does."""

import re
import subprocess
import tempfile
from typing import Any

import triton

from moe_kernels import tiles

OPCODES = ("QGMMA", "HGMMA", "HMMA", "UTMALDG", "ACQBULK", "PREEXIT", "REDUX", "BAR", "STL", "LDL")
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w )?([A-Z][\w.]*)(.*?);", re.M)
INSTRUCTION_BYTES = 16


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    instructions = INSTRUCTION.findall(sass)
    opcodes = [opcode for _, opcode, _ in instructions]
    families = [opcode.split(".")[0] for opcode in opcodes]
    loop = [families[index] for index in _product_loop(instructions)]
    tile = next((c for c in kernel.src.constants.values() if isinstance(c, tiles.Tile)), None)
    registers, stack = (int(re.findall(rf"{name}:(\d+)", sass)[0]) for name in ("REG", "STACK"))
    return {
        "name": kernel.name,
        "tile": tile and vars(tile),
        "warps": kernel.metadata.num_warps,
        "registers": registers,
        "stack": stack,
        "shared": kernel.metadata.shared,
        "instructions": len(opcodes),
        "before_first_copy": _first(opcodes, r"UTMALDG|LDGSTS.*128|LDG\.E\.128"),
        "loop": len(loop),
        "loop_products": sum(family.endswith("MMA") for family in loop),
        "loop_spills": loop.count("STL") + loop.count("LDL"),
        "wide_copies": sum(op.startswith("LDGSTS") and ".128" in op for op in opcodes),
        "before_the_wait": _before_the_wait(kernel.asm["ttgir"]),
        "float_atomics": sum(
            bool(re.match(r"(ATOM|RED\.|REDG).*F(16|32|64)", op)) for op in opcodes
        ),
        "matrix_waits": opcodes.count("WARPGROUP.DEPBAR.LE"),
        "wide_accesses": sum(bool(re.match(r"(LDG|STG)\..*(64|128)", op)) for op in opcodes),
        "weight_buffers": _weight_buffers(kernel.asm["ttgir"]),
        **{opcode: families.count(opcode) for opcode in OPCODES if opcode in families},
    }


def _first(opcodes: list[str], pattern: str) -> int | None:
    return next((index for index, op in enumerate(opcodes) if re.match(pattern, op)), None)


def _product_loop(instructions: list[tuple[str, str, str]]) -> range:
    """The shortest loop that holds a matrix instruction. Empty if there is none."""
    loops = [
        range(int(target[1], 16) // INSTRUCTION_BYTES, index + 1)
        for index, (_, opcode, operands) in enumerate(instructions)
        if opcode.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    multiplying = (loop for loop in loops if any("MMA" in instructions[i][1] for i in loop))
    return min(multiplying, key=len, default=range(0))


def _before_the_wait(ttgir: str) -> list[str] | None:
    """The kinds of global access ahead of the wait for the last launch. None if it never waits."""
    before, wait, _ = ttgir.partition("griddepcontrol.wait")
    kinds = r"tt\.load|tt\.store|tt\.atomic_\w+|\w*copy_global_to_local"
    return sorted(set(re.findall(kinds, before))) if wait else None


def _weight_buffers(ttgir: str) -> int:
    """How many copies of its largest operand a kernel's pipeline keeps in shared memory."""
    rings = re.findall(r"local_alloc\s*: \(\) -> !ttg.memdesc<(\d+)x(\d+)x(\d+)x", ttgir)
    return int(max(rings, key=lambda ring: int(ring[1]) * int(ring[2]), default=[0])[0])
