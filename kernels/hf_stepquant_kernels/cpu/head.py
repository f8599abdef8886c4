"""One head of one request: where its parts are, and reading them into a thread's work buffers."""

from typing import NamedTuple

from ..layout import (
    BITS,
    GROUP,
    HALF_MAX,
    HEAD_FIELDS,
    IMPACT,
    MAX_HEAD_DIM,
    MAX_WINDOW,
    OFFSET,
    ORDER,
    REACH,
    SPACING,
    TINY,
    WIDTHS,
    ZERO,
    Spec,
)
from .job import FP16, FP32, INT8
from .memory import load_codes, read
from .simd import (
    LANES,
    Pointer,
    Vector,
    compiled,
    floats_at,
    hadamard,
    half_precision,
    if_above,
    inlined,
    ints_at,
    load,
    maximum,
    minimum,
    shifted,
    splat,
    store,
    total,
)

# Floats from one row of a work buffer to the next. The extra cache line spreads a column over the cache's sets.
PITCH = MAX_HEAD_DIM + 16
MAX_GROUPS = MAX_HEAD_DIM // GROUP
SPARE_ROWS = 16


class Head(NamedTuple):
    """Sizes, pointers into the layout's tables, and places in the page. Plain integers past `groups` are addresses."""

    key_dim: int
    value_dim: int
    words: int
    slots: int
    row_gate: int
    rotated: int
    groups: int
    wider: Pointer
    bits: Pointer
    offset: Pointer
    order: Pointer
    zero: Pointer
    spacing: Pointer
    reach: Pointer
    impact: Pointer
    counter: Pointer
    weight: Pointer
    page: int
    scales: int
    decay: int
    keys: int
    updates: int


class Work(NamedTuple):
    """A thread's buffers, each some rows of `PITCH` floats. They stay in its cache."""

    column_scale: Pointer
    decay: Pointer
    row_scale: Pointer
    keys: Pointer
    updates: Pointer
    spare: Pointer
    tile: Pointer


_ROWS = (1, 1, MAX_GROUPS, MAX_WINDOW, MAX_WINDOW, SPARE_ROWS, MAX_HEAD_DIM)
_STARTS = tuple(sum(_ROWS[:index]) for index in range(len(_ROWS)))
WORK_FLOATS = sum(_ROWS) * PITCH


@inlined
def row(buffer: Pointer, index: int) -> Pointer:
    return shifted(buffer, index * PITCH)


@inlined
def carve(memory: Pointer) -> Work:
    column_scale, decay, row_scale, keys, updates, spare, tile = _STARTS
    return Work(
        row(memory, column_scale),
        row(memory, decay),
        row(memory, row_scale),
        row(memory, keys),
        row(memory, updates),
        row(memory, spare),
        row(memory, tile),
    )


@inlined
def locate(spec: Spec, rows: int, levels: int, heads: int, page: int, index: int) -> Head:
    table = 4 * spec.key_dim
    rows, levels, slots = rows + 3 * index * table, levels + 4 * index * table, spec.window - 1
    heads += 4 * HEAD_FIELDS * index
    key_head = index if spec.row_gate else index * spec.key_heads // spec.value_heads
    return Head(
        spec.key_dim,
        spec.value_dim,
        spec.words,
        slots,
        spec.row_gate,
        spec.rotated,
        int(ints_at(heads)[1]),
        ints_at(heads + 8),
        ints_at(rows + BITS * table),
        ints_at(rows + OFFSET * table),
        ints_at(rows + ORDER * table),
        floats_at(levels + ZERO * table),
        floats_at(levels + SPACING * table),
        floats_at(levels + REACH * table),
        floats_at(levels + IMPACT * table),
        ints_at(page + 4 * index),
        floats_at(page + spec.weight_offset + 4 * index * slots),
        page,
        page + ints_at(heads)[0],
        page + spec.decay_offset + index * (table if spec.row_gate else 4),
        page + spec.key_offset + 2 * key_head * slots * spec.key_dim,
        page + spec.update_offset + index * slots * spec.value_dim,
    )


@inlined
def inverse(x: Vector) -> Vector:
    return if_above(x, TINY, 1 / x, 0)


@inlined
def to_half(x: Vector) -> Vector:
    return half_precision(minimum(maximum(x, -HALF_MAX), HALF_MAX)) + 0 * x


@inlined
def group_of(head: Head, column: int) -> int:
    return column // GROUP if head.groups > 1 else 0


