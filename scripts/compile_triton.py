"""Compile every Triton kernel for GPUs that need not be present, and print what each uses.

The backend's own launch code runs, against a driver that names a target and launches nothing.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import hf_stepquant_kernels as kernels
from hf_stepquant_kernels import Geometry, Token

GEOMETRIES = {
    "qwen3.8-27b": Geometry("gdn", 48, 16, 128, 128),
    "kimi-linear": Geometry("kda", 32, 32, 128, 128),
    "olmo-hybrid": Geometry("gdn", 30, 30, 96, 192),
    "odd": Geometry("kda", 2, 2, 12, 20),
}
OPERATIONS = ("pack", "unpack", "step", "flush")


class AbsentGpu:
    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_operations(
    geometry: Geometry, method: str, dtype: torch.dtype, names: Sequence[str] = OPERATIONS
) -> Iterator[tuple[str, Any]]:
    """Yield each operation's name and compiled kernel, for a layer that has every width."""
    heads, key_dim = geometry.value_heads, geometry.key_dim
    widths = torch.tensor([*kernels.WIDTHS, kernels.PIVOT] if method == "paper" else kernels.WIDTHS)
    bits = widths[torch.arange(heads) % len(widths), None].expand(heads, key_dim)
    window = 1 if method == "paper" else 8 if geometry.gate == "gdn" else 4
    layout = kernels.build_layout(geometry, bits, method=method, window=window)
    state = torch.zeros(1, heads, key_dim, geometry.value_dim)
    pages = kernels.pack(state, layout, "reference")
    scratch = kernels.new_scratch(pages, layout)
    key, value = torch.zeros(1, geometry.key_heads, key_dim, dtype=dtype), state[:, :, 0].to(dtype)
    log_decay = torch.zeros(1, heads, key_dim) if geometry.gate == "kda" else torch.zeros(1, heads)
    token = Token(key, key, value, log_decay, torch.zeros(1, heads, dtype=dtype))

    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **settings: Any) -> None:
        compiled.append(run(kernel, *arguments, **{**settings, "warmup": True}))

    operations: dict[str, list[Any]] = {
        "pack": [state],
        "unpack": [pages],
        "step": [pages, scratch, token],
        "flush": [pages, scratch],
    }
    for name in names:
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            getattr(kernels, name)(*operations[name], layout, "triton")
        yield name, compiled.pop()


def resources(kernel: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return f"{kernel.metadata.num_warps:2} warps {registers:>3} registers {stack:>4} B of stack"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architectures", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--geometries", nargs="+", choices=GEOMETRIES, default=list(GEOMETRIES))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    args = parser.parse_args()
    for architecture, name, method in itertools.product(args.architectures, args.geometries, ("readout", "paper")):
        triton.runtime.driver.set_active(AbsentGpu(architecture))
        for operation, kernel in compile_operations(GEOMETRIES[name], method, getattr(torch, args.dtype)):
            print(f"sm_{architecture} {name:12} {method:8} {operation:7} {resources(kernel)}", flush=True)


if __name__ == "__main__":
    main()
