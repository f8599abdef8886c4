"""The registers of every thread of a launch, each as one NumPy vector."""

import functools

import numpy as np

from .parsing import SIZES, TYPES, UNSIGNED


def to_bf16(x):
    bits = x.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bf16(x):
    return (x.astype(np.uint32) << 16).view(np.float32)


@functools.cache
def _width_of(name):
    return {"%rs": 16, "%r": 32, "%rd": 64}.get(name.rstrip("0123456789"))


class Registers:
    """`mask` has the threads of the current instruction, and `is_masked` says that others are still running."""

    def __init__(self, threads):
        self.n, self.values, self.literals = threads, {}, {}
        self.mask, self.is_masked = np.ones(threads, bool), False

    def keep(self, threads):
        self.values, self.literals = {name: value[threads] for name, value in self.values.items()}, {}
        self.n = int(threads.sum())

    def _literal(self, text, kind):
        if text[:2].lower() in ("0f", "0d"):
            return np.full(self.n, int(text[2:], 16), UNSIGNED[4 * (len(text) - 2)]).view(TYPES[kind])
        value = int(text.rstrip("U"), 0)
        if kind == "pred":
            return np.full(self.n, value != 0)
        return np.full(self.n, value % 2 ** (8 * SIZES[kind]), UNSIGNED[8 * SIZES[kind]]).view(TYPES[kind])

    def get(self, operand, kind):
        if (value := self.values.get(operand)) is not None:
            if kind == "pred":
                return value
            return value.astype(UNSIGNED[8 * SIZES[kind]], copy=False).view(TYPES[kind])
        if operand[0] == "!":
            return ~self.get(operand[1:], kind)
        if "+" in operand:
            return sum(self.get(part, kind) for part in operand.split("+"))
        literal = operand if operand[0] in "-0123456789" else "-1"  # A register that was never set is all ones.
        if (literal, kind) not in self.literals:
            self.literals[literal, kind] = self._literal(literal, kind)
        return self.literals[literal, kind]

    def put(self, name, value):
        if value.dtype.kind in "iu":
            value = value.astype(UNSIGNED[_width_of(name) or 8 * value.itemsize], copy=False)
        elif value.dtype.kind == "f":
            value = value.view(UNSIGNED[8 * value.itemsize])
        if self.is_masked:
            old = self.values.get(name)
            value = np.where(self.mask, value, ~value.dtype.type(0) if old is None else old.astype(value.dtype))
        self.values[name] = np.ascontiguousarray(value)

    def number(self, operand, kind):
        """As `get`, with BF16 as FP32, and a pair as two neighbouring entries."""
        x = self.get(operand, kind)
        if kind.endswith("x2"):
            x, kind = x.view(TYPES[kind[:-2]]), kind[:-2]
        return from_bf16(x) if kind == "bf16" else x

    def put_number(self, name, x, kind):
        x = to_bf16(x) if kind.startswith("bf16") else x.astype(TYPES[kind.removesuffix("x2")], copy=False)
        self.put(name, x.view(TYPES[kind]) if kind.endswith("x2") else x)
