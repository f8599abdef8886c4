"""The instructions that pass values between the threads of a warp. Each takes the registers and an instruction."""

import numpy as np

from .parsing import TYPES
from .registers import from_bf16

_REDUCTIONS = {
    "add": np.add, "min": np.fmin, "max": np.fmax, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def do_shfl(registers, each):
    thread, mode = np.arange(registers.n), each.modifiers[1]
    lane, (b, c) = thread & 31, (registers.get(x, "s32") for x in each.operands[2:4])
    b, segment = b & 31, c >> 8 & 31
    last = lane & segment | c & 31 & ~segment
    source = {"bfly": lane ^ b, "idx": lane & segment | b & ~segment, "down": lane + b, "up": lane - b}[mode]
    source = np.where(source >= last if mode == "up" else source <= last, source, lane)
    registers.put(each.operands[0], registers.get(each.operands[1], "b32")[thread - lane + source])


def do_redux(registers, each):
    own, mode = registers.get(each.operands[1], each.types[0]), each.modifiers[1]
    members = registers.get(each.operands[2], "b32")[:, None] >> np.arange(32, dtype=np.uint32) & 1 == 1
    values = np.where(members, own.reshape(-1, 32).repeat(32, 0), 0 if mode in ("add", "xor") else own[:, None])
    registers.put(each.operands[0], _REDUCTIONS[mode].reduce(values, 1, own.dtype))


def _tile(registers, name, kind):
    """One register of a matrix operand, as `[warps, 8, columns]`. Four neighbouring threads hold a row."""
    x = registers.get(name, "b32")
    x = (x & np.uint32(0xFFFFE000)).view(np.float32) if kind == "tf32" else x.view(TYPES[kind])
    return (from_bf16(x) if kind == "bf16" else x).astype(np.float64).reshape(registers.n // 32, 8, -1)


def do_mma(registers, each):
    kind = each.types[0]
    if not any(modifier.startswith("m16n8k") for modifier in each.modifiers) or kind not in ("f32", "s32"):
        raise NotImplementedError(each.text)
    d, a, b, c = each.operands
    a = [_tile(registers, name, each.types[1]) for name in a]
    b = np.concatenate([_tile(registers, name, each.types[2]) for name in b], 2)
    product = np.stack([np.concatenate(a[half::2], 2) @ b.swapaxes(1, 2) for half in (0, 1)]).reshape(2, -1, 2)
    sums = [product[i // 2, :, i % 2] + registers.get(c[i], kind) for i in range(4)]
    for name, total in zip(d, sums, strict=True):
        registers.put(name, total.astype(np.int64).astype(np.int32) if kind == "s32" else total.astype(np.float32))
