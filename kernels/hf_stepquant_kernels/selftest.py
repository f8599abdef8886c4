"""Random inputs, and the comparison of a backend with the reference. Shared by the tests and `scripts/gpu_check`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import ops
from .layout import PIVOT, WIDTHS, Geometry, Layout, Token, build_layout
from .reference.page import read_fit

# FP32 sums of a few hundred terms, taken in another order.
FP32_TOLERANCE = 1e-5


def mixed_bits(geometry: Geometry, method: str, widths: Sequence[int] | None = None) -> Tensor:
    """Every width that the method allows, spread as it allows."""
    choices = torch.tensor(widths or ((*WIDTHS, PIVOT) if method == "paper" else WIDTHS))
    if (geometry.gate, method) == ("gdn", "paper"):
        return choices[torch.arange(geometry.value_heads) % len(choices), None].expand(-1, geometry.key_dim)
    return choices[torch.randint(len(choices), (geometry.value_heads, geometry.key_dim))]


def make_layout(geometry: Geometry, method: str, window: int = 3, widths: Sequence[int] | None = None) -> Layout:
    impact = torch.rand(geometry.value_heads, geometry.key_dim) + 0.5
    bits = mixed_bits(geometry, method, widths)
    return build_layout(geometry, bits, impact, method=method, window=1 if method == "paper" else window)


def make_state(geometry: Geometry, batch: int = 2) -> Tensor:
    """Rows and columns of very different sizes, as real states have."""
    shape = (batch, geometry.value_heads, geometry.key_dim, geometry.value_dim)
    return torch.randn(shape) * torch.randn(*shape[:3], 1).exp() * torch.randn(*shape[:2], 1, shape[3]).mul(0.5).exp()


def make_token(geometry: Geometry, batch: int = 2, dtype: torch.dtype = torch.float32) -> Token:
    """Views of wider tensors, as layers pass them. β reaches 2."""
    heads = (batch, geometry.value_heads)
    query, key = torch.randn(batch, geometry.key_heads, 2 * geometry.key_dim).to(dtype).chunk(2, dim=-1)
    value = torch.randn(*heads, geometry.value_dim + 3).to(dtype)[..., 3:]
    log_decay = -0.2 * torch.rand(*heads, geometry.key_dim)
    beta = (2 * torch.rand(heads)).to(dtype)
    return Token(query, key, value, log_decay if geometry.gate == "kda" else log_decay[..., 0], beta)


def moved(token: Token, device: torch.device | str) -> Token:
    return Token(*(tensor.to(device) for tensor in token))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def require_below(name: str, value: float | Tensor, bound: float) -> None:
    if not value < bound:
        raise AssertionError(f"{name} is {float(value):.3g}, and must be under {bound:.3g}")


def _compare_rounding(pages: Tensor, expected_pages: Tensor, layout: Layout) -> None:
    """Scales within one FP16 step, and all but a few codes equal."""
    actual, expected = read_fit(pages.cpu(), layout), read_fit(expected_pages, layout)
    for name in ("row_scale", "column_scale"):
        steps = [getattr(fit, name).half().view(torch.int16).int() for fit in (actual, expected)]
        require_below(f"the difference in a {name}, in FP16 steps", (steps[0] - steps[1]).abs().max(), 2)
    torch.testing.assert_close(actual.decay, expected.decay)
    pivot = (layout.bits == PIVOT)[..., None].expand_as(actual.codes)
    torch.testing.assert_close(actual.codes[pivot], expected.codes[pivot], rtol=2**-10, atol=1e-5)
    difference = (actual.codes - expected.codes).masked_fill(pivot, 0).abs()
    require_below("the difference in a code", difference.max(), 2)
    require_below("the share of codes that differ", difference.mean(), 0.002)


def check_against_reference(
    backend: str,
    device: torch.device | str,
    geometry: Geometry,
    layout: Layout,
    dtype: torch.dtype = torch.float32,
    batch: int = 1,
    change: Callable[[Token], Token] = lambda token: token,
) -> None:
    """Run every operation from identical pages, through one window and into the next. Raises an AssertionError."""
    there, state, codes = layout.to(device), make_state(geometry, batch), slice(layout.spec.head_offset, None)
    pages = ops.pack(state, layout, "reference")
    _compare_rounding(ops.pack(state.to(device), there, backend), pages, layout)

    scratch = ops.new_scratch(pages, layout)
    for _ in range(layout.spec.window + 1):
        token = change(make_token(geometry, batch, dtype))
        theirs, their_scratch = pages.to(device, copy=True), torch.full_like(scratch, torch.nan, device=device)
        output = ops.step(theirs, their_scratch, moved(token, device), there, backend)
        expected = ops.step(pages, scratch, token, layout, "reference")
        # Triton's interpreter truncates to BF16 where a GPU rounds, so allow a whole step of the output's type.
        require_below(
            "the output's error", relative_error(output, expected), max(FP32_TOLERANCE, torch.finfo(dtype).eps)
        )
        torch.testing.assert_close(theirs[:, codes].cpu(), pages[:, codes], rtol=0, atol=0)

        ops.flush(theirs, their_scratch, there, backend)
        ops.flush(pages, scratch, layout, "reference")
        _compare_rounding(theirs, pages, layout)
        dense, same_pages = ops.unpack(theirs, there, backend), ops.unpack(theirs.cpu(), layout, "reference")
        require_below("the error of unpacking", relative_error(dense, same_pages), FP32_TOLERANCE)
        one_half_step = torch.finfo(torch.float16).eps
        require_below("the state's error", relative_error(dense, ops.unpack(pages, layout, "reference")), one_half_step)
