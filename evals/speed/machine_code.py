"""Counting what a compiled kernel's machine code does."""

import re
import subprocess
import tempfile
from typing import Any

import triton

from moe_kernels import tiles
from moe_kernels.fp8 import cdiv

OPCODES = ("QGMMA", "HGMMA", "HMMA", "UTMALDG", "ACQBULK", "PREEXIT", "REDUX", "BAR", "STL", "LDL")
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w )?([A-Z][\w.]*)(.*?);", re.M)
INSTRUCTION_BYTES = 16
WIDE_LOAD = r"UTMALDG|LDGSTS.*128|LDG\.E\.128"
FLOAT_ATOMIC = re.compile(r"\b(?:atom|red)\.[\w.:]*\.b?f(?:16|32|64)")  # in PTX
# What a multiprocessor holds, and the shared memory that the driver takes from each program.
REGISTERS, WARPS, RESERVED_SHARED = 65536, 64, 1024


def describe(kernel: Any) -> dict[str, Any]:
    return resources(kernel) | instruction_counts(kernel)


def resources(kernel: Any) -> dict[str, Any]:
    """What can be told without disassembling, which takes about as long as compiling."""
    usage, warps, shared = (
        _dump(kernel, "-res-usage"),
        kernel.metadata.num_warps,
        kernel.metadata.shared,
    )
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    tile = next((c for c in kernel.src.constants.values() if isinstance(c, tiles.Tile)), None)
    return {
        "name": kernel.name,
        "tile": tile and vars(tile),
        "warps": warps,
        "registers": registers,
        "stack": stack,
        "shared": shared,
        "resident": _resident(warps, registers, shared),
        "before_the_wait": _before_the_wait(kernel.asm["ttgir"]),
        "float_atomics": len(FLOAT_ATOMIC.findall(kernel.asm["ptx"])),
        "weight_buffers": _weight_buffers(kernel.asm["ttgir"]),
    }


def instruction_counts(kernel: Any) -> dict[str, Any]:
    instructions = INSTRUCTION.findall(_dump(kernel, "-sass"))
    opcodes = [opcode for _, opcode, _ in instructions]
    families = [opcode.split(".")[0] for opcode in opcodes]
    loops = _product_loops(instructions)
    innermost = [loop for loop in loops if not any(_inside(other, loop) for other in loops)]
    main = max(innermost, key=len, default=range(0))
    items = min((loop for loop in loops if _inside(main, loop)), key=len, default=None)
    return {
        "instructions": len(opcodes),
        "before_first_copy": _first(opcodes, WIDE_LOAD),
        "before_items_copy": items and _first(opcodes[items.start : main.stop], WIDE_LOAD),
        "loop": len(main),
        "loop_products": sum(families[index].endswith("MMA") for index in main),
        "loop_spills": sum(families[i] in ("STL", "LDL") for loop in innermost for i in loop),
        "wide_copies": sum(op.startswith("LDGSTS") and ".128" in op for op in opcodes),
        "matrix_waits": opcodes.count("WARPGROUP.DEPBAR.LE"),
        "wide_accesses": sum(bool(re.match(r"(LDG|STG)\..*(64|128)", op)) for op in opcodes),
        **{opcode: families.count(opcode) for opcode in OPCODES if opcode in families},
    }


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _first(opcodes: list[str], pattern: str) -> int | None:
    return next((index for index, op in enumerate(opcodes) if re.match(pattern, op)), None)


def _resident(warps: int, registers: int, shared: int) -> int:
    """How many programs one multiprocessor of an H100 holds. Registers come in eights."""
    by_registers = REGISTERS // (32 * warps * cdiv(registers, 8) * 8)
    by_shared = (tiles.H100.shared_memory + RESERVED_SHARED) // (shared + RESERVED_SHARED)
    return min(by_registers, by_shared, WARPS // warps)


def _product_loops(instructions: list[tuple[str, str, str]]) -> list[range]:
    """The loops that hold a matrix instruction.

    A wait for a barrier (SYNCS) spins out of line. The branch back from there is not a loop.
    """
    loops = [
        range(int(target[1], 16) // INSTRUCTION_BYTES, index + 1)
        for index, (_, opcode, operands) in enumerate(instructions)
        if opcode.startswith("BRA")
        and not (instructions[index - 2][1].startswith("SYNCS.PHASECHK"))
        and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    return [loop for loop in loops if any("MMA" in instructions[i][1] for i in loop)]


def _inside(inner: range, outer: range) -> bool:
    return inner != outer and outer.start <= inner.start and inner.stop <= outer.stop


def _before_the_wait(ttgir: str) -> list[str] | None:
    """The kinds of global access ahead of the wait for the last launch. None if it never waits."""
    before, wait, _ = ttgir.partition("griddepcontrol.wait")
    kinds = r"tt\.load|tt\.store|tt\.atomic_\w+|\w*copy_global_to_local"
    return sorted(set(re.findall(kinds, before))) if wait else None


def _weight_buffers(ttgir: str) -> int:
    """How many copies of its largest operand a kernel's pipeline keeps in shared memory."""
    rings = re.findall(r"local_alloc\s*: \(\) -> !ttg.memdesc<(\d+)x(\d+)x(\d+)x", ttgir)
    return int(max(rings, key=lambda ring: int(ring[1]) * int(ring[2]), default=[0])[0])
