"""Moving vectors between tensors' bytes and FP32 work buffers, which are padded with zeros to whole vectors.

Along the value axis, a work buffer is in *lane order*: lane `8 m + j` of a vector holds column `4 j + m` of its 32.
That is the order in which eight words give up their codes, so the loops over codes need no shuffle.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .job import BF16, FP16, FP32, INT8
from .simd import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    LANES,
    VECTOR,
    Pointer,
    compiled,
    load,
    primitive,
    shuffle,
    store,
)

ITEM_NBYTES = (4, 2, 2, 1)
WORDS = LANES // 4

_ELEMENTS = {FP32: I32, FP16: I16, BF16: I16, INT8: I8}
_PLANES = {2: (I8,), 4: (I16,), 6: (I16, I8), 8: (I16, I16)}
_HALVES, _INTEGERS, _WORDS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(I32, LANES), ir.VectorType(I32, WORDS)


def _transfer(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, kind: Any, value: ir.Value = None) -> Any:
    """Load a vector of type `kind`, or store `value`, touching at most `count` elements of memory."""
    pointer = builder.inttoptr(address, kind.as_pointer())
    staged, result = cgutils.alloca_once(builder, kind), cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(kind.count)), likely=True) as (whole, part):
        with whole:
            if value is None:
                builder.store(builder.load(pointer, align=1), result)
            else:
                builder.store(value, pointer, align=1)
        with part:
            builder.store(value or kind(None), staged)
            target, source = (staged, pointer) if value is None else (pointer, staged)
            cgutils.raw_memcpy(builder, target, source, count, kind.element.width // 8)
            builder.store(builder.load(staged), result)
    return builder.load(result)


def _cases(builder: ir.IRBuilder, selector: ir.Value, cases: dict[int, Any]) -> Any:
    """Yield each case's value with the builder inside that case's branch."""
    end = builder.append_basic_block()
    switch = builder.switch(selector, end)
    for key, value in cases.items():
        block = builder.append_basic_block()
        switch.add_case(I64(key), block)
        builder.position_at_end(block)
        yield key, value
        builder.branch(end)
    builder.position_at_end(end)


@primitive(VECTOR, types.int64, types.int64, types.int64)
def _load_as(builder: ir.IRBuilder, address: ir.Value, dtype: ir.Value, count: ir.Value) -> ir.Value:
    result = cgutils.alloca_once(builder, FLOATS)
    for case, element in _cases(builder, dtype, _ELEMENTS):
        x = _transfer(builder, address, count, ir.VectorType(element, LANES))
        if case == INT8:
            x = builder.sitofp(x, FLOATS)
        elif case == FP16:
            x = builder.fpext(builder.bitcast(x, _HALVES), FLOATS)
        elif case == BF16:
            x = builder.shl(builder.zext(x, _INTEGERS), _INTEGERS(16))
        builder.store(builder.bitcast(x, FLOATS), result)
    return builder.load(result)


def _bfloat16_bits(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    bits = builder.bitcast(x, _INTEGERS)
    odd = builder.and_(builder.lshr(bits, _INTEGERS(16)), _INTEGERS(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _INTEGERS(0x7FFF)), odd), _INTEGERS(16))
    return builder.select(builder.fcmp_unordered("uno", x, x), _INTEGERS(0x7FC0), rounded)


@primitive(types.none, types.int64, types.int64, types.int64, VECTOR)
def _store_as(builder: ir.IRBuilder, address: ir.Value, dtype: ir.Value, count: ir.Value, x: ir.Value) -> None:
    for case, element in _cases(builder, dtype, _ELEMENTS):
        kind, value = ir.VectorType(element, LANES), x
        if case == INT8:
            value = builder.trunc(builder.fptosi(x, _INTEGERS), kind)
        elif case == FP16:
            value = builder.fptrunc(x, _HALVES)
        elif case == BF16:
            value = builder.trunc(_bfloat16_bits(builder, x), kind)
        _transfer(builder, address, count, kind, builder.bitcast(value, kind))


@primitive(VECTOR, VECTOR)
def _to_lane_order(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return shuffle(builder, x, [4 * (lane % WORDS) + lane // WORDS for lane in range(LANES)])


@primitive(VECTOR, VECTOR)
def _to_column_order(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return shuffle(builder, x, [WORDS * (column % 4) + column // 4 for column in range(LANES)])


@compiled
def read(buffer: Pointer, address: int, dtype: int, count: int, lane_order: bool) -> None:
    """Fill a work buffer from `count` numbers at `address`."""
    for start in range(0, count, LANES):
        x = _load_as(address + start * ITEM_NBYTES[dtype], dtype, count - start)
        store(buffer, start, _to_lane_order(x) if lane_order else x)


@compiled
def write(buffer: Pointer, address: int, dtype: int, count: int, lane_order: bool) -> None:
    """Store `count` numbers of a work buffer at `address`."""
    for start in range(0, count, LANES):
        x = load(buffer, start)
        _store_as(address + start * ITEM_NBYTES[dtype], dtype, count - start, _to_column_order(x) if lane_order else x)


def _planes(builder: ir.IRBuilder, row: ir.Value, words: ir.Value, column: ir.Value, elements: Any) -> Any:
    """Yield each plane's first bit, and the arguments of `_transfer` for its share of the 32 codes at `column`."""
    word = builder.lshr(column, I64(2))
    for plane, element in enumerate(elements):
        offset = builder.add(builder.mul(words, I64(2 * plane)), builder.mul(word, I64(element.width // 8)))
        yield _WORDS(16 * plane), builder.add(row, offset), builder.sub(words, word), ir.VectorType(element, WORDS)


def _code_shifts(width: int) -> ir.Value:
    return _INTEGERS([lane // WORDS * width for lane in range(LANES)])


@primitive(VECTOR, types.int64, types.int64, types.int64, types.int64)
def load_codes(builder: ir.IRBuilder, row: ir.Value, bits: ir.Value, words: ir.Value, column: ir.Value) -> ir.Value:
    """The 32 codes from `column` on, of the `bits`-wide row at address `row`, in lane order."""
    result = cgutils.alloca_once(builder, FLOATS)
    for width, elements in _cases(builder, bits, _PLANES):
        word = _WORDS(0)
        for shift, *plane in _planes(builder, row, words, column, elements):
            word = builder.or_(word, builder.shl(builder.zext(_transfer(builder, *plane), _WORDS), shift))
        codes = builder.lshr(shuffle(builder, word, list(range(WORDS)) * 4), _code_shifts(width))
        builder.store(builder.sitofp(builder.and_(codes, _INTEGERS(2**width - 1)), FLOATS), result)
    return builder.load(result)


@primitive(types.none, types.int64, types.int64, types.int64, types.int64, VECTOR)
def store_codes(
    builder: ir.IRBuilder, row: ir.Value, bits: ir.Value, words: ir.Value, column: ir.Value, codes: ir.Value
) -> None:
    for width, elements in _cases(builder, bits, _PLANES):
        fields = builder.shl(builder.fptosi(codes, _INTEGERS), _code_shifts(width))
        word = _WORDS(0)
        for start in range(0, LANES, WORDS):
            word = builder.or_(word, shuffle(builder, fields, range(start, start + WORDS)))
        for shift, address, count, kind in _planes(builder, row, words, column, elements):
            _transfer(builder, address, count, kind, builder.trunc(builder.lshr(word, shift), kind))
