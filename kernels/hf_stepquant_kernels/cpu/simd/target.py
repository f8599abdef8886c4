"""What the processor that Numba compiles for can do. LLVM is asked, since a processor's name implies its features."""

import functools
import re

from llvmlite import binding
from numba.core.registry import cpu_target


def _listing(function: str) -> str:
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    return machine.emit_assembly(binding.parse_assembly(function))


@functools.cache
def converts_halves() -> bool:
    """If it does not, LLVM calls `__extendhfsf2` or `__gnu_h2f_ieee`, which Numba cannot link."""
    listing = _listing("define float @probe(half %x) { %y = fpext half %x to float  ret float %y }")
    return "extendhfsf" not in listing and "h2f" not in listing


@functools.cache
def x86_short_lanes() -> int:
    """How many 16-bit integers an instruction takes: 32 with AVX-512, 16 with AVX2, and 0 on any other processor."""
    listing = _listing(
        "define <32 x i16> @probe(<32 x i16> %x, <32 x i16> %y) { %z = add <32 x i16> %x, %y  ret <32 x i16> %z }"
    )
    return 32 if re.search(r"vpaddw.*zmm", listing) else 16 if re.search(r"vpaddw.*ymm", listing) else 0
