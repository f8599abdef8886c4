"""Compiled kernels against the reference. Each format costs a compilation, so the cases differ in many ways at once."""

import pytest
import torch

import hf_stepquant_kernels as kernels
from gpu_checks.pool import check_drafts, check_pool
from hf_stepquant_kernels import WIDTHS, Geometry
from hf_stepquant_kernels.selftest import (
    FP32_TOLERANCE,
    check_against_reference,
    make_layout,
    make_state,
    make_token,
    moved,
    random_basis,
    relative_error,
)
from hf_stepquant_kernels.triton import backlog

CALIBRATED = {"basis": True, "keeps_length": True}
FORMATS = {
    "qwen": (Geometry("gdn", 6, 2, 128, 128), "readout", {"window": 8, **CALIBRATED}, torch.bfloat16),
    "kimi": (Geometry("kda", 2, 2, 128, 128), "readout", {"window": 4, "widths": WIDTHS}, torch.bfloat16),
    "nemotron": (Geometry("mamba2", 4, 1, 128, 64), "readout", {"window": 4, **CALIBRATED}, torch.bfloat16),
    "paper, grouped scales": (Geometry("gdn", 5, 1, 32, 128), "paper", {}, torch.float16),
    "paper, small": (Geometry("kda", 2, 2, 12, 20), "paper", {}, torch.float32),
    "odd": (Geometry("gdn", 2, 1, 33, 70), "readout", {"window": 2, "update_bits": 16, "basis": True}, torch.float32),
    "olmo": (
        Geometry("gdn", 1, 1, 96, 192),
        "readout",
        {"window": 9, "widths": WIDTHS},
        torch.float32,
    ),
    "longest window": (Geometry("kda", 1, 1, 40, 64), "readout", {"window": 32, "update_bits": 16}, torch.float32),
    "largest, no window": (
        Geometry("gdn", 1, 1, 256, 256),
        "readout",
        {"window": 1, "keeps_length": True},
        torch.float32,
    ),
}


def layout_of(name):
    geometry, method, options, _ = FORMATS[name]
    return make_layout(geometry, method, **options | {"basis": random_basis(geometry) if "basis" in options else None})


def formats(*names):
    cases = [pytest.param(name, list(FORMATS).index(name), id=name) for name in names]
    return pytest.mark.parametrize(("name", "gpu"), cases, indirect=["gpu"])


@formats(*FORMATS)
def test_every_operation_follows_the_reference_with_few_heads_and_with_many(name, gpu, monkeypatch):
    (geometry, *_, dtype), layout = FORMATS[name], layout_of(name)
    check_against_reference("triton", gpu, geometry, layout, dtype, batch=2)
    monkeypatch.setattr(backlog, "FEW_HEADS", 0)
    # One step is enough: on its first use, each kernel is checked through a flush.
    pages = kernels.pack(make_state(geometry), layout, "reference")
    kernels.decode(pages, make_token(geometry, 2 * layout.spec.window - 2), layout, "reference")
    token = make_token(geometry, 2, dtype)
    output, _ = kernels.verify(pages.to(gpu), moved(token, gpu), layout.to(gpu), "triton")
    expected, _ = kernels.verify(pages, token, layout, "reference")
    assert relative_error(output, expected) < max(FP32_TOLERANCE, torch.finfo(dtype).eps)


@formats("odd", "paper, small")
@pytest.mark.parametrize("check", [check_pool, check_drafts])
def test_pool_calls_equal_plain_steps(name, gpu, check):
    check("triton", gpu, layout_of(name))
