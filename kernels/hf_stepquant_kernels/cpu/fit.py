"""Rounding the head in `work.tile` into its page. `reference.fit` is the definition."""

import math

from ..layout import CARRY_ABOVE, COLUMN_SHARE, GROUP, HALF_MIN, PIVOT, ROUNDING_VARIANCE, TINY
from .head import Head, Work, dot, fill, group_of, inverse, row, run_of, to_half
from .job import FP16, FP32
from .memory import read, store_codes, write
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    address_of,
    compiled,
    if_above,
    inlined,
    largest,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    total,
)


@inlined
def _scalar_inverse(x: float) -> float:
    return 1 / x if x > TINY else 0.0


@inlined
def _nearest_codes(scaled: Vector, zero: float, top: float) -> Vector:
    return nearest(minimum(maximum(scaled + zero, zero + zero - top), top))


@inlined
def _top_code(bits: int) -> float:
    return float((1 << bits) - 1)


@inlined
def _paper_scale(x: Vector) -> Vector:
    return to_half(if_above(x, 0, maximum(x, HALF_MIN), x))


@inlined
def _invert(target: Pointer, source: Pointer, count: int) -> None:
    for start in range(0, count, LANES):
        store(target, start, inverse(load(source, start)))


@compiled
def _store_scales(head: Head, work: Work) -> None:
    if head.groups:
        write(work.column_scale, head.scales, FP16, head.value_dim, True)
    for group in range(head.groups):
        address = head.scales + 2 * (head.value_dim + group * head.key_dim)
        write(row(work.row_scale, group), address, FP16, head.key_dim, False)


