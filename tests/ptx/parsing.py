"""From the text of a PTX kernel to a list of instructions."""

import functools
import re
from typing import NamedTuple

import numpy as np

UNSIGNED = {8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}
# NumPy has no BF16, TF32 or pairs, so those are held as their bits.
TYPES = {
    "pred": np.bool_,
    **{f"f{bits}": np.dtype(f"f{bits // 8}").type for bits in (16, 32, 64)},
    **{f"{kind}{bits}": UNSIGNED[bits] for kind in "bu" for bits in UNSIGNED},
    **{f"s{bits}": np.dtype(f"i{bits // 8}").type for bits in UNSIGNED},
    **{"bf16": np.uint16, "f16x2": np.uint32, "bf16x2": np.uint32, "f32x2": np.uint64, "tf32": np.uint32},
}
SIZES = {name: np.dtype(dtype).itemsize for name, dtype in TYPES.items()}
_WITHOUT_RESULT = ("st", "stmatrix", "cp", "bra", "bar", "barrier", "ret", "prefetch")


class Instruction(NamedTuple):
    """`where` is the line of Python that it came from. `targets` and `sources` are registers."""

    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    types: list[str]
    operands: list[str | list[str]]
    targets: list[str]
    sources: list[str]
    where: str
    text: str


class Program(NamedTuple):
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]


def listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _instruction(text, where):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
    operands = [each.strip() for each in re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*", rest)]
    operands = [re.findall(r"[^{},\s]+", each) if each[0] == "{" else each for each in operands]
    name, *modifiers = opcode.split(".")
    targets = listed(operands[0]) if operands and name not in _WITHOUT_RESULT else []
    sources = re.findall(r"%\w+", f"{guard} {operands[bool(targets) :]}")
    types = [each for each in modifiers if each in TYPES]
    return Instruction(guard, name, tuple(modifiers), types, operands, targets, sources, where, text)


@functools.cache
def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+) "(?:[^"]*/)?([^"/]*)"', ptx))
    head, body = re.search(r"\.entry \w+\((.*?)\)[^{]*\{(.*?)\n\$L__func_end", ptx, re.S).groups()
    body = re.sub(r"\.loc\s+(\d+) (\d+) .*", r".loc \1 \2;", re.sub(r"//.*", "", body))
    code, labels, where = [], {}, ""
    for statement in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
        text = " ".join(statement.split()).lstrip("{} ")
        if text.startswith(".loc "):
            where = f"{files.get(text.split()[1])}:{text.split()[2]}"
        elif text.endswith(":"):
            labels[text[:-1]] = len(code)
        elif text and not text.startswith("."):
            code.append(_instruction(text, where))
    return Program(re.findall(r"\w+_param_\d+", head), code, labels)
