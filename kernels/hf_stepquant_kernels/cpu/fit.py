"""Rounding the head in `work.tile` into its page. `reference.fit` is the definition."""

import math

from ..layout import CARRY_ABOVE, COLUMN_SHARE, GROUP, HALF_MIN, PIVOT, TINY
from .head import Head, Work, fill, group_of, inverse, row, to_half
from .job import FP16
from .memory import store_codes, write
from .simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    compiled,
    floats_at,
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
def _store_head(head: Head, work: Work, trial: Pointer, row_scale: Pointer, column_scale: Pointer) -> None:
    """Write the codes nearest on the `trial` row scales, the final scales and `work.decay`. Empty the window."""
    key_dim, value_dim, column_inverse = head.key_dim, head.value_dim, work.spare
    _invert(column_inverse, column_scale, value_dim)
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
                factor = _scalar_inverse(row(trial, column // GROUP)[i] * head.spacing[i])
            scaled = load(values, column) * load(column_inverse, column) * factor
            store_codes(address, bits, head.words, column, _nearest_codes(scaled, zero, top))

    if head.groups:
        write(column_scale, head.scales, FP16, value_dim, True)
    for group in range(head.groups):
        write(row(row_scale, group), head.scales + 2 * (value_dim + group * key_dim), FP16, key_dim, False)
    if head.slots:
        head.counter[0] = 0
        for i in range(key_dim if head.row_gate else 1):
            floats_at(head.decay)[i] = work.decay[i]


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
    _store_head(head, work, row_scale, row_scale, work.column_scale)


@compiled
def _project(
    head: Head, work: Work, trial: Pointer, row_scale: Pointer, column_scale: Pointer, decay: Pointer
) -> float:
    """Set `row_scale` by projecting each row onto its codes at the `trial` scale. Return the head's squared error.

    The sums are over the residual at the trial scale, which is small, so the error comes out without cancellation.
    """
    key_dim, value_dim, spare = head.key_dim, head.value_dim, work.spare
    column_inverse, errors, overlaps, norms = row(spare, 0), row(spare, 1), row(spare, 2), row(spare, 3)
    _invert(column_inverse, column_scale, value_dim)
    for i in range(key_dim):
        values, zero, top, factor = row(work.tile, i), head.zero[i], _top_code(head.bits[i]), _scalar_inverse(trial[i])
        error, overlap, norm = splat(0), splat(0), splat(0)
        for column in range(0, value_dim, LANES):
            x = load(values, column)
            codes = _nearest_codes(x * load(column_inverse, column) * factor, zero, top)
            basis = (codes - zero) * load(column_scale, column)
            residual = x - trial[i] * basis
            error += residual * residual
            overlap += residual * basis
            norm += basis * basis
        errors[i], overlaps[i], norms[i] = total(error), total(overlap), total(norm)

    for start in range(0, key_dim, LANES):
        first, overlap, norm = load(trial, start), load(overlaps, start), load(norms, start)
        store(row_scale, start, to_half((first * norm + overlap) * inverse(norm) / load(decay, start)))
        change = load(row_scale, start) * load(decay, start) - first
        store(errors, start, load(errors, start) + change * (change * norm - 2 * overlap))
    head_error = 0.0
    for i in range(key_dim):
        head_error += errors[i]
    return head_error


@compiled
def fit_readout(head: Head, work: Work, has_previous: bool) -> None:
    key_dim, value_dim, spare = head.key_dim, head.value_dim, work.spare
    column_scale, trial, row_scale, kept_scale = row(spare, 4), row(spare, 5), row(spare, 6), row(spare, 7)

    fill(column_scale, value_dim, 0.0)
    head_mean = 0.0
    for i in range(key_dim):
        values, magnitude = row(work.tile, i), splat(0)
        for column in range(0, value_dim, LANES):
            magnitude += absolute(load(values, column))
        row_mean = total(magnitude) / value_dim
        head_mean += row_mean / key_dim
        factor = _scalar_inverse(row_mean)
        for column in range(0, value_dim, LANES):
            store(column_scale, column, load(column_scale, column) + absolute(load(values, column)) * factor)
    for column in range(0, value_dim, LANES):
        share = math.sqrt(head_mean * COLUMN_SHARE) / key_dim
        store(column_scale, column, to_half(load(column_scale, column) * share))

    _invert(spare, column_scale, value_dim)
    for i in range(key_dim):
        peak = splat(0)
        for column in range(0, value_dim, LANES):
            peak = maximum(absolute(load(row(work.tile, i), column)) * load(spare, column), peak)
        trial[i] = largest(peak) / head.reach[i]

    no_decay = row(spare, 8)
    fill(no_decay, key_dim, 1.0)
    for start in range(0, key_dim, LANES):
        decay = load(work.decay, start)
        store(work.decay, start, if_above(decay, CARRY_ABOVE, decay, 1) if head.slots else splat(1))
    error = _project(head, work, trial, row_scale, column_scale, no_decay)
    if has_previous and _project(head, work, work.row_scale, kept_scale, work.column_scale, work.decay) < error:
        trial, row_scale, column_scale = work.row_scale, kept_scale, work.column_scale
    else:
        fill(work.decay, key_dim, 1.0)
    _store_head(head, work, trial, row_scale, column_scale)
