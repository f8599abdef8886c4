"""The CPU backend: Numba kernels that work on one head at a time, inside a core's cache."""

import platform

import torch
from numba.core.registry import cpu_target
from torch import Tensor

from ..layout import Layout, Token
from .driver import launch
from .job import FLUSH, PACK, STEP, UNPACK, Job, describe


def obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it needs tensors on the CPU"
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    if "+f16c" not in features and platform.machine().lower() not in ("arm64", "aarch64"):
        return "Numba finds no FP16 conversion instructions on this processor"
    return None


def _run(operations: int, pages: Tensor, floats: Tensor, layout: Layout, *tensors: Tensor) -> None:
    addresses = (tensor.data_ptr() for tensor in (pages, floats, layout.rows, layout.levels, layout.heads))
    launch(layout.spec, Job(operations, pages.shape[0], *addresses), describe(tensors))


def pack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    _run(PACK, pages, state, layout)


def unpack(pages: Tensor, state: Tensor, layout: Layout) -> None:
    _run(UNPACK, pages, state, layout)


def step(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    _run(STEP, pages, scratch, layout, *token, output)


def flush(pages: Tensor, scratch: Tensor, layout: Layout) -> None:
    _run(FLUSH, pages, scratch, layout)


def decode(pages: Tensor, scratch: Tensor, token: Token, output: Tensor, layout: Layout) -> None:
    _run(STEP | FLUSH, pages, scratch, layout, *token, output)