@compiled
def fit_paper(head: Head, work: Work) -> None:
    key_dim, value_dim, row_scale = head.key_dim, head.value_dim, work.row_scale
    span = GROUP if head.groups > 1 else value_dim
    for group in range(head.groups):
        scales, first, end = row(row_scale, group), group * span, min((group + 1) * span, value_dim)
        for i in range(key_dim):
            magnitude = splat(0)
            for column in range(first, end, LANES):
                magnitude += absolute(load(row(work.tile, i), column))
            scales[i] = 0 if head.bits[i] == PIVOT else math.sqrt(total(magnitude) / (end - first) / head.impact[i])
        for start in range(0, key_dim, LANES):
            store(scales, start, _paper_scale(load(scales, start)))

    for column in range(0, value_dim if head.groups else 0, LANES):
        scales, peak = row(row_scale, group_of(head, column)), splat(0)
        for i in range(key_dim):
            factor = _scalar_inverse(scales[i] * head.reach[i])
            peak = maximum(absolute(load(row(work.tile, i), column)) * factor, peak)
        column_scale = _paper_scale(peak)
        column_inverse, overlap, norm = inverse(column_scale), splat(0), splat(0)
        for i in range(key_dim):
            if head.bits[i] != PIVOT:
                x, step = load(row(work.tile, i), column), scales[i] * head.spacing[i]
                scaled = x * column_inverse * _scalar_inverse(step)
                codes = _nearest_codes(scaled, head.zero[i], _top_code(head.bits[i]))
                basis = (codes - head.zero[i]) * (head.impact[i] * step)
                overlap += basis * head.impact[i] * x
                norm += basis * basis
        store(work.column_scale, column, if_above(norm, 0, _paper_scale(overlap / norm), column_scale))

    _store_scales(head, work)
    _invert(work.spare, work.column_scale, value_dim)
    for position in range(key_dim):
        i = head.order[position]
        values, address, bits = row(work.tile, i), head.page + head.offset[i], head.bits[i]
        if bits == PIVOT:
            for column in range(0, value_dim, LANES):
                store(values, column, to_half(load(values, column)))
            write(values, address, FP16, value_dim, True)
            continue
        zero, top, factor = head.zero[i], _top_code(bits), 0.0
        for column in range(0, value_dim, LANES):
            if column < head.groups * GROUP:
                factor = _scalar_inverse(row(row_scale, column // GROUP)[i] * head.spacing[i])
            scaled = load(values, column) * load(work.spare, column) * factor
            store_codes(address, bits, head.words, column, _nearest_codes(scaled, zero, top))


@inlined
def _is_quiet(head: Head, work: Work, updates: int, margin: Pointer) -> bool:
    """Whether the head has changed by less than its rounding error. `margin` is positive for each row that has."""
    key_dim, value_dim = head.key_dim, head.value_dim
    noise = ROUNDING_VARIANCE * dot(work.column_scale, work.column_scale, value_dim)
    for start in range(0, key_dim, LANES):
        store(margin, start, load(work.row_scale, start) * load(work.row_scale, start) * noise)
    for slot in range(updates):
        key, length = row(work.keys, slot), dot(row(work.updates, slot), row(work.updates, slot), value_dim)
        for start in range(0, key_dim, LANES):
            store(margin, start, load(margin, start) - load(key, start) * load(key, start) * length)
    head_margin = splat(0)
    for start in range(0, key_dim, LANES):
        head_margin += load(margin, start)
    return total(head_margin) > 0


@compiled
def _fit_columns(head: Head, work: Work) -> None:
    key_dim, value_dim, sizes = head.key_dim, head.value_dim, work.spare
    fill(sizes, key_dim, 0.0)
    for i in range(key_dim):
        magnitude = splat(0)
        for column in range(0, value_dim, LANES):
            magnitude += absolute(load(row(work.tile, i), column))
        sizes[i] = total(magnitude)
    head_size = splat(0)
    for start in range(0, key_dim, LANES):
        row_mean = load(sizes, start) / value_dim
        head_size += row_mean
        store(sizes, start, inverse(row_mean))
    share = math.sqrt(total(head_size) / key_dim * COLUMN_SHARE) / key_dim
    for column in range(0, value_dim, LANES):
        profile = splat(0)
        for i in range(key_dim):
            profile += absolute(load(row(work.tile, i), column)) * sizes[i]
        store(work.column_scale, column, to_half(profile * share))


@inlined
def _round_run(head: Head, work: Work, bits: int, factors: Pointer, overlaps: Pointer, norms: Pointer) -> None:
    """Store the codes of one width's rows, and each row's two sums for its projection. `work.spare` holds `1 / c`."""
    first, end, address = run_of(head, bits)
    top = _top_code(bits)
    zero = top / 2
    for position in range(first, end):
        i = head.order[position]
        factor, overlap, norm = factors[i], splat(0), splat(0)
        for column in range(0, head.value_dim, LANES):
            x = load(row(work.tile, i), column)
            codes = _nearest_codes(x * load(work.spare, column) * factor, zero, top)
            store_codes(address, bits, head.words, column, codes)
            basis = (codes - zero) * load(work.column_scale, column)
            overlap += x * basis
            norm += basis * basis
        overlaps[i], norms[i] = total(overlap), total(norm)
        address += bits // 2 * head.words


@compiled
def fit_readout(head: Head, work: Work, updates: int) -> None:
    """`updates` is what `rebuild` returned, or 0 for a head that has no earlier fit."""
    key_dim, value_dim, spare = head.key_dim, head.value_dim, work.spare
    column_inverse, margin, factors, overlaps, norms = spare, row(spare, 1), row(spare, 2), row(spare, 3), row(spare, 4)
    reach = row(spare, 5)
    quiet = updates > 0 and _is_quiet(head, work, updates, margin)
    if not quiet:
        _fit_columns(head, work)
    _invert(column_inverse, work.column_scale, value_dim)

    for i in range(key_dim):
        peak = splat(0)
        for column in range(0, value_dim, LANES):
            peak = maximum(absolute(load(row(work.tile, i), column)) * load(column_inverse, column), peak)
        factors[i] = largest(peak)
    read(reach, address_of(head.reach), FP32, key_dim, False)
    for start in range(0, key_dim, LANES):
        step = load(factors, start) / load(reach, start)
        if quiet:
            step = if_above(load(margin, start), 0, load(work.row_scale, start), step)
        store(factors, start, inverse(step))

    _round_run(head, work, 8, factors, overlaps, norms)
    _round_run(head, work, 6, factors, overlaps, norms)
    _round_run(head, work, 4, factors, overlaps, norms)
    _round_run(head, work, 2, factors, overlaps, norms)

    for start in range(0, key_dim, LANES):
        decay = load(work.decay, start)
        decay = if_above(decay, CARRY_ABOVE, decay, 1) if quiet and head.slots else splat(1)
        store(work.decay, start, decay)
        store(work.row_scale, start, to_half(load(overlaps, start) * inverse(load(norms, start)) / decay))
    _store_scales(head, work)
    if head.slots:
        head.counter[0] = 0
        write(work.decay, head.decay, FP32, key_dim if head.row_gate else 1, False)
