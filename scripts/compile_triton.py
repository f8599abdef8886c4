"""Compile every Triton kernel for GPUs that need not be present, and report what each costs.

The backend's own launch code runs, against a driver that names a target and launches nothing. For NVIDIA targets, the
report counts the machine instructions that run: a loop's body times its trips, for the widths of each head of a plan.
Both sides of a branch count, but for the choice between adding an update to the window and flushing.
"""

import argparse
import itertools
import json
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

import hf_stepquant_kernels as kernels
from hf_stepquant.benchmark import SHAPES
from hf_stepquant.benchmark.update import benchmark_plans
from hf_stepquant.plan import StateShape
from hf_stepquant_kernels import PIVOT, Geometry, Layout, Requests, Token
from hf_stepquant_kernels.layout import CODE_PLANES, GROUPS
from hf_stepquant_kernels.numerics import SAMPLE_ROWS
from hf_stepquant_kernels.selftest import make_layout, make_state, make_token
from hf_stepquant_kernels.triton.products import READ_ROWS
from machine_code import Block, blocks_of

REAL = {**SHAPES, "olmo-hybrid": StateShape("olmo_hybrid", (0,), Geometry("gdn", 30, 30, 96, 192))}
EDGES = {"odd": Geometry("kda", 2, 2, 12, 20), "largest": Geometry("kda", 2, 2, 256, 256)}


class AbsentGpu:
    def __init__(self, architecture: str) -> None:
        if architecture.startswith("gfx"):
            self.name, self.target = architecture, GPUTarget("hip", architecture, 64 if architecture[3] == "9" else 32)
        else:
            self.name, self.target = f"sm_{architecture}", GPUTarget("cuda", int(architecture), 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return self.name  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device: str) -> int:
        return 0


def compiled_by(operation: Callable[..., Any], *arguments: Any) -> list[tuple[Any, Any]]:
    """The kernels that an operation launches, each with its constants."""
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **settings: Any) -> None:
        compiled.append((run(kernel, *arguments, **{**settings, "warmup": True}), settings.get("F")))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        operation(*arguments)
    return compiled


