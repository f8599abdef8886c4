"""The instructions that each thread does by itself. Each function takes the registers and an instruction."""

import functools

import numpy as np

from .parsing import SIZES, TYPES, UNSIGNED

OPERATIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod, "neg": np.negative,
    "abs": np.abs, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "popc": np.bitwise_count, "ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rcp": np.reciprocal,
    "tanh": np.tanh, "rsqrt": lambda a: a**-0.5, "cvta": lambda a: a, "copysign": lambda a, b: np.copysign(b, a),
    "fma": lambda a, b, c: a * b + c, "mad": lambda a, b, c: a * b + c,
}  # fmt: skip
_KEEPING_NAN = {"min": np.minimum, "max": np.maximum}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_TESTS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal,
}  # fmt: skip


def _require_known(each, *known):
    if unknown := _unknown(each.modifiers, known):
        raise NotImplementedError(f"{unknown} in {each.text}")


@functools.cache
def _unknown(modifiers, known):
    return {*modifiers} - {*TYPES, *known}


def _without_denormals(x):
    return np.where(abs(x) < 2.0**-126, 0 * x, x)


def do_mov(registers, each):
    (target, source), kind = each.operands, each.types[0]
    if isinstance(source, list):
        parts = [registers.get(x, f"b{8 * SIZES[kind] // len(source)}") for x in source]
        registers.put(target, np.column_stack(parts).view(TYPES[kind])[:, 0])
    elif isinstance(target, list):
        parts = registers.get(source, kind).view(UNSIGNED[8 * SIZES[kind] // len(target)]).reshape(registers.n, -1)
        for name, part in zip(target, parts.T, strict=True):
            registers.put(name, part)
    else:
        registers.put(target, registers.get(source, kind))


def do_cvt(registers, each):
    _require_known(each, *_ROUNDINGS, "rn", "ftz", "sat", "rna")
    to, of = each.types[:2]
    x = registers.number(each.operands[1], of)
    if to == "tf32":
        return registers.put(each.operands[0], (x.view(np.uint32) + 0x1000) & np.uint32(0xFFFFE000))
    if to.endswith("x2"):
        x = np.column_stack([registers.number(each.operands[2], of), x]).reshape(-1)
    if each.modifiers[0] in _ROUNDINGS:
        x = _ROUNDINGS[each.modifiers[0]](x)
    if to[0] in "su" and (x.dtype.kind == "f" or "sat" in each.modifiers):
        x = np.nan_to_num(x.astype(np.float64)).clip(np.iinfo(TYPES[to]).min, np.iinfo(TYPES[to]).max)
    elif "sat" in each.modifiers:
        x = np.nan_to_num(x).clip(0, 1)
    registers.put_number(each.operands[0], x, to)


def do_setp(registers, each):
    (a, b), test = (registers.number(x, each.types[0]) for x in each.operands[1:]), each.modifiers[0]
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        result = unordered == (test == "nan")
    else:
        result = np.where(unordered, test.endswith("u"), _TESTS[test[:2]](a, b))
    targets = each.operands[0].split("|")  # A pair of halves gives two predicates.
    for target, half in zip(targets, result.reshape(registers.n, -1).T, strict=True):
        registers.put(target, half)


def do_selp(registers, each):
    a, b = (registers.get(x, each.types[0]) for x in each.operands[1:3])
    registers.put(each.operands[0], np.where(registers.get(each.operands[3], "pred"), a, b))


def do_prmt(registers, each):
    _require_known(each)
    a, b, c = (registers.get(x, "b32") for x in each.operands[1:])
    choice = c[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
    picked = np.take_along_axis(np.column_stack([a, b]).view(np.uint8), (choice & 7).astype(np.intp), 1)
    registers.put(each.operands[0], np.where(choice & 8, (picked >> 7) * np.uint8(255), picked).view(np.uint32)[:, 0])


def do_lop3(registers, each):
    (a, b, c), table = (registers.get(x, "b32") for x in each.operands[1:4]), int(each.operands[4], 0)
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1]
    registers.put(each.operands[0], np.bitwise_or.reduce([0 * a, *terms]))


def do_dp4a(registers, each):
    pairs = zip(each.operands[1:3], each.types, strict=True)
    a, b = (registers.get(x, "b32").view(TYPES[kind[0] + "8"]).astype(np.int32) for x, kind in pairs)
    registers.put(each.operands[0], (a * b).reshape(-1, 4).sum(1, np.int32) + registers.get(each.operands[3], "s32"))


def do_shf(registers, each):
    low, high, by = (registers.get(x, "b32").astype(np.uint64) for x in each.operands[1:])
    both, by = high << 32 | low, by & 31 if "wrap" in each.modifiers else by.clip(max=32)
    registers.put(each.operands[0], (both << by >> 32 if "l" in each.modifiers else both >> by).astype(np.uint32))


def do_bfe(registers, each):
    a, bits = registers.get(each.operands[1], each.types[0]), 8 * SIZES[each.types[0]]
    first, length = ((registers.get(x, "u32") & 255).astype(a.dtype) for x in each.operands[2:])
    length = np.minimum(length, bits - first)
    registers.put(each.operands[0], np.where(length > 0, a << bits - first - length >> bits - length, 0))


def do_bfi(registers, each):
    a, b, first, length = (registers.get(x, each.types[0]) for x in each.operands[1:])
    field = ((a.dtype.type(1) << length) - 1) << first
    registers.put(each.operands[0], b & ~field | a << first & field)


def do_shl(registers, each):
    a = registers.get(each.operands[1], each.types[0])
    by = np.minimum(registers.get(each.operands[2], "u32"), 8 * a.itemsize).astype(a.dtype)
    registers.put(each.operands[0], a << by if each.name == "shl" else a >> by)


do_shr = do_shl


def _multiply_wide(registers, each, a, b):
    bits = 8 * a.itemsize
    wide = f"{each.types[0][0]}{2 * bits}"
    product = a.astype(TYPES[wide]) * b
    product, kind = (product, wide) if "wide" in each.modifiers else (product >> bits, each.types[0])
    registers.put_number(
        each.operands[0], product + (registers.get(each.operands[3], kind) if each.name == "mad" else 0), kind
    )


def do_operation(registers, each):
    """Any of `OPERATIONS`. Floats are worked out in FP64 and rounded once, so approximate ones come out exact."""
    name, modifiers = each.name, each.modifiers
    if name not in OPERATIONS:
        raise NotImplementedError(each.text)
    _require_known(each, "rn", "rm", "lo", "approx", "full", "to", "global", "wide", "hi", "ftz", "NaN", "sat", "relu")
    kind = each.types[0]
    # Where two types are named, all but the last operand are of the narrower.
    values = [registers.number(x, each.types[-1]) for x in each.operands[1:-1]]
    values.append(registers.number(each.operands[-1], kind))
    if "wide" in modifiers or "hi" in modifiers:
        return _multiply_wide(registers, each, *values[:2])
    if values[0].dtype.kind == "f":
        values = [(_without_denormals(x) if "ftz" in modifiers else x).astype(np.float64) for x in values]
    elif name == "div":
        return registers.put(each.operands[0], (values[0] - np.fmod(*values)) // values[1])
    operation = _KEEPING_NAN[name] if "NaN" in modifiers else OPERATIONS[name]
    result = functools.reduce(operation, values) if name in _KEEPING_NAN else operation(*values)  # They may take three.
    result = np.nan_to_num(result).clip(0, 1) if "sat" in modifiers else result
    if "rm" in modifiers:  # Round down, as libdevice's exponential does.
        nearest = result.astype(TYPES[kind])
        result = np.where(nearest > result, np.nextafter(nearest, -np.inf), nearest)
    result = np.maximum(result, 0) if "relu" in modifiers else result
    registers.put_number(each.operands[0], _without_denormals(result) if "ftz" in modifiers else result, kind)
