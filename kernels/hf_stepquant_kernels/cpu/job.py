"""What Python tells the compiled code: integers only, so that a call costs no conversion of tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

PACK, UNPACK, STEP, FLUSH = 1, 2, 4, 8
FP32, FP16, BF16, INT8 = range(4)
TENSOR_FIELDS = 6 * 5  # a token and its output, as `describe` gives them

_DTYPES = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}


class Job(NamedTuple):
    """The operations to run, the batch size, and addresses. `floats` is the scratch, or the dense state."""

    operations: int
    batch: int
    pages: int
    floats: int
    rows: int
    levels: int
    heads: int


def describe(tensors: tuple[Tensor, ...]) -> tuple[int, ...]:
    """Each `[B, heads, ...]` tensor's address, dtype, heads, and first two strides in bytes. Zeros fill the rest."""
    fields: list[int] = []
    for tensor in tensors:
        size, strides = tensor.element_size(), tensor.stride()
        fields += tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.shape[1], strides[0] * size, strides[1] * size
    return (*fields, *[0] * (TENSOR_FIELDS - len(fields)))
