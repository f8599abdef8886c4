"""The GPU backend: Triton kernels with one program for each head of each request, or several to unpack it."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from ..layout import GROUP, Layout, Spec, Token
from .advance import step_kernel
from .rewrite import rewrite_kernel

# Launch settings, which `scripts/gpu_check` sweeps.
TUNING = {"step_warps": 1, "step_rows": 16, "flush_run": 16, "flush_values_per_thread": 64}
# Unpacking sends its tile through shared memory, which a whole head can overflow.
_UNPACK_ROWS = 32


def obstacle(device: torch.device) -> str | None:
    interpreted = not isinstance(step_kernel, triton.JITFunction)
    if device.type == "cuda" or (interpreted and device.type == "cpu"):
        return None
    return "it needs a CUDA device, or TRITON_INTERPRET=1 in the environment from the start"


@functools.cache
def _constants(spec: Spec) -> dict[str, int]:
    """What the kernels are compiled for. Offsets that differ between a model's layers are not among these."""
    block_v = max(triton.next_power_of_2(spec.value_dim), GROUP)
    return {
        "H": spec.value_heads,
        "SHARERS": spec.value_heads // spec.key_heads,
        "K": spec.key_dim,
        "V": spec.value_dim,
        "Q": spec.words,
        "SLOTS": spec.window - 1,
        "ROW_GATE": spec.row_gate,
        "PIVOTS": spec.has_pivots,
        "ROTATED": spec.rotated,
        "ALIGN": spec.alignment,
        "DECAY_AT": spec.decay_offset,
        "WEIGHTS_AT": spec.weight_offset,
        "KEYS_AT": spec.key_offset,
        "UPDATES_AT": spec.update_offset,
        "BK": max(triton.next_power_of_2(spec.key_dim), 16),
        "BV": block_v,
        "BG": block_v // GROUP if spec.has_groups else 1,
    }


def _launch(kernel: Any, pages: Tensor, floats: Tensor, layout: Layout, *arguments: Any, **settings: int) -> None:
    spec, tables = layout.spec, (layout.rows, layout.levels, layout.heads)
    settings = {**_constants(spec), **settings, "enable_fp_fusion": True}
    grid = (pages.shape[0] * spec.value_heads, triton.cdiv(spec.key_dim, settings["BK"]))
    with torch.cuda.device(pages.device if pages.is_cuda else -1):
        kernel[grid](pages, floats, *tables, spec.page_nbytes, *arguments, **settings)


def _rewrite(pages: Tensor, floats: Tensor, layout: Layout, *, from_page: bool, to_page: bool) -> None:
    constants = _constants(layout.spec)
    rows = constants["BK"] if to_page else min(constants["BK"], _UNPACK_ROWS)
    values = rows * constants["BV"]
    # 16 warps leave a thread 128 registers, too few for sm_90's matrix instruction over a 256×256 tile.
    warps = min(max(values // (32 * TUNING["flush_values_per_thread"]), 1), 16 if values < 256 * 256 else 8)
    settings = {
        "BK": rows,
        "BS": max(triton.next_power_of_2(layout.spec.window - 1), 16),
        "RUN": TUNING["flush_run"],
        "READOUT": layout.spec.readout,
        "FROM_PAGE": from_page,
        "TO_PAGE": to_page,
    }
    _launch(rewrite_kernel, pages, floats, layout, num_warps=warps, **settings)


def pack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    _rewrite(pages, state, layout, from_page=False, to_page=True)


def unpack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    _rewrite(pages, state, layout, from_page=True, to_page=False)


def flush(pages: Tensor, scratch: Tensor, layout: Layout) -> None:
    _rewrite(pages, scratch, layout, from_page=True, to_page=True)


def step(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    spec = layout.spec
    strides = (stride for tensor in token for stride in tensor.stride()[:2])
    settings = {
        "BS": triton.next_power_of_2(max(spec.window - 1, 1)),
        "BR": min(_constants(spec)["BK"], TUNING["step_rows"]),
        "INPUT_SHARERS": spec.value_heads // token.key.shape[1],
    }
    _launch(step_kernel, pages, scratch, layout, *token, output, *strides, num_warps=TUNING["step_warps"], **settings)


def decode(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    step(pages, scratch, token, output, layout)
    flush(pages, scratch, layout)
