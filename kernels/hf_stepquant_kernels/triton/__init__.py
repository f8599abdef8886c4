"""The GPU backend: Triton kernels with one program for each head of each request. Nothing here waits for the device."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..calls import Keys, Pool, Token
from ..geometry import round_up
from ..spec import Spec
from .constants import Format, format_of
from .host import announcing, obstacle
from .kernels import COPY_WORDS, Batch, Pages, copy_kernel, dense_kernel, run_kernel, token_kernel
from .page import Tables
from .read import Inputs, Operand

__all__ = ["TUNING", "commit", "decode", "obstacle", "pack", "prefill", "unpack", "verify"]

# Warps for each 128 columns, which `scripts/gpu_check` sweeps. More warps finish a head sooner, in more instructions.
TUNING = {"read_warps": 1, "flush_warps": 1}


@functools.cache
def _shape(spec: Spec, warps: int, packing: bool) -> tuple[Format, int]:
    """The constants and the number of warps. A thread holds 32 columns of a row, or of two where the window's product
    needs 16 rows."""
    constants = format_of(spec, (16 if spec.window > 1 and not packing else 8) * warps)
    return constants, warps * max(constants.BV // 128, 1)


def _launch(kernel: Any, grid: tuple[int, ...], pool: Pool, *arguments: Any, **settings: Any) -> None:
    variant = (kernel.__name__, pool.layout.spec, *(each is None for each in arguments), *settings.values())
    with torch.cuda.device(pool.pages.device if pool.pages.is_cuda else -1), announcing(variant):
        kernel[grid](*arguments, **settings, num_stages=1, enable_fp_fusion=True)


def _pages(pages: Tensor) -> Pages:
    return Pages(pages, pages.stride(0) if len(pages) > 1 else 0)


def _launch_heads(
    kernel: Any,
    pool: Pool,
    *arguments: Any,
    warps: str = "flush_warps",
    pages: Tensor | None = None,
    accepted: Tensor | None = None,
    **settings: Any,
) -> None:
    layout, requests = pool.layout, pool.requests
    constants, num_warps = _shape(layout.spec, TUNING[warps], settings.get("PACK", False))
    programs = pool.size * constants.H // (constants.SHARERS if kernel is run_kernel else 1)
    batch = Batch(requests.slots, requests.starts, requests.fresh if kernel is dense_kernel else None, accepted)
    tables = Tables(layout.rows, layout.levels, layout.heads)
    places = _pages(pool.pages if pages is None else pages), tables, batch, len(pool.pages), requests.padding
    _launch(kernel, (programs,), pool, *places, *arguments, F=constants, num_warps=num_warps, **settings)


def _copy(pool: Pool, copies: Tensor | None) -> None:
    requests, words = pool.requests, pool.layout.spec.page_nbytes // 4
    grid, batch = (pool.size, triton.cdiv(words, COPY_WORDS.value)), Batch(requests.slots, None, requests.fresh, None)
    targets = None if copies is None else _pages(copies)
    _launch(copy_kernel, grid, pool, _pages(pool.pages), targets, batch, len(pool.pages), requests.padding, words)


def _clear_fresh(pool: Pool) -> None:
    if pool.requests.fresh is not None:
        _copy(pool, None)


def _inputs(token: Token, keys: Keys, output: Tensor) -> Inputs:
    operands = (None if x is None else Operand(x, *x.stride()[:2]) for x in (*token, keys.written, output))
    return Inputs._make((*operands, tl.constexpr(output.shape[1] // token.key.shape[1]), tl.constexpr(keys.normalize)))


def _has_one_token_each(pool: Pool, tokens: int) -> bool:
    return pool.requests.starts is None and tokens == pool.size


def pack(pool: Pool, state: Tensor) -> None:
    _launch_heads(dense_kernel, pool, state, PACK=True)


def unpack(pool: Pool, state: Tensor) -> None:
    _launch_heads(dense_kernel, pool, state, PACK=False)


def decode(pool: Pool, token: Token, keys: Keys, output: Tensor) -> None:
    tokens, inputs = len(output), _inputs(token, keys, output)
    records = pool.pages.new_empty(*output.shape[:2], pool.layout.spec.record_offsets.end)
    _clear_fresh(pool)
    if _has_one_token_each(pool, tokens):  # Two launches, since a read needs far fewer registers than a flush.
        _launch_heads(token_kernel, pool, inputs, records, warps="read_warps")
        _launch_heads(token_kernel, pool, None, records, READS=False)
    else:
        _launch_heads(run_kernel, pool, inputs, records, tokens, pool.share(tokens))


def verify(pool: Pool, token: Token, keys: Keys, output: Tensor, records: Tensor) -> None:
    tokens, inputs = len(output), _inputs(token, keys, output)
    if _has_one_token_each(pool, tokens) and pool.requests.fresh is None:
        _launch_heads(token_kernel, pool, inputs, records, warps="read_warps")
        return
    copies = pool.pages.new_empty(pool.size, round_up(pool.layout.spec.page_nbytes, 16))
    _copy(pool, copies)
    _launch_heads(run_kernel, pool, inputs, records, tokens, pool.share(tokens), pages=copies, DRAFTS=True)


def commit(pool: Pool, records: Tensor, accepted: Tensor | None) -> None:
    _clear_fresh(pool)
    if _has_one_token_each(pool, len(records)):
        _launch_heads(token_kernel, pool, None, records, accepted=accepted, READS=False)
    else:
        _launch_heads(
            run_kernel, pool, None, records, len(records), pool.share(len(records)), accepted=accepted, READS=False
        )


def prefill(pool: Pool, token: Token, keys: Keys, output: Tensor) -> None:
    raise NotImplementedError("The Triton backend runs no prompts. Use a chunk kernel between unpack and pack_into.")
