"""Compile every Triton kernel for GPUs that need not be present, and report what each costs.

The backend's own launch code runs, against a driver that names a target and launches nothing. The kernels have no
loops, so their machine instructions can be counted without running them. Both sides of a branch count.
"""

import argparse
import inspect
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import hf_stepquant_kernels as kernels
from hf_stepquant.benchmark import SHAPES
from hf_stepquant.benchmark.update import benchmark_plans
from hf_stepquant.plan import QuantPlan
from hf_stepquant.shape import StateShape
from hf_stepquant_kernels import Geometry, Layout, Token
from hf_stepquant_kernels.selftest import make_layout, make_state, make_token
from hf_stepquant_kernels.triton import page

REAL = {**SHAPES, "olmo-hybrid": StateShape("olmo_hybrid", (0,), Geometry("gdn", 30, 30, 96, 192))}
EDGES = {"odd": Geometry("kda", 2, 2, 12, 20), "largest": Geometry("kda", 2, 2, 256, 256)}


class AbsentGpu:
    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_operations(geometry: Geometry, layout: Layout, dtype: torch.dtype) -> Iterator[tuple[str, Any, int]]:
    """Each operation's name, its kernel, and how many programs share a head."""
    state, token = make_state(geometry, 1), Token(*(x.contiguous().clone() for x in make_token(geometry, 1, dtype)))
    pages = torch.zeros(1, layout.spec.page_nbytes, dtype=torch.uint8)
    scratch = kernels.new_scratch(pages, layout)
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **settings: Any) -> None:
        compiled.append((run(kernel, *arguments, **{**settings, "warmup": True}), settings["grid"][1]))

    operations = {"pack": (state,), "unpack": (pages,), "step": (pages, scratch, token), "flush": (pages, scratch)}
    for name, arguments in operations.items():
        with mock.patch.object(triton.JITFunction, "run", compile_only):
            getattr(kernels, name)(*arguments, layout, "triton")
        yield name, *compiled.pop()


def costs(kernel: Any, programs: int, geometry: Geometry) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        listing = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", "-g", cubin], text=True, stderr=subprocess.DEVNULL
        )
    source, first = inspect.getsourcelines(page._load_pairs.fn)
    instructions, code_loads, loading_codes = 0, set(), False
    for line in listing.splitlines():
        if place := re.search(r'File "(.+?)", line (\d+)', line):
            loading_codes = place[1] == page.__file__ and first <= int(place[2]) < first + len(source)
        elif match := re.search(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?(?!NOP)([A-Z][\w.]*)", line):
            instructions += 1
            if loading_codes and match[1].startswith("LDG"):
                code_loads.add(int(next(iter(re.findall(r"\d+", match[1])), 32)))
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return {
        "warps": kernel.metadata.num_warps,
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
        "code_load_bits": sorted(code_loads),
        "instructions_a_value": round(
            instructions * 32 * kernel.metadata.num_warps * programs / geometry.key_dim / geometry.value_dim, 1
        ),
    }


def traffic(plan: QuantPlan) -> dict[str, float]:
    """Bytes of state that a head moves a token, over a whole window. FP32 is read once and written once."""
    geometry = plan.shape.geometry
    page_nbytes = plan.nbytes_per_request / len(plan.layers) / geometry.value_heads
    window = plan._layout(plan.shape.layers[0], torch.device("cpu")).spec.head_offset / geometry.value_heads
    codes, scratch = page_nbytes - window, 4 * (2 * geometry.key_dim + geometry.value_dim)
    # A step reads half the window on average, and at most writes as much. A flush reads it all, and rewrites the codes.
    moved = codes + window + (2 * codes + window + 2 * scratch) / plan.window
    return {"bytes_a_token": round(moved), "speedup_limit": round(8 * geometry.key_dim * geometry.value_dim / moved, 2)}


def report(architecture: int, name: str, method: str, dtype: torch.dtype) -> dict[str, Any]:
    triton.runtime.driver.set_active(AbsentGpu(architecture))
    plan = None if name in EDGES else benchmark_plans(REAL[name], 6)[method]
    geometry = plan.shape.geometry if plan else EDGES[name]
    layout = make_layout(geometry, method, plan.window if plan else 3)  # Every width, which is the most work.
    compiled = compile_operations(geometry, layout, dtype)
    operations = {op: costs(kernel, programs, geometry) for op, kernel, programs in compiled}
    step, flush = (operations[op]["instructions_a_value"] for op in ("step", "flush"))
    return {
        "target": f"sm_{architecture}",
        "geometry": name,
        "method": method,
        "window": layout.spec.window,
        "instructions_a_value": round(step + flush / layout.spec.window, 1),
        **(traffic(plan) if plan else {}),
        "operations": operations,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architectures", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--geometries", nargs="+", choices=[*REAL, *EDGES], default=["qwen3.8-27b", "kimi-linear-48b"])
    parser.add_argument("--methods", nargs="+", choices=kernels.METHODS, default=kernels.METHODS)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    args = parser.parse_args()
    for case in itertools.product(args.architectures, args.geometries, args.methods):
        result = report(*case, getattr(torch, args.dtype))
        if args.json:
            print(json.dumps(result), flush=True)
            continue
        operations = result.pop("operations")
        for label, fields in {"decode": result, **{f"  {op}": each for op, each in operations.items()}}.items():
            print(f"{label:9}", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in fields.items()))


if __name__ == "__main__":
    main()
