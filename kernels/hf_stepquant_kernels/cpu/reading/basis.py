"""Queries and keys on their way into the work buffers, and into the basis of a layer that has one.

A basis is larger than the heads that it serves. So a thread changes several tokens' keys while it has a key head's
matrices at hand, and keeps the results in `work.changed`.
"""

import math

from llvmlite import ir
from numba import float32, types

from ...numerics import NORM_EPS
from ..runtime.job import Job
from ..runtime.work import CHANGED_TOKENS, Work, dot, fill, row, scale
from ..simd.memory import FP32, Operand, load_as, read_operand
from ..simd.target import x86_short_lanes
from ..simd.vectors import (
    I64,
    LANES,
    Pointer,
    Vector,
    address_of,
    compiled,
    inlined,
    longs_at,
    prefetch,
    primitive,
    splat,
    store,
)

_AT_ONCE = 3
# The integers of `work.held`: a key head, and a run of tokens.
_HEAD, _FIRST, _COUNT = range(3)


@inlined
def _load(job: Job, buffer: Pointer, operand: Operand, token: int, index: int, factor: float) -> None:
    """A query or a key times `factor`, after bringing it to unit length if the job asks for that."""
    key_dim = job.sizes.key_dim
    read_operand(buffer, operand, token, index, key_dim)
    if job.task.normalize:
        factor *= float32(1) / math.sqrt(dot(buffer, buffer, key_dim) + float32(NORM_EPS))
    scale(buffer, buffer, factor, key_dim)


@inlined
def _load_both(job: Job, query: Pointer, key: Pointer, token: int, index: int) -> None:
    scale = float32(1 / math.sqrt(job.sizes.key_dim) if job.sizes.scales_query else 1.0)
    _load(job, query, job.operands.query, token, index, scale)
    _load(job, key, job.operands.key, token, index, float32(1))


@primitive(types.int64, types.int64)
def _columns_at_once(builder: ir.IRBuilder, key_dim: ir.Value) -> ir.Value:
    """How many columns `_multiply` takes in a pass. Its sums should fill 12 registers, to keep the multipliers busy:
    that is 64 columns with AVX-512, and else 32."""
    whole = builder.icmp_signed("==", builder.srem(key_dim, I64(2 * LANES)), I64(0))
    return builder.select(whole, I64(2 * LANES if x86_short_lanes() == 32 else LANES), I64(LANES))


@inlined
def _add(sums: tuple[Vector, ...], sources: Pointer, i: int, values: Vector) -> tuple[Vector, ...]:
    return sums[0] + sources[i] * values, sums[1] + row(sources, 1)[i] * values, sums[2] + row(sources, 2)[i] * values


@inlined
def _multiply(targets: Pointer, sources: Pointer, matrix: int, key_dim: int, ahead: int) -> None:
    """Multiply three rows by a matrix, while fetching the one at `ahead` unless that is 0."""
    width = _columns_at_once(key_dim)
    for column in range(0, key_dim, width):
        count = key_dim - column if key_dim % LANES else LANES
        left = right = splat(0), splat(0), splat(0)
        for i in range(key_dim):
            address = matrix + 4 * (i * key_dim + column)
            left = _add(left, sources, i, load_as(address, FP32, count))
            if width > LANES:
                right = _add(right, sources, i, load_as(address + 4 * LANES, FP32, LANES))
            for offset in range(0, 4 * width if ahead else 0, 64):
                prefetch(ahead + 4 * (column * key_dim + i * width) + offset)
        for place in range(_AT_ONCE):
            store(row(targets, place), column, left[place])
            if width > LANES:
                store(row(targets, place), column + LANES, right[place])


@inlined
def _held(work: Work) -> Pointer:
    return longs_at(address_of(work.held))


@compiled
def _change(job: Job, work: Work, first: int, head: int) -> None:
    """Fill `work.changed` for the tokens from `first` on: their queries, keys that read, and keys that write."""
    sizes, held, count = job.sizes, _held(work), min(CHANGED_TOKENS, job.batch.tokens - first)
    key_dim, queries, keys = sizes.key_dim, work.given, row(work.given, count)
    for place in range(count):
        _load_both(job, row(queries, place), row(keys, place), first + place, head * sizes.sharers)
    for place in range(count, count + _AT_ONCE - 1):  # What an earlier call left there could be denormal, and so slow.
        fill(row(keys, place), key_dim, 0.0)
    nbytes = 4 * key_dim * key_dim
    writing = job.tables.basis + head * nbytes
    reading = writing + sizes.value_heads // sizes.sharers * nbytes
    for place in range(0, 2 * count if sizes.erases else count, _AT_ONCE):
        ahead = writing if place == 0 and head != held[_HEAD] else 0
        _multiply(row(work.changed, place), row(queries, place), reading, key_dim, ahead)
    for place in range(0, count, _AT_ONCE):
        ahead = reading + nbytes if place == 0 and head != held[_HEAD] else 0
        _multiply(row(work.changed, 2 * count + place), row(keys, place), writing, key_dim, ahead)
    held[_HEAD], held[_FIRST], held[_COUNT] = head, first, count


@inlined
def forget_keys(work: Work) -> None:
    _held(work)[_HEAD] = -1


@inlined
def load_keys(job: Job, work: Work, token: int, index: int) -> None:
    """Fill `work.readers` with the key that reads and the scaled query, and `work.key` with the key that writes."""
    key_dim = job.sizes.key_dim
    if job.tables.basis:
        head, held = index // job.sizes.sharers, _held(work)
        if head != held[_HEAD] or not 0 <= token - held[_FIRST] < held[_COUNT]:
            _change(job, work, token, head)
        for part, target in enumerate((row(work.readers, 1), work.readers, work.key)):
            scale(target, row(work.changed, part * held[_COUNT] + token - held[_FIRST]), 1.0, key_dim)
    else:
        _load_both(job, row(work.readers, 1), work.readers, token, index)
        scale(work.key, work.readers, 1.0, key_dim)
