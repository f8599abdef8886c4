"""Time the Python of one GPU step against that of a plain Triton launch, with no GPU.

Triton's real launcher runs, over a CUDA library whose functions do nothing. It needs a C compiler.
"""

import dataclasses
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

import hf_stepquant_kernels as kernels
from hf_stepquant.benchmark import SHAPES
from hf_stepquant.benchmark.timing import Workload, race
from hf_stepquant.benchmark.update import benchmark_plans
from hf_stepquant_kernels.selftest import make_token
from hf_stepquant_kernels.triton import checking

BATCH, CALLS = 8, 200
# These must give an answer. Every other function only reports success.
ANSWERS = {
    "cuPointerGetAttribute": "(long *result, int kind, long pointer) { *result = pointer; return 0; }",
    "cuCtxGetCurrent": "(long *result) { *result = 1; return 0; }",
    "cuDeviceGetAttribute": "(int *result) { *result = 1 << 17; return 0; }",
    "cuFuncGetAttribute": "(int *result) { *result = 1024; return 0; }",
}


def use_idle_driver(folder: str) -> None:
    sources = Path(driver.__file__).with_suffix(".c").read_text() + Path(driver.__file__).read_text()
    names = {name + version for name in re.findall(r"\bcu[A-Z]\w+", sources) for version in ("", "_v2")}
    code = "\n".join(f"int {name}{ANSWERS.get(name, '() { return 0; }')}" for name in names)
    library = f"{folder}/libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=code, text=True, check=True)
    torch.ops.load_library(library)
    os.environ |= {"TRITON_LIBCUDA_PATH": folder, "TRITON_CACHE_DIR": folder}
    idle = driver.CudaDriver()
    idle.get_current_device, idle.get_current_stream = lambda: 0, lambda _: 0
    idle.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(idle)


@triton.jit
def add(p_left: tl.tensor, p_right: tl.tensor, p_sum: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    i_value = tl.arange(0, BLOCK)
    tl.store(p_sum + i_value, tl.load(p_left + i_value) + tl.load(p_right + i_value), mask=i_value < size)


def decoding(name: str) -> Workload:
    shape = dataclasses.replace(SHAPES[name], layers=(0,))
    layout, token = benchmark_plans(shape, 6)["readout"].layout(0), make_token(shape.geometry, BATCH, torch.bfloat16)
    pages = torch.zeros(BATCH, layout.spec.page_nbytes, dtype=torch.uint8)
    return Workload(lambda: [kernels.decode(pages, token, layout, "triton") is None for _ in range(CALLS)], CALLS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(checking, "_finding_of", lambda *_: None):
        use_idle_driver(scratch)
        values = torch.zeros(128)
        plain = Workload(
            lambda: [add[1,](values, values, values, 128, 128, enable_fp_fusion=True) for _ in range(CALLS)], CALLS
        )
        calls = {"plain launch": plain, **{name: decoding(name) for name in ("qwen3.8-27b", "kimi-linear-48b")}}
        timings = race(calls, values.device, 51)
    print(json.dumps({name: round(1e6 * timing.seconds, 1) for name, timing in timings.items()}))
