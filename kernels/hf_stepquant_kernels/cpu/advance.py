"""One token for one head: read the codes once against both q and k, and record the update."""

import math
from typing import NamedTuple

from ..layout import NORM_EPS
from .head import Head, Work, add_scaled, count_pivots, dot, fill, inverse, multiply, read_head, rotate, row, run_of
from .job import FP16, FP32, INT8
from .memory import load_codes, read, write
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    address_of,
    compiled,
    exp,
    floats_at,
    inlined,
    largest,
    load,
    maximum,
    minimum,
    nearest,
    prefetch,
    splat,
    store,
    total,
)


class Operand(NamedTuple):
    """One head's vector in an input or output tensor."""

    address: int
    dtype: int


@compiled
def _read_normalized(buffer: Pointer, operand: Operand, count: int, length: float) -> None:
    read(buffer, operand.address, operand.dtype, count, False)
    factor = length / math.sqrt(dot(buffer, buffer, count) + NORM_EPS)
    for start in range(0, count, LANES):
        store(buffer, start, load(buffer, start) * factor)


@compiled
def _round_to_int8(buffer: Pointer, count: int) -> float:
    """Round in place and return the scale, which is NaN unless every value is finite."""
    peak, poison = splat(0), splat(0)
    for start in range(0, count, LANES):
        peak = maximum(absolute(load(buffer, start)), peak)
        poison += 0 * load(buffer, start)
    scale = largest(peak) / 127 + total(poison)
    factor = inverse(splat(scale))
    for start in range(0, count, LANES):
        store(buffer, start, nearest(minimum(maximum(load(buffer, start) * factor, -127), 127)))
    return scale