def compile_operations(layout: Layout, dtype: torch.dtype, ragged: bool) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """The kernels of an engine's calls, whose pages are picked by slots."""
    geometry, pages = layout.spec.geometry, torch.zeros(2, -(-layout.spec.page_nbytes // 16) * 16, dtype=torch.uint8)
    token = Token(*(x.contiguous().clone() for x in make_token(geometry, 2, dtype)))
    requests = Requests(slots=torch.arange(2, dtype=torch.int32))
    if not ragged:
        yield "pack", compiled_by(kernels.pack_into, pages, make_state(geometry), layout, "triton", requests)[0]
        yield "unpack", compiled_by(kernels.unpack, pages, layout, "triton", requests)[0]
        yield from zip(
            ("step", "flush"), compiled_by(kernels.decode, pages, token, layout, "triton", requests), strict=True
        )
        return
    requests = requests._replace(starts=torch.arange(3, dtype=torch.int32), fresh=torch.zeros(2, dtype=torch.bool))
    records = torch.zeros(2, geometry.value_heads, layout.spec.record_offsets.end, dtype=torch.uint8)
    yield "decode", compiled_by(kernels.decode, pages, token, layout, "triton", requests)[-1]
    yield from zip(
        ("copy", "verify"), compiled_by(kernels.verify, pages, token, layout, "triton", requests), strict=True
    )
    yield "commit", compiled_by(kernels.commit, pages, records, layout, "triton", requests, requests.slots)[-1]


def _inspect(tool: Any, kernel: Any, *options: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([tool.path, *options, cubin], text=True, stderr=subprocess.DEVNULL)


def resources(kernel: Any) -> dict[str, Any]:
    if "cubin" in kernel.asm:
        usage = _inspect(triton.knobs.nvidia.cuobjdump, kernel, "-res-usage")
        registers, spilled = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    else:
        fields = ("vgpr_count", "private_segment_fixed_size")
        registers, spilled = (re.findall(rf"\.{name}:\s+(\d+)", kernel.asm["amdgcn"])[0] for name in fields)
    return {
        "warps": kernel.metadata.num_warps,
        "registers": int(registers),
        "spilled_bytes": int(spilled),
        "shared_bytes": kernel.metadata.shared,
    }


def trips(layouts: Sequence[Layout], rows: int, flushing: bool) -> dict[tuple[str, int], Tensor]:
    """How often each head goes round each loop, named as in `Block.loops`."""
    bits = torch.cat([layout.bits for layout in layouts])
    coded, kept, pivots = (bits % PIVOT > 0).sum(1), (bits > 0).sum(1), (bits == PIVOT).sum(1)
    every = torch.full_like(kept, bits.shape[1])
    tiles = {
        ("_read_state", 0): torch.cat([layout.heads[:, GROUPS] for layout in layouts]),
        **{("_add_plane", i): (bits & s > 0).sum(1) / READ_ROWS.value for i, s in enumerate(CODE_PLANES)},
        ("_read_pivots", 0): pivots / 8,
        ("_column_profile", 0): (kept / (kept / SAMPLE_ROWS).ceil().clamp(min=1) if flushing else kept) / rows,
        ("_round_rows", 0): kept / rows,
        ("_paper_columns", 0): coded / rows,
        ("_paper_columns", 1): coded / rows,
        ("fit_paper", 0): every / rows,
        ("dense_kernel", 0): every / rows,
    }
    return {name: count.float().ceil() for name, count in tiles.items()}


def executed(blocks: Sequence[Block], kernel: Any, constants: Any, layouts: Sequence[Layout]) -> float:
    """Instructions for each value of a head, summed over the threads of its program."""
    counts, once = trips(layouts, constants.ROWS, kernel.name != "dense_kernel"), torch.ones(())
    runs = (math.prod((counts[name] for name in block.loops), start=once).mean() for block in blocks)
    instructions = sum(len(block.instructions) * float(times) for block, times in zip(blocks, runs, strict=True))
    return instructions * 32 * kernel.metadata.num_warps / constants.K / constants.V


def code_load_bits(blocks: Sequence[Block]) -> list[int]:
    loads = (
        each.opcode
        for block in blocks
        for each in block.instructions
        if {"load_words", "_load_bytes"} & {*each.functions}
    )
    return sorted({int(next(iter(re.findall(r"\d+", opcode)), 32)) for opcode in loads if opcode.startswith("LDG")})


def instruction_counts(compiled: dict[str, tuple[Any, Any]], layouts: Sequence[Layout]) -> dict[str, dict[str, Any]]:
    """What the second kernel of a step does at every token, such as adding to the window, counts in the step."""
    blocks = {
        name: blocks_of(_inspect(triton.knobs.nvidia.nvdisasm, kernel, "-c", "-gi"))
        for name, (kernel, _) in compiled.items()
    }
    counts = {name: executed(blocks[name], *compiled[name], layouts) for name in compiled}
    always = [block for block in blocks["flush"] if not block.loops and not block.is_in("flush")]
    at_every_token = executed(always, *compiled["flush"], layouts)
    counts["step"] += at_every_token
    counts["flush"] -= at_every_token
    return {
        name: {"code_load_bits": code_load_bits(blocks[name]), "instructions_a_value": round(count, 1)}
        for name, count in counts.items()
    }


def traffic(layouts: Sequence[Layout]) -> dict[str, float]:
    """Bytes of state that a head moves a token, over a whole window. FP32 is read once and written once."""
    spec, geometry = layouts[0].spec, layouts[0].spec.geometry
    page_nbytes = sum(layout.spec.page_nbytes for layout in layouts) / len(layouts) / geometry.value_heads
    window = spec.window_offsets.end / geometry.value_heads
    codes = page_nbytes - window
    # A step reads half the window on average, and at most writes as much. A flush reads it all, and rewrites the codes.
    moved = codes + window + 2 * spec.record_offsets.end + (2 * codes + window) / spec.window
    return {"bytes_a_token": round(moved), "speedup_limit": round(8 * geometry.key_dim * geometry.value_dim / moved, 2)}


def report(architecture: str, name: str, method: str, dtype: torch.dtype, ragged: bool, bits: float) -> dict[str, Any]:
    triton.runtime.driver.set_active(gpu := AbsentGpu(architecture))
    if name in EDGES:
        layouts = [make_layout(EDGES[name], method)]
    else:
        plan = benchmark_plans(REAL[name], bits)[method]
        layouts = [plan.layout(index) for index in plan.shape.layers]
    layout = max(
        layouts, key=lambda layout: (layout.spec.has_pivots, layout.spec.has_groups, layout.spec.has_wide_rows)
    )
    compiled = dict(compile_operations(layout, dtype, ragged=False))
    operations = {operation: resources(kernel) for operation, (kernel, _) in compiled.items()}
    result: dict[str, Any] = {"target": gpu.name, "geometry": name, "method": method, "window": layout.spec.window}
    if gpu.target.backend == "cuda":
        for operation, counts in instruction_counts(compiled, layouts).items():
            operations[operation].update(counts)
        step, flush = (operations[operation]["instructions_a_value"] for operation in ("step", "flush"))
        result["instructions_a_value"] = round(step + flush / layout.spec.window, 1)
    result |= {**traffic(layouts), "operations": operations}
    if ragged:
        result["ragged"] = {op: resources(kernel) for op, (kernel, _) in compile_operations(layout, dtype, ragged=True)}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architectures", nargs="+", default=["80", "90"], help="such as 90 for sm_90, or gfx90a")
    parser.add_argument("--geometries", nargs="+", choices=[*REAL, *EDGES], default=["qwen3.8-27b", "kimi-linear-48b"])
    parser.add_argument("--methods", nargs="+", choices=kernels.METHODS, default=kernels.METHODS)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--bits", type=float, default=6, help="at 8, the plans have rows of 12 bits")
    parser.add_argument("--ragged", action="store_true", help="also compile the kernels for several tokens a request")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    args = parser.parse_args()
    torch.manual_seed(0)
    for case in itertools.product(args.architectures, args.geometries, args.methods):
        result = report(*case, getattr(torch, args.dtype), args.ragged, args.bits)
        if args.json:
            print(json.dumps(result), flush=True)
            continue
        operations = result.pop("operations") | result.pop("ragged", {})
        for label, fields in {"case": result, **{f"  {op}": each for op, each in operations.items()}}.items():
            print(f"{label:9}", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in fields.items()))


if __name__ == "__main__":
    main()