@inlined
def run_of(head: Head, bits: int) -> tuple[int, int, int]:
    """The rows of one width: their first and end positions in stored order, and the address of the first.

    A loop over a run is inlined once for each width, so that its shifts and masks are constants.
    """
    first, end = int(head.wider[bits // 2]), int(head.wider[bits // 2 - 1])
    return first, end, head.page + head.offset[head.order[first]] if first < end else 0


@inlined
def count_pivots(head: Head) -> int:
    return head.wider[len(WIDTHS)]


@inlined
def fill(buffer: Pointer, count: int, value: float) -> None:
    for start in range(0, count, LANES):
        store(buffer, start, value)


@inlined
def multiply(target: Pointer, left: Pointer, right: Pointer, count: int) -> None:
    for start in range(0, count, LANES):
        store(target, start, load(left, start) * load(right, start))


@inlined
def add_scaled(target: Pointer, factor: float, source: Pointer, count: int) -> None:
    for start in range(0, count, LANES):
        store(target, start, load(target, start) + factor * load(source, start))


@inlined
def dot(left: Pointer, right: Pointer, count: int) -> float:
    products = splat(0)
    for start in range(0, count, LANES):
        products += load(left, start) * load(right, start)
    return total(products)


@compiled
def rotate(head: Head, values: Pointer) -> None:
    for column in range(0, head.value_dim if head.rotated else 0, LANES):
        store(values, column, hadamard(load(values, column)))


@compiled
def read_head(head: Head, work: Work) -> int:
    """Read all but the rows, and return the number of pending updates. Row scales come decayed, keys unweighted."""
    key_dim, value_dim = head.key_dim, head.value_dim
    pending = max(0, min(head.counter[0], head.slots)) if head.slots else 0
    if head.slots and head.row_gate:
        read(work.decay, head.decay, FP32, key_dim, False)
    else:
        fill(work.decay, key_dim, floats_at(head.decay)[0] if head.slots else 1.0)
    if head.groups:
        read(work.column_scale, head.scales, FP16, value_dim, True)
    for group in range(head.groups):
        row_scale = row(work.row_scale, group)
        read(row_scale, head.scales + 2 * (value_dim + group * key_dim), FP16, key_dim, False)
        multiply(row_scale, row_scale, work.decay, key_dim)
    for slot in range(pending):
        read(row(work.keys, slot), head.keys + 2 * slot * key_dim, FP16, key_dim, False)
        read(row(work.updates, slot), head.updates + slot * value_dim, INT8, value_dim, True)
    return pending


@inlined
def _decode_run(head: Head, work: Work, bits: int, column: int) -> None:
    first, end, address = run_of(head, bits)
    row_scale, column_scale = row(work.row_scale, group_of(head, column)), load(work.column_scale, column)
    for position in range(first, end):
        i = head.order[position]
        levels = load_codes(address, bits, head.words, column) - head.zero[i]
        store(row(work.tile, i), column, levels * (row_scale[i] * head.spacing[i]) * column_scale)
        address += bits // 2 * head.words


@compiled
def _add_updates(work: Work, updates: int, key_dim: int, value_dim: int) -> None:
    """Two rows at a time, which fills the multipliers. The row past an odd last one is never read."""
    for i in range(0, key_dim, 2):
        for column in range(0, value_dim, LANES):
            upper, lower = load(row(work.tile, i), column), load(row(work.tile, i + 1), column)
            for slot in range(updates):
                update = load(row(work.updates, slot), column)
                upper += row(work.keys, slot)[i] * update
                lower += row(work.keys, slot)[i + 1] * update
            store(row(work.tile, i), column, upper)
            store(row(work.tile, i + 1), column, lower)


@compiled
def rebuild(head: Head, work: Work, scratch: int) -> int:
    """Put the head's state in `work.tile`, advanced by the update at `scratch` unless that address is 0.

    Returns the number of updates, which stay in `work.keys` and `work.updates` with their weights in the keys.
    """
    key_dim, value_dim = head.key_dim, head.value_dim
    pending = read_head(head, work)
    decay = work.spare
    if scratch:
        read(decay, scratch + 4 * key_dim, FP32, key_dim, False)
    else:
        fill(decay, key_dim, 1.0)
    multiply(work.decay, work.decay, decay, key_dim)
    for group in range(head.groups):
        multiply(row(work.row_scale, group), row(work.row_scale, group), decay, key_dim)
    for slot in range(pending):
        key = row(work.keys, slot)
        for start in range(0, key_dim, LANES):
            store(key, start, load(key, start) * load(decay, start) * head.weight[slot])
    if scratch:
        read(row(work.keys, pending), scratch, FP32, key_dim, False)
        read(row(work.updates, pending), scratch + 8 * key_dim, FP32, value_dim, True)
        pending += 1

    for position in range(count_pivots(head)):
        i = head.order[position]
        read(row(work.tile, i), head.page + head.offset[i], FP16, value_dim, True)
        for column in range(0, value_dim, LANES):
            store(row(work.tile, i), column, load(row(work.tile, i), column) * decay[i])
    for column in range(0, value_dim, LANES):
        _decode_run(head, work, 8, column)
        _decode_run(head, work, 6, column)
        _decode_run(head, work, 4, column)
        _decode_run(head, work, 2, column)
    _add_updates(work, pending, key_dim, value_dim)
    return pending