@inlined
def _sum_run(
    head: Head, bits: int, column: int, factors: Pointer, sums: tuple[Vector, Vector]
) -> tuple[Vector, Vector]:
    """Add 32 columns of one width's rows to both sums, with the coefficients in the two rows of `factors`."""
    first, end, address = run_of(head, bits)
    key_sum, query_sum = sums
    for position in range(first, end):
        i = head.order[position]
        codes = load_codes(address, bits, head.words, column)
        key_sum += factors[i] * codes
        query_sum += row(factors, 1)[i] * codes
        address += bits // 2 * head.words
        # Going down columns defeats the processor's own prefetcher, so fetch what follows this head, in order.
        prefetch(head.scales + head.key_dim * (head.value_dim // 2 + column) + LANES * position)
    return key_sum, query_sum


@compiled
def _read_state(head: Head, work: Work, pending: int, probes: Pointer, reads: Pointer) -> None:
    """Multiply the state by both rows of `probes`, into the two rows of `reads`."""
    key_dim, value_dim = head.key_dim, head.value_dim
    by_key, by_query, zero, spacing = row(work.tile, 0), row(work.tile, 1), row(work.tile, 2), row(work.tile, 3)

    if head.groups == 0:
        fill(row(reads, 0), value_dim, 0.0)
        fill(row(reads, 1), value_dim, 0.0)
    else:
        read(zero, address_of(head.zero), FP32, key_dim, False)
        read(spacing, address_of(head.spacing), FP32, key_dim, False)
        key_offset = query_offset = 0.0
        for column in range(0, value_dim, LANES):
            if column < head.groups * LANES:
                multiply(by_query, row(work.row_scale, column // LANES), spacing, key_dim)
                multiply(by_key, by_query, row(probes, 0), key_dim)
                multiply(by_query, by_query, row(probes, 1), key_dim)
                key_offset, query_offset = dot(by_key, zero, key_dim), dot(by_query, zero, key_dim)
            sums = _sum_run(head, 8, column, by_key, (splat(0), splat(0)))
            sums = _sum_run(head, 6, column, by_key, sums)
            sums = _sum_run(head, 4, column, by_key, sums)
            key_sum, query_sum = _sum_run(head, 2, column, by_key, sums)
            store(row(reads, 0), column, (key_sum - key_offset) * load(work.column_scale, column))
            store(row(reads, 1), column, (query_sum - query_offset) * load(work.column_scale, column))

    for position in range(count_pivots(head)):
        i = head.order[position]
        read(work.tile, head.page + head.offset[i], FP16, value_dim, True)
        for side in range(2):
            add_scaled(row(reads, side), row(probes, side)[i], work.tile, value_dim)
    for slot in range(pending):
        key_overlap, query_overlap = splat(0), splat(0)
        for start in range(0, key_dim, LANES):
            key = load(row(work.keys, slot), start)
            key_overlap += key * load(row(probes, 0), start)
            query_overlap += key * load(row(probes, 1), start)
        by_key[slot], by_query[slot] = head.weight[slot] * total(key_overlap), head.weight[slot] * total(query_overlap)
    for column in range(0, value_dim, LANES):
        key_sum, query_sum = load(row(reads, 0), column), load(row(reads, 1), column)
        for slot in range(pending):
            update = load(row(work.updates, slot), column)
            key_sum += by_key[slot] * update
            query_sum += by_query[slot] * update
        store(row(reads, 0), column, key_sum)
        store(row(reads, 1), column, query_sum)


@compiled
def _append(head: Head, work: Work, slot: int, key: Pointer, decay: Pointer, update: Pointer, owns_key: bool) -> None:
    key_dim = head.key_dim
    weight = _round_to_int8(update, head.value_dim)
    write(update, head.updates + slot * head.value_dim, INT8, head.value_dim, True)
    if head.row_gate:
        multiply(work.decay, work.decay, decay, key_dim)
        write(work.decay, head.decay, FP32, key_dim, False)
        for older in range(slot):
            multiply(row(work.keys, older), row(work.keys, older), decay, key_dim)
            write(row(work.keys, older), head.keys + 2 * older * key_dim, FP16, key_dim, False)
    else:
        floats_at(head.decay)[0] *= decay[0]
        for older in range(slot):
            head.weight[older] *= decay[0]
    if head.row_gate or owns_key:
        write(key, head.keys + 2 * slot * key_dim, FP16, key_dim, False)
    head.weight[slot] = weight


@compiled
def step(head: Head, work: Work, operands: tuple[Operand, ...], scratch: int, owns_key: bool) -> None:
    """`operands` are the members of a `Token`, then the output. One head of a group owns the key that they share."""
    key_dim, value_dim, spare = head.key_dim, head.value_dim, work.spare
    query, key, decay, update, beta = row(spare, 0), row(spare, 1), row(spare, 2), row(spare, 3), row(spare, 4)
    probes, reads = row(spare, 5), row(spare, 7)
    query_in, key_in, value_in, log_decay_in, beta_in, output = operands

    _read_normalized(query, query_in, key_dim, key_dim**-0.5)
    _read_normalized(key, key_in, key_dim, 1.0)
    read(update, value_in.address, value_in.dtype, value_dim, True)
    rotate(head, update)
    read(beta, beta_in.address, beta_in.dtype, 1, False)
    read(decay, log_decay_in.address, log_decay_in.dtype, key_dim if head.row_gate else 1, False)
    for start in range(0, key_dim if head.row_gate else 1, LANES):
        store(decay, start, exp(load(decay, start)))
    if not head.row_gate:
        fill(decay, key_dim, decay[0])
    multiply(row(probes, 0), key, decay, key_dim)
    multiply(row(probes, 1), query, decay, key_dim)

    pending = read_head(head, work)
    _read_state(head, work, pending, probes, reads)
    for column in range(0, value_dim, LANES):
        store(update, column, beta[0] * (load(update, column) - load(reads, column)))
    add_scaled(row(reads, 1), dot(query, key, key_dim), update, value_dim)
    rotate(head, row(reads, 1))
    write(row(reads, 1), output.address, output.dtype, value_dim, True)

    if pending < head.slots:
        _append(head, work, pending, key, decay, update, owns_key)
    else:
        write(key, scratch, FP32, key_dim, False)
        write(decay, scratch + 4 * key_dim, FP32, key_dim, False)
        write(update, scratch + 8 * key_dim, FP32, value_dim, True)
    if head.slots:
        head.counter[0] = pending + 1
